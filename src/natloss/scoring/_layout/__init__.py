"""Gives each column its role, in the predictions and in any file of the truth or a rival."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._columns import Column
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, ids, truth
from natloss.scoring._layout.search import Options, Search
from natloss.scoring._matching import Join
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading.table import Table


class Layout(NamedTuple):
    """The columns of the predictions, the truth, the ids, the weights and the clusters."""

    forecasts: Forecasts
    truth: Truth
    #: The predictions' column of ids.
    id: Column | None
    #: How the predictions are looked up in a file of the truth, if that is by id.
    truth_join: Join | None
    weight: Column | None
    cluster: Column | None
    #: The columns of the predictions' table that a rival could be joined by.
    spare: Search

    @property
    def has_unique_ids(self) -> bool:
        """Whether the ids must all differ. Row names, which a frame writes unasked, may repeat."""
        return self.id is not None and (self.spare.options.id is not None or not self.id.is_index)


def of_tables(
    table: Table, truth_table: Table, options: Options, given: Mapping[str, Table]
) -> Layout:
    """Give each column its role. `given` has any weights and clusters that came as arrays."""
    own = Search.of(table, options)
    other = own if truth_table is table else Search.of(truth_table, options)

    def column_for(role: str, name: str | None) -> Column | None:
        if name is None:
            return Column(given[role], 0) if role in given else None
        home = other if other.named(name) and not own.named(name) else own
        return home.require(name, f"--{role}")[0]

    weight, cluster = column_for("weight", options.weight), column_for("cluster", options.cluster)
    pair = None if other is own else ids.in_both(own, other)
    id_column = pair[0] if pair else ids.in_one(own)
    predicted, observed = (
        each.without_named(options.weight, options.cluster).without(
            filter(None, pair or [id_column])
        )
        for each in (own, other)
    )
    known, found = truth.with_forecasts(observed, predicted)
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
    return Layout(found, known, id_column, join, weight, cluster, spare)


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
    search = search.without_named(options.weight, options.cluster).without(taken)
    pred = options.pred if all(map(search.named, options.pred)) else ()
    usual = classes.positive or options.positive
    options = replace(options, pred=pred, positive=None, usual_positive=usual)
    search = Search(rival, search.free, options, classes.names, copy[0] if len(copy) == 1 else None)
    return forecasts.find(search), Truth(copy, layout.truth.share_classes) if copy else None
