"""A rank's shard of the logits, some rows at a time. Those of a head come from the block loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, where

from natloss._engine import counting, linear, rows
from natloss._engine.plans import backend_for, plan_for
from natloss._engine.tensors.conversion import as_tensor, for_backend, working_type
from natloss._kernels import arrays
from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.measures import Side
from natloss._kernels.protocol import SIDES, AnyArray, Kind, Operands, Options, Spec, Upstream

# In elements. They bound the float64 temporaries that a comparison of two distributions makes.
_HOST_PIECE, _DEVICE_PIECE = 2**18, 2**24
# Where the kernels do all the work there are none, and larger pieces spare time in Python.
_LARGER_FOR_ONE = 16


@dataclass
class Piece:
    """Some rows of a shard's logits, along one axis."""

    #: Their positions in the flattened batch.
    rows: Tensor
    dtype: torch.dtype
    #: The scores, and where to write each wanted gradient, in the sort of array that kernels take.
    operands: Operands
    outs: Mapping[Side, AnyArray]

    def scores(self, side: Side, column: Tensor | None = None) -> Tensor:
        """A side's scores as they were given: all of them, or the one at a column of each row."""
        scores = as_tensor(self.operands.array(side))
        return scores if column is None else scores.gather(1, column)

    def logits(self, side: Side, column: Tensor | None = None) -> Tensor:
        """A side's `scores` after cap and temperature, rounded as a kernel would round them."""
        options, given = self.operands.options, self.scores(side, column)
        if not options.transforms(side):
            return given.to(self.dtype)
        logits = given = given.double()
        if (softcap := options.softcap(side)) is not None:
            logits = (given / softcap).tanh_().mul_(softcap)
        cooled = (logits / options.temperature(side)).clamp_(min=torch.finfo(self.dtype).min)
        return where(given.isfinite(), cooled, given).to(self.dtype)

    def by_scores(self, side: Side, gradient: Tensor, column: Tensor | None = None) -> Tensor:
        """Turn a gradient by a side's `logits` into the gradient by its `scores`, in place."""
        options = self.operands.options
        if (softcap := options.softcap(side)) is not None:
            scaled = self.scores(side, column).double() / softcap
            gradient *= scaled.cosh_().pow_(-2).nan_to_num_(0)
        temperature = options.temperature(side)
        return gradient if temperature == 1 else gradient.div_(temperature)

    def with_log_of_p(self) -> Piece:
        """The piece with p's probabilities or counts as logits, which float64 keeps exact."""
        operands = self.operands._replace(p=self._native(self.scores("p").double().log()))
        return replace(self, dtype=torch.float64, operands=operands)

    def run(
        self,
        measure: str,
        kind: Kind | None = None,
        p: Tensor | None = None,
        *,
        q: Side = "q",
        class_weight: Tensor | None = None,
        factors: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Take a measure of this shard alone, and give its outputs as float64 columns.

        Args:
            kind: Of the first argument. Smoothed labels stand for the uniform distribution.
            p: That argument, if it is not the piece's own p: a column of labels, or values.
            q: The side that stands as the second argument.
            factors: Each output's upstream gradient. With them, it writes q's gradient instead.
        """
        own, given = self.operands, self.operands.options
        options = Options(q_temperature=given.temperature(q), q_softcap=given.softcap(q))
        if p is None:
            options = options._replace(p_temperature=given.p_temperature, p_softcap=given.p_softcap)
        else:
            options = options._replace(smoothing=float(kind == "smoothed"))
            own = own._replace(p=self._native(p if kind == "values" else p[:, 0]))
        weights = None if class_weight is None else self._native(class_weight)
        operands = own._replace(options=options, q=self.operands.array(q), class_weight=weights)
        in_float64 = self.dtype is torch.float64 or kind == "values"
        # `LocalCall` has already held the class weights to the call's own rule.
        spec = Spec(measure, kind, "logits", in_float64, allows_any_class_weight=True)
        plan = plan_for(spec, backend_for(own.q))
        if factors:
            upstream = Upstream(rows=tuple(self._native(factor[:, 0]) for factor in factors))
            found = plan.gradient["q"](operands, self.outs["q"], upstream)
        else:
            found = plan.values(operands)
        return [as_tensor(output).double()[:, None] for output in found.rows]

    def _native(self, tensor: Tensor) -> AnyArray:
        return tensor if arrays.is_tensor(self.operands.q) else arrays.as_numpy(tensor)


def visit_all(
    spec: Spec,
    tensors: Operands,
    counted: Tensor,
    visit: Callable[[Piece], None],
    wanted: Collection[str] = (),
) -> dict[str, Tensor]:
    """Visit each piece, perhaps on several threads, leaving out a head's uncounted rows.

    It gives the wanted gradients, made from those that `visit` writes to each piece's `outs`.
    """
    classes = tensors.classes
    if not (classes and counted.numel()):
        return {name: torch.zeros_like(tensors.array(name)) for name in wanted}
    dtype, size = working_type(spec), _HOST_PIECE if tensors.q.is_cpu else _DEVICE_PIECE
    size *= _LARGER_FOR_ONE if tensors.p is None and spec.p != "smoothed" else 1

    def visit_rows(positions: AnyArray, operands: Operands, outs: Mapping[Side, AnyArray]) -> None:
        blocks = Blocks(operands.batch, max(size // classes, 1))
        for block in map(blocks.__getitem__, range(blocks.count)):
            some = slice(block.first_row, block.first_row + block.rows)
            own = {side: out[some] for side, out in outs.items()}
            visit(Piece(as_tensor(positions[some]), dtype, _flat(operands, block), own))

    native = for_backend(tensors, backend_for(tensors.q))
    if native.has_head():
        mask = counted[:, 0] if arrays.is_tensor(native.q) else arrays.as_numpy(counted[:, 0])
        loop = linear.Loop(native, spec.dtype, wanted, counting.of_mask(mask))
        found = loop.run(lambda block: visit_rows(block.positions, block.operands, block.outs))
    else:
        found = {side: _contiguous_like(native.array(side)) for side in SIDES if side in wanted}
        outs = {side: found[side].reshape(-1, classes) for side in SIDES if side in wanted}
        visit_rows(torch.arange(len(counted), device=counted.device), native, outs)
    return {name: as_tensor(gradient) for name, gradient in found.items()}


def _contiguous_like(array: AnyArray) -> AnyArray:
    is_tensor = arrays.is_tensor(array)
    return array.new_empty(array.shape) if is_tensor else np.empty(array.shape, array.dtype)


def _flat(operands: Operands, block: Block) -> Operands:
    """The operands of one block, with its rows along one axis."""
    return rows.changed(
        operands, (block.rows,), lambda array: array[block.selector].reshape(block.rows, -1)
    )
