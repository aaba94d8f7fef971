"""A row too long for one thread's cache, seen one segment at a time.

The kernel runs on each segment up to the first sweep whose answer is not yet `known`, leaves the
segment's share in `totals`, and returns. The caller joins the shares and runs it again. So every
formula serves long rows unchanged, and the result does not depend on which thread took a segment.
"""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.interface import NEEDS_MAXIMA, NEEDS_SUMS, TOTALS
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.control import Variable, integer, when
from natloss._kernels.cpu.simd.memory import Array
from natloss._kernels.cpu.simd.value import F64, Value
from natloss._kernels.cpu.tiles.base import SUM, Combiner, Lanes, Reduction, Tile
from natloss._kernels.cpu.tiles.wide import WideTile


class LongTile(WideTile):
    def __init__(
        self,
        rows: Lanes,
        classes: Value,
        counted: Value,
        *,
        offset: Value,
        known: Array,
        totals: Array,
        return_if: Callable[[Value, Value], None],
    ) -> None:
        super().__init__(rows, classes, counted)
        self.offset = offset
        self._known, self._totals, self._return_if = known, totals, return_if
        self._used = Variable(integer(0))

    def source(self, array: Scores) -> Scores:
        return array  # the next row is too far off to prefetch

    def pick(self, source: Scores, label: Value) -> Callable[[], Value]:
        return Tile.pick(self, source, label)  # the label may be in another segment

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        assert len(reductions) <= TOTALS
        used = self._used.get()
        counted = self.counted.lane(0)
        is_new = counted & (used == self._known.shape[0])
        with when(is_new):
            shares = self._reduce_row(integer(0), reductions, combiner)
            for slot, (reduction, share) in enumerate(zip(reductions, shares, strict=True)):
                shift = self.offset.to(F64) if reduction.is_position else 0.0
                (self._totals.start + slot).store(share.to(F64) - shift)
        self._return_if(is_new, integer(NEEDS_SUMS if combiner is SUM else NEEDS_MAXIMA))
        self._used.set(used + TOTALS)
        return [
            (self._known.start + (used + slot)).load(self.lanes, self.counted)
            for slot in range(len(reductions))
        ]
