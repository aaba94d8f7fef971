"""Few classes: the rows are transposed onto the stack, so that a lane is a row throughout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from natloss._kernels.cpu.interface import NARROW_CLASSES
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.control import Variable, each
from natloss._kernels.cpu.simd.memory import Pointer, stack_vectors
from natloss._kernels.cpu.simd.square import Square, transpose
from natloss._kernels.cpu.simd.value import I32, Value, at_most, where
from natloss._kernels.cpu.tiles.base import (
    TERMS_PER_CHUNK,
    Combiner,
    Cursor,
    Formula,
    Reduction,
    Tile,
)

_TILES_AHEAD = 4
# In bytes. Columns may be a power of two apart, and then all compete for the same cache sets.
_COLUMN_AHEAD = 512


class NarrowTile(Tile):
    def _open(self, array: Scores) -> Pointer:
        columns = self._columns()
        if array.is_turned:
            with each(0, self.classes) as column:
                scores = array.widened(self.rows.load(array.array.row(column), _COLUMN_AHEAD))
                (columns + column * self.lanes).store(scores)
            return columns
        with self._squares(array) as (square, place):
            vectors = transpose([array.widened(row) for row in square.load()])
            for step, vector in enumerate(vectors):
                (columns + place + step * self.lanes).store(vector)
        return columns

    def write(self, array: Scores, formula: Formula, *, keep: Value, fill: Value) -> None:
        columns = self._columns()
        with each(0, self.classes) as column:
            written = where(keep, formula(self._cursor(column)), fill)
            if array.is_turned:
                self.rows.store(array.array.row(column), array.narrowed(written))
                return
            (columns + column * self.lanes).store(written)
        with self._squares(array) as (square, place):
            starts = [columns + place + step * self.lanes for step in range(self._side)]
            vectors = transpose([start.load(self._side) for start in starts])
            square.store([array.narrowed(vector) for vector in vectors])

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        identity = self.rows.constant(combiner.identity)
        prefetched = [array for array in self._to_prefetch(combiner) if not array.is_turned]
        totals = [Variable(identity) for _ in reductions]
        with each(0, self.classes, TERMS_PER_CHUNK) as start:
            chunks = [Variable(identity.to(reduction.element)) for reduction in reductions]
            with each(start, at_most(start + TERMS_PER_CHUNK, self.classes)) as column:
                for array in prefetched:  # as if its rows were adjacent, which they mostly are
                    ahead = self.rows.first + _TILES_AHEAD * self.lanes
                    array.address(ahead, column * self.lanes).prefetch(self.lanes)
                at = self._cursor(column)
                for chunk, reduction in zip(chunks, reductions, strict=True):
                    chunk.set(combiner.join(chunk.get(), reduction.formula(at)))
            for total, chunk in zip(totals, chunks, strict=True):
                total.set(combiner.join(total.get(), chunk.get().to(self.element)))
        return [total.get() for total in totals]

    @property
    def _side(self) -> int:
        return target.register_lanes(self.element)

    def _columns(self) -> Pointer:
        return stack_vectors(self.element, self.lanes, NARROW_CLASSES + self._side)

    @contextmanager
    def _squares(self, array: Scores) -> Iterator[tuple[Square, Value]]:
        """Each square of the array, and its place on the stack."""
        with (
            each(0, self.rows.count, self._side) as lane,
            each(0, self.classes, self._side) as column,
        ):
            start, row_bytes = array.address(self.rows.first + lane, column), array.array.row_bytes
            rows, columns = self.rows.count - lane, self.classes - column
            yield Square(start, row_bytes, rows, columns, self._side), column * self.lanes + lane

    def _cursor(self, column: Value) -> Cursor:
        index = column.to(I32).splat(self.lanes).to(self.element)
        return Cursor(
            index=index,
            read=lambda columns: (columns + column * self.lanes).load(self.lanes),
            read_shared=lambda start: (start + column).load().splat(self.lanes),
            row=lambda value: value,
            marked=lambda label, at_label, elsewhere: where(
                index == self.index_of(label), index.like(at_label), elsewhere
            ),
        )
