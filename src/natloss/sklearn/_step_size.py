"""SGD's batch and step, from the size and scale of the data."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from natloss._kernels.protocol import Array
from natloss.sklearn._moments import Moments, moments_of
from natloss.sklearn._objective import Objective
from natloss.sklearn._preconditioner import Preconditioner, RowWeighting

_FEWEST_BATCHES, _SMALLEST_BATCH, _USUAL_BATCH = 8, 32, 256
_SAMPLED_ROWS, _POWER_ITERATIONS = 512, 5
# Momentum adds up the noise of many batches.
_NOISE_MARGIN = 3.0
# Decorrelated features would have a curvature of 1, but for the errors of their sample.
_DECORRELATED_CURVATURE = 2.0
# A stream's first rows may be far off the features' true scale.
_WARM_UP_ROWS = 100


def auto_batch_size(objective: Objective) -> int:
    largest = objective.rows // _FEWEST_BATCHES
    size = min(max(largest, _SMALLEST_BATCH), _USUAL_BATCH)
    if not sparse.issparse(objective.features):
        return size
    # Each step updates every coefficient, which must not cost much more than its products.
    per_row = max(objective.features.nnz / objective.rows, 1)
    return max(size, min(int(4 * objective.width / per_row), largest))


def curvature_bound(objective: Objective) -> float:
    """No row's loss is more curved than this, in any direction of its logits."""
    return 0.25 if objective.logits == 1 else 0.5


class SafeStep(NamedTuple):
    """A learning rate of one over the curvature of a batch's loss, after preconditioning."""

    #: The curvature of all rows, in their steepest direction.
    steepest: float
    #: What taking so few rows adds to it.
    noise: float
    #: About the number of features that the penalty does not hold down.
    dimensions: float

    @property
    def in_fit(self) -> float:
        return 1 / (self.steepest + self.noise)

    def in_stream(self, rows_seen: float) -> float:
        """The rate for `partial_fit`, which cannot check progress, so damps noise ever more."""
        damping = math.sqrt(1 + rows_seen / max(self.dimensions, 1))
        return min(rows_seen / _WARM_UP_ROWS, 1) / (self.steepest + damping * self.noise)


def safe_step(
    objective: Objective,
    weighting: RowWeighting,
    preconditioner: Preconditioner,
    batches: int,
    rng: np.random.Generator,
) -> SafeStep:
    weight, count = weighting.weight, min(objective.rows, _SAMPLED_ROWS)
    shares = None if weight is None else weight / weight.sum()
    rows = np.sort(rng.choice(objective.rows, count, replace=weight is not None, p=shares))
    sample = objective.features[rows]
    centre, scale = preconditioner.centre, preconditioner.scale[:, 0]

    def trace(moments: Moments) -> float:
        return float(np.append(moments.variance + (moments.mean - centre) ** 2, 1) @ scale**2)

    # The sample gives only the steepest direction's share. If a stream's step followed the size of
    # each chunk's own features or weights, it would undo their effect.
    moments, bound = objective.moments, curvature_bound(objective)
    share = _top_eigenvalue(sample, centre, scale, rng) / (trace(moments_of(sample, None)) or 1)
    dimensions = bound * trace(weighting.moments)
    if preconditioner.mixing is not None:
        share = min(share, _DECORRELATED_CURVATURE / max(dimensions, 1))
    # Each variable alone has a curvature of about 1, even if the sample missed it.
    steepest = max(dimensions * share + objective.penalty * scale[:-1].max() ** 2, 1)
    sampling = moments.unevenness * (batches / objective.rows - 1 / moments.rows)
    return SafeStep(steepest, _NOISE_MARGIN * dimensions * sampling, dimensions)


def _top_eigenvalue(sample: Any, centre: Array, scale: Array, rng: np.random.Generator) -> float:
    """The top eigenvalue of the rows' second moment, once centred, given a 1 and scaled."""
    direction = rng.standard_normal(len(scale))
    for _ in range(_POWER_ITERATIONS):
        unit = direction * scale / (np.linalg.norm(direction) or 1)
        along = sample @ unit[:-1] + (unit[-1] - centre @ unit[:-1])
        total = along.sum()
        direction = np.append(sample.T @ along - centre * total, total) * scale / len(along)
    return float(np.linalg.norm(direction))
