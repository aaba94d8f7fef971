"""What recalibrating the predictions would save, judged on rows that the fit has not seen."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

import natloss as nl
from natloss._kernels.protocol import Array
from natloss.scoring import _outcomes
from natloss.scoring._tally import Sample

FOLDS = 5
_COLDEST, _HOTTEST = 0.01, 100.0
_LARGEST_LOG_ODDS = 1e6
# Of the prior on each class's bias, whose standard deviation is thus about 3.
_BIAS_PRECISION = 0.1


class Recalibration(NamedTuple):
    """The best way found to recalibrate the predictions, and what it saves."""

    #: In the mean loss of held-out rows. It may be negative.
    saving: float
    method: str
    temperature: float | None = None
    biases: list[float] | None = None


def recalibrate(
    sample: Sample, loss: Array, weight: Array | None, clusters: Array | None
) -> Recalibration | None:
    """Recalibrate the sample by cross-validation. None if it is one row or one cluster.

    The losses, weights and clusters are those of the sampled rows.
    """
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
    folds = [units % FOLDS == fold for fold in np.unique(units % FOLDS)]
    if logs.shape[1] == 2:
        after = _isotonic_losses(logs, outcomes, weight, folds)
        return Recalibration(float(np.average(loss - after, weights=weight)), "isotonic")
    # With many classes and few rows, biases fit noise and hide what a temperature would save.
    best, fit = None, np.ones(1)
    for size in (1, 1 + logs.shape[1]):
        fit, after = _scaled_losses(logs, outcomes, weight, folds, np.pad(fit, (0, size - 1)))
        saving = float(np.average(loss - after, weights=weight))
        if best is None or saving > best.saving:
            biases = (fit[1:] - fit[1:].mean()).tolist() if size > 1 else None
            best = Recalibration(saving, "temperature", 1 / float(fit[0]), biases)
    return best


def _scaled_losses(
    logs: Array, outcomes: Array, weight: Array, folds: list[Array], start: Array
) -> tuple[Array, Array]:
    """The fit of `_fit_scaling` to all rows, and each row's loss under a fit to the other folds."""
    # float32 is twice as fast, and its error is far below that of the sample.
    narrow = np.maximum(logs, -_LARGEST_LOG_ODDS).astype(np.float32)
    truth = outcomes if outcomes.ndim == 1 else outcomes.astype(np.float32)
    whole, losses = _fit_scaling(narrow, truth, weight, start), np.empty(len(logs))
    for is_test in folds:
        fit = _fit_scaling(narrow[~is_test], truth[~is_test], weight[~is_test], whole)
        losses[is_test] = nl.cross_entropy(_wrapped(outcomes[is_test]), _scaled(logs[is_test], fit))
    return whole, losses


def _fit_scaling(logs: Array, outcomes: Array, weight: Array, start: Array) -> Array:
    """The best inverse temperature, then a bias for each class if `start` has room for them.

    The biases have a normal prior, so that a class with no rows gets a finite one.
    """
    truth, biases = _wrapped(outcomes), len(start) - 1
    rows = _outcomes.class_totals(outcomes, logs.shape[1], weight)
    # In these units, which are roughly standard errors, the optimiser needs few steps.
    units = np.sqrt(np.r_[weight.sum(), rows[:biases]] / 2 + _BIAS_PRECISION)

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        fit = point / units
        losses, by_logit = nl.cross_entropy_and_grad(truth, _scaled(logs, fit))
        # Not by BLAS, whose threads would spin on the cores that the kernel needs next.
        slope = (weight * np.einsum("ij,ij->i", by_logit, logs)).sum()
        by_bias = np.einsum("i,ij->j", weight.astype(np.float32), by_logit[:, :biases])
        total = (weight * losses).sum() + _BIAS_PRECISION * np.square(fit[1:]).sum() / 2
        gradient = np.r_[slope, by_bias + _BIAS_PRECISION * fit[1:]]
        return float(total), gradient / units

    bounds = [(units[0] / _HOTTEST, units[0] / _COLDEST), *[(None, None)] * biases]
    options = {"gtol": 0.01, "ftol": 1e-8, "maxfun": 100}
    found = optimize.minimize(
        loss_and_gradient, start * units, jac=True, bounds=bounds, options=options
    )
    best: Array = found.x / units
    return best


def _scaled(logs: Array, fit: Array) -> nl.Logits:
    logits = logs * float(fit[0])
    if len(fit) > 1:
        logits += fit[1:].astype(logits.dtype)
    return nl.Logits(logits)


def _wrapped(outcomes: Array) -> Any:
    return nl.Labels(outcomes) if outcomes.ndim == 1 else nl.Probs(outcomes)


def _isotonic_losses(logs: Array, outcomes: Array, weight: Array, folds: list[Array]) -> Array:
    """Each row's loss under a monotone fit to the other folds."""
    log_odds = np.clip(logs[:, 1] - logs[:, 0], -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
    truth, losses = _outcomes.as_shares(outcomes, 2)[:, 1], np.empty(len(logs))
    for is_test in folds:
        levels, fitted = _fit_isotonic(log_odds[~is_test], truth[~is_test], weight[~is_test])
        predicted = np.interp(log_odds[is_test], levels, fitted)
        losses[is_test] = nl.binary_cross_entropy(nl.Probs(truth[is_test]), predicted)
    return losses


def _fit_isotonic(log_odds: Array, truth: Array, weight: Array) -> tuple[Array, Array]:
    """The distinct log-odds in order, and the probability that a monotone fit gives each."""
    levels, members = np.unique(log_odds, return_inverse=True)
    rows, positives = np.bincount(members, weight), np.bincount(members, weight * truth)
    edges = optimize.isotonic_regression(positives / rows, weights=rows).blocks
    rows, positives = np.add.reduceat([rows, positives], edges[:-1], axis=1)
    # The added half and one keep a pure block from costing a new row infinity.
    return levels, np.repeat((positives + 0.5) / (rows + 1), np.diff(edges))
