"""A change of variables in which the objective is about equally curved in all directions.

It changes the solvers' path, and not the minimum. The Hessian is modelled, for each class, as that
class's curvature times the features' covariance, plus the penalty.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg, sparse

from natloss._kernels.protocol import Array
from natloss.sklearn._objective import Objective

# A fitted model is more confident than the first guess, and so its loss is less curved.
_FLATTENING = 10.0
# Keeps collinear features, and the errors of a sample, from being stretched without limit.
_SHRINKAGE = 1e-3
_SAMPLED_ROWS, _ROWS_PER_FEATURE, _MOST_DECORRELATED = 2048, 16, 2048


class Preconditioner:
    """`curvature` is the loss's by each logit, or one number for them all."""

    def __init__(self, objective: Objective, curvature: Array, *, decorrelate: bool) -> None:
        moments = objective.moments
        square = moments.mean**2
        self.centre = moments.mean * objective.has_intercept
        variance = moments.variance
        if objective.has_intercept:
            # A spread that rounding hides leaves only noise in the gradient.
            is_constant = variance <= 4 * np.finfo(objective.dtype).eps * square
            variance = np.where(is_constant, square, variance)
        else:
            variance = variance + square
        typical = float(curvature.mean())
        floor = _penalty_floor(objective, typical * variance)
        diagonal = np.outer(np.append(variance, 1), curvature)
        diagonal[:-1] += floor
        diagonal[diagonal == 0] = np.inf  # a feature that is always 0
        self.scale = 1 / np.sqrt(diagonal)
        self.scale[-1] *= objective.has_intercept
        self._mixing: Array | None = None
        if decorrelate and _pays_to_decorrelate(objective):
            self._mixing = _decorrelation(objective, self.centre, variance + floor / typical)

    def step(self, variables: Array) -> Array:
        """The change of parameters for a change of the new variables."""
        step = variables if self._mixing is None else self._mixing @ variables
        step = _without_common_part(step * self.scale)
        step[-1] -= self.centre @ step[:-1]
        return step

    def slope(self, gradient: Array) -> Array:
        """The gradient by the new variables, in place of that by the parameters.

        That has no common part to remove, as long as the parameters have none.
        """
        gradient[:-1] -= self.centre[:, np.newaxis] * gradient[-1]
        gradient *= self.scale
        return gradient if self._mixing is None else self._mixing.T @ gradient


def _penalty_floor(objective: Objective, curvature: Array) -> float:
    """The penalty's curvature, raised to make up for how far the loss's will fall."""
    if not objective.penalty:
        return 0.0
    floor = _FLATTENING * objective.penalty
    # With more features than rows the classes separate, and little but the penalty is left.
    features = float((curvature / (curvature + floor)).sum())
    return floor * max(features / max(objective.moments.weight, objective.counted_rows), 1) ** 2


def _without_common_part(matrix: Array) -> Array:
    """Adding one vector to every class changes no probability, and only raises the penalty."""
    if (logits := matrix.shape[1]) > 1:
        matrix -= matrix @ np.full((logits, 1), 1 / logits)
    return matrix


def _pays_to_decorrelate(objective: Objective) -> bool:
    """Whether it costs no more than a few iterations, of the many that it saves."""
    rows, width = objective.features.shape
    return (
        not sparse.issparse(objective.features)
        and 1 < width <= min(rows // 8, _MOST_DECORRELATED)
        and width**2 <= 4 * rows * max(objective.targets.logits, 8)
    )


def _decorrelation(objective: Objective, centre: Array, variance: Array) -> Array:
    """A matrix M with M Mᵀ near the inverse of the features' correlations, from a sample."""
    stride = max(objective.rows // max(_SAMPLED_ROWS, _ROWS_PER_FEATURE * objective.width), 1)
    sample = objective.features[::stride] - centre
    sample /= np.sqrt(np.where(variance > 0, variance, 1))
    weight = objective.targets.weight
    weight = np.ones(len(sample)) if weight is None else weight[::stride]
    sample *= np.sqrt(weight / (weight.sum() or 1))[:, np.newaxis]
    correlation = sample.T @ sample
    # The sample may hold too much of a rare feature, or none.
    excess = np.sqrt(np.maximum(correlation.diagonal(), 1))
    correlation *= (1 - _SHRINKAGE) / np.outer(excess, excess)
    np.fill_diagonal(correlation, 1)
    mixing = np.eye(objective.width + 1)
    mixing[:-1, :-1] = linalg.solve_triangular(linalg.cholesky(correlation), mixing[:-1, :-1])
    return mixing
