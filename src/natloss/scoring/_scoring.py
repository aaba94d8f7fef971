"""`score`: checks its options, opens the files and runs the passes."""

from __future__ import annotations

import multiprocessing
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl

from natloss._distributions import inputs
from natloss._reporting import extras, output
from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _figures, _layout, _words
from natloss.scoring._layout.search import Options
from natloss.scoring._passes import Passes, Watch
from natloss.scoring._reading import open_table
from natloss.scoring._reading.heading import Hints
from natloss.scoring._reading.pandas_index import RowOrder
from natloss.scoring._reading.table import Table
from natloss.scoring._report import Report

# The process in which scoring first started Polars' threads. A forked child inherits it.
_first_process: list[int] = []
_THREADS = "/proc/self/task"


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
) -> Report:
    """Score predicted probabilities, as `natloss score` does. Bad input raises `ValueError`.

    Args:
        predictions: A path, a pandas or Polars frame, a dict of columns, or an array.
        truth: The same, if the truth is not among the predictions' columns. pandas objects whose
            indexes have the same labels are matched by those.
        label: The truth's column, or a pattern such as "true_*" for one-hot or soft columns.
        pred: The predictions' columns, or a pattern for them.
        id: The column that names the rows, and joins the tables.
        weight: A column, or an array, of each row's importance.
        cluster: A column, or an array, that groups the rows which are not independent.
        positive: The class that a lone probability is for.
        logits: Whether the predictions are logits or log-probabilities.
        clip: Count each probability as at least this, and at most 1 less this.
        bits: Show the page in bits. The report's own figures stay in nats.
        against: Another model's predictions for the same rows.
        html: A file to write the page to.

    >>> report = score({"label": ["b", "a"], "b": [0.8, 0.5], "a": [0.2, 0.5]})
    >>> print(report.classes, round(report.log_loss, 4))
    ['b', 'a'] 0.4581
    """
    return watched_score(lambda table, rows: None, **locals())


def watched_score(
    watch: Watch, *, predictions: Any, truth: Any, against: Any, bits: bool, html: Any, **given: Any
) -> Report:
    """`score`, with a callback that follows the reading, for a progress bar."""
    _refuse_forked_child()
    inputs = [predictions, truth, against]
    if sum(isinstance(source, str) and source == "-" for source in inputs) > 1:
        raise Refusal("Only one of the files can be standard input. Give the others' paths.")
    if html is not None:
        output.check_destination(Path(html), inputs)
        for module in ("matplotlib", "jinja2"):
            extras.require(module, needed_by="--html")
    arrays = {role: given[role] for role in ("weight", "cluster") if not _is_name(given[role])}
    options = _options_of(**given | dict.fromkeys(arrays))
    with ExitStack() as resources:
        names = [*options.pred, options.label, options.id, options.weight, options.cluster]
        hints = Hints(frozenset(_words.fold(name) for name in names if name))
        table = open_table(predictions, "predictions", hints, order := RowOrder(), resources)
        hints = hints._replace(class_columns=tuple(map(_words.fold, table.names or ())))
        known = table if truth is None else open_table(truth, "truth", hints, order, resources)
        others = {role: _one_column(role, arrays[role], order, resources) for role in arrays}
        layout = _layout.of_tables(table, known, options, others)
        rivals = (
            [] if against is None else [open_table(against, "against", hints, order, resources)]
        )
        scored = Passes(layout, options.clip, watch).run(rivals)
    notices = [notice for each in dict.fromkeys([table, known, *rivals]) for notice in each.notices]
    for notice in dict.fromkeys(order.notices):
        warnings.warn(notice, stacklevel=3)
        notices.append(notice)
    if options.clip:
        notices.append(
            f"Probabilities count as at least {options.clip:g} and at most 1 - {options.clip:g}."
        )
    report = _figures.report_of(layout, scored, notices, bits)
    if html is not None:
        output.write(Path(html), report.to_html().encode())
    return report


def _refuse_forked_child() -> None:
    """Refuse to run in a forked child, where Polars would wait for ever on its parent's threads."""
    if not _first_process:
        _first_process.append(os.getpid())
    is_stranded = _first_process[0] != os.getpid()
    if multiprocessing.parent_process() and os.path.isdir(_THREADS):
        # Asking for the pool's size starts its threads, unless the parent had started them.
        is_stranded |= pl.thread_pool_size() >= len(os.listdir(_THREADS))
    if is_stranded:
        raise RuntimeError(
            "score cannot run in a process that was forked after its parent had used Polars, as "
            "score does. Start the workers with spawn, as in "
            "multiprocessing.get_context('spawn').Pool()."
        )


def _is_name(value: Any) -> bool:
    return value is None or isinstance(value, str | int)


def _options_of(pred: Any, logits: Any, clip: Any, **names: Any) -> Options:
    """Check the arguments of `score` that are no data, and give them one form."""
    if not isinstance(logits, bool):
        raise TypeError(f"logits must be True or False, not {logits!r:.60}.")
    for role in ("label", "id"):
        if not _is_name(names[role]):
            fix = "Pass an array of labels as truth."
            raise TypeError(f"{role} must be the name of a column. {fix}")
    if clip is not None:
        clip = clip if isinstance(clip, float) else inputs.real_option(clip, "clip")
        if not 0 <= clip < 0.5:
            raise Refusal(f"--clip must be at least 0 and below 0.5, not {clip}. 1e-15 is usual.")
    listed = () if pred is None else [pred] if _is_name(pred) else pred
    texts = {role: None if name is None else str(name) for role, name in names.items()}
    if texts["positive"] is not None and not texts["positive"].strip():
        raise Refusal(f"--positive must name a class, not {quoted(texts['positive'])}.")
    return Options(pred=tuple(map(str, listed)), logits=logits, clip=clip, **texts)


def _one_column(role: str, array: Any, order: RowOrder, resources: ExitStack) -> Table:
    """A table of the weights or the clusters, if they came as an array."""
    array, _ = order.arrange(role, array)
    table = open_table(getattr(array, "values", array), role, Hints(), order, resources)
    if table.width != 1:
        raise Refusal(f"{role} must be the name of a column, or hold one value for each row.")
    table.names = [role]
    return table
