"""Maps from predictions to better calibrated ones, and how each kind is fitted."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

import natloss as nl
from natloss._kernels.protocol import Array
from natloss.scoring import _outcomes

_COLDEST, _HOTTEST = 1e-3, 1e3
# Stands in for the log of 0, whose product with a gradient of 0 would be NaN.
_LOWEST_LOG = -1e6
# Of the prior on each class's bias, whose standard deviation is thus about 3.
_BIAS_PRECISION = 0.1
# So that a block of logits and its gradient stay in cache.
_BLOCK_CELLS = 2**18


class Map(NamedTuple):
    """A change to predictions. The parts that it does not have are None."""

    #: Each probability first counts as at least this.
    floor: float = 0.0
    #: The logits are divided by the temperature, and then each class's bias is added.
    temperature: float | None = None
    biases: list[float] | None = None
    #: For two classes, the corners of a rising curve from log-odds to the second's probability.
    log_odds: list[float] | None = None
    probabilities: list[float] | None = None

    def logits(self, logs: Array) -> Array:
        """The new logits, given log-probabilities."""
        logs = _floored(logs, self.floor)
        if self.log_odds is not None and self.probabilities is not None:
            second = np.interp(logs[:, 1] - logs[:, 0], self.log_odds, self.probabilities)
            return np.log(np.column_stack([1 - second, second]))
        logs = logs if self.temperature is None else logs / self.temperature
        return logs if self.biases is None else logs + np.asarray(self.biases, logs.dtype)


class Fitter:
    """Fits maps to log-probabilities and their outcomes. A row of weight 0 is held out."""

    def __init__(self, logs: Array, outcomes: Array, floor: float = 0.0) -> None:
        self._logs, self._outcomes, self._floor = _floored(logs, floor), outcomes, floor

    def unchanged(self, weight: Array, start: Map) -> Map:
        return Map(self._floor)

    def temperature(self, weight: Array, start: Map) -> Map:
        """The best temperature, found from that of `start`."""
        return self._scaling(weight, np.array([1 / (start.temperature or 1)]))

    def temperature_and_biases(self, weight: Array, start: Map) -> Map:
        """The best temperature and biases. A normal prior keeps an unseen class's bias finite."""
        biases = start.biases or np.zeros(self._logs.shape[1])
        return self._scaling(weight, np.r_[1 / (start.temperature or 1), biases])

    def isotonic(self, weight: Array, start: Map) -> Map:
        """The best rising curve for two classes."""
        levels, members, truth = self._levels
        rows, positives = np.bincount(members, weight), np.bincount(members, weight * truth)
        levels, positives, rows = (part[rows > 0] for part in (levels, positives, rows))
        edges = optimize.isotonic_regression(positives / rows, weights=rows).blocks
        rows, positives = np.add.reduceat([rows, positives], edges[:-1], axis=1)
        # The added half and one keep a pure block from costing a new row infinity.
        heights = optimize.isotonic_regression((positives + 0.5) / (rows + 1), weights=rows).x
        corners, first = np.unique(np.c_[edges[:-1], edges[1:] - 1], return_index=True)
        log_odds, probabilities = levels[corners].tolist(), heights[first // 2].tolist()
        return Map(self._floor, log_odds=log_odds, probabilities=probabilities)

    @cached_property
    def _levels(self) -> tuple[Array, Array, Array]:
        """The distinct log-odds in order, each row's index among them, and its second share."""
        levels, members = np.unique(self._logs[:, 1] - self._logs[:, 0], return_inverse=True)
        return levels, members, _outcomes.as_shares(self._outcomes, 2)[:, 1]

    @cached_property
    def _narrow(self) -> tuple[Array, Array]:
        """The logs and outcomes in float32, which is twice as fast and still far finer than any
        sample can tell."""
        truth = self._outcomes if self._outcomes.ndim == 1 else self._outcomes.astype(np.float32)
        return self._logs.astype(np.float32, copy=False), truth

    def _scaling(self, weight: Array, start: Array) -> Map:
        """Minimise the loss by an inverse temperature, and by the biases that follow in `start`."""
        biases = len(start) - 1
        rows = _outcomes.class_totals(self._outcomes, self._logs.shape[1], weight)
        # In these units, which are roughly standard errors, the optimiser needs few steps.
        units = np.sqrt(np.r_[weight.sum() / start[0] ** 2, rows[:biases]] / 2 + _BIAS_PRECISION)
        objective = self._loss_with_biases if biases else self._loss_with_temperature

        def with_priors(point: Array) -> tuple[float, Array]:
            fit = point / units
            loss, gradient = objective(fit, weight)
            # Without this one, a sample that has no mistakes would be sharpened without end.
            sharpening = max(math.log(fit[0]), 0)
            loss += (sharpening**2 + _BIAS_PRECISION * np.square(fit[1:]).sum()) / 2
            return loss, (gradient + np.r_[sharpening / fit[0], _BIAS_PRECISION * fit[1:]]) / units

        bounds = [(units[0] / _HOTTEST, units[0] / _COLDEST), *[(None, None)] * biases]
        options = {"gtol": 0.01 * math.sqrt(len(start)), "ftol": 1e-8, "maxfun": 100}
        found = optimize.minimize(
            with_priors, start * units, jac=True, bounds=bounds, options=options
        )
        slope, shifts = np.split(found.x / units, [1])
        centred = (shifts - shifts.mean()).tolist() if biases else None
        return Map(self._floor, 1 / float(slope[0]), centred)

    def _loss_with_temperature(self, fit: Array, weight: Array) -> tuple[float, Array]:
        """The total loss and its derivative, which is the loss less the entropy, times T."""
        logs, outcomes = self._narrow
        q = nl.Logits(logs, temperature=1 / float(fit[0]))
        if outcomes.ndim == 1:
            summary = nl.summarize(nl.Labels(outcomes), q)
            losses, entropies = -summary.log_prob, summary.entropy
        else:
            losses, entropies = nl.cross_entropy(nl.Probs(outcomes), q), nl.entropy(q)
        # Not by BLAS, whose threads would spin on the cores that the kernel needs next.
        return (weight * losses).sum(), (weight * (losses - entropies)).sum() / fit

    def _loss_with_biases(self, fit: Array, weight: Array) -> tuple[float, Array]:
        """The total loss, and its gradient by the inverse temperature and by each bias."""
        (logs, outcomes), slope = self._narrow, float(fit[0])
        shifts, step = (fit[1:] / slope).astype(np.float32), -(-_BLOCK_CELLS // logs.shape[1])
        total, gradient = 0.0, np.zeros(len(fit))
        for rows in (slice(start, start + step) for start in range(0, len(logs), step)):
            q = nl.Logits(logs[rows] + shifts, temperature=1 / slope)
            losses, by_log = nl.cross_entropy_and_grad(
                _wrapped(outcomes[rows]), q, sample_weight=weight[rows]
            )
            total += losses.sum(dtype=np.float64)
            gradient[0] += np.einsum("ij,ij->", by_log, logs[rows])
            gradient[1:] += np.einsum("ij->j", by_log)
        return total, gradient / slope


def _floored(logs: Array, floor: float) -> Array:
    """Log-probabilities raised to the log of a floor. They are copied only if any is below it."""
    lowest = math.log(floor) if floor else _LOWEST_LOG
    return np.maximum(logs, lowest) if logs.min() < lowest else logs


def _wrapped(outcomes: Array) -> Any:
    return nl.Labels(outcomes) if outcomes.ndim == 1 else nl.Probs(outcomes)
