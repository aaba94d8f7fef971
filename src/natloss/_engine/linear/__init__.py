"""Measures a call that has a `Linear`: the row kernels, on each block of the loop's logits."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

import numpy as np

from natloss._engine import counting, rows
from natloss._engine.linear.loop import Block, Loop
from natloss._engine.plans import Plan, algebra_for
from natloss._kernels.protocol import AnyArray, Operands, Result, Scalar, Upstream

__all__ = ["Block", "Loop", "measure", "run"]


def run(
    plan: Plan,
    given: Operands,
    wanted: Collection[str],
    upstream: Upstream,
    with_values: bool,
    in_halves: bool = False,
) -> tuple[Result, dict[str, AnyArray]]:
    """The result, and the wanted gradients in the working type. Uncounted rows are dropped."""
    operands = rows.broadcast(plan.spec, given)
    counted = counting.counted_rows(plan, operands, upstream.rows)
    if counted.bad_row is not None:
        return Result((), [], 0.0, counted.bad_row), {}
    loop = Loop(operands, plan.spec.dtype, wanted, counted, given, in_halves=in_halves)
    return measure(plan, loop, upstream, with_values)


def measure(
    plan: Plan, loop: Loop, upstream: Upstream, with_values: bool = True
) -> tuple[Result, dict[str, AnyArray]]:
    """Run a loop once, with the plan's passes on each block."""
    operands, spec = loop.operands, plan.spec
    by_row = _zero_rows(plan, operands) if with_values and spec.reduction == "none" else []
    # Each worker's sums and then its denominator, so that the order of additions is fixed.
    totals = [[0.0] * (spec.outputs + 1) for _ in range(loop.workers)]
    bad_rows = []

    def visit(block: Block) -> bool:
        factors = tuple(part[None][block.place] for part in upstream.rows)
        result = plan.run(block.operands, block.outs, upstream._replace(rows=factors), with_values)
        if result.bad_row is not None:
            bad_rows.append(rows.in_whole_batch(operands, block.positions, result.bad_row))
            return False
        if with_values:
            for output, values in zip(by_row, result.rows, strict=True):
                output[block.place] = values
            totals[block.worker] = _added(totals[block.worker], [*result.sums, result.denominator])
        return True

    gradients = loop.run(visit)
    if bad_rows:
        return Result((), [], 0.0, min(bad_rows)), {}
    *sums, denominator = reduce(_added, totals)
    return Result(tuple(output[0] for output in by_row), sums, denominator), gradients


def _zero_rows(plan: Plan, operands: Operands) -> list[AnyArray]:
    """The results of uncounted rows, with a first axis of size 1, as an `Index` expects."""
    algebra, shape, like = algebra_for(operands.q), (1, *operands.batch), operands.q
    outputs = [algebra.zeros(shape, plan.spec.dtype, like) for _ in range(plan.facts.outputs)]
    if plan.facts.gives_top_class:
        outputs.append(algebra.zeros(shape, np.dtype(np.int64), like) - 1)
    return outputs


def _added(totals: list[Scalar], more: list[Scalar]) -> list[Scalar]:
    return [a + b for a, b in zip(totals, more, strict=True)]
