"""The matrix products that suit a large head of CPU tensors better than OpenBLAS's.

On Intel's processors those are torch's MKL's. It is at least as fast there, and its threads are the
ones that the rest of a model uses. OpenBLAS's would spin against them at each change. On AMD's, MKL
is the slower, even in bfloat16, for which natloss has a kernel of its own.
"""
# ruff: noqa: PLC0415 - a GPU needs none of Numba

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from natloss._kernels import forks, versions
from natloss._kernels.arrays import from_numpy, view_of, writable
from natloss._kernels.protocol import Array, Product

# MKL keeps a packed copy of part of the right factor, which grows with that factor's columns.
_COLUMNS_AT_ONCE = 8192
_NOT_INTEL = ("znver", "bdver", "btver", "amd", "c86", "generic", "x86-64")
# The products of a smaller weight take too little of a step to be worth rounding a gradient.
_LEAST_BFLOAT16_WEIGHT = 2**20
# CBLAS's constants.
_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112


def product_for(threads: int, heads: Sequence[tuple[Array, Array]]) -> Product | None:
    """torch's product for these features and weights, or None unless it is faster and exact.

    A bfloat16 head takes it as leave to use torch's threads, and calls `multiply_bfloat16`.
    """
    # OpenMP's threads do not survive a fork, and a child would wait for them forever.
    if threads != torch.get_num_threads() or forks.is_child():
        return None
    if all(suits_bfloat16(*head) for head in heads):
        return _multiply
    # No setting of torch's rounds a factor further than to bfloat16.
    is_narrow = all(factor.dtype.name == "bfloat16" for head in heads for factor in head)
    is_exact = is_narrow or versions.is_cpu_matmul_exact()
    return _multiply if is_exact and _is_mkl_on_intel() else None


def suits_bfloat16(features: Array, weight: Array) -> bool:
    """Whether a head is large and in bfloat16, and the processor has products of that type."""
    from natloss._kernels.cpu import blas

    return (
        features.dtype.name == weight.dtype.name == "bfloat16"
        and weight.size >= _LEAST_BFLOAT16_WEIGHT
        and blas.can_read(weight)
        and _has_bfloat16_products()
    )


def multiply_bfloat16(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    """Set `out` to a @ b, or add that to it. In float32 it is not rounded, as torch's would be."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(add))
        return
    a, a_form, a_stride = _as_factor(a)
    if not _is_mkl_on_intel():
        from natloss._kernels.cpu import bfloat16_product

        views = view_of(a), view_of(_as_factor(b)[0]), writable(view_of(out))
        bfloat16_product.multiply(*views, torch.get_num_threads(), add=add)
        return
    for columns, product in _by_columns(b, out):
        right, b_form, b_stride = _as_factor(columns)
        _bfloat16_gemm()(
            *(_ROW_MAJOR, a_form, b_form, *product.shape, a.shape[1]),
            *(1.0, a.data_ptr(), a_stride, right.data_ptr(), b_stride),
            *(float(add), product.data_ptr(), max(product.stride(0), product.shape[1])),
        )


@cache
@forks.held_off()  # any call to LLVM takes a lock
def _is_mkl_on_intel() -> bool:
    """Whether torch has MKL, and the processor is Intel's."""
    from llvmlite import binding

    # MKL runs only on x86, so a processor that LLVM knows and is not AMD's is Intel's.
    is_other = binding.get_host_cpu_name().startswith(_NOT_INTEL)
    return bool(torch.backends.mkl.is_available()) and not is_other


def _has_bfloat16_products() -> bool:
    from natloss._kernels.cpu.simd import target

    if not _is_mkl_on_intel():
        return target.has("avx512bf16")
    return (target.has("amx-bf16") or target.has("avx512bf16")) and _bfloat16_gemm() is not None


@cache
def _bfloat16_gemm() -> Any:
    """MKL's product of bfloat16 factors in float32, or None if torch does not export it."""
    gemm = getattr(ctypes.CDLL(torch._C.__file__), "cblas_gemm_bf16bf16f32", None)
    if gemm is not None:
        # On x86-64, an integer argument of 64 bits also serves a build that takes 32.
        matrix = [ctypes.c_void_p, ctypes.c_int64]
        gemm.argtypes = [
            *[ctypes.c_int64] * 6,
            ctypes.c_float,
            *matrix * 2,
            ctypes.c_float,
            *matrix,
        ]
        gemm.restype = None
    return gemm


def _as_factor(matrix: Tensor) -> tuple[Tensor, int, int]:
    """A matrix that BLAS can read, whether it is to be transposed, and its leading dimension."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    if column_stride == 1 and row_stride >= columns:
        return matrix, _AS_IT_IS, row_stride
    if row_stride == 1 and column_stride >= rows:
        return matrix, _TRANSPOSED, column_stride
    return matrix.contiguous(), _AS_IT_IS, columns


def _multiply(a: Array, b: Array, out: Array, *, add: bool) -> None:
    left = from_numpy(a)
    for right, product in _by_columns(from_numpy(b), from_numpy(out)):
        product.addmm_(left, right, beta=int(add))


def _by_columns(b: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(b.split(_COLUMNS_AT_ONCE, 1), out.split(_COLUMNS_AT_ONCE, 1), strict=True)
