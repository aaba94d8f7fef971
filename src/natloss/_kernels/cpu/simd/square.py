"""A square of as many rows as a vector has lanes: loaded, turned and stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from natloss._kernels.cpu.simd.control import each, integer, when
from natloss._kernels.cpu.simd.memory import Pointer, first_lanes, stack_vectors
from natloss._kernels.cpu.simd.value import Value, builder, shuffle, where, width_of


class Square:
    """Part of an array that has `rows` and `columns` left from `start`, perhaps fewer than `side`.

    One with too few rows passes through the stack, so that no row's address needs a test.
    """

    def __init__(self, start: Pointer, row_bytes: Value, rows: Value, columns: Value, side: int):
        self._start, self._row_bytes, self._rows, self._side = start, row_bytes, rows, side
        self._mask, self._is_short = first_lanes(columns, side), rows < side
        self._spare = stack_vectors(start.element, side, side)

    def load(self) -> list[Value]:
        """A missing row repeats the first."""
        with when(self._is_short, likely=False), each(0, self._side) as row:
            given = self._start.plus_bytes(where(row < self._rows, row, 0) * self._row_bytes)
            (self._spare + row * self._side).store(given.load(self._side, self._mask))
        return [start.load(self._side, self._mask) for start in self._starts()]

    def store(self, vectors: Sequence[Value]) -> None:
        for start, vector in zip(self._starts(), vectors, strict=True):
            start.store(vector, self._mask)
        with when(self._is_short, likely=False), each(0, self._rows) as row:
            vector = (self._spare + row * self._side).load(self._side)
            self._start.plus_bytes(row * self._row_bytes).store(vector, self._mask)

    def prefetch_below(self) -> None:
        for start in self._starts():
            start.plus_bytes(self._row_bytes * self._side).prefetch()

    def _starts(self) -> Iterator[Pointer]:
        element, is_short = self._start.element, self._is_short
        address = builder().select(is_short.ir, self._spare.address, self._start.address)
        start = Pointer(address, element)
        step = where(is_short, integer(self._side * width_of(element) // 8), self._row_bytes)
        for _ in range(self._side):
            yield start
            start = start.plus_bytes(step)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping ever larger off-diagonal blocks."""
    square, lanes = list(rows), len(rows)
    step = 1
    while step < lanes:
        upper = [lane - step + lanes if lane & step else lane for lane in range(lanes)]
        lower = [lane + lanes if lane & step else lane + step for lane in range(lanes)]
        for row in range(lanes):
            if not row & step:
                a, b = square[row], square[row + step]
                square[row], square[row + step] = shuffle(a, b, upper), shuffle(a, b, lower)
        step *= 2
    return square
