"""Checks the arguments of `score` and `calibrate`, opens their tables and finds the layout."""

from __future__ import annotations

import multiprocessing
import os
import warnings
from collections.abc import Iterable, Mapping, Sized
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from natloss._distributions import inputs
from natloss._reporting.display import printable, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _layout, _words
from natloss.scoring._columns import names_of
from natloss.scoring._layout import Layout
from natloss.scoring._layout.search import Options, Search
from natloss.scoring._reading import Sources, parts
from natloss.scoring._reading.heading import Hints
from natloss.scoring._reading.table import Table

# The process in which scoring first started Polars' threads. A forked child inherits it.
_first_process: list[int] = []
_THREADS = "/proc/self/task"


class Repeated(tuple[str, ...]):
    """The values of a repeated flag. Unlike a list, they are never taken for data."""


class Opened(NamedTuple):
    """Tables whose first rows have been read, and the roles of their columns."""

    layout: Layout
    #: What the first model is called.
    name: str
    #: Each rival's table, or its column or pattern in the first table.
    against: list[Table | str]
    tables: list[Table]
    sources: Sources

    @property
    def paths(self) -> list[Any]:
        """The files that are read, which no output may replace."""
        return self.sources.paths

    def notices(self) -> list[str]:
        """What the reading has noticed. Doubts about the order of rows are warnings too."""
        about_order = list(dict.fromkeys(self.sources.order.notices))
        for notice in about_order:
            warnings.warn(notice, stacklevel=4)
        return [*dict.fromkeys(n for table in self.tables for n in table.notices), *about_order]


def open_all(
    resources: ExitStack, *, predictions: Any, truth: Any, against: Any = None, **given: Any
) -> Opened:
    """Open every source of a command. `given` has its other keywords."""
    refuse_forked_child()
    files = [predictions, truth, *(against if _may_be_names(against) else [against])]
    if sum(isinstance(file, str) and file == "-" for file in files) > 1:
        raise Refusal("Only one of the files can be standard input. Give the others' paths.")
    data = {role: given.pop(role, None) for role in ("weight", "cluster", "by")}
    options, sources = options_of(**given), Sources(resources)
    names = [*options.pred, options.label, options.id]
    for value in (*data.values(), against):
        names += [value] if _is_name(value) else value if _may_be_names(value) else []
    hints = hints_of(names)
    table = sources.open(predictions, "predictions", hints)
    hints = hints._replace(class_columns=tuple(map(_words.fold, table.names or ())))
    if options.multilabel and isinstance(truth, list) and truth and isinstance(truth[0], list):
        truth = {"labels": truth}  # each row may list its own
    known = table if truth is None else sources.open(truth, "truth", hints)

    clusters: tuple[str, ...] = ()
    if _are_columns(data["cluster"], table, known):
        clusters = tuple(dict.fromkeys(data.pop("cluster")))
    elif data["cluster"] is not None and _is_name(data["cluster"]):
        clusters = (str(data.pop("cluster")),)
    weight, by = (
        str(v) if isinstance(v, str | int) else None for v in (data["weight"], data["by"])
    )
    arrays = {r: _one_column(r, data[r], sources) for r in data if not _is_name(data[r])}
    rivals = [
        model if _is_column(model, table, options) else sources.open(model, role, hints)
        for role, model in _models_in(against, table).items()
    ]
    columns = tuple(rival for rival in rivals if isinstance(rival, str))
    options = replace(options, weight=weight, clusters=clusters, by=by, against=columns)
    layout = _layout.of_tables(table, known, options, arrays)
    own_columns = options.pred or [column.name for column in layout.forecasts.columns]
    name = printable(", ".join(own_columns), 200) if columns else table.source
    tables = [table, known, *(rival for rival in rivals if isinstance(rival, Table))]
    return Opened(layout, name, rivals, tables, sources)


