"""Every way to write a distribution, brought to one form: masses measured against the largest.

With s the mass of the other classes over the top one's, log q = log(mass / top) - log1p(s). Both
parts are at most 0, so nothing cancels, and leaving the top class out of s keeps a tiny loss from
rounding to 0.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.elementary import (
    Mass,
    decay,
    frexp,
    ldexp,
    log,
    log1p,
    log_mass_ratio,
)
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.value import F64, Value, is_finite, is_nan, multiply_add, where
from natloss._kernels.cpu.tiles.base import Cursor, Segment, Tile


@dataclass(frozen=True)
class Entry:
    """One class of a row. LLVM drops whatever a formula does not use."""

    score: Value
    mass: Mass
    #: log(mass / top mass)
    log: Value
    #: Half of that, which stays finite for any two finite logits.
    half_log: Value
    is_top: Value


@dataclass(frozen=True)
class Part:
    """One segment of a long row, beside the whole row."""

    top: Entry
    #: Brings masses measured against the segment's top class to the row's.
    factor: Value
    mass: Value


class Rows(ABC):
    """A tile's rows of one distribution. The properties hold once the tile has been swept."""

    def at(self, cursor: Cursor) -> Entry:
        return cursor.once(self._entry_at)

    @abstractmethod
    def _entry_at(self, cursor: Cursor) -> Entry: ...

    @property
    @abstractmethod
    def top_mass(self) -> Value: ...

    @property
    @abstractmethod
    def rest_mass(self) -> Value:
        """The mass of all classes but one top class."""

    @abstractmethod
    def check(self, batch: Batch) -> None:
        """Flag the rows that are undefined or bad."""

    @property
    def total_mass(self) -> Value:
        return self.top_mass + self.rest_mass

    @property
    def rest_odds(self) -> Value:
        return self.rest_mass / self.top_mass

    @property
    def top_surprisal(self) -> Value:
        return log1p(self.rest_odds)


class ScoredRows(Rows):
    """Rows that are read from memory."""

    def __init__(self, tile: Tile, array: Scores) -> None:
        self._tile, self._source = tile, tile.source(array)
        self._top = tile.max(self.read)
        # Adding -0 changes nothing, unlike adding 0, so LLVM can make these masked additions.
        self._below = tile.sum(
            lambda at: where(self.at(at).is_top, -0.0, self.at(at).mass.value), self._rebased_below
        )
        self._ties = tile.sum(
            lambda at: where(self.at(at).is_top, at.index.like(1), -0.0),
            lambda segment: where(self.part(segment).top.is_top, segment[self._ties], 0),
        )

    def part(self, segment: Segment) -> Part:
        top = self._entry(segment[self._top], lambda value: value)
        own_top_mass = self._mass_as_top(top.score)
        factor = where(own_top_mass > 0, top.mass.value / own_top_mass, 0)
        own_total = multiply_add(segment[self._ties], own_top_mass, segment[self._below])
        return Part(top, factor, factor * own_total)

    def _rebased_below(self, segment: Segment) -> Value:
        part = self.part(segment)
        return where(part.top.is_top, segment[self._below], part.mass)

    def read(self, cursor: Cursor) -> Value:
        return cursor.read(self._source)

    def pick(self, label: Value) -> Callable[[], Entry]:
        """The entry at each row's label, to be had after the next sweep."""
        score = self._tile.pick(self._source, label)
        return lambda: self._entry(score(), lambda value: value)

    def _entry_at(self, cursor: Cursor) -> Entry:
        return self._entry(self.read(cursor), cursor.row)

    @abstractmethod
    def _entry(self, score: Value, of_row: Callable[[Value], Value]) -> Entry: ...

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
        return multiply_add(self._ties.value - 1, self.top_mass, self._below.value)

    @property
    @abstractmethod
    def logsumexp(self) -> Value: ...


class LogitRows(ScoredRows):
    def _entry(self, score: Value, of_row: Callable[[Value], Value]) -> Entry:
        top = of_row(self.top)
        shifted = score - top
        mass = replace(decay(shifted), possible=score > -math.inf)
        return Entry(score, mass, shifted, multiply_add(score, 0.5, top * -0.5), shifted == 0)

    def _mass_as_top(self, score: Value) -> Value:
        return score.like(1)

    @property
    def logsumexp(self) -> Value:
        return self.top + self.top_surprisal

    def check(self, batch: Batch) -> None:
        # An infinite top logit makes its own difference NaN, so this catches that too.
        batch.flag(undefined=is_nan(self.rest_mass))


class MassRows(ScoredRows):
    """Probabilities or counts, scaled by a power of two so that no sum can overflow."""

    def __init__(self, tile: Tile, array: Scores, tolerance: Value) -> None:
        super().__init__(tile, array)
        self._tolerance = tolerance
        self._lowest_negated = tile.max(lambda at: -self.read(at))

    def _entry(self, score: Value, of_row: Callable[[Value], Value]) -> Entry:
        top, parts = frexp(of_row(self.top)), frexp(score)
        assert parts.exponent is not None and top.exponent is not None
        mass = Mass(parts.mantissa, parts.exponent - top.exponent, parts.possible)
        log_ratio = log_mass_ratio(parts, top)
        return Entry(score, mass, log_ratio, log_ratio * 0.5, score == of_row(self.top))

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
        possible = is_label | self._smoothed
        return Entry(mass, Mass(mass, None, possible), log_mass, log_mass * 0.5, is_label)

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
        log_mass = log(mass)
        return Entry(mass, Mass(mass, None, mass != 0), log_mass, log_mass * 0.5, mass == 1)

    @property
    def top_mass(self) -> Value:
        return self._one

    @property
    def rest_mass(self) -> Value:
        return self._one.like(0)

    def check(self, batch: Batch) -> None:
        """No target is bad, and a NaN reaches every result by itself."""


def rows_of_p(batch: Batch, tile: Tile) -> Rows:
    if batch.variant.p == "values":
        return GivenRows(batch, tile)
    if batch.variant.p in ("labels", "smoothed"):
        return LabelRows(batch, tile)
    if batch.variant.p == "logits":
        return LogitRows(tile, batch.p)
    return MassRows(tile, batch.p, batch.arguments.p_tolerance)


def rows_of_q(batch: Batch, tile: Tile) -> ScoredRows:
    if batch.variant.q == "logits":
        return LogitRows(tile, batch.q)
    return MassRows(tile, batch.q, batch.arguments.q_tolerance)


def sweep(batch: Batch, tile: Tile, *distributions: Rows) -> None:
    tile.sweep()
    for rows in distributions:
        rows.check(batch)


class Average:
    """A sum of terms that may each be near the largest float, to be divided by a total mass.

    A shrunken copy of the sum stands in where the plain one overflows.
    """

    _SHRINK = 2.0**-48

    def __init__(
        self,
        tile: Tile,
        term: Callable[[Cursor], Value],
        weight: Callable[[Cursor], Value] | None = None,
    ) -> None:
        def weighted(at: Cursor, factor: float) -> Value:
            value = at.once(term) * factor
            return value if weight is None else where(weight(at) == 0, 0, value * weight(at))

        self._plain = tile.sum(lambda at: weighted(at, 1))
        self._shrunken = tile.sum(lambda at: weighted(at, self._SHRINK))

    def over(self, mass: Value) -> Value:
        plain, shrunken = self._plain.value, self._shrunken.value
        return where(is_finite(plain), plain / mass, shrunken / mass * (1 / self._SHRINK))
