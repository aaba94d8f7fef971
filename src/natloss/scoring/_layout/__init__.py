"""Gives each column its role, in the predictions and in any file of the truth or a rival."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._columns import Column, sums_to_one
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, ids, multilabel, truth
from natloss.scoring._layout.search import Options, Search
from natloss.scoring._matching import Join
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading.table import Table


class Layout(NamedTuple):
    """The columns of the predictions, the truth, the ids, the weights, clusters and groups."""

    forecasts: Forecasts
    truth: Truth
    #: The predictions' column of ids.
    id: Column | None
    #: How the predictions are looked up in a file of the truth, if that is by id.
    truth_join: Join | None
    weight: Column | None
    clusters: list[Column]
    by: Column | None
    #: For each name in `Options.against`, the models in those columns, by their names.
    rivals: dict[str, dict[str, Forecasts]]
    #: The columns of the predictions' table that a rival could be joined by.
    spare: Search

    @property
    def rivals_in_first_table(self) -> list[Forecasts]:
        return [found for models in self.rivals.values() for found in models.values()]

    @property
    def has_unique_ids(self) -> bool:
        """Whether the ids must all differ. Row names, which a frame writes unasked, may repeat."""
        return self.id is not None and (self.spare.options.id is not None or not self.id.is_index)


def of_tables(
    table: Table, truth_table: Table, options: Options, given: Mapping[str, Table]
) -> Layout:
    """Give each column its role. `given` has any weights, clusters or groups from arrays."""
    own = Search.of(table, options)
    other = own if truth_table is table else Search.of(truth_table, options)

    def column_for(role: str, name: str | None) -> Column | None:
        if name is None:
            return Column(given[role], 0) if role in given else None
        home = other if other.named(name) and not own.named(name) else own
        return home.require(name, f"--{role}")[0]

    weight, by = column_for("weight", options.weight), column_for("by", options.by)
    found_clusters = (column_for("cluster", name) for name in options.clusters or [None])
    clusters = list(filter(None, found_clusters))
    unclaimed = own.without_named(*options.weight_and_clusters, options.id, options.label)
    unclaimed = unclaimed.without(c for name in options.pred for c in own.named(name))
    in_rivals = {name: _columns_of_rival(name, own, unclaimed) for name in options.against}
    left = unclaimed.without(column for columns in in_rivals.values() for column in columns).free
    if in_rivals and not options.pred and all(c.is_whole and c.lists is None for c in left):
        raise table.refuse("--against leaves no column for the first model. Choose it with --pred.")
    everything, own = (
        own,
        own.without(
            column for name in in_rivals for column in in_rivals[name] if column in unclaimed.free
        ),
    )
    other = own if truth_table is table else other
    pair = None if other is own else ids.in_both(own, other)
    id_column = pair[0] if pair else ids.in_one(own)
    predicted, observed = (
        each.without_named(*options.weight_and_clusters).without(filter(None, pair or [id_column]))
        for each in (own, other)
    )
    known, found = (multilabel if options.multilabel else truth).with_forecasts(observed, predicted)
    if options.positive is not None and not found.classes.matches(options.positive):
        raise table.refuse(
            f"--positive {quoted(options.positive)} is none of the classes that the columns are "
            "named after. Drop it, or choose that class's column alone with --pred."
        )
    for column in () if weight else dict.fromkeys([*own.free, *other.free]):
        is_named = _words.fold(column.header) in ("weight", "weights", "sampleweight")
        if is_named and column not in found.columns:
            fix = "To weight the rows by it, pass --weight."
            column.table.notices.append(f"{quoted(column.name)} was not used. {fix}")
    join, spare = pair and Join(pair[1], pair[0]), own.without(found.columns + known.columns)
    rivals = {
        name: _rivals_in(name, columns, replace(everything, labels=known.labels), found)
        for name, columns in in_rivals.items()
    }
    return Layout(found, known, id_column, join, weight, clusters, by, rivals, spare)


def _columns_of_rival(name: str, everything: Search, unclaimed: Search) -> list[Column]:
    """The columns that `--against` names. A pattern leaves out those that have another role."""
    matched = unclaimed.named(name) if "*" in name else []
    found = [c for c in matched if not (_words.is_truth(c.header) or _words.is_id(c.header))]
    found = found or everything.require(name, "--against")
    return [column for column in found if column.is_numeric or column.holds_number_lists] or found


def _rivals_in(
    name: str, columns: list[Column], search: Search, first: Forecasts
) -> dict[str, Forecasts]:
    """The model in some columns, or if the first model takes only one, a model in each."""
    is_pair = len(columns) == len(first.classes) and sums_to_one(columns)
    is_one = len(first.columns) > 1 or len(columns) == 1 or is_pair
    models = {name: columns} if is_one else {column.name: [column] for column in columns}
    # With labels of 0 and 1, a name such as "p0" must not be taken for a class unasked.
    positive = first.classes.positive
    is_word = positive is not None and _words.value_of(positive) is None
    options = replace(search.options, pred=("*",))
    options = replace(options, positive=None, usual_positive=positive) if is_word else options
    lists = [c for c in search.free if c.is_nested and not c.holds_number_lists]
    return {
        model: _find(replace(search, free=own + lists, options=options))
        for model, own in models.items()
    }


def _find(search: Search) -> Forecasts:
    return multilabel.find(search) if search.options.multilabel else forecasts.find(search)


def join_of_rival(rival: Table, layout: Layout) -> Join | None:
    """How a rival's rows are looked up among the first model's, or None for by position."""
    pair = ids.in_both(layout.spare, Search.of(rival, layout.spare.options))
    return pair and Join(*pair)


def of_rival(rival: Table, layout: Layout, join: Join | None) -> tuple[Forecasts, Truth | None]:
    """A rival's predictions, and any copy that it has of the truth.

    The first model's classes must be known by now.
    """
    own, classes, options = layout.forecasts.table, layout.forecasts.classes, layout.spare.options
    search, names = Search.of(rival, options), [column.name for column in layout.truth.columns]
    has_copy = layout.truth.table is own and own.names and set(names) <= set(rival.names or ())
    copy = [search.named(name)[0] for name in names] if has_copy else []
    taken = [*copy, search.free[join.sought.position]] if join else copy
    search = search.without_named(*options.weight_and_clusters).without(taken)
    pred = options.pred if all(map(search.named, options.pred)) else ()
    usual = classes.positive or options.positive
    options = replace(options, pred=pred, positive=None, usual_positive=usual)
    search = Search(rival, search.free, options, classes.names, copy[0] if len(copy) == 1 else None)
    return _find(search), replace(layout.truth, columns=copy) if copy else None
