"""Products with a sparse matrix, a block of rows at a time.

SciPy's own would copy each block, and cannot add to an output.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import Variable, each, each_piece, integer
from natloss._kernels.cpu.simd.memory import Array as Memory
from natloss._kernels.cpu.simd.value import I64, Value, multiply_add
from natloss._kernels.protocol import Array

# Half of AVX2's registers hold a piece of a dense row, which leaves enough for the rest.
_REGISTERS = 8


@dataclass(frozen=True, slots=True)
class SparseRows:
    """Consecutive rows of a CSR matrix. They can be a head's features, if all rows are read."""

    values: Array
    columns: Array
    #: Where each row starts in those two, and where the last ends.
    starts: Array
    width: int

    @classmethod
    def of(cls, matrix: Any, dtype: np.dtype[Any]) -> Self:
        parts = np.asarray(matrix.data, dtype), matrix.indices, matrix.indptr
        values, columns, starts = map(np.ascontiguousarray, parts)
        return cls(values, columns, starts, matrix.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def size(self) -> int:
        """The number of stored values."""
        return int(self.starts[-1] - self.starts[0])

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice) -> SparseRows:
        start, stop, _ = rows.indices(len(self))
        return SparseRows(self.values, self.columns, self.starts[start : stop + 1], self.width)


def add_product(rows: SparseRows, dense: Array, out: Array) -> None:
    """out += rows @ dense"""
    _launch(rows, np.ascontiguousarray(dense), out, transposed=False)


def add_transposed_product(rows: SparseRows, dense: Array, out: Array) -> None:
    """out += rows.T @ dense"""
    _launch(rows, np.ascontiguousarray(dense), out, transposed=True)


def _launch(rows: SparseRows, dense: Array, out: Array, *, transposed: bool) -> None:
    # The kernel trusts these sizes.
    inner, outer = rows.shape if transposed else rows.shape[::-1]
    assert out.flags.c_contiguous and (len(dense), out.shape) == (inner, (outer, dense.shape[1]))
    kernel = _kernel(rows.dtype, rows.columns.dtype, rows.starts.dtype, transposed)
    kernel((rows.values, rows.columns, rows.starts, dense, out))


@cache
def _kernel(
    dtype: np.dtype[Any], column_type: np.dtype[Any], start_type: np.dtype[Any], transposed: bool
) -> Kernel:
    def emit(values: Memory, columns: Memory, starts: Memory, dense: Memory, out: Memory) -> Value:
        def over_entries(row: Value, visit: Callable[[Value, Value], None]) -> None:
            first, end = ((starts.start + row + k).load().to(I64) for k in (0, 1))
            with each(first, end) as entry:
                visit((columns.start + entry).load().to(I64), (values.start + entry).load())

        def gather(row: Value, offset: Value, lanes: int) -> None:
            total = Variable((out.row(row) + offset).load(lanes))

            def add(column: Value, value: Value) -> None:
                piece = (dense.row(column) + offset).load(lanes)
                total.set(multiply_add(piece, value, total.get()))

            over_entries(row, add)
            (out.row(row) + offset).store(total.get())

        def scatter(row: Value, offset: Value, lanes: int) -> None:
            piece = (dense.row(row) + offset).load(lanes)

            def add(column: Value, value: Value) -> None:
                place = out.row(column) + offset
                place.store(multiply_add(piece, value, place.load(lanes)))

            over_entries(row, add)

        width, widest = out.shape[1], _REGISTERS * target.register_lanes(values.start.element)
        with each(0, starts.shape[0] - 1) as row:
            for offset, lanes in each_piece(width, widest):
                (scatter if transposed else gather)(row, offset, lanes)
        return integer(0)

    names = [kind.name for kind in (dtype, column_type, start_type)]
    arguments = [array_type(name, 1) for name in names]
    arguments += [array_type(dtype.name, 2), array_type(dtype.name, 2, written=True)]
    return compile_kernel(f"sparse product {names} {transposed}", emit, arguments)
