"""`score`: checks its options, opens the files and runs the passes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from natloss._reporting import extras, output, ranking
from natloss._reporting.refusal import Refusal
from natloss.scoring import _figures, _opening
from natloss.scoring._passes import Passes, Watch
from natloss.scoring._report import Report
from natloss.scoring._report_data import presentation_of


def score(
    predictions: Any,
    *,
    truth: Any = None,
    label: str | None = None,
    pred: str | Sequence[str] | None = None,
    id: str | None = None,
    weight: Any = None,
    cluster: Any = None,
    positive: Any = None,
    logits: bool = False,
    clip: float | None = None,
    bits: bool = False,
    against: Any = None,
    html: str | os.PathLike[str] | None = None,
    by: Any = None,
    multilabel: bool = False,
    fail_if_worse: bool = False,
) -> Report:
    """Score predicted probabilities, as `natloss score` does. Bad input raises `ValueError`.

    Args:
        predictions: A file, a folder or pattern of parts, a pandas or Polars frame, a dict of
            columns, or an array.
        truth: The same, if the truth is not among the predictions' columns. pandas objects whose
            indexes have the same labels are matched by those.
        label: The truth's column, or a pattern such as "true_*" for one-hot or soft columns.
        pred: The predictions' columns, or a pattern for them.
        id: The column that names the rows, and joins the tables.
        weight: A column, or an array, of each row's importance.
        cluster: A column, a list of columns or an array, which groups the dependent rows.
        positive: The class that a lone probability is for.
        logits: Whether the predictions are logits or log-probabilities.
        clip: Count each probability as at least this, and at most 1 less this.
        bits: Show the page in bits. The report's own figures stay in nats.
        against: Another model's predictions for the same rows, or its column or pattern in the
            first table, or a list of such models.
        html: A file to write the page to.
        by: A column, or an array, for each of whose values the figures are given too.
        multilabel: Score each class as a yes-or-no forecast of its own.
        fail_if_worse: Raise `SystemExit`, which ends a script with status 1, if the first model
            is worse than another beyond the interval.

    >>> report = score({"label": ["b", "a"], "b": [0.8, 0.5], "a": [0.2, 0.5]})
    >>> print(report.classes, round(report.log_loss, 4))
    ['b', 'a'] 0.4581
    """
    report = watched_score(lambda table, rows: None, **locals())
    if fail_if_worse and is_worse(report):
        raise SystemExit(f"natloss: {presentation_of(report).name} is worse than another model.")
    return report


def is_worse(report: Report) -> bool:
    """Whether a report's ranking rules out its first model."""
    return ranking.is_ruled_out(report.ranking or [], presentation_of(report).name or "")


def watched_score(
    watch: Watch, *, bits: bool, html: Any, fail_if_worse: bool, **given: Any
) -> Report:
    """`score`, with a callback that follows the reading. It leaves the exit to the caller."""
    with ExitStack() as resources:
        opened = _opening.open_all(resources, **given)
        if fail_if_worse and not opened.against:
            raise Refusal("--fail-if-worse needs a model to compare with. Give it with --against.")
        if html is not None:
            output.check_destination(Path(html), opened.paths)
            for module in ("matplotlib", "jinja2"):
                extras.require(module, needed_by="--html")
        scored = Passes(opened.layout, watch).score(opened.name, opened.against)
    notices = opened.notices()
    if clip := opened.layout.spare.options.clip:
        notices.append(f"Probabilities count as at least {clip:g} and at most 1 - {clip:g}.")
    report = _figures.report_of(opened.layout, scored, notices, bits)
    if html is not None:
        output.write(Path(html), report.to_html().encode())
    return report
