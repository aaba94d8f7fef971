"""Matrix products and the reductions that `Linear` needs, for NumPy arrays."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np

from natloss._kernels import forks
from natloss._kernels.cpu import blas, narrow_product, scheduling, sparse, staging
from natloss._kernels.cpu.scores import type_name
from natloss._kernels.cpu.sparse import SparseRows
from natloss._kernels.protocol import Array, Shape

# OpenBLAS keeps a packed copy of part of the left factor, which grows with that factor's rows.
_MULTIPLIED_AT_ONCE = 8192
_ROUNDED_AT_ONCE = 2**18

schedule, run_workers = scheduling.schedule, scheduling.run_workers


def zeros(shape: Shape, dtype: np.dtype[Any], like: Array) -> Array:
    return np.zeros(shape, dtype)


def zeros_like(matrix: Array, dtype: np.dtype[Any]) -> Array:
    return np.zeros(matrix.shape, dtype, "F" if matrix.flags.f_contiguous else "C")


def can_multiply(matrix: Array | SparseRows, dtype: np.dtype[Any]) -> bool:
    return matrix.dtype == dtype and (isinstance(matrix, SparseRows) or blas.can_read(matrix))


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.ndim == 2 and array.itemsize == 2 and type_name(array.dtype):
        # NumPy would widen half precision one element at a time.
        return staging.widened(array, dtype)
    return np.require(array, dtype, ["C", "A"])


def multiply(a: Any, b: Any, out: Array, *, add: bool) -> None:
    """One factor may be `SparseRows`. If that is b, `out` must be column-major."""
    if isinstance(a, SparseRows):
        sparse.add_product(a, b, out if add else _cleared(out))
    elif isinstance(b, SparseRows):
        sparse.add_transposed_product(b, a.T, (out if add else _cleared(out)).T)
    elif not staging.has_adjacent_columns(out):
        _multiply_dense(b.T, a.T, out.T, add)
    else:
        _multiply_dense(a, b, out, add)


def _multiply_dense(a: Array, b: Array, out: Array, add: bool) -> None:
    if scheduling.is_serial.get() and narrow_product.suits(out):
        narrow_product.add_product(a, b, out if add else _cleared(out))
        return
    if (product := scheduling.product.get()) is not None:
        product(a, b, out, add=add)
        return
    for start in range(0, len(a), _MULTIPLIED_AT_ONCE):
        rows = slice(start, start + _MULTIPLIED_AT_ONCE)
        # OpenBLAS stops its threads before a fork, and would hang the parent if they were at work.
        with nullcontext() if scheduling.is_serial.get() else forks.held_off():
            blas.multiply(a[rows], b, out[rows], add=add)


def _cleared(out: Array) -> Array:
    out[...] = 0
    return out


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
