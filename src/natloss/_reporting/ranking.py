"""Ranks models by a mean over the same data, with paired intervals that hold all at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate


def rank(
    models: Sequence[dict[str, Any]],
    means: Sequence[float],
    difference: Callable[[int, int], Estimate],
) -> list[dict[str, Any]]:
    """A report's `ranking`: the models, lowest mean first, each compared with the best.

    Args:
        models: Each model's `name` and figures.
        means: The figure to rank them by.
        difference: Estimates one model's mean less another's, given their indices. For sums by
            document, that is `intervals.estimate((sums[a] - sums[b]) / counts, counts, None)`.
    """
    best, *others = np.argsort(means, kind="stable").tolist()
    # The data picked the best, so the intervals must hold for every pair that it could have picked.
    pairs = math.comb(len(models), 2)
    ranking = [models[best] | _standing(0.0, (0.0, 0.0), could_be_best=True)]
    for index in others:
        paired = difference(index, best)._replace(comparisons=pairs)
        if not math.isfinite(paired.mean):
            paired = paired._replace(mean=means[index] - means[best])
        could_be_best = intervals.verdict(paired) != "worse"
        ranking.append(models[index] | _standing(paired.mean, paired.interval, could_be_best))
    return ranking


def is_ruled_out(ranking: Sequence[dict[str, Any]], name: str) -> bool:
    """Whether the model of this name is worse than the best, beyond the interval."""
    return not any(model["could_be_best"] for model in ranking if model["name"] == name)


def _standing(
    difference: float, interval: tuple[float, float] | None, could_be_best: bool
) -> dict[str, Any]:
    return {
        "difference": difference,
        "difference_interval": interval and list(interval),
        "could_be_best": could_be_best,
    }
