"""A rank's shard of the logits, some rows at a time. Those of a head come from the block loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, where

from natloss import _arrays
from natloss._engine import jobs, linear
from natloss._engine.backends import algebra_for, backend_for
from natloss._engine.counting import Counted
from natloss._engine.tensors import execution
from natloss._engine.tensors.call import Call, Tensors, first_of
from natloss._engine.tensors.execution import Gradients
from natloss._kernels.blocks import Blocks
from natloss._kernels.portable import devices
from natloss._kernels.protocol import AnyArray, Job, Measure, Operand, Side

# In elements. They bound the float64 temporaries that a comparison of two distributions makes.
_HOST_PIECE, _DEVICE_PIECE = 2**18, 2**24
# Where the kernels do all the work there are none, and larger pieces spare time in Python.
_LARGER_FOR_ONE = 16


@dataclass
class Piece:
    """Its job has one batch axis and no head, and holds the sort of array that its kernels take."""

    #: In the flattened batch.
    rows: Tensor
    job: Job
    outs: Mapping[Side, AnyArray]

    @property
    def dtype(self) -> torch.dtype:
        return devices.as_torch_type(self.job.dtype)

    def given(self, side: Side) -> Tensor:
        return execution.as_tensor(self.job.side(side).array)

    def out(self, side: Side) -> Tensor:
        return execution.as_tensor(self.outs[side])

    def logits(self, side: Side, given: Tensor | None = None) -> Tensor:
        """The side's scores, or some of them, after cap and temperature, as a kernel reads them."""
        operand, given = self.job.side(side), self.given(side) if given is None else given
        if operand.softcap is None and operand.temperature == 1:
            return given.to(self.dtype)
        logits = given = given.double()
        if operand.softcap is not None:
            logits = (given / operand.softcap).tanh_().mul_(operand.softcap)
        cooled = (logits / operand.temperature).clamp_(min=torch.finfo(self.dtype).min)
        return where(given.isfinite(), cooled, given).to(self.dtype)

    def by_scores(self, side: Side, gradient: Tensor, given: Tensor | None = None) -> Tensor:
        """Take a gradient back through cap and temperature, in place."""
        operand = self.job.side(side)
        if operand.softcap is not None:
            given = self.given(side) if given is None else given
            gradient *= (given.double() / operand.softcap).cosh_().pow_(-2).nan_to_num_(0)
        return gradient if operand.temperature == 1 else gradient.div_(operand.temperature)

    def with_logits_for_masses(self) -> Piece:
        """A p of probabilities or counts is read as its logarithms, which float64 keeps exact."""
        p = self.job.p
        if p is None or p.kind == "logits":
            return self
        logs = Operand(p.name, "logits", self.native(self.given("p").double().log()))
        return replace(self, job=replace(self.job, p=logs, dtype=np.dtype(np.float64)))

    def native(self, tensor: Tensor) -> AnyArray:
        is_numpy = not _arrays.is_tensor(self.job.side("q").array)
        return _arrays.as_numpy(tensor) if is_numpy else tensor

    def labels(self, column: Tensor, smoothing: float = 0.0) -> Operand:
        return Operand("y", "labels", self.native(column[:, 0]), smoothing=smoothing)

    def run(self, measure: Measure, p: Operand | None, q: Side, **options: Any) -> list[Tensor]:
        """A kernel's results for this shard alone, as float64 columns."""
        job = replace(self.job, measure=measure, p=p, q=self.job.side(q), **options)
        found = backend_for(job).run(job).rows
        return [execution.as_tensor(output).double()[:, None] for output in found]


def visit_all(
    call: Call,
    tensors: Tensors,
    counted: Tensor,
    visit: Callable[[Piece], None],
    wanted: Sequence[bool] = linear.NOTHING,
) -> Gradients:
    """The wanted gradients, from those by the logits that `visit` writes to each piece's outs.

    `visit` may be called from several threads. A head's rows that are not counted are left out.
    """
    if not (call.classes and counted.numel()):
        return [
            torch.zeros_like(tensor) if wants and tensor is not None else None
            for tensor, wants in zip(tensors, wanted, strict=False)
        ]
    job = execution.job_for(call, tensors)
    size = _HOST_PIECE if first_of(tensors).is_cpu else _DEVICE_PIECE
    most_rows = max(size * (1 if job.p or call.smoothing else _LARGER_FOR_ONE) // call.classes, 1)

    def visit_block(positions: AnyArray, block: Job, outs: Mapping[Side, AnyArray]) -> None:
        for piece in _cut(execution.as_tensor(positions), block, outs, most_rows):
            visit(piece)

    if jobs.has_head(job):
        loop = linear.Loop(job, wanted, _counted(job, counted[:, 0]), visit=visit_block)
        return execution.as_tensors(loop.run()[1])
    found: list[AnyArray | None] = [None] * jobs.DIFFERENTIABLE
    outs = {}
    for side, parts in jobs.SIDES:
        if wanted[parts.start]:
            array = job.side(side).array
            is_tensor = _arrays.is_tensor(array)
            out = array.new_empty(array.shape) if is_tensor else np.empty(array.shape, array.dtype)
            found[parts.start], outs[side] = out, out.reshape(-1, call.classes)
    visit_block(torch.arange(len(counted), device=counted.device), job, outs)
    return execution.as_tensors(found)


def _cut(
    positions: Tensor, job: Job, outs: Mapping[Side, AnyArray], most_rows: int
) -> Iterator[Piece]:
    blocks = Blocks(job.batch, most_rows)
    for block in map(blocks.__getitem__, range(blocks.count)):
        some = slice(block.first_row, block.first_row + block.rows)

        def flat(array: AnyArray, selector: Any = block.selector) -> AnyArray:
            return array[selector].reshape(-1, job.classes)

        part = replace(jobs.with_row_arrays(job, flat), batch=(block.rows,))
        yield Piece(positions[some], part, {side: out[some] for side, out in outs.items()})


def _counted(job: Job, is_counted: Tensor) -> Counted:
    algebra, like = algebra_for(job), job.side("q").array
    mask = is_counted if _arrays.is_tensor(like) else _arrays.as_numpy(is_counted)
    positions = algebra.true_positions(mask)
    if positions is None:
        return Counted(algebra.positions(math.prod(job.batch), like), mask)
    return Counted(positions)
