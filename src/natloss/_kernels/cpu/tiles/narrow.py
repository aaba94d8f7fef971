"""Few classes: the rows are transposed onto the stack, so that a lane is a row throughout."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from natloss._kernels.cpu.interface import NARROW_CLASSES
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.control import Variable, each
from natloss._kernels.cpu.simd.memory import Pointer, first_lanes, stack_vectors
from natloss._kernels.cpu.simd.value import (
    I32,
    Value,
    at_most,
    transpose,
    where,
)
from natloss._kernels.cpu.tiles.base import (
    TERMS_PER_CHUNK,
    Combiner,
    Cursor,
    Formula,
    Reduction,
    Tile,
)


class NarrowTile(Tile):
    def source(self, array: Scores) -> Pointer:
        columns = self._columns()
        with self._squares(array) as (starts, mask, square):
            for start in starts:  # the processor does not prefetch for masked loads by itself
                start.plus_bytes(array.array.row_bytes * (4 * self.lanes)).prefetch()
            vectors = transpose([array.widened(start.load(self._side, mask)) for start in starts])
            for step, vector in enumerate(vectors):
                (columns + square + step * self.lanes).store(vector)
        return columns

    def write(self, array: Scores, formula: Formula, *, keep: Value, fill: Value) -> None:
        columns = self._columns()
        with each(0, self.classes) as column:
            (columns + column * self.lanes).store(where(keep, formula(self._cursor(column)), fill))
        with self._squares(array) as (starts, mask, square):
            steps = range(self._side)
            vectors = transpose(
                [(columns + square + k * self.lanes).load(self._side) for k in steps]
            )
            # Backwards, so that the last row overwrites the spare lanes that share its address.
            for step in reversed(steps):
                starts[step].store(array.narrowed(vectors[step]), mask)

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        identity = self.rows.constant(combiner.identity)
        totals = [Variable(identity) for _ in reductions]
        with each(0, self.classes, TERMS_PER_CHUNK) as start:
            chunks = [Variable(identity) for _ in reductions]
            with each(start, at_most(start + TERMS_PER_CHUNK, self.classes)) as column:
                at = self._cursor(column)
                for chunk, reduction in zip(chunks, reductions, strict=True):
                    chunk.set(combiner.join(chunk.get(), reduction.formula(at)))
            for total, chunk in zip(totals, chunks, strict=True):
                total.set(combiner.join(total.get(), chunk.get()))
        return [total.get() for total in totals]

    @property
    def _side(self) -> int:
        return target.register_lanes(self.element)

    def _columns(self) -> Pointer:
        return stack_vectors(self.element, self.lanes, NARROW_CLASSES + self._side)

    @contextmanager
    def _squares(self, array: Scores) -> Iterator[tuple[list[Pointer], Value, Value]]:
        """Each square's rows in the array, its classes as a mask, and its place on the stack."""
        with (
            each(0, self.rows.count, self._side) as lane,
            each(0, self.classes, self._side) as column,
        ):
            last = self.rows.count - 1 - lane
            start = array.address(self.rows.first + lane, column)
            starts = [
                start.plus_bytes(at_most(last, step) * array.array.row_bytes)
                for step in range(self._side)
            ]
            yield starts, first_lanes(self.classes - column, self._side), column * self.lanes + lane

    def _cursor(self, column: Value) -> Cursor:
        return Cursor(
            index=column.to(I32).splat(self.lanes).to(self.element),
            read=lambda columns: (columns + column * self.lanes).load(self.lanes),
            read_shared=lambda start: (start + column).load().splat(self.lanes),
            row=lambda value: value,
        )
