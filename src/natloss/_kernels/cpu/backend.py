"""Runs a pass: its blocks go to threads, each to a kernel, and their sums are joined in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from natloss._kernels import labels, threads
from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.cpu import staging, unlisted
from natloss._kernels.cpu.interface import (
    DONE,
    NEEDS_SWEEP,
    SEGMENT_CLASSES,
    SMALL_ROWS,
    TEMPERATURES,
    TOTALS,
)
from natloss._kernels.cpu.launch import Launcher
from natloss._kernels.cpu.scores import type_name
from natloss._kernels.protocol import (
    HARD_LABELS,
    NO_UPSTREAM,
    Array,
    Operands,
    Pass,
    Result,
    Spec,
    Unlisted,
    Upstream,
)
from natloss._kernels.thread_count import get_num_threads

# From these sizes on, one q for all labels is worth a table of its own size.
_LOOKUP_ELEMENTS, _LOOKUP_ROWS = 2**18, 16


def plan(spec: Spec) -> Pass:
    return partial(_run, spec)


def _run(
    spec: Spec, operands: Operands, out: Array | None = None, upstream: Upstream = NO_UPSTREAM
) -> Result:
    if found := _count_labels(spec, operands) or _look_up(spec, operands):
        return found
    launcher = Launcher(spec, operands, out, upstream)
    tiling, thread_count = launcher.tiling, operands.threads
    if tiling.rows == 0:
        return Result(launcher.finish(), [0.0] * spec.outputs, 0.0)

    blocks = Blocks(operands.batch, tiling.rows_per_block())
    totals = np.zeros((blocks.count, TOTALS))
    bad_rows: list[int] = []
    is_long = tiling.variant.layout == "long"
    span = tiling.columns_per_launch() if is_long else 0
    # Rows that add to one gradient take turns, which fixes the order of the additions.
    share_blocks = not tiling.sums_gradient and not (
        is_long and tiling.rows < 4 * (thread_count or get_num_threads())
    )
    block_threads, span_threads = (thread_count, 1) if share_blocks else (1, thread_count)

    def run_block(number: int) -> None:
        block = blocks[number]
        if is_long:
            status = _run_long_row(launcher, block, totals[number], span, span_threads)
        else:
            status = launcher.launch(block, launcher.by_row(block), totals[number])
        if status != DONE:
            bad_rows.append(block.first_row + status)

    threads.for_each(run_block, blocks.count, block_threads)
    sums = [_add_blocks(totals, output) / operands.options.unit for output in range(spec.outputs)]
    return Result(launcher.finish(), sums, _add_blocks(totals, -1), min(bad_rows, default=None))


def ratio(numerator: float, denominator: float, if_zero: float) -> float:
    return numerator / denominator if denominator else if_zero


def empty_like(array: Array, dtype: np.dtype[Any] | None) -> Array:
    return np.empty_like(array, dtype)


def unlisted_kernels(
    matrices: Sequence[Array], temperature: float, thread_count: int | None
) -> Unlisted | None:
    are_plain = all(type_name(m.dtype) and staging.has_adjacent_columns(m) for m in matrices)
    return (
        unlisted.Kernels(thread_count)
        if are_plain and TEMPERATURES[0] < temperature < TEMPERATURES[1]
        else None
    )


def _add_blocks(totals: Array, slot: int) -> float:
    parts: list[float] = totals[:, slot].tolist()
    try:
        return math.fsum(parts)
    except (OverflowError, ValueError):  # it refuses to give inf, or inf - inf
        return sum(parts)


def _run_long_row(
    launcher: Launcher, row: Block, totals: Array, span: int, thread_count: int | None
) -> int:
    """Gather the segments' records for as long as the kernel asks: see `tiles.long`."""
    launch = partial(launcher.launch, row, launcher.by_row(row))
    starts = range(0, launcher.classes, span)
    records, known = np.zeros((-(-launcher.classes // SEGMENT_CLASSES), TOTALS)), np.empty(0)

    def run_span(number: int) -> None:
        own_records = records[starts[number] // SEGMENT_CLASSES :].ravel()
        launch(own_records, slice(starts[number], starts[number] + starts.step), known)

    # A span of no columns finds out whether more is needed, and at the end gives the result.
    while (status := launch(totals, slice(0, 0), known)) == NEEDS_SWEEP:
        threads.for_each(run_span, len(starts), thread_count)
        known = np.append(known, records)
    if status == DONE and launcher.tiling.variant.matrix_type:
        threads.for_each(run_span, len(starts), thread_count)
    return status


def _count_labels(spec: Spec, operands: Operands) -> Result | None:
    """A denominator that is the number of labels not ignored, if NumPy is the quicker to count."""
    if spec.q or spec.facts.outputs or spec.p != "labels" or operands.p.size > SMALL_ROWS:
        return None
    is_weighted = operands.sample_weight is not None or operands.class_weight is not None
    if is_weighted or not labels.is_plain(operands.p, operands.options):
        return None
    return Result((), [], int(np.count_nonzero(operands.p != operands.options.ignore)))


def _look_up(spec: Spec, operands: Operands) -> Result | None:
    """The result from a table of each class's value, if many labels share one valid q."""
    batch, q, rows = operands.batch, operands.q, math.prod(operands.batch)
    if not (
        spec.facts.table
        and spec.p in HARD_LABELS
        and spec.by is None
        and not operands.options.z_loss
        and rows >= _LOOKUP_ROWS
        and rows * (operands.classes or 0) >= _LOOKUP_ELEMENTS
        and not q.flags.c_contiguous
        and all(size == 1 or not step for size, step in zip(batch, q.strides, strict=False))
    ):
        return None
    measure, factor = spec.facts.table
    shared, table = q[(0,) * len(batch)], np.empty(q.shape[-1], spec.dtype)
    one_row = Operands((), operands.classes, operands.options, q=shared, threads=operands.threads)
    if _run(Spec(measure, None, spec.q, spec.in_float64), one_row, table).bad_row is not None:
        return None
    table *= factor
    return _run(spec._replace(measure="lookup", q="values"), operands._replace(q=table))
