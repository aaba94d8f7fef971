"""What recalibrating the predictions would save, judged on rows that the fit has not seen."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate, Losses
from natloss.scoring import _outcomes
from natloss.scoring._maps import Fitter, Map
from natloss.scoring._measuring import Measured
from natloss.scoring._multilabel import mean_of_labels
from natloss.scoring._tally import MOST_CELLS, Sample

FOLDS = 5
# In a table larger than a report's sample, no more folds are held out than give so many units.
_ENOUGH_HELD_OUT = 10_000
#: Fits a map to the rows that have weight, from a map to start at.
Fit = Callable[[Array, Map], Map]


class Trial(NamedTuple):
    """A kind of map, and its losses in the rows that were held out."""

    fit: Fit
    losses: Losses
    mean: float
    #: The last fold's map, which is a good start for another fit.
    last: Map


class CrossValidation:
    """Splits rows into folds that keep clusters whole, and tries maps on them."""

    def __init__(self, sample: Sample, weight: Array | None, clusters: Array | None) -> None:
        """The weights and clusters are those of the sample's rows."""
        self._logs, self._outcomes = sample.log_probabilities, sample.outcomes
        if clusters is None:
            units = _ranks(sample.keys)
        else:  # a cluster takes its place from its first row's key
            _, firsts, members = np.unique(clusters, return_index=True, return_inverse=True)
            units = _ranks(sample.keys[firsts])[members]
        #: The number of rows or clusters. With one, nothing can be held out.
        self.units, folds = int(units.max()) + 1, FOLDS
        if self._logs.size > MOST_CELLS:
            folds = min(-(-FOLDS * _ENOUGH_HELD_OUT // self.units), FOLDS)
        self._folds = [np.flatnonzero(units % FOLDS == n) for n in range(min(folds, self.units))]
        #: The rows that are held out, in the order of a trial's losses.
        self.held_out, self.is_single = np.concatenate(self._folds), folds == 1
        self.weight, self._clusters = np.ones(len(units)), clusters
        if weight is not None:  # one that underflowed to 0 could leave a fold with none
            self.weight = np.maximum(weight / weight.mean(), 1e-300)

    def trial(self, fit: Fit, start: Map) -> Trial:
        """Score each fold under a map that is fitted to the others."""
        parts = []
        for rows in self._folds:
            weight = self.weight.copy()
            weight[rows] = 0
            last = fit(weight, start)
            # Biases are not fitted so closely that a start which has seen the fold is forgotten.
            start = start if last.biases else last
            parts.append(losses_of(last.logits(self._logs[rows]), self._outcomes[rows]))
        losses = Losses(*map(np.concatenate, zip(*parts, strict=True)))
        return Trial(fit, losses, self.mean(losses), last)

    def mean(self, losses: Losses) -> float:
        """The weighted mean of the held-out rows' losses."""
        return float(np.average(losses.loss, weights=self.weight[self.held_out]))

    def saving(self, before: Losses, after: Losses) -> Estimate:
        """The mean of one loss less another, given those of the held-out rows."""
        clusters = None if self._clusters is None else self._clusters[self.held_out]
        return intervals.mean_difference(before, after, self.weight[self.held_out], clusters)


def losses_of(logits: Array, outcomes: Array) -> Losses:
    """Each row's loss and margin."""
    if outcomes.ndim == 2:
        measured = Measured(outcomes, logits, None, None)
        return Losses(measured.loss, measured.margin)
    summary = nl.summarize(nl.Labels(outcomes), nl.Logits(logits))
    return Losses.of(-summary.log_prob.astype(np.float64), summary.entropy)


def _ranks(keys: Array) -> Array:
    ranks = np.empty(len(keys), np.int64)
    ranks[np.argsort(keys)] = np.arange(len(keys))
    return ranks


class Miscalibration(NamedTuple):
    """What a map would save in the mean loss of held-out rows, which may be negative."""

    saving: float
    interval: list[float] | None
    method: str
    map: Map


def miscalibration(
    sample: Sample, losses: Losses, weight: Array | None, clusters: Array | None
) -> Miscalibration | None:
    """Recalibrate a sample, whose rows have these losses. None if it is one row or one cluster."""
    if not len(sample.keys) or (folds := CrossValidation(sample, weight, clusters)).units < 2:
        return None
    logs, outcomes, rows = sample.log_probabilities, sample.outcomes, folds.held_out
    if logs.ndim == 2:
        whole, held_out, fitted = _recalibrate(folds, logs, outcomes)
    else:
        whole, (held_out, fitted) = Map(), _recalibrate_each_label(sample, weight, clusters)
    before = losses.of_rows(rows)
    # The saving of held-out rows falls short of the true one, and that of the fit's own exceeds it.
    low, high = folds.saving(before, held_out), folds.saving(before, fitted)
    ends = low.interval and high.interval and [*low.interval, *high.interval]
    method = "temperature" if whole.temperature else "isotonic"
    return Miscalibration(low.mean, ends and [ends[0], max(ends)], method, whole)


def _recalibrate(
    folds: CrossValidation, logs: Array, outcomes: Array
) -> tuple[Map, Losses, Losses]:
    """The map that all rows give, their losses when held out, and their losses under that map."""
    fitter, rows = Fitter(logs, outcomes), folds.held_out
    if logs.shape[1] == 2:
        best = folds.trial(fitter.isotonic, Map())
    else:
        # With many classes and few rows, biases fit noise and hide what a temperature would save.
        plain = folds.trial(fitter.temperature, Map())
        biased = folds.trial(fitter.temperature_and_biases, plain.last)
        best = min(plain, biased, key=lambda trial: trial.mean)
    whole = best.fit(folds.weight, best.last)
    return whole, best.losses, losses_of(whole.logits(logs), outcomes).of_rows(rows)


def _recalibrate_each_label(
    sample: Sample, weight: Array | None, clusters: Array | None
) -> tuple[Losses, Losses]:
    """Like `_recalibrate`'s losses, as means over several yes-or-no forecasts."""
    found = []
    for logs, yes in zip(sample.log_probabilities.swapaxes(0, 1), sample.outcomes.T, strict=True):
        outcomes = _outcomes.as_labels_if_one_hot(np.c_[1 - yes, yes])
        own = sample._replace(log_probabilities=logs, outcomes=outcomes)
        found.append(_recalibrate(CrossValidation(own, weight, clusters), logs, outcomes)[1:])
    held_out, fitted = (mean_of_labels(*part) for part in np.transpose(found, (1, 2, 3, 0)))
    return held_out, fitted
