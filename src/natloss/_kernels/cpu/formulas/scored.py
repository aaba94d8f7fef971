"""Rows that are read from memory: logits, and probabilities or counts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.entries import (
    LogitEntry,
    MassEntry,
    ScoredEntry,
    WeighingLogitEntry,
)
from natloss._kernels.cpu.formulas.exponentials import quick_exp
from natloss._kernels.cpu.formulas.floats import frexp, ldexp
from natloss._kernels.cpu.formulas.logarithms import log
from natloss._kernels.cpu.formulas.rows import LIFT, Entry, Rows, nothing, unlifted
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.value import Value, is_finite, is_nan, multiply_add, where
from natloss._kernels.cpu.tiles.base import Cursor, Formula, Segment, Tile


@dataclass(frozen=True)
class Part:
    """One segment of a long row, beside the whole row."""

    top: ScoredEntry
    #: Brings masses measured against the segment's top class to the row's.
    factor: Value
    mass: Value


class ScoredRows(Rows):
    _entry_type: type[ScoredEntry]

    def __init__(self, tile: Tile, array: Scores) -> None:
        self._tile, self._source = tile, tile.source(array)
        self._request_sums(tile)

    def _request_sums(self, tile: Tile) -> None:
        self._top = tile.max(self.read)
        self._below = tile.sum(lambda at: self.at(at).lifted_below, self._rebased_below)
        self._ties = tile.sum(
            lambda at: where(self.at(at).is_top, at.index.like(1), nothing()),
            lambda segment: where(self.part(segment).top.is_top, segment[self._ties], 0),
        )

    def part(self, segment: Segment) -> Part:
        top = self._entry(segment[self._top])
        own_top_mass = self._mass_as_top(top.score)
        factor = where(own_top_mass > 0, top.mass.value / own_top_mass, 0)
        own_total = multiply_add(segment[self._ties], own_top_mass, unlifted(segment[self._below]))
        return Part(top, factor, factor * own_total)

    def _rebased_below(self, segment: Segment) -> Value:
        part = self.part(segment)
        return where(part.top.is_top, segment[self._below], part.mass * 2.0**LIFT)

    def read(self, cursor: Cursor) -> Value:
        return cursor.read(self._source)

    def pick(self, label: Value) -> Callable[[], Entry]:
        """The entry at each row's label, to be had after the next sweep."""
        score = self._tile.pick(self._source, label)
        return lambda: self._entry(score())

    def _entry_at(self, cursor: Cursor) -> Entry:
        return self._entry_type(self.read(cursor), cursor.row(self.top))

    def _entry(self, score: Value) -> ScoredEntry:
        """For one score of each row."""
        return self._entry_type(score, self.top)

    @abstractmethod
    def _mass_as_top(self, score: Value) -> Value: ...

    @property
    def top(self) -> Value:
        return self._top.value

    @property
    def top_mass(self) -> Value:
        return self._mass_as_top(self.top)

    @property
    def rest_mass(self) -> Value:
        return multiply_add(self._ties.value - 1, self.top_mass, unlifted(self._below.value))

    @property
    @abstractmethod
    def logsumexp(self) -> Value: ...


class LogitRows(ScoredRows):
    _entry_type: type[LogitEntry] = LogitEntry

    def probabilities(self, scale: Value) -> Formula:
        """The scale goes into the exponent, and what would then be subnormal is 0."""
        size, total = frexp(abs(scale)), frexp(self.total_mass)
        assert size.exponent is not None and total.exponent is not None
        mantissa = where(scale < 0, -size.mantissa, size.mantissa) / total.mantissa
        mantissa = where(is_finite(scale), mantissa, scale)
        octaves = where(is_finite(scale), size.exponent - total.exponent, 0)
        return lambda at: quick_exp(self.at(at).log, at.row(octaves)) * at.row(mantissa)

    def _mass_as_top(self, score: Value) -> Value:
        return score.like(1)

    @property
    def logsumexp(self) -> Value:
        return self.top + self.top_surprisal

    def check(self, batch: Batch) -> None:
        # An infinite top logit makes its own difference NaN, so this catches that too.
        batch.flag(undefined=is_nan(self.rest_mass))


class WeighingLogitRows(LogitRows):
    _entry_type = WeighingLogitEntry


class MassRows(ScoredRows):
    """Probabilities or counts."""

    _entry_type = MassEntry

    def __init__(self, tile: Tile, array: Scores, tolerance: Value) -> None:
        super().__init__(tile, array)
        self._tolerance = tolerance
        self._lowest_negated = tile.max(lambda at: -self.read(at))

    def _mass_as_top(self, score: Value) -> Value:
        return frexp(score).mantissa

    @property
    def scale_exponent(self) -> Value:
        """A score is its mass times 2 to this power."""
        exponent = frexp(self.top).exponent
        assert exponent is not None
        return exponent

    @property
    def logsumexp(self) -> Value:
        return log(self.top) + self.top_surprisal

    def check(self, batch: Batch) -> None:
        has_nan = is_nan(self.rest_mass)
        row_sum = ldexp(self.total_mass, self.scale_exponent)
        batch.flag(
            undefined=has_nan | ~(self.top > 0) | ~is_finite(self.top),
            bad=(self._lowest_negated.value > 0)
            | (abs(row_sum - 1) > batch.option(self._tolerance)),
        )
