"""The one loop that serves `Linear`: a matrix product and the row kernels, a block at a time.

Uncounted rows are dropped first. A block's gradient overwrites its logits where it can.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from natloss._engine import jobs, rows
from natloss._engine.backends import algebra_for, backend_for, uses_triton
from natloss._engine.counting import Counted, counted_rows
from natloss._engine.heads import Layer, RowGradient
from natloss._engine.passes import run_passes
from natloss._kernels.protocol import Algebra, AnyArray, Job, Operand, Result, Schedule, Side

#: Takes a block's positions in the flattened batch, the block with logits in place of its heads,
#: and where to write each wanted gradient by those logits.
Visit = Callable[[AnyArray, Job, dict[Side, AnyArray]], None]

NOTHING = (False,) * jobs.DIFFERENTIABLE


def run(
    job: Job, wanted: Sequence[bool] = NOTHING, *, with_values: bool = True
) -> tuple[Result, list[AnyArray | None]]:
    """The result, and the wanted gradients in the working type."""
    counted = counted_rows(job)
    if counted.bad_row is not None:
        return Result((), [], 0.0, counted.bad_row), []
    return Loop(job, wanted, counted, with_values=with_values).run()


class Loop:
    """Each worker takes a fixed run of blocks, so the order of all additions is fixed too.

    A caller who knows that all features are finite may give every row as `counted`. One who
    takes several measures from one product gives `visit`, which replaces the job's own kernel and
    may be called from several threads. Two heads may then differ in their number of classes.
    """

    def __init__(
        self,
        job: Job,
        wanted: Sequence[bool],
        counted: Counted,
        *,
        with_values: bool = True,
        visit: Visit | None = None,
    ) -> None:
        self._job, self._with_values, self._visit = job, with_values and visit is None, visit
        self._positions, self._mask, count = counted.positions, counted.mask, len(counted.positions)
        self._algebra = algebra = algebra_for(job)
        self._by_row = by_row = {
            side: RowGradient(algebra, job.side(side), job.dtype)
            for side, parts in jobs.SIDES
            if wanted[parts.start]
        }
        is_shared = any(job.side(side).given_batch is not None for side in by_row)
        self._in_ranges = not is_shared and rows.split_batch(job)[0] == (count,)
        self._plan = _fitted(algebra.schedule(job, count, in_order=is_shared), job, wanted)
        self._blocks = _cut(count, self._plan)
        most_rows = max((b.stop - b.start for run in self._blocks for b in run), default=0)
        self._sides = [_Sides(algebra, job, wanted, most_rows, by_row) for _ in self._blocks]
        self._has_run = self._has_failed = False

    def run(self) -> tuple[Result, list[AnyArray | None]]:
        """Weights and biases may be changed in place between runs, which reuse their gradients."""
        job = self._job
        assert not (self._has_run and self._by_row)
        empty = _empty_result(self._algebra, job, self._with_values and job.reduction == "none")
        self._results = [empty, *(replace(empty) for _ in self._blocks[1:])]
        self._algebra.run_workers(job, self._plan, self._work)
        self._has_run = True
        for result in self._results:
            if result.bad_row is not None:
                return Result((), [], 0.0, result.bad_row), []
        total, gradients = self._results[0], self._sides[0].gradients
        for result, sides in zip(self._results[1:], self._sides[1:], strict=True):
            _add_sums(total, result)
            sides.add_to(gradients)
        total.rows = tuple(output[0] for output in total.rows)
        for side, parts in jobs.SIDES:
            gradients[parts.start] = self._by_row[side].total if side in self._by_row else None
        return total, gradients

    def _work(self, worker: int) -> None:
        sides, total = self._sides[worker], self._results[worker]
        try:
            if self._has_run:
                sides.clear_gradients()
            for block in self._blocks[worker]:
                if total.bad_row is None and not self._has_failed:
                    self._run_block(block, sides, total)
            sides.finish()
        except BaseException:
            self._has_failed = True  # or Ctrl-C would wait for the other workers' whole runs
            raise

    def _run_block(self, block: slice, sides: _Sides, total: Result) -> None:
        job, positions = self._job, self._positions[block]
        index, part = rows.take_range(job, block) if self._in_ranges else rows.take(job, positions)
        part.threads = self._plan.threads_each
        outs = sides.forward(part, None if self._mask is None else self._mask[block])
        if self._visit is not None:
            self._visit(positions, part, outs)
            sides.backward(index, outs)
            return
        result = run_passes(backend_for(part), part, outs, with_values=self._with_values)
        if result.bad_row is not None:
            total.bad_row = rows.in_whole_job(job, positions, result.bad_row)
            return
        if self._with_values:
            for output, values in zip(total.rows, result.rows, strict=True):
                output[index] = values
            _add_sums(total, result)
        sides.backward(index, outs)


class _Sides:
    """One worker's view of the job's heads, and of any other side that wants a gradient."""

    def __init__(
        self,
        algebra: Algebra,
        job: Job,
        wanted: Sequence[bool],
        most_rows: int,
        by_row: dict[Side, RowGradient],
    ) -> None:
        self._algebra, self._by_row = algebra, by_row
        self._layers: dict[Side, Layer] = {}
        for side, parts in jobs.SIDES:
            operand = job.p if side == "p" else job.q
            if operand is not None and operand.head is not None:
                self._layers[side] = _layer_type(operand, job)(
                    algebra, job, operand, most_rows, by_row.get(side), wanted[parts][1:]
                )
        self._differentiated = [side for side, parts in jobs.SIDES if any(wanted[parts])]
        self._outs: dict[Side, AnyArray] = {}
        for side in self._differentiated:
            if side in self._layers:
                # Every gradient but the last needs its own room, as the next reads the scores.
                self._layers[side].reserve_gradient(may_overwrite=side == self._differentiated[-1])
            else:
                shape = (most_rows, job.logits_per_row)
                self._outs[side] = algebra.zeros(shape, job.dtype, job.side(side).array)

    def forward(self, block: Job, mask: AnyArray | None) -> dict[Side, AnyArray]:
        """Turn the block's heads into logits, and say where each gradient is to be written."""
        for side, layer in self._layers.items():
            operand = block.side(side)
            features = (
                operand.array if mask is None else self._algebra.zero_rows(operand.array, mask)
            )
            operand.array, operand.head = layer.forward(features), None
        return {
            side: self._layers[side].room_for_gradient(block.batch[0])
            if side in self._layers
            else self._outs[side][: block.batch[0]]
            for side in self._differentiated
        }

    def backward(self, index: rows.Index, gradients: dict[Side, AnyArray]) -> None:
        for side, gradient in gradients.items():
            if side in self._layers:
                self._layers[side].backward(index, gradient)
            else:
                self._by_row[side].add(index, gradient)

    def finish(self) -> None:
        for layer in self._layers.values():
            layer.finish()

    @property
    def gradients(self) -> list[AnyArray | None]:
        """The gradients by weights and biases, in the order of `jobs.arrays_of`."""
        found: list[AnyArray | None] = [None] * jobs.DIFFERENTIABLE
        for side, parts in jobs.SIDES:
            if side in self._layers:
                found[parts] = [None, *self._layers[side].gradients]
        return found

    def clear_gradients(self) -> None:
        for gradient in self.gradients:
            if gradient is not None:
                gradient[...] = 0

    def add_to(self, totals: list[AnyArray | None]) -> None:
        with np.errstate(all="ignore"):
            for place, gradient in enumerate(self.gradients):
                if gradient is not None:
                    totals[place] += gradient


