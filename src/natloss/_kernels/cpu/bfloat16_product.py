"""A product of bfloat16 matrices that is summed and kept in float32, for AVX-512 BF16.

The instruction multiplies pairs of terms, each pair in one lane. So both factors are first copied
into *panels*, which hold a vector for each pair of terms, with a lane for each row or column.
"""

from __future__ import annotations

from functools import cache
from itertools import product

import numpy as np
from llvmlite import binding, ir
from numba import types

from natloss._kernels import threads
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import Variable, each, integer, when
from natloss._kernels.cpu.simd.memory import Array as Memory
from natloss._kernels.cpu.simd.memory import Pointer, first_lanes, stack_vectors
from natloss._kernels.cpu.simd.square import transpose
from natloss._kernels.cpu.simd.value import (
    F32,
    I32,
    Value,
    at_most,
    builder,
    constant,
    shuffle,
    type_of,
)
from natloss._kernels.cpu.staging import has_adjacent_columns, scratch
from natloss._kernels.protocol import Array

_LANES = 16
# The sums of a tile of so many rows and vectors stay in 24 of the 32 registers.
_TILE_ROWS, _TILE_VECTORS = 8, 3
# With so many terms and columns at a time, the right factor's panels stay in the second cache.
_TERMS, _COLUMNS = 512, 384
_PANEL = _TERMS // 2 * _LANES
# Each task copies the right factor anew, which takes hundreds of rows to pay back.
_ROWS = 1024


def multiply(a: Array, b: Array, out: Array, thread_count: int, *, add: bool) -> None:
    """Set `out` to a @ b, or add that to it. The threads' number does not change its bits.

    `out` has adjacent columns, and each factor has adjacent columns or rows, and some terms.
    """
    assert (len(a), a.shape[1], b.shape[1]) == (len(out), len(b), out.shape[1])  # the kernel trusts
    a, b = a.view(np.uint16), b.view(np.uint16).T
    a_is_by_term, b_is_by_term = (not has_adjacent_columns(factor) for factor in (a, b))
    kernel = _kernel(a_is_by_term, b_is_by_term)
    columns = range(0, len(b), _COLUMNS)
    height = min(_ROWS, max(-(-len(a) * len(columns) // thread_count), _LANES))
    corners = list(product(range(0, len(a), height), columns))

    def task(number: int) -> None:
        row, column = corners[number]
        left, right = a[row : row + height], b[column : column + _COLUMNS]
        block = out[row : row + height, column : column + _COLUMNS]
        room = scratch("panels", (_COLUMNS // _LANES * _PANEL,), np.dtype(np.int32))
        factors = (left.T if a_is_by_term else left, right.T if b_is_by_term else right)
        kernel((*factors, block, room, add))

    threads.for_each(task, len(corners), thread_count)


@cache
def _kernel(a_is_by_term: bool, b_is_by_term: bool) -> Kernel:
    """A factor that is *by term* has a row for each term. Any other has a column for each."""

    def emit(a: Memory, b: Memory, out: Memory, room: Memory, add: Value) -> Value:
        (rows, columns), terms = out.shape, a.shape[0 if a_is_by_term else 1]
        left, width = stack_vectors(I32, _LANES, _TERMS // 2), _TILE_VECTORS * _LANES
        with each(0, terms, _TERMS) as term:
            count, keeps = at_most(terms - term, _TERMS), (add != 0) | (term > 0)
            with each(0, columns, _LANES) as column:
                _fill(room.start + column * (_TERMS // 2), b, b_is_by_term, column, term, count)
            with each(0, rows, _LANES) as top:
                _fill(left, a, a_is_by_term, top, term, count)
                with (
                    each(0, columns, width) as column,
                    each(top, at_most(top + _LANES, rows), _TILE_ROWS) as row,
                ):
                    right = room.start + column * (_TERMS // 2)
                    _add_tile(left + (row - top), right, count, out, (row, column), keeps)
        return integer(0)

    factor, written = array_type("uint16", 2), array_type("float32", 2, written=True)
    arguments = [factor, factor, written, array_type("int32", 1, written=True), types.int64]
    return compile_kernel(f"bfloat16 product {a_is_by_term} {b_is_by_term}", emit, arguments)


def _fill(
    panel: Pointer, factor: Memory, is_by_term: bool, first: Value, term: Value, count: Value
) -> None:
    """Copy `count` terms from `term` on, of 16 rows or columns from `first`. Zeros pad a pair."""
    if is_by_term:
        present = first_lanes(at_most(factor.shape[1] - first, _LANES), _LANES)
        with each(0, count, 2) as k:
            starts = [factor.row(term + k + step) + first for step in (0, 1)]
            for start in starts:
                (start + 2 * _LANES).prefetch()
            even = starts[0].load(_LANES, present)
            odd = starts[1].load(_LANES, present & (k + 1 < count))
            in_turns = [lane // 2 + lane % 2 * _LANES for lane in range(2 * _LANES)]
            (panel + k * (_LANES // 2)).store(_as_pairs(shuffle(even, odd, in_turns)))
        return
    with each(0, count, 2 * _LANES) as k:
        present, square = first_lanes(count - k, 2 * _LANES), []
        for lane in range(_LANES):
            start = factor.row(at_most(first + lane, factor.shape[0] - 1)) + term + k
            start.plus_bytes(factor.row_bytes * _LANES).prefetch()
            square.append(_as_pairs(start.load(2 * _LANES, present)))
        for pair, vector in enumerate(transpose(square)):
            (panel + k * (_LANES // 2) + pair * _LANES).store(vector)


def _as_pairs(terms: Value) -> Value:
    return Value(builder().bitcast(terms.ir, type_of(I32, _LANES)))


def _add_tile(
    left: Pointer,
    right: Pointer,
    count: Value,
    out: Memory,
    corner: tuple[Value, Value],
    keeps: Value,
) -> None:
    """Multiply panels into the tile at `corner`. Unless it `keeps` them, old values are dropped."""
    (row, column), vectors = corner, range(_TILE_VECTORS)
    sums = [[Variable(constant(0, F32, _LANES)) for _ in vectors] for _ in range(_TILE_ROWS)]
    for k in range(_TILE_ROWS):
        (out.row(row + k) + column).prefetch(_TILE_VECTORS * _LANES)
    with each(0, (count + 1 >> 1) * _LANES, _LANES) as pair:
        pieces = [(right + pair + vector * _PANEL).load(_LANES) for vector in vectors]
        for k, row_sums in enumerate(sums):
            factor = (left + pair + k).load().splat(_LANES)
            for piece, total in zip(pieces, row_sums, strict=True):
                total.set(_add_pairs(total.get(), piece, factor))
    for k, row_sums in enumerate(sums):
        with when(row + k < out.shape[0]):
            for vector, total in enumerate(row_sums):
                start = column + vector * _LANES
                place, present = out.row(row + k) + start, first_lanes(out.shape[1] - start, _LANES)
                place.store(place.load(_LANES, present & keeps) + total.get(), present)


def _add_pairs(total: Value, a: Value, b: Value) -> Value:
    # As assembly, since LLVM 16 gave the intrinsic a type that llvmlite lacks.
    binding.initialize_native_asmparser()
    operands = [a.ir, b.ir, total.ir]
    signature = ir.FunctionType(total.ir.type, [operand.type for operand in operands])
    return Value(builder().asm(signature, "vdpbf16ps $1, $2, $0", "=v,v,v,0", operands, False))
