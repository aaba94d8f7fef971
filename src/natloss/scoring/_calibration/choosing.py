"""Chooses the map that does best on held-out rows, and fits it to all of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.display import counted
from natloss._reporting.refusal import Refusal
from natloss.scoring._maps import Fitter, Map
from natloss.scoring._recalibration import CrossValidation, Trial, losses_of
from natloss.scoring._tally import MOST_CELLS, Sample

_FLOORS = (1e-100, 1e-30, 1e-15, 1e-9, 1e-6, 1e-4, 1e-3, 1e-2)
# A floor must save so many nats in all, on a sample of at most so many cells.
_WORTH_A_FLOOR, _SAMPLED_CELLS = 3.0, 2**20


def choose(
    logs: Array, outcomes: Array, weight: Array | None, clusters: Array | None
) -> dict[str, Any]:
    """The fields of a `Calibrator` that describe its map and what that saves."""
    keys = np.random.default_rng(0).random(len(logs))
    folds = CrossValidation(Sample(keys, np.arange(len(logs)), logs, outcomes), weight, clusters)
    noun, rows = "row" if clusters is None else "cluster", folds.held_out
    if folds.units < 2:
        raise Refusal(f"A calibrator cannot be judged on one {noun}. Give it more.")
    floor = _floor_for_zeros(logs)
    plain = Fitter(logs, outcomes, floor)
    rough = _best_floor(logs, outcomes, folds.weight, floor)
    scaling = plain if rough.floor == floor else Fitter(logs, outcomes, rough.floor)
    trials = {"none": folds.trial(plain.unchanged, Map())}
    trials["temperature"] = folds.trial(scaling.temperature, rough)
    biased = _with_biases(folds, scaling, trials["temperature"], logs.size > MOST_CELLS)
    if logs.shape[1] == 2:
        trials |= {"logistic": biased, "isotonic": folds.trial(plain.isotonic, Map())}
    else:
        trials["temperature_and_biases"] = biased
    best = trials[method := _best_method(folds, trials)]
    before = losses_of(logs[rows], outcomes[rows]) if floor else trials["none"].losses
    # The best of several flatters itself, so the interval must hold for each of them.
    saving = folds.saving(before, best.losses)._replace(comparisons=len(trials) - 1)
    notices = []
    if folds.units < intervals.ENOUGH_UNITS:
        notices.append(f"With only {counted(folds.units, noun)}, the choice is rough.")
    if saving.mean == math.inf:
        notices.append("The true class had probability 0 in some rows, so the saving is infinite.")
    return best.fit(folds.weight, best.last)._asdict() | {
        "method": method,
        "held_out_rows": len(rows),
        "log_loss": folds.mean(before),
        "held_out_losses": {name: trial.mean for name, trial in trials.items()},
        "saving": saving.mean,
        "saving_interval": saving.within(-math.inf),
        "notices": notices,
    }


def _best_method(folds: CrossValidation, trials: dict[str, Trial]) -> str:
    """The one with the lowest loss. Isotonic steps must lead by a standard error, being noisy."""
    best, second, *_ = sorted(trials, key=lambda method: trials[method].mean)
    if best != "isotonic":
        return best
    lead = folds.saving(trials[second].losses, trials[best].losses)
    return best if lead.mean > (lead.standard_error or 0) else second


def _with_biases(folds: CrossValidation, fitter: Fitter, plain: Trial, is_large: bool) -> Trial:
    """Try biases beside a temperature. A large table ends after one step, if that does harm."""
    start = plain.last
    if is_large:
        if (rough := folds.trial(fitter.rough_biases, start)).mean > plain.mean:
            return rough
        start = rough.last if folds.is_single else start  # else it has seen the other folds
    return folds.trial(fitter.temperature_and_biases, start)


def _floor_for_zeros(logs: Array) -> float:
    """What a probability of 0 counts as: less than any other, and than half a case in the table."""
    if logs.min() > -np.inf:
        return 0.0
    least = math.exp(logs.min(where=logs > -np.inf, initial=0))
    return max(min(least, 1 / logs.size) / 2, 1e-300)


def _best_floor(logs: Array, outcomes: Array, weight: Array, floor: float) -> Map:
    """A sample's temperature, with a higher floor if very unlikely labels would spoil that."""
    step = -(-logs.size // _SAMPLED_CELLS)
    logs, outcomes, weight = (np.ascontiguousarray(v[::step]) for v in (logs, outcomes, weight))
    of_truth = logs[outcomes > 0] if outcomes.ndim == 2 else logs[np.arange(len(logs)), outcomes]
    least, classes = math.exp(of_truth.min()), logs.shape[1]
    totals, fit = [], Map()
    for each in (floor, *(f for f in _FLOORS if max(floor, least) < f <= 0.1 / classes)):
        fit = Fitter(logs, outcomes, each).temperature(weight, fit)
        total = (weight * losses_of(fit.logits(logs), outcomes).loss).sum()
        totals.append((total + _WORTH_A_FLOOR * (each != floor), fit))
    return min(totals)[1]
