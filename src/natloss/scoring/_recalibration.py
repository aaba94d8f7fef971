"""What recalibrating the predictions would save, judged on rows that the fit has not seen."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

import natloss as nl
from natloss._kernels.protocol import Array
from natloss.scoring import _outcomes
from natloss.scoring._sample import Sample

FOLDS = 5
_COLDEST, _HOTTEST = 0.01, 100.0
_LARGEST_LOG_ODDS = 1e6


class Recalibration(NamedTuple):
    #: It may be negative.
    saving: float
    method: str
    temperature: float | None


def recalibrate(
    sample: Sample, loss: Array, weight: Array | None, clusters: Array | None
) -> Recalibration | None:
    """The last three are of the sampled rows. None if those cannot be split."""
    if clusters is None:
        units = np.argsort(np.argsort(sample.keys))
    else:  # a cluster stays whole, and takes its place from its first row's key
        _, firsts, members = np.unique(clusters, return_index=True, return_inverse=True)
        units = np.argsort(np.argsort(sample.keys[firsts]))[members]
    if not units.any():
        return None
    # A weight that underflowed to 0 could leave a fold or a block with none.
    weight = np.ones(len(loss)) if weight is None else np.maximum(weight / weight.mean(), 1e-300)
    logs, outcomes = sample.log_probabilities, sample.outcomes
    is_binary, after = logs.shape[1] == 2, np.empty(len(loss))
    temperature = None if is_binary else _best_temperature(logs, outcomes, weight)
    for fold in np.unique(units % FOLDS):
        is_held = units % FOLDS == fold
        seen = logs[~is_held], outcomes[~is_held], weight[~is_held]
        if is_binary:
            positives = _outcomes.as_shares(outcomes[is_held], 2)[:, 1]
            after[is_held] = nl.binary_cross_entropy(
                nl.Probs(positives), _isotonic(*seen, logs[is_held])
            )
        else:
            cooled = nl.Logits(logs[is_held] / _best_temperature(*seen))
            after[is_held] = nl.cross_entropy(_wrapped(outcomes[is_held]), cooled)
    saving = float(np.average(loss - after, weights=weight))
    return Recalibration(saving, "isotonic" if is_binary else "temperature", temperature)


def _wrapped(outcomes: Array) -> Any:
    return nl.Labels(outcomes) if outcomes.ndim == 1 else nl.Probs(outcomes)


def _best_temperature(logs: Array, outcomes: Array, weight: Array) -> float:
    # float32 is twice as fast, and its error is far below that of the sample.
    truth = _wrapped(outcomes if outcomes.ndim == 1 else outcomes.astype(np.float32))
    narrow = np.where(logs == -np.inf, logs, np.maximum(logs, -1e30)).astype(np.float32)

    def loss_at(log_temperature: float) -> float:
        q = nl.Logits(narrow * np.float32(math.exp(-log_temperature)))
        return float(np.average(nl.cross_entropy(truth, q), weights=weight))

    bounds = math.log(_COLDEST), math.log(_HOTTEST)
    return math.exp(optimize.minimize_scalar(loss_at, bounds=bounds, options={"xatol": 1e-3}).x)


def _isotonic(logs: Array, outcomes: Array, weight: Array, new_logs: Array) -> Array:
    """The probability of the second class for each new row, by a monotone fit to the others."""
    levels, members = np.unique(_log_odds(logs), return_inverse=True)
    rows = np.bincount(members, weight)
    positives = np.bincount(members, weight * _outcomes.as_shares(outcomes, 2)[:, 1])
    edges = optimize.isotonic_regression(positives / rows, weights=rows).blocks
    # The added half and one keep a pure block from costing a new row infinity.
    fitted = (np.add.reduceat(positives, edges[:-1]) + 0.5) / (
        np.add.reduceat(rows, edges[:-1]) + 1
    )
    found: Array = np.interp(_log_odds(new_logs), levels, np.repeat(fitted, np.diff(edges)))
    return found


def _log_odds(logs: Array) -> Array:
    odds: Array = np.clip(logs[:, 1] - logs[:, 0], -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    return odds
