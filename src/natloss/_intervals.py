"""A weighted mean with its 95% interval, where rows may come in clusters."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from natloss._kernels.protocol import Array

#: So many rows or clusters are "a few".
FEW = 5


class Estimate(NamedTuple):
    mean: float
    #: None for a mean that is not finite, or that rests on one row or cluster.
    interval: tuple[float, float] | None
    units: int
    #: The share of the variance that the few most extreme units make.
    dominance: float = 0.0


def estimate(values: Array, weights: Array | None, clusters: Array | None) -> Estimate:
    """Student's interval on the jackknife's variance, which allows for units of unequal weight."""
    if weights is not None:
        counts = weights > 0
        values, weights = values[counts], weights[counts] / weights.max()
        clusters = None if clusters is None else clusters[counts]
    with np.errstate(all="ignore"):
        mean = float(np.average(values, weights=weights))
        if not math.isfinite(mean):
            return Estimate(mean, None, len(values))
        pulls = values - mean
        if weights is not None:
            pulls *= weights
        if clusters is not None:
            members = np.unique(clusters, return_inverse=True)[1]
            pulls = np.bincount(members, pulls).astype(np.float64)
            weights = np.bincount(members, weights)
        if (units := len(pulls)) < 2:
            return Estimate(mean, None, units)
        # What leaving each unit out would do to the mean.
        pulls /= units - 1 if weights is None else weights.sum() - weights
        squares = np.square(pulls, out=pulls)
        total = float(squares.sum())
    if not math.isfinite(total):
        return Estimate(mean, None, units)
    reach = float(special.stdtrit(units - 1, 0.975)) * math.sqrt(total * (units - 1) / units)
    # Smaller squares than these cannot help to make half of the total.
    largest = np.sort(squares[squares > total / (1000 * FEW)])[-FEW:]
    return Estimate(mean, (mean - reach, mean + reach), units, float(largest.sum()) / (total or 1))
