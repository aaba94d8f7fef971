"""SciPy's L-BFGS, in preconditioned variables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import optimize
from scipy.linalg import blas

from natloss._kernels.protocol import Array
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import Focus, Preconditioner, gain_left
from natloss.sklearn._solution import ROUNDS, Progress, Solution

# How many steps L-BFGS remembers. With more features than rows, each costs about as much as a pass
# over the data, and few serve as well as many.
_MEMORY, _SHORT_MEMORY = 10, 3


def solve(objective: Objective, start: Array, progress: Progress) -> Solution:
    focus, precision = Focus.on_all(objective), math.sqrt(np.finfo(objective.dtype).eps)
    for _ in range(ROUNDS):
        search = _Search(objective, Preconditioner(objective, focus), start, progress)
        start = search.run()
        if search.has_converged:
            return Solution(start)
        if not progress.iterations_left:
            return Solution(start, "Increase max_iter, or tol")
        # The objective no longer falls. That is no fault if rounding hides what little is left.
        focus = Focus.on_unsettled(objective, start)
        if gain_left(objective, focus, start) <= precision * max(progress.curve[-1], precision):
            return Solution(start)
    return Solution(
        start,
        "Rounding hides any further progress: clip outliers, centre the features, or use float64",
    )


class _Search:
    def __init__(
        self, objective: Objective, variables: Preconditioner, start: Array, progress: Progress
    ) -> None:
        self._objective, self._variables = objective, variables
        self._start, self._progress = start, progress
        self._steepest, self._last_value = math.inf, math.nan
        self.has_converged = False

    def run(self) -> Array:
        options = {
            "maxcor": _SHORT_MEMORY if self._objective.width > self._objective.rows else _MEMORY,
            "maxiter": self._progress.iterations_left,
            "maxfun": 2**31 - 1,
            "gtol": 0,  # `tol` is for the parameters as the user sees them
            "ftol": 64 * math.ulp(1),
        }
        result = optimize.minimize(
            self._evaluate,
            np.zeros(self._start.size),
            jac=self._last_slope,  # True would make SciPy copy and compare each point twice more
            method="L-BFGS-B",
            callback=self._after_iteration,
            options=options,
        )
        if not self._progress.curve:  # it started at the minimum
            self._progress.record(self._last_value)
        return self._parameters_at(result.x)

    def _parameters_at(self, variables: Array) -> Array:
        parameters = self._variables.step(variables.reshape(self._start.shape))
        parameters += self._start
        return parameters

    def _evaluate(self, variables: Array) -> float:
        value, gradient = self._objective.with_gradient(self._parameters_at(variables))
        if math.isnan(self._last_value):
            self._last_value = value
        self._steepest = abs(gradient.flat[blas.idamax(gradient.ravel())])
        self._slope = self._variables.slope(gradient).ravel()
        return value

    def _last_slope(self, variables: Array) -> Array:
        """L-BFGS-B asks for the value and then the gradient, at every point."""
        return self._slope

    def _after_iteration(self, intermediate_result: Any) -> None:
        """An iteration ends where the objective was last evaluated."""
        value, progress = float(intermediate_result.fun), self._progress
        gain, self._last_value = self._last_value - value, value
        progress.record(value)
        # Small features have small gradients anywhere, so those alone do not prove convergence.
        if self._steepest <= progress.tol and not progress.is_worth(gain, value):
            self.has_converged = True
            raise StopIteration
