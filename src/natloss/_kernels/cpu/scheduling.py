"""Decides how a head's rows are cut into blocks, and whose threads share the work.

A small weight is best served by our own threads: each takes blocks that stay in its cache from the
first product to the last. A large one gets large blocks, one at a time, and BLAS's threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from natloss._kernels import blas_threads, threads
from natloss._kernels.cpu.sparse import SparseRows
from natloss._kernels.protocol import SIDES, Array, Operands, Product, Schedule
from natloss._kernels.thread_count import get_num_threads

# BLAS repacks the weight for every block, which takes hundreds of rows to pay back.
_LARGE_BLOCK_BYTES, _FEWEST_ROWS, _MOST_ROWS = 104 * 2**20, 128, 8192
# Blocks smaller still would spend their time in Python, where the workers take turns.
_SMALL_BLOCK_BYTES, _SMALL_BLOCK_ROWS = 2**24, 512
# Each worker sums a weight's gradient of its own. This bounds them all, for dense features.
_WORKERS_BYTES = 2**24
# Less work than this, in multiply-adds, is done before another thread has woken up.
_SMALLEST_SHARE = 2**24
# Reading a feature, or the row kernel's work on a logit, takes as long as about so many.
_FEATURE_COST, _LOGIT_COST = 8, 64
# Reading the weight takes as long as multiplying it by so many rows.
_WEIGHT_COST = 32

#: Whether the block in hand is to be multiplied on this thread alone.
is_serial = ContextVar("is_serial", default=False)
#: What multiplies it, where the call has a better way than BLAS.
product: ContextVar[Product | None] = ContextVar("product", default=None)


def schedule(operands: Operands, dtype: np.dtype[Any], rows: int, *, in_order: bool) -> Schedule:
    features = [operands.array(side) for side in SIDES if operands.head(side)]
    classes, width = operands.logits_per_row, max(map(_stored_width, features))
    row_bytes = (classes + 2 * width) * dtype.itemsize
    weight_size = classes * sum(matrix.shape[-1] for matrix in features)
    work = max(rows, _WEIGHT_COST) * ((classes + _FEATURE_COST) * width + _LOGIT_COST * classes)
    count = 1 if work < 2 * _SMALLEST_SHARE else operands.threads or get_num_threads()
    shares = max(min(work // _SMALLEST_SHARE, count), 1)

    if any(isinstance(matrix, SparseRows) for matrix in features):
        # A worker must do more than zero its gradient and add that to the others'.
        shares = max(min(shares, rows, work // (_FEATURE_COST * weight_size + 1)), 1)
    elif shares > 1 and (
        in_order
        or rows < shares * _FEWEST_ROWS
        or shares * weight_size * dtype.itemsize > _WORKERS_BYTES
    ):
        block_rows = min(max(_LARGE_BLOCK_BYTES // row_bytes, _FEWEST_ROWS), _MOST_ROWS)
        return Schedule(block_rows, 1, count)
    most = max(_LARGE_BLOCK_BYTES // (shares * row_bytes), _FEWEST_ROWS)
    return Schedule(min(max(_SMALL_BLOCK_BYTES // row_bytes, _SMALL_BLOCK_ROWS), most), shares, 1)


def run_workers(operands: Operands, schedule: Schedule, work: Callable[[int], None]) -> None:
    def quietly(worker: int) -> None:
        is_serial.set(schedule.threads_each == 1)
        product.set(None if schedule.threads_each == 1 else operands.product)
        with np.errstate(all="ignore"):
            work(worker)

    with blas_threads.limited_to(schedule.threads_each):
        threads.for_each(
            lambda k: copy_context().run(quietly, k), schedule.workers, schedule.workers
        )


def _stored_width(features: Array | SparseRows) -> int:
    """How many features a row holds, on average."""
    if isinstance(features, SparseRows):
        return math.ceil(features.size / max(len(features), 1))
    return int(features.shape[-1])
