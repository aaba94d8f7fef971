"""The one loop that serves `Linear`: a matrix product and the row kernels, a block at a time.

Uncounted rows are dropped first. A block's gradient overwrites its logits where it can.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from natloss._engine import jobs
from natloss._engine.backends import algebra_for, backend_for
from natloss._engine.heads import Index, Layer, RowGradient
from natloss._engine.passes import run_passes
from natloss._kernels.protocol import AnyArray, Job, Result, Shape, Side

_NOTHING = (False,) * jobs.DIFFERENTIABLE
# Labels and weights are looked through this many at a time.
_COUNTED_AT_ONCE = 2**18


def run(
    job: Job, wanted: Sequence[bool] = _NOTHING, *, with_values: bool = True
) -> tuple[Result, list[AnyArray | None]]:
    """The result, and the wanted gradients in the working type."""
    loop = _Loop(job)
    with loop.algebra.working(job):
        return loop.run(wanted, with_values=with_values)


class _Loop:
    def __init__(self, job: Job) -> None:
        self._job, self._backend, self.algebra = job, backend_for(job), algebra_for(job)
        self._like = job.side("q").array
        # An element-wise measure has an element for each class of a row.
        self._batch: Shape = job.batch if job.classes else job.batch[:-1]
        self._elements: Shape = () if job.classes else job.batch[-1:]
        self._classes = job.classes or job.batch[-1]

    def run(
        self, wanted: Sequence[bool], *, with_values: bool
    ) -> tuple[Result, list[AnyArray | None]]:
        job, algebra = self._job, self.algebra
        rows, mask, bad_row = self._counted_rows()
        if bad_row is not None:
            return Result((), [], 0.0, bad_row), []
        blocks = self._cut(len(rows))
        most_rows = max((block.stop - block.start for block in blocks), default=0)
        layers: dict[Side, Layer] = {}
        others: dict[Side, RowGradient] = {}
        for side, parts in jobs.SIDES:
            operand = job.p if side == "p" else job.q
            if operand is not None and operand.head is not None:
                layers[side] = Layer(algebra, operand, job.dtype, most_rows, wanted[parts])
            elif operand is not None and wanted[parts.start]:
                others[side] = RowGradient(algebra, operand, job.dtype)
        sides = [side for side, parts in jobs.SIDES if any(wanted[parts])]
        # Every gradient but the last needs room of its own, as the next still reads the scores.
        spares = {
            side: algebra.zeros((most_rows, self._classes), job.dtype, self._like)
            for side in sides
            if side != sides[-1] or side not in layers
        }

        total = self._empty_result(with_values=with_values)
        for block in blocks:
            index, part = self._take(rows[block])
            for side, layer in layers.items():
                operand = part.side(side)
                if mask is not None:
                    operand.array = algebra.zero_rows(operand.array, mask[block])
                operand.array, operand.head = layer.forward(operand.array), None
            outs = {
                side: spares[side][: part.batch[0]] if side in spares else part.side(side).array
                for side in sides
            }
            result = run_passes(self._backend, part, outs, with_values=with_values)
            if result.bad_row is not None:
                return Result((), [], 0.0, self._position(rows[block], result.bad_row)), []
            if with_values:
                _add_result(total, result, index)
            for side, gradient in outs.items():
                (layers[side].backward if side in layers else others[side].add)(index, gradient)

        gradients: list[AnyArray | None] = [None] * jobs.DIFFERENTIABLE
        for side, parts in jobs.SIDES:
            if side in layers:
                gradients[parts] = layers[side].gradients
            elif side in others:
                gradients[parts.start] = others[side].total
        total.rows = tuple(output[0] for output in total.rows)
        return total, gradients

    def _counted_rows(self) -> tuple[AnyArray, AnyArray | None, int | None]:
        """Their positions. Where the device cannot be waited on, all positions and a mask."""
        job, count = self._job, math.prod(self._batch)
        rows = self.algebra.positions(count, self._like)
        labels = job.p if job.p is not None and job.p.kind == "labels" else None
        class_weight = job.class_weight if job.classes and labels and not labels.smoothing else None
        ignores = labels is not None and labels.ignore is not None
        if not (
            ignores or job.upstream or job.sample_weight is not None or class_weight is not None
        ):
            return rows, None, None
        counting = replace(
            job,
            measure="counted",
            p=labels and replace(labels, smoothing=0.0),
            q=None,
            class_weight=class_weight,
            dtype=np.dtype(np.float64),
            unit=1.0,
            reduction="none",
        )
        mask = self.algebra.zeros((count,), np.dtype(bool), self._like)
        step = max(_COUNTED_AT_ONCE // math.prod(self._elements), 1)
        for start in range(0, count, step):
            some = rows[start : start + step]
            result = self._backend.run(self._take(some, counting)[1])
            if result.bad_row is not None:
                return rows, None, self._position(some, result.bad_row)
            mask[start : start + step] = (result.rows[0] != 0).reshape(len(some), -1).any(1)
        counted = self.algebra.true_positions(mask)
        return (rows, mask, None) if counted is None else (counted, None, None)

    def _cut(self, rows: int) -> list[slice]:
        """Blocks of nearly equal size, so that none is too small for an efficient product."""
        widest = max(
            side.array.shape[-1] for side in (self._job.p, self._job.q) if side and side.head
        )
        row_bytes = (self._classes + 2 * widest) * self._job.dtype.itemsize
        count = -(-rows // self.algebra.block_rows(row_bytes, self._like))
        return [slice(rows * k // count, rows * (k + 1) // count) for k in range(count)]

    def _take(self, rows: AnyArray, job: Job | None = None) -> tuple[Index, Job]:
        """These rows as a job of their own."""
        index: Index = ()
        rest = rows
        for size in reversed(self._batch):
            index, rest = (rest % size, *index), rest // size
        index = (rest, *index)
        part = jobs.with_row_arrays(job or self._job, lambda array: array[None][index])
        part.batch = (len(rows), *self._elements)
        return index, part

    def _position(self, rows: AnyArray, in_block: int) -> int:
        width = math.prod(self._elements)
        return int(rows[in_block // width]) * width + in_block % width

    def _empty_result(self, *, with_values: bool) -> Result:
        """Its rows have a first axis of size 1, as an `Index` expects."""
        job, by_row = self._job, []
        if with_values and job.reduction == "none":
            shape = (1, *job.batch)
            by_row = [self.algebra.zeros(shape, job.dtype, self._like) for _ in range(job.outputs)]
            if job.measure == "summarize":
                by_row.append(self.algebra.zeros(shape, np.dtype(np.int64), self._like) - 1)
        return Result(tuple(by_row), [0.0] * job.outputs, 0.0)


def _add_result(total: Result, block: Result, index: Index) -> None:
    for output, rows in zip(total.rows, block.rows, strict=True):
        output[index] = rows
    total.sums = [a + b for a, b in zip(total.sums, block.sums, strict=True)]
    total.denominator = total.denominator + block.denominator
