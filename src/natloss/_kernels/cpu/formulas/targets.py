"""Rows that only a first argument can be: labels, and targets taken as given."""

from __future__ import annotations

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.entries import PlainEntry
from natloss._kernels.cpu.formulas.logarithms import log
from natloss._kernels.cpu.formulas.rows import Entry, Rows
from natloss._kernels.cpu.simd.value import F64, Value, multiply_add, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile


class LabelRows(Rows):
    """One-hot rows mixed with the uniform distribution, made up as they are read."""

    def __init__(self, batch: Batch, tile: Tile) -> None:
        self._index = tile.index_of(batch.label)
        self._one = batch.rows.constant(1)
        smoothing, classes = batch.arguments.smoothing, batch.arguments.classes.to(F64)
        other = smoothing / (classes * (1 - smoothing) + smoothing)
        self._other, self._smoothed = batch.option(other), smoothing > 0
        self._rest = batch.option(other * (classes - 1)).splat(tile.lanes)

    def _entry_at(self, cursor: Cursor) -> Entry:
        is_label = cursor.index == cursor.row(self._index)
        mass = where(is_label, 1, self._other)
        log_mass = where(is_label, 0, log(self._other))
        return PlainEntry(mass, is_label | self._smoothed, log_mass)

    @property
    def top_mass(self) -> Value:
        return self._one

    @property
    def rest_mass(self) -> Value:
        return self._rest

    def check(self, batch: Batch) -> None:
        """The batch has checked the labels."""


class GivenRows(Rows):
    """Targets that are taken as given, so their total counts as 1 whatever they sum to."""

    def __init__(self, batch: Batch, tile: Tile) -> None:
        self._source, self._one = tile.source(batch.p), batch.rows.constant(1)
        smoothing = batch.arguments.smoothing
        self.kept = batch.option(1 - smoothing)
        self._added = batch.option(smoothing / batch.arguments.classes.to(F64))

    def _entry_at(self, cursor: Cursor) -> Entry:
        mass = multiply_add(cursor.read(self._source), self.kept, self._added)
        return PlainEntry(mass, mass != 0)

    @property
    def top_mass(self) -> Value:
        return self._one

    @property
    def rest_mass(self) -> Value:
        return self._one.like(0)

    def check(self, batch: Batch) -> None:
        """No target is bad, and a NaN reaches every result by itself."""
