"""SciPy's BLAS, called directly: NumPy cannot add a product to its output, and SciPy's Python
wrappers copy a matrix whose rows have gaps.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas

from natloss._kernels.protocol import Array

_LARGEST_SIZE = 2**31 - 1


def can_read(matrix: Array) -> bool:
    return _row_step(matrix) is not None or _row_step(matrix.T) is not None


def multiply(a: Array, b: Array, out: Array, *, add: bool) -> None:
    """Set `out` to a @ b, or add that to it. All have one type, and `out` adjacent columns."""
    rows, inner = a.shape
    if out.size == 0:
        return
    if inner == 0:
        out[...] = out if add else 0
        return
    real = ctypes.c_float if out.itemsize == 4 else ctypes.c_double
    # The general routine would first copy the whole matrix, which doubles the time.
    if 1 in out.shape:
        if not add:
            out[...] = 0  # some builds would multiply an old NaN by 0
        matrices = (a, b, out) if out.shape[1] == 1 else (b.T, a.T, out.T)
        _add_vector_product(*matrices, ctypes.byref(real(1)))
        return
    # BLAS counts down the columns, so to it this is out.T = b.T @ a.T.
    (b_order, b_step), (a_order, a_step) = _layout(b), _layout(a)
    _routine("gemm", out.itemsize, 13)(
        b_order,
        a_order,
        *map(_integer, (out.shape[1], rows, inner)),
        ctypes.byref(real(1)),
        b.ctypes.data,
        _integer(b_step),
        a.ctypes.data,
        _integer(a_step),
        ctypes.byref(real(add)),
        out.ctypes.data,
        _integer(_row_step(out)),
    )


def _add_vector_product(matrix: Array, column: Array, out: Array, one: Any) -> None:
    order, step = _layout(matrix)
    by_rows = order == b"N"
    _routine("gemv", out.itemsize, 11)(
        b"T" if by_rows else b"N",
        *map(_integer, matrix.shape[::-1] if by_rows else matrix.shape),
        one,
        matrix.ctypes.data,
        _integer(step),
        column.ctypes.data,
        _integer(_row_step(column)),
        one,
        out.ctypes.data,
        _integer(_row_step(out)),
    )


def _row_step(matrix: Array) -> int | None:
    """In elements, if the columns are adjacent and the rows do not overlap."""
    (rows, columns), (row_bytes, column_bytes) = matrix.shape, matrix.strides
    if not matrix.flags.aligned or (columns > 1 and column_bytes != matrix.itemsize):
        return None
    step = row_bytes // matrix.itemsize if rows > 1 else max(columns, 1)
    return step if columns <= step <= _LARGEST_SIZE else None


def _layout(matrix: Array) -> tuple[bytes, int | None]:
    step = _row_step(matrix)
    return (b"T", _row_step(matrix.T)) if step is None else (b"N", step)


def _integer(number: int | None) -> Any:
    if number is None or number > _LARGEST_SIZE:
        raise ValueError("a Linear has at most 2^31 - 1 classes or features, the limit of BLAS.")
    # On a little-endian processor this suits builds with either width of integer.
    return ctypes.byref(ctypes.c_int64(number))


@cache
def _routine(name: str, itemsize: int, arguments: int) -> Any:
    prefix = "s" if itemsize == 4 else "d"
    address = get_cython_function_address(cython_blas.__name__, prefix + name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)
