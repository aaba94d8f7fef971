"""Weighted sums of each column's values and of their squares, in float64."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import each, each_piece, integer
from natloss._kernels.cpu.simd.memory import Array as Memory
from natloss._kernels.cpu.simd.value import F64, Value, multiply_add
from natloss._kernels.protocol import Array


def add_powers(block: Array, weight: Array, origin: Array, sums: Array) -> None:
    """Add Σ weight · (block - origin) to `sums[0]`, and the same of the squares to `sums[1]`."""
    assert block.shape == (len(weight), len(origin)) and sums.shape == (2, len(origin))
    assert all(array.flags.c_contiguous for array in (block, weight, origin, sums))
    _kernel(block.dtype)((block, weight, origin, sums))


@cache
def _kernel(dtype: np.dtype[Any]) -> Kernel:
    def emit(block: Memory, weight: Memory, origin: Memory, sums: Memory) -> Value:
        with each(0, block.shape[0]) as row:
            share = (weight.start + row).load()
            for column, lanes in each_piece(block.shape[1], 2 * target.register_lanes(F64)):
                value = (block.row(row) + column).load(lanes).to(F64)
                value -= (origin.start + column).load(lanes)
                first, second, weighted = sums.row(0) + column, sums.row(1) + column, value * share
                first.store(first.load(lanes) + weighted)
                second.store(multiply_add(weighted, value, second.load(lanes)))
        return integer(0)

    vector = array_type("float64", 1)
    arguments = [array_type(dtype.name, 2), vector, vector, array_type("float64", 2, written=True)]
    return compile_kernel(f"column powers {dtype.name}", emit, arguments)