def hints_of(names: Iterable[Any]) -> Hints:
    """What tells a header from data, given the names of the columns that are asked for."""
    return Hints(frozenset(_words.fold(str(name)) for name in names if name))


def refuse_forked_child() -> None:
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


def options_of(
    pred: Any, logits: Any, clip: Any = None, multilabel: Any = False, **names: Any
) -> Options:
    """Check the arguments that are no data, and give them one form."""
    for role, switch in (("logits", logits), ("multilabel", multilabel)):
        if not isinstance(switch, bool):
            raise TypeError(f"{role} must be True or False, not {switch!r:.60}.")
    for role in ("label", "id"):
        if not _is_name(names.get(role)):
            fix = "Pass an array of labels as truth."
            raise TypeError(f"{role} must be the name of a column. {fix}")
    if multilabel and names["positive"] is not None:
        raise Refusal("--positive is for a lone probability, and not for --multilabel. Drop one.")
    if clip is not None:
        clip = clip if isinstance(clip, float) else inputs.real_option(clip, "clip")
        if not 0 <= clip < 0.5:
            raise Refusal(f"--clip must be at least 0 and below 0.5, not {clip}. 1e-15 is usual.")
    listed = () if pred is None else [pred] if _is_name(pred) else pred
    texts: dict[str, Any] = {
        role: None if name is None else str(name) for role, name in names.items()
    }
    if texts["positive"] is not None and not texts["positive"].strip():
        raise Refusal(f"--positive must name a class, not {quoted(texts['positive'])}.")
    options = Options(pred=tuple(map(str, listed)), logits=logits, multilabel=multilabel, clip=clip)
    return replace(options, **texts)


def _may_be_names(value: Any) -> bool:
    is_short = isinstance(value, list | tuple) and len(value) < 1000
    return is_short and all(isinstance(item, str) for item in value)


def _are_columns(cluster: Any, table: Table, known: Table) -> bool:
    """Whether a list names columns. One with an item for each row holds the clusters themselves."""
    if isinstance(cluster, Repeated):
        return True
    if not _may_be_names(cluster) or len(cluster) == len(table.head.places):
        return False
    return any(name in (each.names or ()) for each in (table, known) for name in cluster)


def _models_in(against: Any, table: Table) -> dict[str, Any]:
    """The rivals, by what to call any that is no file. A list of rows is one model's."""
    if not isinstance(against, list | tuple):
        return {} if against is None else {"against": against}
    rows = len(table.head.places)

    def is_model(item: Any) -> bool:
        if isinstance(item, str):
            return isinstance(against, Repeated) or not _words.looks_numeric(item)
        if isinstance(item, os.PathLike | pl.LazyFrame) or getattr(item, "ndim", 0) > 1:
            return True
        item = next(iter(item.values()), None) if isinstance(item, Mapping) else item
        is_long = isinstance(item, Sized) and len(item) >= rows > len(against)
        return isinstance(item, pl.DataFrame) or is_long

    if against and not is_model(against[0]):
        return {"against": against}
    return {f"against[{index}]": model for index, model in enumerate(against)}


def _is_column(model: Any, table: Table, options: Options) -> bool:
    """Whether a rival names columns of the first table. Refuses if it is no file either."""
    if not isinstance(model, str) or model == "-" or os.path.lexists(model):
        return False
    if not (found := (search := Search.of(table, options)).named(model)) and not parts.find(model):
        raise Refusal(
            f"--against {quoted(model)}: there is no such file, and no such column in "
            f"{table.source}. Check the path, or choose from {names_of(search.free)}."
        )
    return bool(found)


def _one_column(role: str, array: Any, sources: Sources) -> Table:
    """A table of the weights, the clusters or the groups, if they came as an array."""
    array, _ = sources.order.arrange(role, array)
    table = sources.open(getattr(array, "values", array), role, Hints())
    if table.width != 1:
        raise Refusal(f"{role} must be the name of a column, or hold one value for each row.")
    table.names = [role]
    return table
