"""Runs a job: its blocks go to threads, each to a kernel, and their sums are joined in order."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np

from natloss._kernels import labels, threads
from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.cpu import planning
from natloss._kernels.cpu.interface import DONE, NEEDS_SWEEP, SEGMENT_CLASSES, TOTALS
from natloss._kernels.cpu.launch import Launcher
from natloss._kernels.protocol import Array, Job, Measure, Operand, Result
from natloss._kernels.thread_count import get_num_threads

# From these sizes on, one q for all labels is worth a table of its own size.
_LOOKUP_ELEMENTS, _LOOKUP_ROWS = 2**18, 16
# Up to here NumPy counts labels in less time than it takes to launch a kernel.
_QUICK_COUNT_ROWS = 2**16


def run(job: Job) -> Result:
    rows = math.prod(job.batch)
    if job.measure == "denominator" and (count := _quick_count(job, rows)) is not None:
        return Result((), [], count)
    if rows * (job.classes or 0) >= _LOOKUP_ELEMENTS:
        job = _as_lookup(job) or job
    launcher = Launcher(job, rows)
    outputs = job.outputs
    if rows == 0:
        return Result(launcher.finish(), [0.0] * outputs, 0.0)

    blocks = Blocks(job.batch, planning.rows_per_block(job, launcher.plan))
    totals = np.zeros((blocks.count, TOTALS))
    bad_rows: list[int] = []
    is_long = launcher.plan.variant.layout == "long"
    span = planning.columns_per_launch(job, launcher.plan) if is_long else 0
    # Rows that add to one gradient take turns, which fixes the order of the additions.
    share_blocks = not planning.sums_gradient(job) and not (
        is_long and rows < 4 * (job.threads or get_num_threads())
    )
    block_threads, span_threads = (job.threads, 1) if share_blocks else (1, job.threads)

    def run_block(number: int) -> None:
        block = blocks[number]
        if is_long:
            status = _run_long_row(launcher, block, totals[number], span, span_threads)
        else:
            status = launcher.launch(block, launcher.by_row(block), totals[number])
        if status != DONE:
            bad_rows.append(block.first_row + status)

    threads.for_each(run_block, blocks.count, block_threads)
    sums = [_add_blocks(totals, output) / job.unit for output in range(outputs)]
    return Result(launcher.finish(), sums, _add_blocks(totals, -1), min(bad_rows, default=None))


def ratio(numerator: float, denominator: float, if_zero: float) -> float:
    return numerator / denominator if denominator else if_zero


def empty_like(array: Array, dtype: np.dtype[Any] | None) -> Array:
    return np.empty_like(array, dtype)


def _quick_count(job: Job, rows: int) -> int | None:
    is_weighted = job.sample_weight is not None or job.class_weight is not None
    if job.p is None or is_weighted or rows > _QUICK_COUNT_ROWS or not labels.is_plain(job.p):
        return None
    return int(np.count_nonzero(job.p.array != job.p.ignore))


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
    if status == DONE and launcher.plan.variant.matrix_type:
        threads.for_each(run_span, len(starts), thread_count)
    return status


def _as_lookup(job: Job) -> Job | None:
    """The same job from a table of each class's result, if all labels share one valid q."""
    if not (
        job.measure in ("cross_entropy", "log_likelihood", "pmf")
        and job.p is not None
        and job.q is not None
        and job.p.is_hard_labels
        and job.out is None
        and not job.z_loss
        and math.prod(job.batch) >= _LOOKUP_ROWS
        and not job.q.array.flags.c_contiguous
        and all(n == 1 or not step for n, step in zip(job.batch, job.q.array.strides, strict=False))
    ):
        return None
    q = dataclasses.replace(job.q, array=job.q.array[(0,) * len(job.batch)])
    table = np.empty(q.array.shape, job.dtype)
    measure: Measure = "softmax" if job.measure == "pmf" else "log_softmax"
    tabulating = Job(measure, None, q, (), job.classes, job.dtype, threads=job.threads, out=table)
    if run(tabulating).bad_row is not None:
        return None
    if job.measure == "cross_entropy":
        np.negative(table, out=table)
    return dataclasses.replace(job, measure="lookup", q=Operand(q.name, "values", table))
