"""Weighted means of losses, and comparisons of two models, with 95% intervals.

A confident model's loss comes from rare mistakes. A small sample may hold none, and then its
variance is far too low. So each end of Student's interval is computed as if the sample held one
more mistake, as Fay and Feuer's interval for a weighted count does. If that would move the
mean by s, the end lies s + t·√(standard error² + s²) from it. The standard error is a jackknife's,
over rows or clusters. `docs/accuracy.md` has the measured coverage.

- The mistake costs what the model's less confident rows would lose with another label. How far up
  in confidence mistakes can reach is judged from how many were made.
- In a comparison it costs what one model would lose beyond the other, so identical models have the
  interval 0 to 0.
- Unequal weights and dependent rows make it count for more. Until mistakes show otherwise, the
  rows of a cluster are taken to fail together.
- s is at least the pull of the rows or clusters that skew the sample.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from natloss._kernels.protocol import Array

#: So many rows or clusters are "a few".
FEW = 5
#: With fewer rows or clusters than this, an interval is rough, and a group is marked as small.
ENOUGH_UNITS = 30
# The scale of a model's mistakes is set as if it had made so many more, and is read from so many
# more rows than that, which steadies it.
_SPARE_MISTAKES, _SPARE_ROWS = 1.5, 4


class Losses(NamedTuple):
    """One model's loss in each row, and its margin there, from `margins`."""

    loss: Array
    margin: Array

    @classmethod
    def of(cls, loss: Array, entropy: Array) -> Losses:
        """The losses of a model whose predictions have this entropy in each row."""
        return cls(loss, margins(loss, entropy))

    def of_rows(self, rows: Array | slice) -> Losses:
        return Losses(self.loss[rows], self.margin[rows])


class Estimate(NamedTuple):
    """A weighted mean, and what its interval is made from."""

    mean: float
    #: The rows, or clusters, that count as independent.
    units: int
    #: None for a mean that is not finite, or that rests on one unit.
    standard_error: float | None = None
    #: The share of the variance that the few most extreme units make.
    dominance: float = 0.0
    #: The number of independent rows of equal weight that would be as informative.
    effective_rows: float = 1.0
    #: The same number, if the rows of each cluster were copies of one another.
    effective_units: float = 1.0
    #: How far one more extreme unit could move the mean, down and up.
    shifts: tuple[float, float] = (0.0, 0.0)
    #: The number of intervals, with this one, that must hold at once. They share the 5% equally.
    comparisons: int = 1

    @property
    def interval(self) -> tuple[float, float] | None:
        """The ends of the 95% interval, or None if there is no standard error."""
        if self.standard_error is None:
            return None
        t = float(special.stdtrit(max(self.effective_units - 1, 1), 1 - 0.025 / self.comparisons))
        down, up = (shift + t * math.hypot(self.standard_error, shift) for shift in self.shifts)
        return self.mean - down, self.mean + up

    def within(self, low: float = 0.0, high: float = math.inf) -> list[float] | None:
        """The interval, cut to the values that are possible."""
        return (ends := self.interval) and [min(max(end, low), high) for end in ends]

    def allowing(self, down: float, up: float) -> Estimate:
        """The same estimate, allowing at least for one more row so far below or above the rest."""
        rows, (lower, upper) = self.effective_rows + 1, self.shifts
        return self._replace(shifts=(max(down / rows, lower), max(up / rows, upper)))


def margins(loss: Array, entropy: Array) -> Array:
    """How much more each row would lose, on average, had its label been another class.

    With two classes that is the log-odds of the true one. It is 0 for a row that is a mistake
    already, and infinite for one whose true class had probability 1.
    """
    with np.errstate(all="ignore"):
        # (entropy - loss) / (1 - exp(-loss)), by tanh, which NumPy computes far faster than expm1.
        half = np.maximum(loss / 2, 1e-30, dtype=np.float32)
        found = np.where(loss > 0, (entropy / loss - 1) * (half / np.tanh(half) + half), np.inf)
        return np.fmax(found, 0, dtype=np.float32)


