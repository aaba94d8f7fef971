"""A row too long for one thread's cache, seen a few segments at a time.

The kernel runs up to the first sweep whose answer is not yet `known`, leaves a record of each
segment in `totals`, and returns. The caller gathers the whole row's records into `known` and runs
it again. So every formula serves long rows, and no result depends on who took which segment.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from natloss._kernels.cpu.interface import NEEDS_SWEEP, SEGMENT_CLASSES, TOTALS
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.control import Variable, each, integer, when
from natloss._kernels.cpu.simd.memory import Array, Pointer
from natloss._kernels.cpu.simd.value import F64, Value, at_most, constant, where
from natloss._kernels.cpu.tiles.base import MAXIMUM, SUM, Lanes, Reduction, Tile
from natloss._kernels.cpu.tiles.wide import WideTile


class LongTile(WideTile):
    def __init__(
        self,
        rows: Lanes,
        classes: Value,
        counted: Value,
        *,
        offset: Value,
        row_classes: Value,
        known: Array,
        totals: Array,
        return_if: Callable[[Value, Value], None],
    ) -> None:
        super().__init__(rows, classes, counted)
        self.offset = offset
        self._known, self._totals, self._return_if = known, totals, return_if
        self._sweep_length = _record_start(row_classes + (SEGMENT_CLASSES - 1))
        self._used = Variable(integer(0))

    def pick(self, source: Scores, label: Value) -> Callable[[], Value]:
        return Tile.pick(self, source, label)  # the label may be in another segment

    def sweep(self) -> None:
        maxima, sums, self._maxima, self._sums = self._maxima, self._sums, [], []
        if maxima and not all(reduction.rebased for reduction in sums):
            self._visit(maxima, [])
            maxima = []
        if maxima or sums:
            self._visit(maxima, sums)

    def _ahead(self, array: Scores, lane: Value, column: Value) -> Pointer:
        return array.address(self.rows.first, column + SEGMENT_CLASSES)

    def _visit(self, maxima: list[Reduction], sums: list[Reduction]) -> None:
        """Read the row once. With maxima, each segment's sums are taken against its own."""
        reductions, used = [*maxima, *sums], self._used.get()
        assert len(reductions) <= TOTALS
        counted = self.counted.lane(0)
        is_new = counted & (used == self._known.shape[0])
        with when(is_new), each(0, self.classes, SEGMENT_CLASSES) as start:
            record = self._totals.start + _record_start(start)
            for slot, share in enumerate(self._shares(start, maxima, sums)):
                (record + slot).store(share)
        self._return_if(is_new, integer(NEEDS_SWEEP))
        self._used.set(used + self._sweep_length)

        for group, combiner in ((maxima, MAXIMUM), (sums, SUM)):
            totals = [Variable(constant(combiner.identity, F64, self.lanes)) for _ in group]
            with each(used, where(counted, self._used.get(), used), TOTALS) as start:
                shares = {
                    reduction: (self._known.start + (start + slot)).load().splat(self.lanes)
                    for slot, reduction in enumerate(reductions)
                }
                segment = {key: share.to(self.element) for key, share in shares.items()}
                for total, reduction in zip(totals, group, strict=True):
                    rebased = reduction.rebased if maxima else None
                    share = rebased(segment).to(F64) if rebased else shares[reduction]
                    total.set(combiner.join(total.get(), share))
            for total, reduction in zip(totals, group, strict=True):
                reduction.value = total.get().to(F64 if reduction.is_position else self.element)

    def _shares(self, start: Value, maxima: list[Reduction], sums: list[Reduction]) -> list[Value]:
        lane, stop = integer(0), at_most(start + SEGMENT_CLASSES, self.classes)
        shares = []
        if maxima:
            tops = self._reduce_row(lane, start, stop, maxima, MAXIMUM)
            for reduction, top in zip(maxima, tops, strict=True):
                # A wholly masked segment sums to 0 against 0, but to NaN against -inf.
                reduction.value = where(top > -math.inf, top, 0).splat(self.lanes)
                shares.append(top.to(F64) - (self.offset.to(F64) if reduction.is_position else 0))
        return shares + (self._reduce_row(lane, start, stop, sums, SUM) if sums else [])


def _record_start(column: Value) -> Value:
    return (column >> (SEGMENT_CLASSES.bit_length() - 1)) * TOTALS
