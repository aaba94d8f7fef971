"""The one loop that serves `Linear`: a matrix product and the row kernels, a block at a time.

Uncounted rows are dropped first. A block's gradient overwrites its logits where it can.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from natloss._engine import jobs, rows
from natloss._engine.backends import algebra_for, backend_for
from natloss._engine.counting import counted_rows
from natloss._engine.heads import Layer, RowGradient
from natloss._engine.passes import run_passes
from natloss._kernels.protocol import Algebra, AnyArray, Job, Result, Side

_NOTHING = (False,) * jobs.DIFFERENTIABLE


def run(
    job: Job, wanted: Sequence[bool] = _NOTHING, *, with_values: bool = True
) -> tuple[Result, list[AnyArray | None]]:
    """The result, and the wanted gradients in the working type."""
    backend, algebra = backend_for(job), algebra_for(job)
    positions, mask, bad_row = counted_rows(job)
    if bad_row is not None:
        return Result((), [], 0.0, bad_row), []
    blocks = _cut(algebra, job, len(positions))
    total = _empty_result(algebra, job, by_row=with_values and job.reduction == "none")
    with algebra.working(job):
        sides = _Sides(algebra, job, wanted, max((b.stop - b.start for b in blocks), default=0))
        for block in blocks:
            index, part = rows.take(job, positions[block])
            outs = sides.forward(part, None if mask is None else mask[block])
            result = run_passes(backend, part, outs, with_values=with_values)
            if result.bad_row is not None:
                bad_row = rows.in_whole_job(job, positions[block], result.bad_row)
                return Result((), [], 0.0, bad_row), []
            if with_values:
                _add_result(total, result, index)
            sides.backward(index, outs)
    total.rows = tuple(output[0] for output in total.rows)
    return total, sides.gradients


class _Sides:
    """The job's heads, and any other side that wants a gradient."""

    def __init__(self, algebra: Algebra, job: Job, wanted: Sequence[bool], most_rows: int) -> None:
        self._algebra = algebra
        self._layers: dict[Side, Layer] = {}
        self._others: dict[Side, RowGradient] = {}
        for side, parts in jobs.SIDES:
            operand = job.p if side == "p" else job.q
            if operand is not None and operand.head is not None:
                self._layers[side] = Layer(algebra, operand, job.dtype, most_rows, wanted[parts])
            elif operand is not None and wanted[parts.start]:
                self._others[side] = RowGradient(algebra, operand, job.dtype)
        self._differentiated = [side for side, parts in jobs.SIDES if any(wanted[parts])]
        # Every gradient but the last needs room of its own, as the next still reads the scores.
        self._spares = {
            side: algebra.zeros((most_rows, _classes(job)), job.dtype, job.side(side).array)
            for side in self._differentiated
            if side != self._differentiated[-1] or side not in self._layers
        }

    def forward(self, block: Job, mask: AnyArray | None) -> dict[Side, AnyArray]:
        """Turn the block's heads into logits, and say where each gradient is to be written."""
        for side, layer in self._layers.items():
            operand = block.side(side)
            features = (
                operand.array if mask is None else self._algebra.zero_rows(operand.array, mask)
            )
            operand.array, operand.head = layer.forward(features), None
        outs = {side: block.side(side).array for side in self._differentiated}
        return outs | {side: spare[: block.batch[0]] for side, spare in self._spares.items()}

    def backward(self, index: rows.Index, gradients: dict[Side, AnyArray]) -> None:
        for side, gradient in gradients.items():
            if side in self._layers:
                self._layers[side].backward(index, gradient)
            else:
                self._others[side].add(index, gradient)

    @property
    def gradients(self) -> list[AnyArray | None]:
        found: list[AnyArray | None] = [None] * jobs.DIFFERENTIABLE
        for side, parts in jobs.SIDES:
            if side in self._layers:
                found[parts] = self._layers[side].gradients
            elif side in self._others:
                found[parts.start] = self._others[side].total
        return found


def _classes(job: Job) -> int:
    return job.classes or job.batch[-1]


def _cut(algebra: Algebra, job: Job, count: int) -> list[slice]:
    """Blocks of nearly equal size, so that none is too small for an efficient product."""
    width = max(side.array.shape[-1] for side in (job.p, job.q) if side and side.head)
    row_bytes = (_classes(job) + 2 * width) * job.dtype.itemsize
    blocks = -(-count // algebra.block_rows(row_bytes, job.side("q").array))
    return [slice(count * k // blocks, count * (k + 1) // blocks) for k in range(blocks)]


def _empty_result(algebra: Algebra, job: Job, *, by_row: bool) -> Result:
    """Its rows have a first axis of size 1, as an `Index` expects."""
    shape, like = (1, *job.batch), job.side("q").array
    outputs = [algebra.zeros(shape, job.dtype, like) for _ in range(job.outputs if by_row else 0)]
    if by_row and job.measure == "summarize":
        outputs.append(algebra.zeros(shape, np.dtype(np.int64), like) - 1)
    return Result(tuple(outputs), [0.0] * job.outputs, 0.0)


def _add_result(total: Result, block: Result, index: rows.Index) -> None:
    for output, part in zip(total.rows, block.rows, strict=True):
        output[index] = part
    total.sums = [a + b for a, b in zip(total.sums, block.sums, strict=True)]
    total.denominator = total.denominator + block.denominator
