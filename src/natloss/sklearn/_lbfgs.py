"""SciPy's L-BFGS, in preconditioned variables."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from natloss._kernels.protocol import Array
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import Preconditioner
from natloss.sklearn._solution import Solution, class_frequencies, is_progress

# How many steps L-BFGS remembers. With more features than rows, each costs about as much as a pass
# over the data, and few serve as well as many.
_MEMORY, _SHORT_MEMORY = 10, 3


def solve(
    objective: Objective,
    start: Array,
    *,
    tol: float,
    max_iter: int,
    watch: Callable[[list[float]], None],
) -> Solution:
    search = _Search(objective, start, tol, watch)
    # `_Search` judges the gradient, since `tol` is for the parameters as the user sees them.
    limits = {"maxiter": max_iter, "maxfun": 2**31 - 1, "gtol": 0, "ftol": 64 * math.ulp(1)}
    result = optimize.minimize(
        search.evaluate,
        np.zeros(start.size),
        jac=True,
        method="L-BFGS-B",
        callback=search.after_iteration,
        options=limits | {"maxcor": _SHORT_MEMORY if objective.width > objective.rows else _MEMORY},
    )
    solution = Solution(search.parameters_at(result.x), search.curve)
    if search.has_converged:
        return solution
    if len(search.curve) >= max_iter:
        return solution._replace(complaint="Increase max_iter, or tol")
    # The objective no longer falls. That is no fault if so little is left that rounding hides it.
    precision = math.sqrt(np.finfo(objective.dtype).eps)
    if np.vdot(result.jac, result.jac) <= precision * max(result.fun, precision):
        return solution
    return solution._replace(
        complaint="Rounding hides any further progress: centre the features, or use float64"
    )


class _Search:
    def __init__(
        self,
        objective: Objective,
        start: Array,
        tol: float,
        watch: Callable[[list[float]], None],
    ) -> None:
        self._objective, self._start, self._tol, self._watch = objective, start, tol, watch
        frequencies = class_frequencies(objective)
        if not objective.has_intercept:
            frequencies = np.full(len(frequencies), 1 / len(frequencies))
        curvature = frequencies.prod(keepdims=True) if len(frequencies) == 2 else frequencies
        self._variables = Preconditioner(objective, curvature, decorrelate=True)
        self._steepest, self._last_value = math.inf, math.nan
        self.curve: list[float] = []
        self.has_converged = False

    def parameters_at(self, variables: Array) -> Array:
        parameters = self._variables.step(variables.reshape(self._start.shape))
        parameters += self._start
        return parameters

    def evaluate(self, variables: Array) -> tuple[float, Array]:
        value, gradient = self._objective.with_gradient(self.parameters_at(variables))
        if math.isnan(self._last_value):
            self._last_value = value
        self._steepest = max(gradient.max(), -gradient.min())
        return value, self._variables.slope(gradient).ravel()

    def after_iteration(self, intermediate_result: Any) -> None:
        """An iteration ends where the objective was last evaluated."""
        value = float(intermediate_result.fun)
        gain, self._last_value = self._last_value - value, value
        self.curve.append(value)
        self._watch(self.curve)
        # Small features have small gradients anywhere, so those alone do not prove convergence.
        if self._steepest <= self._tol and not is_progress(gain, value, self._tol):
            self.has_converged = True
            raise StopIteration
