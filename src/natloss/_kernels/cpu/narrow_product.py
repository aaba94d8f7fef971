"""A matrix product whose result has only a few columns, on one thread.

BLAS would first copy the left factor, which for so few columns takes longer than the arithmetic.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import Variable, each, integer
from natloss._kernels.cpu.simd.memory import CACHE_LINE
from natloss._kernels.cpu.simd.memory import Array as Memory
from natloss._kernels.cpu.simd.value import Value, at_most, constant, multiply_add
from natloss._kernels.cpu.staging import has_adjacent_columns
from natloss._kernels.protocol import Array

# The sums of a tile of the result stay in this many registers, at most so many to a row.
_REGISTERS, _REGISTERS_PER_ROW = 12, 3
# Terms are added in runs of this length, which keeps a long sum accurate. A run down the columns
# of a transposed factor touches a cache line for each term, and they must all stay in cache.
_RUN, _TRANSPOSED_RUN = 512, 32


def suits(out: Array) -> bool:
    return 1 < int(out.shape[1]) <= _REGISTERS_PER_ROW * target.vector_bytes() // out.itemsize


def add_product(a: Array, b: Array, out: Array) -> None:
    """out += a @ b. `out` has adjacent columns, and a has adjacent columns or rows."""
    width, transposed = out.shape[1], not has_adjacent_columns(a)
    assert (len(a), a.shape[1], b.shape[1]) == (len(out), len(b), width)  # the kernel trusts these
    lanes = min(1 << width.bit_length() - 1, target.vector_bytes() // out.itemsize)
    kernel = _kernel(out.dtype, lanes, -(-width // lanes), transposed)
    kernel((a.T if transposed else a, np.ascontiguousarray(b), out))


@cache
def _kernel(dtype: np.dtype[Any], lanes: int, vectors: int, transposed: bool) -> Kernel:
    tile_rows = min(_REGISTERS // vectors, 8)

    def emit(a: Memory, b: Memory, out: Memory) -> Value:
        (rows, width), terms = out.shape, b.shape[0]
        # In place of masks, the last vector and the last tile overlap those before them.
        offsets = [at_most(width - lanes, k * lanes) for k in range(vectors)]

        def add_run(first_row: Value, first_term: Value, length: int) -> None:
            tile = [at_most(first_row + k, rows - 1) for k in range(tile_rows)]
            zero = constant(0, out.start.element, lanes)
            sums = [[Variable(zero) for _ in offsets] for _ in tile]
            with each(first_term, at_most(first_term + length, terms)) as term:
                pieces = [(b.row(term) + offset).load(lanes) for offset in offsets]
                if transposed:
                    (a.row(term) + first_row).plus_bytes(2 * CACHE_LINE).prefetch()
                for row, row_sums in zip(tile, sums, strict=True):
                    factor = (a.row(term) + row if transposed else a.row(row) + term).load()
                    for piece, total in zip(pieces, row_sums, strict=True):
                        total.set(multiply_add(piece, factor, total.get()))
            places = [out.row(row) + offset for row in tile for offset in offsets]
            totals = [total.get() for row_sums in sums for total in row_sums]
            # All loads come first, so that what overlaps is added once.
            results = [place.load(lanes) + t for place, t in zip(places, totals, strict=True)]
            for place, result in zip(places, results, strict=True):
                place.store(result)

        if transposed:
            with each(0, terms, _TRANSPOSED_RUN) as term, each(0, rows, tile_rows) as row:
                add_run(row, term, _TRANSPOSED_RUN)
        else:
            with each(0, rows, tile_rows) as row, each(0, terms, _RUN) as term:
                add_run(row, term, _RUN)
        return integer(0)

    read, written = array_type(dtype.name, 2), array_type(dtype.name, 2, written=True)
    name = f"narrow product {dtype.name} {lanes} {vectors} {transposed}"
    return compile_kernel(name, emit, [read, read, written])
