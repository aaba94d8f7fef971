"""Shuffled minibatch SGD.

Left to choose its step, it works in preconditioned variables and with momentum. Given a step, it is
the textbook method.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from natloss._kernels.protocol import Array
from natloss.sklearn import _step_size
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import Focus, Preconditioner, gain_left
from natloss.sklearn._solution import ROUNDS, Progress, Solution

_MOMENTUM = 0.9
# After so many epochs without progress the step is halved, and after so many halvings the fit ends.
_PATIENCE, _HALVINGS = 3, 6
# A fit has diverged if its objective is so many times that of its start, and of a uniform guess.
_DIVERGENCE = 10.0
# It has stalled if it ends with this share of the objective, and more than `tol`, still to gain.
_SHORTFALL = 0.01
# Beyond this, decorrelating each step would cost more than its batch.
_MOST_DECORRELATED = 256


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
        self._given_rate = None if isinstance(learning_rate, str) else float(learning_rate)
        self._variables: Preconditioner | None = None
        self.velocity = np.zeros(objective.shape) if velocity is None else velocity.copy()
        self.velocity[-1] *= objective.has_intercept

    def solve(self, start: Array, progress: Progress) -> Solution:
        objective, focus = self._objective, Focus.on_all(self._objective)
        for _ in range(1 if self._given_rate else ROUNDS):
            decorrelate = objective.width <= _MOST_DECORRELATED
            rate = self._given_rate or self._prepare(focus, decorrelate).in_fit
            start, value, has_ended = self._descend(start, rate, progress)
            if not has_ended:
                return Solution(start, "Increase max_iter, or tol")
            focus = Focus.on_unsettled(objective, start)
            left = gain_left(objective, focus, start)
            if not progress.is_worth(left, value, max(_SHORTFALL, 100 * progress.tol)):
                return Solution(start)
        fix = (
            'Try learning_rate="auto"'
            if self._given_rate
            else 'Clip outliers, or use solver="lbfgs"'
        )
        return Solution(start, f"It stalled short of the minimum. {fix}")

    def continue_stream(self, start: Array) -> tuple[Array, float]:
        """One epoch, and the objective after it."""
        objective = self._objective
        if self._given_rate:
            rates = [self._given_rate] * self._batches
        else:
            step, seen = self._prepare(Focus.on_all(objective), False), objective.moments.rows
            ends = np.linspace(seen - objective.rows, seen, self._batches + 1)[1:]
            rates = [step.in_stream(end) for end in ends]
        parameters, value = self._epoch(start, rates)
        self._check_divergence(value, lambda: objective.value(start))
        return parameters, value

    def _prepare(self, focus: Focus, decorrelate: bool) -> _step_size.SafeStep:
        bound = _step_size.curvature_bound(self._objective)
        self._variables = Preconditioner(self._objective, focus, bound, decorrelate=decorrelate)
        return _step_size.safe_step(
            self._objective, focus, self._variables, self._batches, self._rng
        )

    def _descend(self, start: Array, rate: float, progress: Progress) -> tuple[Array, float, bool]:
        """The best parameters, their objective, and whether the step has been halved to the end."""
        best = parameters = start
        first = lowest = last = self._objective.value(start)
        schedule = _Halving(first, progress)
        while progress.iterations_left and not schedule.has_ended:
            parameters, value = self._epoch(parameters, [rate * schedule.factor] * self._batches)
            if not value <= last:  # it has overshot
                self.velocity[...] = 0
            if self._check_divergence(value, lambda: first):
                parameters, value = best, lowest
                rate /= _DIVERGENCE
            elif value < lowest:
                best, lowest = parameters, value
            schedule.observe(last := value)
            progress.record(value)
        return best, lowest, schedule.has_ended

    def _epoch(self, start: Array, rates: list[float]) -> tuple[Array, float]:
        parameters, order = start.copy(), self._rng.permutation(self._objective.rows)
        with np.errstate(all="ignore"):
            for rate, rows in zip(rates, np.array_split(order, self._batches), strict=True):
                rows.sort()  # a file is read faster in order
                change = rate * self._objective.gradient_from(parameters, rows)
                if self._variables is not None:  # with Nesterov's momentum
                    change = self._variables.step(self._variables.slope(change))
                    self.velocity += change
                    self.velocity *= _MOMENTUM
                    change += self.velocity
                parameters -= change
            return parameters, self._objective.value(parameters)

    def _check_divergence(self, value: float, first: Callable[[], float]) -> bool:
        """Whether a step of our own has diverged. If the user's has, it raises."""
        uniform = math.log(len(self._objective.targets.totals))
        if value <= _DIVERGENCE * uniform or value <= _DIVERGENCE * first():
            return False
        if self._given_rate:
            raise ValueError(
                f"SGD diverged: learning_rate={self._given_rate:g} took the objective to "
                f'{value:.3g}. Lower it, scale the features, or use learning_rate="auto".'
            )
        return True


class _Halving:
    """Halves the step whenever the objective has stopped falling."""

    def __init__(self, first: float, progress: Progress) -> None:
        self._mark, self._progress, self._stalls, self.factor = first, progress, 0, 1.0

    @property
    def has_ended(self) -> bool:
        return self.factor <= 0.5**_HALVINGS

    def observe(self, value: float) -> None:
        if self._progress.is_worth(self._mark - value, value):
            self._mark, self._stalls = value, 0
            return
        self._stalls += 1
        if self._stalls == _PATIENCE:
            self._mark, self._stalls, self.factor = value, 0, self.factor / 2
