"""Works out a report's figures from the rows' losses and sums."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._reporting import groups, intervals
from natloss._reporting.display import counted, quoted
from natloss.scoring import _subsets
from natloss.scoring._layout import Layout
from natloss.scoring._passes import Scored
from natloss.scoring._report import Report
from natloss.scoring._report_data import Presentation
from natloss.scoring._subsets import Subset


def report_of(layout: Layout, scored: Scored, notices: list[str], bits: bool) -> Report:
    """The report on what the passes kept. It adds its own notices to those given."""
    tally, classes, names = scored.tally, layout.forecasts.classes, layout.forecasts.classes.names
    whole = Subset(scored, slice(None), tally.weight / tally.total)
    rows, counted_rows = len(scored.models[0].loss), _counted_rows(scored)
    notices = notices + _doubts(whole.loss(0), scored, "log loss")
    if classes.positive is not None and not tally.rows[1]:
        positive = quoted(classes.positive)
        notices.append(f"No row's label is {positive}, the class whose probability is given.")
    if idle := rows - counted_rows:
        notices.append(f"A weight of 0 leaves {counted(idle, 'row')} out of the figures.")
    decomposition, ranking = whole.decomposition(scored.sample), whole.ranking()
    if decomposition and decomposition["rows"] < counted_rows:
        size = counted(decomposition["rows"], "row")
        notices.append(
            f"Miscalibration is estimated on a seeded sample of {size}. The loss uses every row."
        )
    split = None
    if (by := layout.by) and scored.by is not None:
        split = groups.split(scored.by, by.name, has_decimal_comma=by.table.has_decimal_comma)
    answers = [*names, *(f"not {name}" for name in names)]
    return Report(
        rows=rows,
        classes=names,
        columns=_columns(layout),
        **whole.figures(0),
        decomposition=decomposition,
        by_class=_by_class(scored, names),
        worst_rows=[
            row._asdict() | {"label": answers[row.label], "predicted": answers[row.predicted]}
            for row in tally.worst
        ],
        impossible_rows=_impossible(scored),
        comparison=_comparison(scored, whole, notices) if ranking else None,
        notices=notices,
        _presentation=_presentation(layout, scored, bits, bool(split and split.are_ordered)),
        ranking=ranking,
        by_group=split and _subsets.by_group(scored, split),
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
        "cluster": ", ".join(column.name for column in layout.clusters) or None,
        "by": layout.by and layout.by.name,
        "positive": found.classes.positive,
        "logits": found.are_logits,
        "multilabel": not found.are_exclusive,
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
    return len(scored.models[0].loss) if weight is None else int(np.count_nonzero(weight))


def _by_class(scored: Scored, names: list[str]) -> list[dict[str, Any]]:
    tally = scored.tally
    # Of several labels, each is forecast in every row.
    are_exclusive = scored.models[0].forecasts.are_exclusive
    weights = tally.weight if are_exclusive else np.full(len(names), tally.total)
    sums = np.column_stack([tally.rows, weights, tally.loss, tally.hits]).tolist()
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
    tally, loss = scored.tally, scored.models[0].loss
    if not tally.impossible_count:
        return None
    weight = np.isfinite(loss) * (1.0 if scored.weight is None else scored.weight)
    rest = intervals.estimate(loss, weight, None).mean if weight.any() else None
    return {"count": tally.impossible_count, "ids": tally.impossible, "log_loss_of_rest": rest}


def _comparison(scored: Scored, whole: Subset, notices: list[str]) -> dict[str, Any]:
    """The first model beside the last."""
    last = len(scored.models) - 1
    rival, paired = scored.models[last], whole.difference(0, last)
    loss, other = whole.loss(0).mean, whole.loss(last).mean
    notices += _doubts(paired, scored, "difference")
    pair = scored.models[0].losses, rival.losses, scored.weight, scored.clusters
    return {
        "against": rival.name,
        "pred": [column.name for column in rival.forecasts.columns],
        "matched_by": rival.matched_by,
        "log_loss": other,
        "difference": paired.mean if math.isfinite(paired.mean) else loss - other,
        "difference_interval": paired.within(-math.inf),
        "verdict": intervals.verdict(paired),
        "impossible": intervals.without_impossible(*pair),
    }


def _presentation(layout: Layout, scored: Scored, bits: bool, is_curve: bool) -> Presentation:
    _, positions, logs, outcomes = scored.sample
    loss, rows = scored.models[0].loss[positions], np.arange(len(logs))
    weight, clusters = scored.weight_and_clusters(positions)
    if logs.ndim == 3:  # every class of each row, which is then a cluster
        forecast, happened = logs[..., 1].ravel(), outcomes.ravel()
        rows = rows.repeat(logs.shape[1])
        weight = None if weight is None else weight[rows]
        clusters = rows if clusters is None else clusters[rows]
    else:
        shown = np.ones(len(logs), np.int64) if logs.shape[1] == 2 else logs.argmax(axis=1)
        happened = (outcomes == shown) * 1.0 if outcomes.ndim == 1 else outcomes[rows, shown]
        forecast = logs[rows, shown]
    table, name = layout.forecasts.table, scored.models[0].name
    arrays = np.exp(forecast), happened, loss, weight, clusters
    return Presentation(
        table.source, "place" if table.parts else table.unit, bits, *arrays, name, is_curve
    )
