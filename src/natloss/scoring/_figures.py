"""From the rows' losses and sums to a report."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.display import counted, quoted
from natloss._reporting.intervals import Losses
from natloss.scoring import _recalibration
from natloss.scoring._passes import Scored
from natloss.scoring._plan import Plan, RivalPlan
from natloss.scoring._report import Report
from natloss.scoring._report_data import Presentation

# With fewer rows or clusters than this, a normal approximation is rough.
_ENOUGH_UNITS = 30


def report_of(
    plan: Plan,
    scored: Scored,
    rival: tuple[RivalPlan, Losses] | None,
    notices: list[str],
    bits: bool,
) -> Report:
    tally, names = scored.tally, plan.forecasts.classes.names
    if not (total := float(tally.weight.sum())):
        assert plan.weight is not None
        raise plan.weight.table.refuse(
            "every weight is 0. Give some row more.", None, plan.weight.column
        )
    own = Losses(scored.loss, scored.margin)
    estimate = intervals.mean_loss(own, scored.weight, scored.clusters)
    loss, baseline = estimate.mean, float(nl.entropy(nl.Counts(tally.weight)))
    interval, positive = estimate.interval, plan.forecasts.classes.positive
    notices = notices + _doubts(estimate, scored, "log loss")
    if positive is not None and not tally.rows[1]:
        notices.append(
            f"No row's label is {quoted(positive)}, the class whose probability is given."
        )
    if idle := len(scored.loss) - _counted_rows(scored):
        notices.append(f"A weight of 0 leaves {counted(idle, 'row')} out of the figures.")
    return Report(
        rows=len(scored.loss),
        classes=names,
        columns=_columns(plan),
        log_loss=loss,
        log_loss_interval=None if interval is None else [max(interval[0], 0.0), interval[1]],
        perplexity=math.exp(loss) if loss < math.log(np.finfo(float).max) else math.inf,
        accuracy=float(tally.hits.sum()) / total,
        brier=tally.brier / total,
        baseline_log_loss=baseline,
        skill=1 - loss / baseline if baseline else None,
        decomposition=_decomposition(scored, loss, baseline, notices),
        by_class=_by_class(scored, names),
        worst_rows=[
            {
                "id": row.id,
                "label": names[row.label],
                "probability": row.probability,
                "predicted": names[row.predicted],
                "loss": row.loss,
            }
            for row in tally.worst
        ],
        impossible_rows=_impossible(scored),
        comparison=rival and _comparison(own, *rival, scored, loss, notices),
        notices=notices,
        _presentation=_presentation(plan, scored, bits),
    )


def _columns(plan: Plan) -> dict[str, Any]:
    table, truth, found = plan.forecasts.table, plan.truth, plan.forecasts
    return {
        "label": list(map(truth.table.name_of, truth.columns)),
        "pred": list(map(table.name_of, found.columns)),
        "classes": None if found.names_column is None else table.name_of(found.names_column),
        "id": None if plan.id is None else table.name_of(plan.id),
        "weight": plan.weight and plan.weight.name,
        "cluster": plan.cluster and plan.cluster.name,
        "positive": found.classes.positive,
        "logits": found.are_logits,
        "matched_by": None if truth.table is table else _matched_by(plan.truth_id),
    }


def _matched_by(id_column: int | None) -> str:
    return "position" if id_column is None else "id"


def _doubts(estimate: intervals.Estimate, scored: Scored, figure: str) -> list[str]:
    noun = "row" if scored.clusters is None else "cluster"
    if estimate.interval is None:
        lack = f"The {figure} has no interval, since it rests on one {noun}."
        return [lack] if math.isfinite(estimate.mean) else []
    if estimate.units < _ENOUGH_UNITS:
        units = counted(estimate.units, noun)
        return [f"With only {units}, the interval of the {figure} is rough."]
    if estimate.dominance > 0.5:
        return [
            f"A few {noun}s dominate the variance of the {figure}: {intervals.FEW} of them make "
            f"{estimate.dominance:.0%} of it, so its interval may be too narrow."
        ]
    return []


def _counted_rows(scored: Scored) -> int:
    return len(scored.loss) if scored.weight is None else int(np.count_nonzero(scored.weight))


def _sampled(values: Array | None, scored: Scored) -> Array | None:
    return None if values is None else values[scored.sample.positions]


def _decomposition(
    scored: Scored, loss: float, baseline: float, notices: list[str]
) -> dict[str, Any] | None:
    if not math.isfinite(loss):
        return None
    sample, weight = scored.sample, _sampled(scored.weight, scored)
    found = _recalibration.recalibrate(
        sample, scored.loss[sample.positions], weight, _sampled(scored.clusters, scored)
    )
    if found is None:
        return None
    if len(sample.keys) < _counted_rows(scored):
        notices.append(
            "Miscalibration is estimated on a seeded sample of "
            f"{counted(len(sample.keys), 'row')}. The loss uses every row."
        )
    # A sample can hold more than its share of the worst rows.
    miscalibration = min(max(found.saving, 0.0), loss)
    return {
        "uncertainty": baseline,
        "discrimination": baseline + miscalibration - loss,
        "miscalibration": miscalibration,
        "method": found.method,
        "temperature": found.temperature,
        "biases": found.biases,
        "rows": len(sample.keys),
    }


def _by_class(scored: Scored, names: list[str]) -> list[dict[str, Any]]:
    tally = scored.tally
    sums = zip(
        names,
        *(part.tolist() for part in (tally.rows, tally.weight, tally.loss, tally.hits)),
        strict=True,
    )
    return [
        {
            "class": name,
            "rows": int(rows) if rows.is_integer() else rows,
            "log_loss": loss / weight if weight else None,
            "accuracy": hits / weight if weight else None,
        }
        for name, rows, weight, loss, hits in sums
    ]


def _impossible(scored: Scored) -> dict[str, Any] | None:
    if not scored.tally.impossible_count:
        return None
    weight = np.isfinite(scored.loss) * (1.0 if scored.weight is None else scored.weight)
    rest = intervals.estimate(scored.loss, weight, None).mean if weight.any() else None
    return {
        "count": scored.tally.impossible_count,
        "ids": scored.tally.impossible,
        "log_loss_of_rest": rest,
    }


def _comparison(
    own: Losses, rival: RivalPlan, losses: Losses, scored: Scored, loss: float, notices: list[str]
) -> dict[str, Any]:
    other, table = intervals.estimate(losses.loss, scored.weight, None).mean, rival.forecasts.table
    paired = intervals.mean_difference(own, losses, scored.weight, scored.clusters)
    notices += _doubts(paired, scored, "difference")
    return {
        "against": table.source,
        "pred": list(map(table.name_of, rival.forecasts.columns)),
        "matched_by": _matched_by(rival.id),
        "log_loss": other,
        "difference": paired.mean if math.isfinite(paired.mean) else loss - other,
        "difference_interval": paired.interval and list(paired.interval),
        "verdict": intervals.verdict(paired),
        "impossible": intervals.without_impossible(own, losses, scored.weight, scored.clusters),
    }


def _presentation(plan: Plan, scored: Scored, bits: bool) -> Presentation:
    logs, outcomes = scored.sample.log_probabilities, scored.sample.outcomes
    rows = np.arange(len(logs))
    shown = np.ones(len(logs), np.int64) if logs.shape[1] == 2 else logs.argmax(axis=1)
    happened = (outcomes == shown) * 1.0 if outcomes.ndim == 1 else outcomes[rows, shown]
    table, loss = plan.forecasts.table, scored.loss[scored.sample.positions]
    forecast, weight = np.exp(logs[rows, shown]), _sampled(scored.weight, scored)
    return Presentation(table.source, table.unit, bits, forecast, happened, loss, weight)