def estimate(values: Array, weights: Array | None, clusters: Array | None) -> Estimate:
    """The mean with the jackknife's standard error, allowing for the skew that the units show."""
    if weights is not None:
        counts = weights > 0
        values, weights = values[counts], weights[counts] / weights.max()
        clusters = None if clusters is None else clusters[counts]
    with np.errstate(all="ignore"):
        mean = float(np.average(values, weights=weights))
        if not math.isfinite(mean):
            return Estimate(mean, len(values))
        pulls, rows = values - mean, float(len(values))
        if weights is not None:
            pulls *= weights
            rows = effective_count(weights)
        effective_units = rows
        if clusters is not None:
            members = _renumbered(clusters)
            weights = np.bincount(members, weights)
            spread = (weights * np.bincount(members, pulls * (values - mean))).sum()
            pulls = np.bincount(members, pulls).astype(np.float64)
            # The share of the spread that lies between clusters. Without any, assume the worst.
            between = np.square(pulls).sum() / spread if spread else 1.0
            effective_units = effective_count(weights)
            rows = float(min(rows, np.divide(effective_units, between)))
        if (units := len(pulls)) < 2:
            return Estimate(mean, units)
        # What leaving each unit out would do to the mean.
        pulls /= units - 1 if weights is None else weights.sum() - weights
        squares = np.square(pulls)
        total = float(squares.sum())
        pulls /= total or 1
        # The typical pull of the units that make the variance, which is 0 if they are symmetric.
        skew = float(np.einsum("i,i", pulls, squares))
    if not math.isfinite(total):
        return Estimate(mean, units)
    # Smaller squares than these cannot help to make half of the total.
    largest = np.sort(squares[squares > total / (1000 * FEW)])[-FEW:]
    error = math.sqrt(total * (units - 1) / units)
    dominance, shifts = float(largest.sum()) / (total or 1), (max(-skew, 0), max(skew, 0))
    return Estimate(mean, units, error, dominance, rows, effective_units, shifts)


def mean_loss(model: Losses, weights: Array | None, clusters: Array | None) -> Estimate:
    """The mean loss, allowing for a mistake that the sample happened to miss."""
    found, margin = estimate(model.loss, weights, clusters), _counted(model.margin, weights)
    found = _with_rows_limited(found, margin)
    chances = _chances_of_mistake(margin, found.units)
    return found.allowing(0, _cost_of_mistake(chances, np.where(margin < np.inf, margin, 0)))


def mean_difference(
    own: Losses, other: Losses, weights: Array | None, clusters: Array | None
) -> Estimate:
    """The mean of one model's loss less another's, allowing for one more mistake of either."""
    with np.errstate(invalid="ignore"):
        found = estimate(own.loss - other.loss, weights, clusters)
    if found.standard_error is None:
        return found
    first, second = _counted(own.margin, weights), _counted(other.margin, weights)
    found = _with_rows_limited(found, first, second)
    # Each model has a say on where mistakes may fall, in proportion to its likelihood.
    log_ratio = found.mean * found.effective_rows
    chances = float(special.expit(-log_ratio)) * _chances_of_mistake(first, found.units)
    chances += float(special.expit(log_ratio)) * _chances_of_mistake(second, found.units)
    gaps = _finite(first, second) - _finite(second, first)
    # A few doubtful rows cannot settle which of the two the next mistake would hurt more.
    doubt = 1 / (1 + float(chances.sum()))
    costs = (np.maximum(gap, -doubt * gap) for gap in (-gaps, gaps))
    return found.allowing(*(_cost_of_mistake(chances, each) for each in costs))


def verdict(difference: Estimate) -> str:
    """Whether the first model is "better" or "worse" beyond the interval, or that is "unclear"."""
    # Without an interval, only an infinite loss decides.
    low, high = difference.interval or (difference.mean if math.isinf(difference.mean) else 0,) * 2
    return "better" if high < 0 else "worse" if low > 0 else "unclear"


