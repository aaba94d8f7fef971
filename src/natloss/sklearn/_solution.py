"""What the solvers share: where they start, what counts as progress, and what they return."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.sklearn._objective import Objective

# Progress is judged as a share of the objective, or of this: separable classes take it to 0.
_SMALL_OBJECTIVE = 0.1


class Solution(NamedTuple):
    parameters: Array
    #: The objective after each iteration or epoch.
    curve: list[float]
    #: Why it did not converge, and what to do about that.
    complaint: str | None = None


def is_progress(gain: float, value: float, tol: float) -> bool:
    return gain > tol * max(value, _SMALL_OBJECTIVE)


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
