"""A few hundred classes at most: a lane is a class, and several rows are swept side by side.

Alone, such a row would spend most of its time on starting and ending its sweep.
"""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.control import Variable, each, integer, when
from natloss._kernels.cpu.simd.memory import first_lanes, stack_vectors
from natloss._kernels.cpu.simd.square import transpose
from natloss._kernels.cpu.simd.value import (
    Value,
    at_most,
    constant,
    joined,
    lane_numbers,
    shuffle,
    where,
)
from natloss._kernels.cpu.tiles.base import (
    TERMS_PER_CHUNK,
    Combiner,
    Cursor,
    Formula,
    Reduction,
)
from natloss._kernels.cpu.tiles.wide import WideTile


class ShortTile(WideTile):
    def write(self, array: Scores, formula: Formula, *, keep: Value, fill: Value) -> None:
        with each(0, self.rows.count, self._registers) as first:
            group = self._group(first)

            def step(at: Cursor, column: Value, mask: Value | None) -> None:
                written = where(at.row(keep), formula(at), at.row(fill))
                for number, lane in enumerate(group):
                    own = range(number * self.lanes, (number + 1) * self.lanes)
                    array.store(
                        self.rows.first + lane, column, shuffle(written, written, own), mask
                    )

            self._walk_group(group, integer(0), self.classes, step)

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        prefetched, length = self._to_prefetch(combiner), TERMS_PER_CHUNK * self.lanes
        identities = [constant(combiner.identity, r.element, self._span) for r in reductions]
        squares = [stack_vectors(r.element, self.lanes, self.lanes) for r in reductions]
        with each(0, self.rows.count, self._registers) as first:
            group, totals = self._group(first), list(map(Variable, identities))
            with each(0, self.classes, length) as start:
                chunks = list(map(Variable, identities))

                def step(at: Cursor, column: Value, mask: Value | None) -> None:
                    for array in prefetched:
                        for lane in group:
                            self._ahead(array, lane, column).prefetch(self.lanes)
                    for chunk, reduction in zip(chunks, reductions, strict=True):
                        term = reduction.formula(at)
                        if mask is not None:
                            term = where(joined(*[mask] * len(group)), term, combiner.identity)
                        chunk.set(combiner.join(chunk.get(), term))

                self._walk_group(group, start, at_most(start + length, self.classes), step)
                for total, chunk in zip(totals, chunks, strict=True):
                    total.set(combiner.join(total.get(), chunk.get()))
            for square, total in zip(squares, totals, strict=True):
                (square + first * self.lanes).store(total.get())
        self._has_swept = True

        results = []
        for square in squares:
            rows = [(square + lane * self.lanes).load(self.lanes) for lane in range(self.lanes)]
            parts = transpose(rows)
            while len(parts) > 1:
                parts = list(map(combiner.join, parts[::2], parts[1::2]))
            results.append(where(self.counted, parts[0].to(self.element), combiner.identity))
        return results

    def _group(self, first: Value) -> list[Value]:
        """The lanes of the rows that are swept together. The last stands in for missing ones."""
        return [at_most(first + number, self.rows.count - 1) for number in range(self._registers)]

    def _walk_group(
        self,
        group: list[Value],
        start: Value,
        stop: Value,
        step: Callable[[Cursor, Value, Value | None], None],
    ) -> None:
        """Step along the rows by whole registers, and then by a masked one."""
        lanes, whole = self.lanes, stop & -self.lanes
        index = Variable(lane_numbers(self.element, lanes) + start.to(self.element))

        def row(value: Value) -> Value:
            return joined(*[value.lane(lane).splat(lanes) for lane in group])

        def visit(column: Value, mask: Value | None) -> None:
            indices = joined(*[index.get()] * len(group))
            cursor = Cursor(
                index=indices,
                read=lambda array: joined(
                    *[array.load(self.rows.first + lane, column, lanes, mask) for lane in group]
                ),
                read_shared=lambda start: joined(
                    *[(start + column).load(lanes, mask)] * len(group)
                ),
                row=row,
                marked=lambda label, at_label, elsewhere: where(
                    indices == row(self.index_of(label)), indices.like(at_label), elsewhere
                ),
            )
            step(cursor, column, mask)

        with each(start, whole, lanes) as column:
            visit(column, None)
            index.set(index.get() + lanes)
        with when(whole < stop):
            visit(whole, first_lanes(self.classes & (lanes - 1), lanes))
