"""Kernels that move a block between its stored form and the one that row kernels read."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from numba import types

from natloss._kernels.cpu.formulas.exponentials import tanh_and_slope
from natloss._kernels.cpu.scores import STORAGE, Scores
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import each, integer, when
from natloss._kernels.cpu.simd.memory import Array, first_lanes
from natloss._kernels.cpu.simd.square import Square, transpose
from natloss._kernels.cpu.simd.value import F32, F64, Value, at_least, is_finite, where


@cache
def converter(source: str, destination: str, *, scaled: bool, capped: bool) -> Kernel:
    """A kernel of (source, destination, slopes, temperature, softcap). It may work in place.

    The temperature and cap are applied in float64, so a float32 logit is rounded only once.
    `slopes`, if not empty, receives the cap's derivative.
    """

    def emit(
        scores: Array, logits: Array, slopes: Array, temperature: Value, softcap: Value
    ) -> Value:
        lanes = target.register_lanes(F32)
        rows, columns = scores.shape
        element = F64 if scaled or capped or "float64" in (source, destination) else F32
        stored, converted = Scores(scores, source, element), Scores(logits, destination, element)

        def convert(row: Value, column: Value, mask: Value | None) -> None:
            value = stored.load(row, column, lanes, mask)
            if capped:
                value, slope = _cap(value, softcap)
                with when(slopes.given):
                    Scores(slopes, destination, element).store(row, column, slope, mask)
            if scaled:
                value = _cool(value, temperature, destination)
            converted.store(row, column, value, mask)

        with each(0, rows) as row:
            whole = columns & -lanes
            with each(0, whole, lanes) as column:
                convert(row, column, None)
            with when(whole < columns):
                convert(row, whole, first_lanes(columns - whole, lanes))
        return integer(0)

    written = array_type(STORAGE[destination], 2, written=True)
    arguments = [array_type(STORAGE[source], 2), written, written, types.float64, types.float64]
    return compile_kernel(f"convert {source} {destination} {scaled} {capped}", emit, arguments)


@cache
def transposer(dtype: str) -> Kernel:
    """A kernel of (source, destination)."""

    def emit(source: Array, destination: Array) -> Value:
        lanes = target.register_lanes(source.start.element)
        rows, columns = source.shape
        with each(0, rows, lanes) as row, each(0, columns, lanes) as column:
            start, rows_left, columns_left = source.row(row) + column, rows - row, columns - column
            read = Square(start, source.row_bytes, rows_left, columns_left, lanes)
            read.prefetch_below()
            place = destination.row(column) + row
            written = Square(place, destination.row_bytes, columns_left, rows_left, lanes)
            written.store(transpose(read.load()))
        return integer(0)

    arguments = [array_type(dtype, 2), array_type(dtype, 2, written=True)]
    return compile_kernel(f"transpose {dtype}", emit, arguments)


def _cool(logit: Value, temperature: Value, dtype: str) -> Value:
    """A finite mask, such as the lowest float, must not overflow into an impossible class."""
    # The reciprocal's rounding cannot show in float32.
    scaled = logit / temperature if dtype == "float64" else logit * (1 / temperature)
    return where(logit > -math.inf, at_least(scaled, float(np.finfo(dtype).min)), logit)


def _cap(logit: Value, softcap: Value) -> tuple[Value, Value]:
    """Infinities pass through. The slope is never NaN, for it multiplies uncounted rows' zeros."""
    tanh, slope = tanh_and_slope(logit / softcap)
    return where(is_finite(logit), tanh * softcap, logit), where(is_finite(logit), slope, 0)
