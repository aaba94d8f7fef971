"""SciPy's BLAS, called directly: NumPy cannot add a product to its output, and SciPy's Python
wrappers copy a matrix whose rows have gaps.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from numba.extending import get_cython_function_address
from threadpoolctl import ThreadpoolController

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
    # BLAS counts down the columns, so to it this is out.T = b.T @ a.T.
    (b_order, b_step), (a_order, a_step) = _layout(b), _layout(a)
    _gemm(out.itemsize)(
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
def _gemm(itemsize: int) -> Any:
    name = "sgemm" if itemsize == 4 else "dgemm"
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)


@cache
def _libraries() -> Any:
    _gemm(4)  # only a library that has been loaded can be found
    return ThreadpoolController().select(user_api="blas")


class _Limit:
    """BLAS has one thread count for the process: the first caller in sets it, the last restores."""

    def __init__(self) -> None:
        self._limiter: Any = None
        self.forget_callers()

    def forget_callers(self) -> None:
        self._lock, self._callers = threading.Lock(), 0

    @contextmanager
    def __call__(self, count: int | None) -> Iterator[None]:
        with self._lock:
            if self._limiter is None and count is not None:
                self._limiter = _libraries().limit(limits=count)
            self._callers += 1
        try:
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if self._callers == 0 and self._limiter is not None:
                    self._limiter.restore_original_limits()
                    self._limiter = None


limited_to = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=limited_to.forget_callers)
