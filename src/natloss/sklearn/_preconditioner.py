"""A change of variables in which the objective is about equally curved in all directions.

It changes the solvers' path, and not the minimum. The Hessian is modelled, for each class, as that
class's curvature times the features' covariance, plus the penalty.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from natloss._kernels.protocol import Array
from natloss.sklearn._moments import Moments, moments_of
from natloss.sklearn._objective import Objective

# A fitted model is more confident than the first guess, and so its loss is less curved. Iteration
# counts are about the same for any value from 10 to 30.
_FLATTENING = 10.0
# Keeps collinear features, and the errors of a sample, from being stretched without limit.
_SHRINKAGE = 1e-3
_SAMPLED_ROWS, _ROWS_PER_FEATURE, _MOST_DECORRELATED, _BLOCK_ROWS = 2048, 16, 2048, 512


class RowWeighting(NamedTuple):
    """How much each row counts in scaling the features, and the moments under those weights."""

    moments: Moments
    weight: Array | None


def reweight_by_loss(objective: Objective, parameters: Array) -> RowWeighting:
    """Weights that leave out the rows which are already fitted.

    An outlier can swamp a feature's variance, yet no longer matter once it is fitted. Its loss
    then falls at least as its size grows, so the squared loss cancels its square.
    """
    given = objective.targets.weight
    weight = np.ones(objective.rows) if given is None else given
    losses = objective.row_losses(parameters) / np.where(weight > 0, weight, 1)
    weight = weight * np.minimum(losses, 1) ** 2
    if not weight.sum() > 1e-100 * objective.moments.weight:
        return RowWeighting(objective.moments, given)
    return RowWeighting(moments_of(objective.features, weight), weight)


class Preconditioner:
    """The linear map from the new variables to the parameters, and its transpose."""

    def __init__(
        self,
        objective: Objective,
        weighting: RowWeighting,
        curvature: float | None = None,
        *,
        decorrelate: bool = True,
    ) -> None:
        """`curvature` is the second derivative by a logit. It defaults to the first guess's."""
        by_logit = _first_curvature(objective) if curvature is None else np.array([curvature])
        self.centre = weighting.moments.mean * objective.has_intercept
        self._centre_of_all = np.append(self.centre, 0)  # the intercepts' row has none
        self._ones = np.ones(objective.logits)
        self._shares = self._ones / len(self._ones)
        variance, typical = _spread(objective, weighting.moments), float(by_logit.mean())
        floor = _penalty_floor(objective, typical * variance)
        diagonal = np.outer(np.append(variance, 1), by_logit)
        diagonal[:-1] += floor
        diagonal[diagonal == 0] = np.inf  # a feature that is always 0
        self.scale = 1 / np.sqrt(diagonal)
        self.scale[-1] *= objective.has_intercept
        self.mixing: Array | None = None
        if decorrelate and _should_decorrelate(objective):
            self.mixing = _decorrelation(
                objective, weighting.weight, self.centre, variance + floor / typical
            )

    def step(self, variables: Array) -> Array:
        """The change of parameters for a change of the new variables."""
        step: Array = (variables if self.mixing is None else self.mixing @ variables) * self.scale
        # Adding one vector to every class changes no probability, and only raises the penalty.
        if step.shape[1] > 1:
            step = _subtract_outer(step, step @ self._shares, self._ones)
        step[-1] -= self.centre @ step[:-1]
        return step

    def transform_gradient(self, gradient: Array) -> Array:
        """The gradient by the new variables, from that by the parameters, which it overwrites.

        That has no part common to all classes, as long as the parameters have none.
        """
        gradient = _subtract_outer(gradient, self._centre_of_all, gradient[-1].copy())
        gradient *= self.scale
        return gradient if self.mixing is None else self.mixing.T @ gradient


def gain_left(objective: Objective, weighting: RowWeighting, parameters: Array) -> float:
    """What Newton's step would gain, by the model of the Hessian. It is seldom too high."""
    _, gradient = objective.with_gradient(parameters)
    slope = Preconditioner(objective, weighting).transform_gradient(gradient)
    return float(np.vdot(slope, slope)) / 2


def _subtract_outer(matrix: Array, column: Array, row: Array) -> Array:
    """matrix - outer(column, row), in its place. NumPy is slow to broadcast along short rows."""
    if len(row) == 1:  # and BLAS is slow on a single column
        matrix -= column[:, np.newaxis] * row
        return matrix
    result: Array = linalg.blas.dger(-1.0, row, column, a=matrix.T, overwrite_a=True).T
    return result


def _first_curvature(objective: Objective) -> Array:
    frequencies = objective.class_frequencies()
    if not objective.has_intercept:
        frequencies = np.full(len(frequencies), 1 / len(frequencies))
    return frequencies.prod(keepdims=True) if len(frequencies) == 2 else frequencies


def _spread(objective: Objective, moments: Moments) -> Array:
    """Each feature's mean square about the centre."""
    square = moments.mean**2
    if not objective.has_intercept:
        total: Array = moments.variance + square
        return total
    # A spread that rounding hides leaves only noise in the gradient. The variance of a sparse
    # feature comes from sums that cancel.
    hidden = (8 * np.finfo(objective.dtype).eps) ** 2 + 1e-12 * sparse.issparse(objective.features)
    return np.where(moments.variance <= hidden * square, square, moments.variance)


def _penalty_floor(objective: Objective, curvature: Array) -> float:
    """The penalty's curvature, raised to make up for how far the loss's will fall."""
    if not objective.penalty:
        return 0.0
    floor = _FLATTENING * objective.penalty
    # With more features than rows the classes separate, and little but the penalty is left. Of the
    # powers 0 to 3, the square took the fewest iterations on a range of such data.
    features = float((curvature / (curvature + floor)).sum())
    weight = objective.targets.weight
    rows = objective.rows if weight is None else int(np.count_nonzero(weight))
    return floor * max(features / max(objective.moments.weight, rows), 1) ** 2


def _should_decorrelate(objective: Objective) -> bool:
    """Whether decorrelating costs no more than a few iterations, of the many that it saves."""
    rows, width = objective.rows, objective.width
    return bool(
        not sparse.issparse(objective.features)
        and 1 < width <= min(rows // 8, _MOST_DECORRELATED)
        and width**2 <= 4 * rows * max(objective.logits, 8)
    )


def _decorrelation(
    objective: Objective, weight: Array | None, centre: Array, variance: Array
) -> Array:
    """A matrix M with M Mᵀ near the inverse of the features' correlations, from a sample."""
    stride = max(objective.rows // max(_SAMPLED_ROWS, _ROWS_PER_FEATURE * objective.width), 1)
    sample = objective.features[::stride]
    weight = np.ones(len(sample)) if weight is None else weight[::stride]
    roots = np.sqrt(weight / (weight.sum() or 1))[:, np.newaxis]
    deviation = np.sqrt(np.where(variance > 0, variance, 1))
    correlation = np.zeros((objective.width, objective.width))
    for start in range(0, len(sample), _BLOCK_ROWS):
        block = sample[start : start + _BLOCK_ROWS] - centre
        block *= roots[start : start + _BLOCK_ROWS]
        block /= deviation
        correlation += block.T @ block
    # The sample may hold too much of a rare feature, or none.
    excess = np.sqrt(np.maximum(correlation.diagonal(), 1))
    correlation *= (1 - _SHRINKAGE) / np.outer(excess, excess)
    np.fill_diagonal(correlation, 1)
    mixing = np.eye(objective.width + 1)
    mixing[:-1, :-1] = linalg.solve_triangular(linalg.cholesky(correlation), mixing[:-1, :-1])
    return mixing
