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
from natloss.sklearn._preconditioner import (
    Preconditioner,
    RowWeighting,
    gain_left,
    reweight_by_loss,
)
from natloss.sklearn._progress import ROUNDS, Progress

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
    """SGD on one objective. `velocity` is the momentum, which a stream carries between calls."""

    def __init__(
        self,
        objective: Objective,
        batch_size: int | str,
        learning_rate: float | str,
        rng: np.random.Generator,
        velocity: Array | None = None,
    ) -> None:
        self._objective, self._rng = objective, rng
        size = _step_size.auto_batch_size(objective) if isinstance(batch_size, str) else batch_size
        self._batches = math.ceil(objective.rows / size)
        self._given_rate = None if isinstance(learning_rate, str) else float(learning_rate)
        self._weighting = RowWeighting(objective.moments, objective.targets.weight)
        self._variables: Preconditioner | None = None
        self.velocity = np.zeros(objective.shape) if velocity is None else velocity.copy()
        self.velocity[-1] *= objective.has_intercept

    def solve(self, start: Array, progress: Progress) -> tuple[Array, str | None]:
        """The fitted parameters, and advice for the user if they have not converged."""
        objective = self._objective
        for _ in range(1 if self._given_rate else ROUNDS):
            decorrelate = objective.width <= _MOST_DECORRELATED
            rate = self._given_rate or self._precondition(decorrelate).in_fit
            start, value, has_ended = self._descend(start, rate, progress)
            if not has_ended:
                return start, "Increase max_iter, or tol"
            self._weighting = reweight_by_loss(objective, start)
            left = gain_left(objective, self._weighting, start)
            if not progress.is_significant(left, value, max(_SHORTFALL, 100 * progress.tol)):
                return start, None
        if self._given_rate:
            return start, 'It stalled short of the minimum. Try learning_rate="auto"'
        return start, 'It stalled short of the minimum. Clip outliers, or use solver="lbfgs"'

    def continue_stream(self, start: Array) -> tuple[Array, float]:
        """Run one epoch for `partial_fit`. Returns the parameters and their objective."""
        objective = self._objective
        if self._given_rate:
            rates = [self._given_rate] * self._batches
        else:
            step, seen = self._precondition(False), objective.moments.rows
            ends = np.linspace(seen - objective.rows, seen, self._batches + 1)[1:]
            rates = [step.in_stream(end) for end in ends]
        parameters, value = self._epoch(start, rates)
        self._check_divergence(value, lambda: objective.value(start))
        return parameters, value

    def _precondition(self, decorrelate: bool) -> _step_size.SafeStep:
        """Choose the variables in which to descend, and return the step that is safe in them."""
        objective, weighting = self._objective, self._weighting
        bound = _step_size.curvature_bound(objective)
        self._variables = Preconditioner(objective, weighting, bound, decorrelate=decorrelate)
        return _step_size.safe_step(objective, weighting, self._variables, self._batches, self._rng)

    def _descend(self, start: Array, rate: float, progress: Progress) -> tuple[Array, float, bool]:
        """Run epochs, and halve the step whenever the objective has stopped falling.

        Returns the best parameters, their objective, and whether the last halving was reached.
        """
        best = parameters = start
        first = lowest = last = to_beat = self._objective.value(start)
        stalls = halvings = 0
        while progress.iterations_left and halvings < _HALVINGS:
            parameters, value = self._epoch(parameters, [rate * 0.5**halvings] * self._batches)
            if not value <= last:  # it has overshot
                self.velocity[...] = 0
            if self._check_divergence(value, lambda: first):
                parameters, value = best, lowest
                rate /= _DIVERGENCE
            elif value < lowest:
                best, lowest = parameters, value
            if progress.is_significant(to_beat - value, value):
                to_beat, stalls = value, 0
            elif (stalls := stalls + 1) == _PATIENCE:
                to_beat, stalls, halvings = value, 0, halvings + 1
            progress.record(last := value)
        return best, lowest, halvings == _HALVINGS

    def _epoch(self, start: Array, rates: list[float]) -> tuple[Array, float]:
        parameters, order = start.copy(), self._rng.permutation(self._objective.rows)
        with np.errstate(all="ignore"):
            for rate, rows in zip(rates, np.array_split(order, self._batches), strict=True):
                rows.sort()  # a file is read faster in order
                change = rate * self._objective.batch_gradient(parameters, rows)
                if self._variables is not None:  # with Nesterov's momentum
                    change = self._variables.step(self._variables.transform_gradient(change))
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