def without_impossible(
    own: Losses, other: Losses, weights: Array | None, clusters: Array | None
) -> dict[str, Any] | None:
    """Count the rows where either loss is infinite, and compare the rest. None if there is none."""
    counts = np.ones(len(own.loss), bool) if weights is None else weights > 0
    in_own, in_other = (counts & (model.loss == np.inf) for model in (own, other))
    if not (is_impossible := in_own | in_other).any():
        return None
    rest = None
    if (is_left := counts & ~is_impossible).any():
        left = is_left * (1.0 if weights is None else weights)
        paired = mean_difference(own, other, left, clusters)
        rest = {
            "count": int(is_left.sum()),
            "losses": [estimate(model.loss, left, None).mean for model in (own, other)],
            "difference": paired.mean,
            "difference_interval": paired.interval and list(paired.interval),
            "verdict": verdict(paired),
        }
    by_model = [int(in_own.sum()), int(in_other.sum())]
    return {"count": int(is_impossible.sum()), "by_model": by_model, "rest": rest}


def effective_count(weights: Array) -> float:
    """Kish's number of equal weights that would give a mean as precise."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def _renumbered(clusters: Array) -> Array:
    """Clusters numbered from 0, without gaps."""
    if clusters.dtype.kind != "i" or clusters.min() < 0 or clusters.max() > 4 * len(clusters):
        return np.unique(clusters, return_inverse=True)[1]
    members: Array = (np.cumsum(np.bincount(clusters) > 0) - 1)[clusters]  # with no sort
    return members


def _counted(values: Array, weights: Array | None) -> Array:
    return values if weights is None else values[weights > 0]


def _with_rows_limited(found: Estimate, *margins: Array) -> Estimate:
    """Count a cluster as at most one independent row more than the sample has mistakes.

    Only mistakes can show that a cluster's rows do not all fail together.
    """
    mistakes = min(int(np.count_nonzero(margin == 0)) for margin in margins)
    most = found.effective_units * (1 + mistakes)
    return found._replace(effective_rows=min(found.effective_rows, most))


def _chances_of_mistake(margin: Array, units: int) -> Array:
    """Roughly how likely each row that is right was to be a mistake instead.

    A calibrated model's chance falls as exp(-margin), and an overconfident one's as
    exp(-margin / T). About as many right rows have a margin below T as there are mistakes, which
    gives T. The rows of a cluster may fail together, so they share one chance.
    """
    is_right = margin > 0
    mistakes, per_unit = len(margin) - int(np.count_nonzero(is_right)), len(margin) / units
    if not (doubtful := int(np.count_nonzero(margin < np.inf)) - mistakes):
        return np.zeros_like(margin)
    rank = min(round(mistakes + _SPARE_ROWS * per_unit), doubtful)
    at_rank = float(np.partition(margin, mistakes + rank - 1)[mistakes + rank - 1])
    scale = at_rank * min((mistakes + _SPARE_MISTAKES * per_unit) / rank, 1)
    chances: Array = np.exp(margin / -max(scale, 1)) * is_right / per_unit
    return chances


def _cost_of_mistake(chances: Array, costs: Array) -> float:
    """The typical cost of those mistakes that make the variance of the total cost.

    It is no more than the total's standard deviation, so that very unlikely ones count for little.
    """
    terms = chances * costs * costs
    if not (variance := float(terms.sum(dtype=np.float64))):
        return 0.0
    terms *= costs
    return min(float(terms.sum(dtype=np.float64)) / variance, math.sqrt(variance))


def _finite(margin: Array, other: Array) -> Array:
    """Margins with a finite one for each probability of 1, which is usually a rounded one.

    It counts as odds of n² to 1, or as the other model's if those are higher.
    """
    if margin.max() < np.inf:
        return margin
    least = np.maximum(np.where(other < np.inf, other, 0), 2 * math.log(len(margin)))
    return np.where(margin < np.inf, margin, least)
