"""Works out a report's figures from the rows' losses and sums."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.display import counted, quoted
from natloss.scoring import _recalibration
from natloss.scoring._layout import Layout
from natloss.scoring._passes import Rival, Scored
from natloss.scoring._report import Report
from natloss.scoring._report_data import Presentation


def report_of(layout: Layout, scored: Scored, notices: list[str], bits: bool) -> Report:
    """The report on what the passes kept. It adds its own notices to those given."""
    tally, classes, names = scored.tally, layout.forecasts.classes, layout.forecasts.classes.names
    if not (total := float(tally.weight.sum())) and layout.weight:
        raise layout.weight.refuse("every weight is 0. Give some row more.")
    estimate = intervals.mean_loss(scored.losses, scored.weight, scored.clusters)
    loss, interval = estimate.mean, estimate.interval
    baseline, rows = float(nl.entropy(nl.Counts(tally.weight))), len(scored.losses.loss)
    notices = notices + _doubts(estimate, scored, "log loss")
    if classes.positive is not None and not tally.rows[1]:
        positive = quoted(classes.positive)
        notices.append(f"No row's label is {positive}, the class whose probability is given.")
    if idle := rows - _counted_rows(scored):
        notices.append(f"A weight of 0 leaves {counted(idle, 'row')} out of the figures.")
    return Report(
        rows=rows,
        classes=names,
        columns=_columns(layout),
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
            row._asdict() | {"label": names[row.label], "predicted": names[row.predicted]}
            for row in tally.worst
        ],
        impossible_rows=_impossible(scored),
        comparison=_comparison(scored, scored.rivals[-1], loss, notices) if scored.rivals else None,
        notices=notices,
        _presentation=_presentation(layout, scored, bits),
    )


def _columns(layout: Layout) -> dict[str, Any]:
    truth, found = layout.truth, layout.forecasts
    matched_by = "id" if layout.truth_join else "position"
    return {
        "label": [column.name for column in truth.columns],
        "pred": [column.name for column in found.columns],
        "classes": found.names_columns[0].name if found.names_columns else None,
        "id": layout.id and layout.id.name,
        "weight": layout.weight and layout.weight.name,
        "cluster": layout.cluster and layout.cluster.name,
        "positive": found.classes.positive,
        "logits": found.are_logits,
        "matched_by": None if truth.table is found.table else matched_by,
    }


def _doubts(estimate: intervals.Estimate, scored: Scored, figure: str) -> list[str]:
    """The notice, if any, on why a figure's interval is missing or not to be trusted."""
    noun = "row" if scored.clusters is None else "cluster"
    if estimate.interval is None:
        lack = f"The {figure} has no interval, since it rests on one {noun}."
        return [lack] if math.isfinite(estimate.mean) else []
    if estimate.units < intervals.ENOUGH_UNITS:
        units = counted(estimate.units, noun)
        return [f"With only {units}, the interval of the {figure} is rough."]
    if estimate.dominance > 0.5:
        return [
            f"A few {noun}s dominate the variance of the {figure}: {intervals.FEW} of them make "
            f"{estimate.dominance:.0%} of it, so its interval may be too narrow."
        ]
    return []


def _counted_rows(scored: Scored) -> int:
    weight = scored.weight
    return len(scored.losses.loss) if weight is None else int(np.count_nonzero(weight))


def _sampled(values: Array | None, scored: Scored) -> Array | None:
    return None if values is None else values[scored.sample.positions]


def _decomposition(
    scored: Scored, loss: float, baseline: float, notices: list[str]
) -> dict[str, Any] | None:
    """The loss as uncertainty - discrimination + miscalibration, if it can be split."""
    if not math.isfinite(loss):
        return None
    sample, rows = scored.sample, len(scored.sample.keys)
    weight, clusters = _sampled(scored.weight, scored), _sampled(scored.clusters, scored)
    losses = scored.losses.loss[sample.positions]
    if (found := _recalibration.recalibrate(sample, losses, weight, clusters)) is None:
        return None
    if rows < _counted_rows(scored):
        notices.append(
            f"Miscalibration is estimated on a seeded sample of {counted(rows, 'row')}. The loss "
            "uses every row."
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
        "rows": rows,
    }


def _by_class(scored: Scored, names: list[str]) -> list[dict[str, Any]]:
    tally = scored.tally
    sums = np.column_stack([tally.rows, tally.weight, tally.loss, tally.hits]).tolist()
    return [
        {
            "class": name,
            "rows": int(rows) if rows.is_integer() else rows,
            "log_loss": loss / weight if weight else None,
            "accuracy": hits / weight if weight else None,
        }
        for name, (rows, weight, loss, hits) in zip(names, sums, strict=True)
    ]


def _impossible(scored: Scored) -> dict[str, Any] | None:
    tally, loss = scored.tally, scored.losses.loss
    if not tally.impossible_count:
        return None
    weight = np.isfinite(loss) * (1.0 if scored.weight is None else scored.weight)
    rest = intervals.estimate(loss, weight, None).mean if weight.any() else None
    return {"count": tally.impossible_count, "ids": tally.impossible, "log_loss_of_rest": rest}


def _comparison(scored: Scored, rival: Rival, loss: float, notices: list[str]) -> dict[str, Any]:
    pair = scored.losses, rival.losses, scored.weight, scored.clusters
    other = intervals.estimate(rival.losses.loss, scored.weight, None).mean
    paired = intervals.mean_difference(*pair)
    notices += _doubts(paired, scored, "difference")
    return {
        "against": rival.forecasts.table.source,
        "pred": [column.name for column in rival.forecasts.columns],
        "matched_by": "id" if rival.join else "position",
        "log_loss": other,
        "difference": paired.mean if math.isfinite(paired.mean) else loss - other,
        "difference_interval": paired.interval and list(paired.interval),
        "verdict": intervals.verdict(paired),
        "impossible": intervals.without_impossible(*pair),
    }


def _presentation(layout: Layout, scored: Scored, bits: bool) -> Presentation:
    logs, outcomes = scored.sample.log_probabilities, scored.sample.outcomes
    rows = np.arange(len(logs))
    shown = np.ones(len(logs), np.int64) if logs.shape[1] == 2 else logs.argmax(axis=1)
    happened = (outcomes == shown) * 1.0 if outcomes.ndim == 1 else outcomes[rows, shown]
    table, loss = layout.forecasts.table, scored.losses.loss[scored.sample.positions]
    forecast, weight = np.exp(logs[rows, shown]), _sampled(scored.weight, scored)
    return Presentation(table.source, table.unit, bits, forecast, happened, loss, weight)