def _layer_type(operand: Operand, job: Job) -> type[Layer]:
    if job.dtype.itemsize == 4 and uses_triton(operand.array):
        from natloss._engine import half_heads  # noqa: PLC0415 - it imports torch

        return half_heads.layer_type(operand)
    return Layer


def _fitted(plan: Schedule, job: Job, wanted: Sequence[bool]) -> Schedule:
    """The schedule, with blocks no larger than each head that has a gradient asks for."""
    most_rows = plan.most_rows
    for side, parts in jobs.SIDES:
        if any(wanted[parts]) and (head := job.side(side).head) is not None:
            asked = _layer_type(job.side(side), job).block_rows(head, plan.most_rows)
            most_rows = min(most_rows, asked)
    return plan._replace(most_rows=most_rows)


def _cut(count: int, plan: Schedule) -> list[list[slice]]:
    """Each worker's blocks: of nearly equal size, so that none is too small for a fast product."""
    each = math.ceil(count / (plan.most_rows * plan.workers))
    edges = [count * k // max(each * plan.workers, 1) for k in range(each * plan.workers + 1)]
    runs = [edges[worker * each : (worker + 1) * each + 1] for worker in range(plan.workers)]
    return [[slice(a, b) for a, b in pairwise(run) if a < b] for run in runs]


def _empty_result(algebra: Algebra, job: Job, by_row: bool) -> Result:
    """A result of zeros. Its rows have a first axis of size 1, as an `Index` expects."""
    shape, like = (1, *job.batch), job.side("q").array
    outputs = [algebra.zeros(shape, job.dtype, like) for _ in range(job.outputs if by_row else 0)]
    if by_row and job.measure == "summarize":
        outputs.append(algebra.zeros(shape, np.dtype(np.int64), like) - 1)
    return Result(tuple(outputs), [0.0] * job.outputs, 0.0)


def _add_sums(total: Result, block: Result) -> None:
    total.sums = [a + b for a, b in zip(total.sums, block.sums, strict=True)]
    total.denominator = total.denominator + block.denominator
