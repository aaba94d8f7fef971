"""What the solvers share: where they start, what counts as progress, and what they return."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.progress import Show
from natloss.sklearn._objective import Objective

# Progress is judged as a share of the objective, or of this: separable classes take it to 0.
_SMALL_OBJECTIVE = 0.1
#: A solver that stalls short of the minimum starts again in new variables, up to so many times.
ROUNDS = 3


class Solution(NamedTuple):
    parameters: Array
    #: What to do about it, if it did not converge.
    complaint: str | None = None


class Progress:
    """The objective after each iteration or epoch."""

    def __init__(self, tol: float, max_iter: int, show: Show) -> None:
        self.tol, self._max_iter, self._show = tol, max_iter, show
        self.curve: list[float] = []

    @property
    def iterations_left(self) -> int:
        return self._max_iter - len(self.curve)

    def record(self, value: float) -> None:
        self.curve.append(value)
        done, most = len(self.curve), self._max_iter
        self._show(done / most, f"{done} of at most {most}, loss {value:.6g}")

    def is_worth(self, gain: float, value: float, share: float | None = None) -> bool:
        return gain > (share or self.tol) * max(value, _SMALL_OBJECTIVE)


def class_frequencies(objective: Objective) -> Array:
    """Of the smoothed targets. A class that has no weight is taken to be very rare."""
    totals, smoothing = objective.targets.totals, objective.smoothing
    frequencies: Array = (1 - smoothing) * totals / totals.sum() + smoothing / len(totals)
    frequencies[frequencies == 0] = 1e-3 * frequencies[frequencies > 0].min()
    frequencies /= frequencies.sum()
    return frequencies


def first_guess(objective: Objective) -> Array:
    """The best model that ignores the features."""
    parameters = np.zeros(objective.shape)
    if objective.has_intercept:
        logits = np.log(class_frequencies(objective))
        parameters[-1] = np.diff(logits) if len(logits) == 2 else logits - logits.mean()
    return parameters
