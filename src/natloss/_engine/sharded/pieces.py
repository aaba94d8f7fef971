"""A rank's shard of the logits, some rows at a time. Those of a head come from the block loop."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, where

from natloss._engine import counting, linear, rows
from natloss._engine.plans import backend_for, plan_for
from natloss._engine.tensors.conversion import as_tensor, for_backend
from natloss._kernels import arrays
from natloss._kernels.blocks import Blocks
from natloss._kernels.measures import Side
from natloss._kernels.protocol import SIDES, AnyArray, Kind, Operands, Options, Spec, Upstream

# In elements. They bound the float64 temporaries that a comparison of two distributions makes.
_HOST_PIECE, _DEVICE_PIECE = 2**18, 2**24
# Where the kernels do all the work there are none, and larger pieces spare time in Python.
_LARGER_FOR_ONE = 16


@dataclass
class Piece:
    """Some rows of a shard's logits, along one axis, in the sort of array that kernels take."""

    #: In the flattened batch.
    rows: Tensor
    #: The kind of p, if it has scores, and whether the working type is float64.
    p_kind: Kind | None
    in_float64: bool
    operands: Operands
    outs: Mapping[Side, AnyArray]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.in_float64 else torch.float32

    def given(self, side: Side) -> Tensor:
        return as_tensor(self.operands.array(side))

    def out(self, side: Side) -> Tensor:
        return as_tensor(self.outs[side])

    def logits(self, side: Side, given: Tensor | None = None) -> Tensor:
        """The side's scores, or some of them, after cap and temperature, as a kernel reads them."""
        options, given = self.operands.options, self.given(side) if given is None else given
        softcap, temperature = options.softcap(side), options.temperature(side)
        if not options.transforms(side):
            return given.to(self.dtype)
        logits = given = given.double()
        if softcap is not None:
            logits = (given / softcap).tanh_().mul_(softcap)
        cooled = (logits / temperature).clamp_(min=torch.finfo(self.dtype).min)
        return where(given.isfinite(), cooled, given).to(self.dtype)

    def by_scores(self, side: Side, gradient: Tensor, given: Tensor | None = None) -> Tensor:
        """Take a gradient back through cap and temperature, in place."""
        softcap, temperature = (
            self.operands.options.softcap(side),
            self.operands.options.temperature(side),
        )
        if softcap is not None:
            given = self.given(side) if given is None else given
            gradient *= (given.double() / softcap).cosh_().pow_(-2).nan_to_num_(0)
        return gradient if temperature == 1 else gradient.div_(temperature)

    def with_logits_for_masses(self) -> Piece:
        """A p of probabilities or counts is read as its logarithms, which float64 keeps exact."""
        if self.p_kind in (None, "logits"):
            return self
        operands = self.operands._replace(p=self.native(self.given("p").double().log()))
        return replace(self, p_kind="logits", in_float64=True, operands=operands)

    def native(self, tensor: Tensor) -> AnyArray:
        return tensor if arrays.is_tensor(self.operands.q) else arrays.as_numpy(tensor)

    def run(
        self,
        measure: str,
        p: Kind | None = None,
        first: Tensor | None = None,
        *,
        q: Side = "q",
        class_weight: Tensor | None = None,
        factors: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """A measure of this shard alone, as float64 columns.

        Args:
            p: The kind of the first argument. Smoothed labels stand for the uniform distribution.
            first: That argument, if it is not the piece's own p: a column of labels, or values.
            q: The side that stands as the second argument.
            factors: Each output's upstream gradient. With them, it writes q's gradient instead.
        """
        own, given = self.operands, self.operands.options
        options = Options(q_temperature=given.temperature(q), q_softcap=given.softcap(q))
        array = None
        if first is not None:
            array = self.native(first if p == "values" else first[:, 0])
            options = options._replace(smoothing=float(p == "smoothed"))
        elif p is not None:
            array = own.p
            options = options._replace(p_temperature=given.p_temperature, p_softcap=given.p_softcap)
        weights = None if class_weight is None else self.native(class_weight)
        operands = own._replace(options=options, p=array, q=own.array(q), class_weight=weights)
        plan = plan_for(
            Spec(measure, p, "logits", self.in_float64 or p == "values"), backend_for(own.q)
        )
        if factors:
            upstream = Upstream(rows=tuple(self.native(factor[:, 0]) for factor in factors))
            found = plan.gradient["q"](operands, self.outs["q"], upstream)
        else:
            found = plan.values(operands)
        return [as_tensor(output).double()[:, None] for output in found.rows]


def visit_all(
    spec: Spec,
    tensors: Operands,
    counted: Tensor,
    visit: Callable[[Piece], None],
    wanted: Collection[str] = (),
) -> dict[str, Tensor]:
    """The wanted gradients, from those by the logits that `visit` writes to each piece's outs.

    `visit` may be called from several threads. A head's rows that are not counted are left out.
    """
    classes = tensors.classes
    if not (classes and counted.numel()):
        return {name: torch.zeros_like(tensors.array(name)) for name in wanted}
    operands, p_kind = (
        for_backend(tensors, backend_for(tensors.q)),
        None if tensors.p is None else spec.p,
    )
    size = _HOST_PIECE if tensors.q.is_cpu else _DEVICE_PIECE
    most_rows = max(size * (1 if p_kind or spec.p == "smoothed" else _LARGER_FOR_ONE) // classes, 1)

    def visit_block(positions: Tensor, block: Operands, outs: Mapping[Side, AnyArray]) -> None:
        for some, part in _cut(block, most_rows):
            own_outs = {side: out[some] for side, out in outs.items()}
            visit(Piece(positions[some], p_kind, spec.in_float64, part, own_outs))

    if operands.has_head():
        mask = counted[:, 0] if arrays.is_tensor(operands.q) else arrays.as_numpy(counted[:, 0])
        loop = linear.Loop(operands, spec.dtype, wanted, counting.of_mask(mask))
        found = loop.run(
            lambda block: visit_block(as_tensor(block.positions), block.operands, block.outs)
        )
    else:
        found = {side: _contiguous_like(operands.array(side)) for side in SIDES if side in wanted}
        outs = {side: found[side].reshape(-1, classes) for side in SIDES if side in wanted}
        visit_block(torch.arange(len(counted), device=counted.device), operands, outs)
    return {name: as_tensor(gradient) for name, gradient in found.items()}


def _contiguous_like(array: AnyArray) -> AnyArray:
    return (
        array.new_empty(array.shape)
        if arrays.is_tensor(array)
        else np.empty(array.shape, array.dtype)
    )


def _cut(operands: Operands, most_rows: int) -> Iterator[tuple[slice, Operands]]:
    """Each run of rows in the flattened batch, and its operands."""
    blocks = Blocks(operands.batch, most_rows)
    for block in map(blocks.__getitem__, range(blocks.count)):

        def flat(array: AnyArray, selector: Any = block.selector) -> AnyArray:
            return array[selector].reshape(-1, operands.classes)

        some = slice(block.first_row, block.first_row + block.rows)
        yield some, rows.changed(operands, (block.rows,), flat)
