"""Many classes: a lane is a class, and the rows take turns.

The tile fits in cache. While its sums keep the arithmetic units busy the next tile is prefetched,
so memory is read once and seldom stands idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.control import Variable, each, either, integer, when
from natloss._kernels.cpu.simd.memory import Pointer, first_lanes, table
from natloss._kernels.cpu.simd.value import (
    F64,
    I32,
    Type,
    Value,
    at_least,
    at_most,
    constant,
    lane_numbers,
    where,
    width_of,
)
from natloss._kernels.cpu.tiles.base import (
    SUM,
    TERMS_PER_CHUNK,
    Combiner,
    Cursor,
    Formula,
    Lanes,
    Reduction,
    Tile,
    across_lanes,
    folded,
)

_TILE_BYTES = 2**16
_LEAST_AHEAD = 2**16

_Step = Callable[[Cursor, Value, Value | None], None]


def rows_per_tile(classes: Value, element: Type, lanes: int) -> Value:
    """As many rows as stay close in cache between passes, and at least one."""
    row_bytes, count = classes * (width_of(element) // 8), integer(1)
    for rows in (2, 4, 8, 16):
        if rows <= lanes:
            count = where(row_bytes * rows <= _TILE_BYTES, rows, count)
    return count


class WideTile(Tile):
    def __init__(self, rows: Lanes, classes: Value, counted: Value) -> None:
        super().__init__(rows, classes, counted)
        self._has_swept = False
        # Several registers a step hide each instruction's latency. AVX-512 has twice as many.
        self._registers = 4 if target.has("avx512f") else 2
        self._span = self.lanes * self._registers

    def _open(self, array: Scores) -> Scores:
        return array

    def pick(self, source: Scores, label: Value) -> Callable[[], Value]:
        def score() -> Value:
            """Loaded once the rows are in cache. A counted row's label is known to be in range."""
            scores = Variable(self.rows.constant(0))
            with self._counted_rows() as (lane, is_this_row):
                found = source.load(self.rows.first + lane, label.lane(lane))
                scores.set(where(is_this_row, found, scores.get()))
            return scores.get()

        return score

    def write(self, array: Scores, formula: Formula, *, keep: Value, fill: Value) -> None:
        whole = self.classes & -self._span
        with each(0, self.rows.count) as lane:

            def store(make: Formula) -> None:
                def step(at: Cursor, column: Value, mask: Value | None) -> None:
                    array.store(self.rows.first + lane, column, make(at), mask)

                self._walk(lane, integer(0), whole, step, tail=False)
                self._walk(lane, whole, self.classes, step, tail=True)

            either(keep.lane(lane), lambda: store(formula), lambda: store(lambda at: at.row(fill)))

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        results = [Variable(self.rows.constant(combiner.identity)) for _ in reductions]
        with self._counted_rows() as (lane, is_this_row):
            totals = self._reduce_row(lane, integer(0), self.classes, reductions, combiner)
            for result, total in zip(results, totals, strict=True):
                result.set(where(is_this_row, total.to(self.element), result.get()))
        self._has_swept = True
        return [result.get() for result in results]

    def _reduce_row(
        self, lane: Value, first: Value, end: Value, reductions: list[Reduction], combiner: Combiner
    ) -> list[Value]:
        prefetched = self._to_prefetch(combiner)

        def reduce(start: Value, stop: Value, *, tail: bool) -> list[Value]:
            width = self.lanes if tail else self._span
            running = [Variable(constant(combiner.identity, r.element, width)) for r in reductions]

            def step(at: Cursor, column: Value, mask: Value | None) -> None:
                for array in prefetched:
                    self._ahead(array, lane, column).prefetch(width)
                for total, reduction in zip(running, reductions, strict=True):
                    term = reduction.formula(at)
                    term = term if mask is None else where(mask, term, combiner.identity)
                    total.set(combiner.join(total.get(), term))

            self._walk(lane, start, stop, step, tail=tail)
            wide = F64 if combiner is SUM else self.element
            return [folded(folded(total.get(), combiner).to(wide), combiner) for total in running]

        whole = end & -self._span
        totals = [Variable(total) for total in reduce(whole, end, tail=True)]
        length = TERMS_PER_CHUNK * self._span if combiner is SUM else end
        with each(first, whole, length) as start:
            chunks = reduce(start, at_most(start + length, whole), tail=False)
            for total, chunk in zip(totals, chunks, strict=True):
                total.set(combiner.join(total.get(), chunk))
        return [across_lanes(total.get(), combiner) for total in totals]

    def _ahead(self, array: Scores, lane: Value, column: Value) -> Pointer:
        """In a first sweep, what comes next. In a later one, what the next tile's first needs."""
        here = array.address(self.rows.first + lane, column)
        if not self._has_swept:
            return here.plus_bytes(_LEAST_AHEAD)
        return here.plus_bytes(at_least(self.rows.count * array.array.row_bytes, _LEAST_AHEAD))

    @contextmanager
    def _counted_rows(self) -> Iterator[tuple[Value, Value]]:
        """Each one's lane, as a number and as a mask."""
        with each(0, self.rows.count) as lane, when(self.counted.lane(lane)):
            yield lane, lane_numbers(I32, self.lanes) == lane.to(I32)

    def _walk(self, lane: Value, start: Value, stop: Value, step: _Step, *, tail: bool) -> None:
        """By whole spans, or in the tail by single masked registers."""
        row, width = self.rows.first + lane, self.lanes if tail else self._span
        index = Variable(lane_numbers(self.element, width) + start.to(self.element))
        with each(start, stop, width) as column:
            mask = first_lanes(stop - column, width) if tail else None
            cursor = Cursor(
                index=index.get(),
                read=lambda array: array.load(row, column, width, mask),
                read_shared=lambda shared: (shared + (self.offset + column)).load(width, mask),
                row=lambda value: value.lane(lane).splat(width),
                marked=lambda label, at_label, elsewhere: self._marked(
                    label.lane(lane) - self.offset - column, width, at_label, elsewhere
                ),
            )
            step(cursor, column, mask)
            index.set(index.get() + width)

    def _marked(self, place: Value, width: int, at_place: float, elsewhere: float) -> Value:
        """A window on a table, which leaves the vector units free: a comparison would not."""
        window = table([*[elsewhere] * width, at_place, *[elsewhere] * width], self.element)
        return (window + where((place & -width) == 0, width - place, 0)).load(width)
