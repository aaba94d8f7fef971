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
from natloss.scoring._parallel import in_parallel

_COLDEST, _HOTTEST = 1e-3, 1e3
# Stands in for the log of 0, whose product with a gradient of 0 would be NaN.
_LOWEST_LOG = -1e6
# Of the prior on each class's bias, whose standard deviation is thus about 3.
_BIAS_PRECISION = 0.1
# The gradient is made a block at a time, and never whole.
_BLOCK_CELLS = 2**20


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
            logs = np.log(np.column_stack([1 - second, second]))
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
        start = start if start.biases else self.rough_biases(weight, start)
        return self._scaling(weight, np.r_[1 / (start.temperature or 1), start.biases])

    def rough_biases(self, weight: Array, start: Map) -> Map:
        """Biases from one pass: the log of each class's rows over those that `start` expects."""
        fit = np.r_[1 / (start.temperature or 1), np.zeros(self._logs.shape[1])]
        rows = _outcomes.class_totals(self._outcomes, self._logs.shape[1], weight)
        expected = np.maximum(rows + self._loss_with_biases(fit, weight)[1][1:], 0)
        return Map(self._floor, start.temperature, np.log((rows + 1) / (expected + 1)).tolist())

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
        by_slope = weight.sum() * math.log(len(rows)) / 2 / start[0] ** 2
        units = np.sqrt(np.r_[by_slope, rows[:biases] * (1 - 1 / len(rows))] + _BIAS_PRECISION)
        objective = self._loss_with_biases if biases else self._loss_with_temperature

        def with_priors(point: Array) -> tuple[float, Array]:
            fit = point / units
            loss, gradient = objective(fit, weight)
            # Without this one, a sample that has no mistakes would be sharpened without end.
            sharpening = max(math.log(fit[0]), 0)
            loss += (sharpening**2 + _BIAS_PRECISION * np.square(fit[1:]).sum()) / 2
            return loss, (gradient + np.r_[sharpening / fit[0], _BIAS_PRECISION * fit[1:]]) / units

        # With bounds on every part, the first step is the whole gradient, and not of length 1.
        bounds = [(units[0] / _HOTTEST, units[0] / _COLDEST), *[(-1e30, 1e30)] * biases]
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

        def of_block(start: int) -> Array:
            rows = slice(start, start + step)
            q = nl.Logits(
                logs[rows] + shifts if shifts.any() else logs[rows], temperature=1 / slope
            )
            losses, by_log = nl.cross_entropy_and_grad(
                _wrapped(outcomes[rows]), q, sample_weight=weight[rows]
            )
            by_row = losses, np.einsum("ij,ij->i", by_log, logs[rows])
            return np.append(np.sum(by_row, axis=1, dtype=float), np.einsum("ij->j", by_log))

        sums = np.sum(in_parallel(of_block, range(0, len(logs), step)), axis=0)
        return sums[0], sums[1:] / slope


def _floored(logs: Array, floor: float) -> Array:
    """Log-probabilities raised to the log of a floor. They are copied only if any is below it."""
    lowest = math.log(floor) if floor else _LOWEST_LOG
    return np.maximum(logs, lowest) if logs.min() < lowest else logs


def _wrapped(outcomes: Array) -> Any:
    return nl.Labels(outcomes) if outcomes.ndim == 1 else nl.Probs(outcomes)
