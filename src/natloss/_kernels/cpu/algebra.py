"""Matrix products and their company, for NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from natloss._kernels import threads
from natloss._kernels.cpu import blas, staging
from natloss._kernels.cpu.scores import type_name
from natloss._kernels.protocol import Array, Job, Shape

# BLAS repacks the weight for every block, which takes hundreds of rows to pay back.
_BLOCK_BYTES, _FEWEST_ROWS, _MOST_ROWS = 104 * 2**20, 128, 8192
# OpenBLAS keeps a packed copy of part of the left factor, which grows with that factor's rows.
_MULTIPLIED_AT_ONCE = 8192
_ROUNDED_AT_ONCE = 2**18


def block_rows(row_bytes: int, like: Array) -> int:
    return min(max(_BLOCK_BYTES // row_bytes, _FEWEST_ROWS), _MOST_ROWS)


@contextmanager
def working(job: Job) -> Iterator[None]:
    with blas.limited_to(job.threads or threads.chosen_count()), np.errstate(all="ignore"):
        yield


def zeros(shape: Shape, dtype: np.dtype[Any], like: Array) -> Array:
    return np.zeros(shape, dtype)


def can_multiply(matrix: Array, dtype: np.dtype[Any]) -> bool:
    return matrix.dtype == dtype and blas.can_read(matrix)


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.ndim == 2 and array.itemsize == 2 and type_name(array.dtype):
        # NumPy would widen half precision one element at a time.
        return staging.widened(array, dtype)
    return np.require(array, dtype, ["C", "A"])


def multiply(a: Array, b: Array, out: Array, *, add: bool) -> None:
    for start in range(0, len(a), _MULTIPLIED_AT_ONCE):
        rows = slice(start, start + _MULTIPLIED_AT_ONCE)
        blas.multiply(a[rows], b, out[rows], add=add)


def round_as_product(logits: Array, features: Array, weight: Array) -> None:
    if features.dtype == weight.dtype and weight.dtype.name in ("float16", "bfloat16"):
        step = max(_ROUNDED_AT_ONCE // logits.shape[1], 1)
        for start in range(0, len(logits), step):
            logits[start : start + step] = logits[start : start + step].astype(weight.dtype)


def positions(count: int, like: Array) -> Array:
    return np.arange(count)


def true_positions(mask: Array) -> Array:
    return np.flatnonzero(mask)


def zero_rows(block: Array, keep: Array) -> Array:
    return np.where(keep[:, np.newaxis], block, 0)


def add_rows(out: Array, index: tuple[Array, ...], rows: Array) -> None:
    np.add.at(out, index, rows)


def column_sums(block: Array) -> Array:
    sums = np.empty((1, block.shape[1]), block.dtype)
    multiply(np.ones((1, len(block)), block.dtype), block, sums, add=False)
    return sums.ravel()
