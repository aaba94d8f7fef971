"""The figures, calibration and ranking of some rows: all of them, or one group's."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting import intervals, ranking
from natloss._reporting.groups import Groups
from natloss._reporting.intervals import Estimate
from natloss.scoring import _outcomes, _recalibration
from natloss.scoring._parallel import in_parallel
from natloss.scoring._passes import Scored
from natloss.scoring._tally import Sample

_WORTH_THREADS = 50_000  # rows


class Subset:
    """Some scored rows (for a slice, all), among which the classes have these frequencies."""

    def __init__(self, scored: Scored, rows: Array | slice, frequencies: Array) -> None:
        self._scored, self._rows = scored, rows
        self._weight, self._clusters = scored.weight_and_clusters(rows)
        self._losses = [model.losses.of_rows(rows) for model in scored.models]
        if scored.models[0].forecasts.are_exclusive:
            self._baseline = float(nl.entropy(nl.Counts(frequencies)))
        else:
            self._baseline = float(nl.binary_entropy(frequencies.clip(0, 1)).mean())
        self._estimates: dict[int, Estimate] = {}

    def figures(self, model: int) -> dict[str, Any]:
        """A model's figures, under the report's keys."""
        loss, baseline = self.loss(model).mean, self._baseline
        kept, rows = self._scored.models[model], self._rows
        if isinstance(rows, slice):
            accuracy, brier = kept.totals / self._scored.tally.total
        else:
            accuracy, brier = np.average([kept.hit[rows], kept.brier[rows]], 1, self._weight)
        return {
            "log_loss": loss,
            "log_loss_interval": self.loss(model).within(),
            "perplexity": math.exp(loss) if loss < math.log(np.finfo(float).max) else math.inf,
            "accuracy": float(accuracy),
            "brier": float(brier),
            "baseline_log_loss": baseline,
            "skill": 1 - loss / baseline if baseline else None,
        }

    def ranking(self) -> list[dict[str, Any]] | None:
        """Every model, best first. None if there is only one."""
        if len(models := self._scored.models) == 1:
            return None
        indices = range(len(models))
        each = in_parallel if len(self._losses[0].loss) > _WORTH_THREADS else map
        figures = zip(models, each(self.figures, indices), strict=True)
        found = [{"name": model.name} | own for model, own in figures]
        means = [self.loss(index).mean for index in indices]
        best = int(np.argmin(means))
        others = [index for index in indices if index != best]
        differences = dict(
            zip(others, each(partial(self.difference, other=best), others), strict=True)
        )
        return ranking.rank(found, means, lambda index, _: differences[index])

    def decomposition(self, sample: Sample) -> dict[str, Any] | None:
        """The first model's loss as uncertainty - discrimination + miscalibration, if it splits."""
        if not math.isfinite(loss := self.loss(0).mean):
            return None
        losses = self._scored.models[0].losses.of_rows(sample.positions)
        facts = self._scored.weight_and_clusters(sample.positions)
        if (found := _recalibration.miscalibration(sample, losses, *facts)) is None:
            return None

        def possible(saving: float) -> float:
            # A sample can hold more than its share of the worst rows.
            return min(max(saving, 0.0), loss)

        return {
            "uncertainty": self._baseline,
            "discrimination": self._baseline + possible(found.saving) - loss,
            "miscalibration": possible(found.saving),
            "miscalibration_interval": found.interval and list(map(possible, found.interval)),
            "method": found.method,
            "temperature": found.map.temperature,
            "biases": found.map.biases,
            "rows": len(sample.keys),
        }

    def loss(self, model: int) -> Estimate:
        """A model's mean loss."""
        if model not in self._estimates:
            facts = self._weight, self._clusters
            self._estimates[model] = intervals.mean_loss(self._losses[model], *facts)
        return self._estimates[model]

    def difference(self, own: int, other: int) -> Estimate:
        """The mean of one model's loss less another's."""
        pair = self._losses[own], self._losses[other]
        return intervals.mean_difference(*pair, self._weight, self._clusters)


def by_group(scored: Scored, groups: Groups) -> list[dict[str, Any]]:
    """Each group's figures. One whose rows all have weight 0 is left out."""
    assert scored.outcomes is not None
    classes, found = len(scored.tally.rows), []
    in_sample = np.full(len(scored.outcomes), -1)
    in_sample[scored.sample.positions] = np.arange(len(scored.sample.positions))
    for name, rows in zip(groups.names, groups.rows, strict=True):
        weight = np.ones(len(rows)) if scored.weight is None else scored.weight[rows]
        if not weight.any():
            continue
        totals = _outcomes.class_totals(scored.outcomes[rows], classes, weight)
        group, sampled = Subset(scored, rows, totals / weight.sum()), in_sample[rows]
        sample = scored.sample.of_rows(sampled[sampled >= 0])
        is_small = group.loss(0).units < intervals.ENOUGH_UNITS
        found.append(
            {"group": name, "rows": len(rows), "small": is_small}
            | group.figures(0)
            | {"decomposition": group.decomposition(sample), "ranking": group.ranking()}
        )
    return found
