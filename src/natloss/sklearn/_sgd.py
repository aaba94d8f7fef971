"""Shuffled minibatch SGD.

Left to choose its step, it works in standardised variables and with momentum. Given a step, it is
the textbook method.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from natloss._kernels.protocol import Array
from natloss.sklearn import _step_size
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import Preconditioner
from natloss.sklearn._solution import Solution, is_progress

_MOMENTUM = 0.9
# After so many epochs without progress the step is halved, and after so many halvings the fit ends.
_PATIENCE, _HALVINGS = 3, 6
# A fit has diverged if its objective is so many times that of its start, and of a uniform guess.
_DIVERGENCE = 10.0


class Descent:
    def __init__(
        self,
        objective: Objective,
        *,
        batch_size: int | str,
        learning_rate: float | str,
        rng: np.random.Generator,
        velocity: Array | None = None,
    ) -> None:
        self._objective, self._rng = objective, rng
        size = _step_size.usual_batch(objective) if isinstance(batch_size, str) else batch_size
        self._batches = math.ceil(objective.rows / size)
        self._variables: Preconditioner | None = None
        self._learning_rate = learning_rate
        self.velocity = np.zeros(objective.shape) if velocity is None else velocity.copy()
        if isinstance(learning_rate, str):
            bound = np.array([_step_size.curvature_bound(objective)])
            self._variables = Preconditioner(objective, bound, decorrelate=False)
            self._step = _step_size.safe_step(objective, self._variables, self._batches, rng)

    def solve(
        self, start: Array, *, tol: float, max_iter: int, watch: Callable[[list[float]], None]
    ) -> Solution:
        curve: list[float] = []
        best = parameters = start
        first = lowest = last = self._objective.value(start)
        rate = self._step.in_fit if self._variables else float(self._learning_rate)
        schedule = _Halving(first, tol)
        while len(curve) < max_iter and not schedule.has_ended:
            parameters, value = self._epoch(parameters, [rate * schedule.factor] * self._batches)
            if not value <= last:  # it has overshot
                self.velocity[...] = 0
            if self._has_diverged(value, lambda: first):
                self._refuse_own_step(value)
                parameters, value = best, lowest
                rate /= _DIVERGENCE
            elif value < lowest:
                best, lowest = parameters, value
            schedule.observe(last := value)
            curve.append(value)
            watch(curve)
        complaint = None if schedule.has_ended else "Increase max_iter, or tol"
        return Solution(best, curve, complaint)

    def continue_stream(self, start: Array) -> Solution:
        """One epoch."""
        if self._variables:
            seen = self._objective.moments.rows
            ends = np.linspace(seen - self._objective.rows, seen, self._batches + 1)[1:]
            rates = [self._step.in_stream(end) for end in ends]
        else:
            rates = [float(self._learning_rate)] * self._batches
        parameters, value = self._epoch(start, rates)
        if self._has_diverged(value, lambda: self._objective.value(start)):
            self._refuse_own_step(value)
        return Solution(parameters, [value])

    def _epoch(self, start: Array, rates: list[float]) -> tuple[Array, float]:
        parameters, order = start.copy(), self._rng.permutation(self._objective.rows)
        with np.errstate(all="ignore"):
            for rate, rows in zip(rates, np.array_split(order, self._batches), strict=True):
                rows.sort()  # a file is read faster in order
                change = self._objective.gradient_from(parameters, rows)
                if self._variables is not None:
                    change = self._variables.step(self._variables.slope(change))
                change *= rate
                if self._variables is not None:  # Nesterov's momentum
                    self.velocity += change
                    self.velocity *= _MOMENTUM
                    change += self.velocity
                parameters -= change
            return parameters, self._objective.value(parameters)

    def _has_diverged(self, value: float, first: Callable[[], float]) -> bool:
        uniform = math.log(len(self._objective.targets.totals))
        return not (value <= _DIVERGENCE * uniform or value <= _DIVERGENCE * first())

    def _refuse_own_step(self, value: float) -> None:
        if self._variables is None:
            raise ValueError(
                f"SGD diverged: learning_rate={self._learning_rate} took the objective to "
                f'{value:.3g}. Lower it, scale the features, or use learning_rate="auto".'
            )


class _Halving:
    """Halves the step whenever the objective has stopped falling."""

    def __init__(self, first: float, tol: float) -> None:
        self._mark, self._tol, self._stalls, self.factor = first, tol, 0, 1.0

    @property
    def has_ended(self) -> bool:
        return self.factor <= 0.5**_HALVINGS

    def observe(self, value: float) -> None:
        if is_progress(self._mark - value, value, self._tol):
            self._mark, self._stalls = value, 0
            return
        self._stalls += 1
        if self._stalls == _PATIENCE:
            self._mark, self._stalls, self.factor = value, 0, self.factor / 2
