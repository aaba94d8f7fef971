"""Kernels that move a block between its stored form and the one that row kernels read."""

from __future__ import annotations

import math
from functools import cache

from numba import types

from natloss._kernels.cpu.formulas.elementary import tanh_and_slope
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import each, integer, when
from natloss._kernels.cpu.simd.memory import Array, first_lanes
from natloss._kernels.cpu.simd.value import (
    F16,
    F32,
    F64,
    I16,
    I32,
    Value,
    at_most,
    is_finite,
    is_nan,
    transpose,
    where,
)

# Numba has no half-precision arrays, so those arrive as their bits.
_STORAGE = {"float16": "uint16", "bfloat16": "uint16", "float32": "float32", "float64": "float64"}


@cache
def converter(source: str, destination: str, *, scaled: bool, capped: bool) -> Kernel:
    """A kernel of (source, destination, slopes, temperature, softcap). It may work in place.

    The temperature and cap are applied in float64, so a float32 logit is rounded only once.
    `slopes`, if not empty, receives the cap's derivative.
    """

    def emit(
        scores: Array, logits: Array, slopes: Array, temperature: Value, softcap: Value
    ) -> Value:
        lanes = target.vector_bytes() // 4
        rows, columns = scores.shape

        def convert(row: Value, column: Value, mask: Value | None) -> None:
            value = _widen((scores.row(row) + column).load(lanes, mask), source)
            if capped:
                value, slope = _cap(value.to(F64), softcap)
                with when(slopes.given):
                    (slopes.row(row) + column).store(slope.to(slopes.start.element), mask)
            if scaled and destination == "float64":
                value = value.to(F64) / temperature
            elif scaled:
                value = value.to(F64) * (1 / temperature)
            (logits.row(row) + column).store(_narrow(value, destination), mask)

        with each(0, rows) as row:
            whole = columns & -lanes
            with each(0, whole, lanes) as column:
                convert(row, column, None)
            with when(whole < columns):
                convert(row, whole, first_lanes(columns - whole, lanes))
        return integer(0)

    written = array_type(_STORAGE[destination], 2, written=True)
    arguments = [array_type(_STORAGE[source], 2), written, written, types.float64, types.float64]
    return compile_kernel(f"convert {source} {destination} {scaled} {capped}", emit, arguments)


@cache
def transposer(dtype: str) -> Kernel:
    """A kernel of (source, destination)."""

    def emit(source: Array, destination: Array) -> Value:
        lanes = target.register_lanes(source.start.element)
        rows, columns = source.shape
        with each(0, rows, lanes) as row, each(0, columns, lanes) as column:
            read, written = first_lanes(columns - column, lanes), first_lanes(rows - row, lanes)
            starts = [source.row(at_most(row + k, rows - 1)) + column for k in range(lanes)]
            for start in starts:
                start.plus_bytes(source.row_bytes * lanes).prefetch()
            square = transpose([start.load(lanes, read) for start in starts])
            # Backwards, so that the last row overwrites the spare ones that share its address.
            for k in reversed(range(lanes)):
                (destination.row(at_most(column + k, columns - 1)) + row).store(square[k], written)
        return integer(0)

    arguments = [array_type(dtype, 2), array_type(dtype, 2, written=True)]
    return compile_kernel(f"transpose {dtype}", emit, arguments)


def _cap(logit: Value, softcap: Value) -> tuple[Value, Value]:
    """Infinities pass through. The slope is never NaN, for it multiplies uncounted rows' zeros."""
    tanh, slope = tanh_and_slope(logit / softcap)
    return where(is_finite(logit), tanh * softcap, logit), where(is_finite(logit), slope, 0)


def _widen(stored: Value, dtype: str) -> Value:
    if dtype == "bfloat16":
        return (stored.to(I32) << 16).view(F32)
    return stored.view(F16).to(F32) if dtype == "float16" else stored


def _narrow(value: Value, dtype: str) -> Value:
    if dtype == "float64":
        return value.to(F64)
    single = value.to(F32)
    if dtype == "bfloat16":
        bits = where(is_nan(single), math.nan, single).bits()
        return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(I16)  # to nearest, ties to even
    return single.to(F16).view(I16) if dtype == "float16" else single
