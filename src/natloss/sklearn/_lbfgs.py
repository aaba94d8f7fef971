"""SciPy's L-BFGS, in preconditioned variables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import optimize
from scipy.linalg import blas

from natloss._kernels.protocol import Array
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import (
    Preconditioner,
    RowWeighting,
    gain_left,
    reweight_by_loss,
)
from natloss.sklearn._progress import ROUNDS, Progress

# How many steps L-BFGS remembers. With more features than rows, each costs about as much as a pass
# over the data, and few serve as well as many.
_MEMORY, _SHORT_MEMORY = 10, 3


def solve(objective: Objective, start: Array, progress: Progress) -> tuple[Array, str | None]:
    """The fitted parameters, and advice for the user if they have not converged."""
    weighting = RowWeighting(objective.moments, objective.targets.weight)
    precision = math.sqrt(np.finfo(objective.dtype).eps)
    for _ in range(ROUNDS):
        preconditioner = Preconditioner(objective, weighting)
        start, has_converged = _minimize(objective, preconditioner, start, progress)
        if has_converged:
            return start, None
        if not progress.iterations_left:
            return start, "Increase max_iter, or tol"
        # The objective no longer falls. That is no fault if rounding hides what little is left.
        weighting = reweight_by_loss(objective, start)
        if gain_left(objective, weighting, start) <= precision * max(progress.curve[-1], precision):
            return start, None
    advice = "clip outliers, centre the features, or use float64"
    return start, f"Rounding hides any further progress: {advice}"


def _minimize(
    objective: Objective, preconditioner: Preconditioner, start: Array, progress: Progress
) -> tuple[Array, bool]:
    """Run L-BFGS once. Returns the parameters, and whether they meet `tol`."""
    last_value, steepest, slope, has_converged = math.nan, math.inf, np.empty(0), False

    def parameters_at(variables: Array) -> Array:
        parameters = preconditioner.step(variables.reshape(start.shape))
        parameters += start
        return parameters

    def evaluate(variables: Array) -> float:
        nonlocal last_value, steepest, slope
        value, gradient = objective.with_gradient(parameters_at(variables))
        if math.isnan(last_value):
            last_value = value
        steepest = abs(gradient.flat[blas.idamax(gradient.ravel())])
        slope = preconditioner.transform_gradient(gradient).ravel()
        return value

    def after_iteration(intermediate_result: Any) -> None:
        nonlocal last_value, has_converged
        value = float(intermediate_result.fun)  # an iteration ends at the last point evaluated
        gain, last_value = last_value - value, value
        progress.record(value)
        # Small features have small gradients anywhere, so those alone do not prove convergence.
        if steepest <= progress.tol and not progress.is_significant(gain, value):
            has_converged = True
            raise StopIteration

    result = optimize.minimize(
        evaluate,
        np.zeros(start.size),
        # The gradient is asked for just after the value. True would copy each point twice more.
        jac=lambda _: slope,
        method="L-BFGS-B",
        callback=after_iteration,
        options={
            "maxcor": _SHORT_MEMORY if objective.width > objective.rows else _MEMORY,
            "maxiter": progress.iterations_left,
            "maxfun": 2**31 - 1,
            "gtol": 0,  # `tol` is for the parameters as the user sees them
            "ftol": 64 * math.ulp(1),
        },
    )
    if not progress.curve:  # it started at the minimum
        progress.record(last_value)
    return parameters_at(result.x), has_converged
