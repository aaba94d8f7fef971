"""Gives each column its role, in the predictions and in any file of the truth or a rival."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, ids, roles
from natloss.scoring._layout.columns import Column, Search, Side, columns_of, named, require
from natloss.scoring._options import Options
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading.table import Table
from natloss.scoring._weighting import TableColumn


@dataclass
class Layout:
    """The columns of the predictions, the truth, the ids, the weights and the clusters."""

    forecasts: Forecasts
    truth: Truth
    #: The predictions' column of ids.
    id: int | None
    #: Whether the ids must all differ. Row names, which a data frame writes unasked, may repeat.
    has_unique_ids: bool
    #: The column of ids in a file of the truth, if that is joined by id.
    truth_id: int | None
    weight: TableColumn | None
    cluster: TableColumn | None


@dataclass
class RivalLayout:
    """The columns of another model's predictions for the same rows."""

    forecasts: Forecasts
    #: The column of ids, if the rows are joined to the first model's by id.
    id: int | None
    #: The rival's own copy of the truth, which must agree with the first.
    truth: Truth | None


def of_tables(
    table: Table, truth_table: Table, options: Options, given: Mapping[str, Table]
) -> Layout:
    """Give each column its role. `given` has any weights and clusters that came as arrays."""
    columns = {each: columns_of(each) for each in dict.fromkeys([table, truth_table])}

    def column_for(role: str, name: str | None) -> TableColumn | None:
        if name is None:
            return TableColumn(given[role], 0) if role in given else None
        home = next((each for each in columns if named(columns[each], name)), table)
        return TableColumn(home, require(home, columns[home], name, f"--{role}")[0].position)

    weight, cluster = column_for("weight", options.weight), column_for("cluster", options.cluster)
    own, other = (_for_ids(each, columns[each], options) for each in (table, truth_table))
    pair = None if truth_table is table else ids.in_both(own, other, options.id)
    own_id = ids.in_one(own, options.id) if pair is None else pair[0]

    def rest(each: Table) -> Side:
        side = Side(each, columns[each]).without_named([options.weight, options.cluster])
        return side.without(filter(None, pair or [own_id]))

    truth, found = roles.settle(rest(table), rest(truth_table), options)
    if options.positive is not None and not found.classes.matches(options.positive):
        raise table.refuse(
            f"--positive {quoted(options.positive)} is none of the classes that the columns are "
            "named after. Drop it, or choose that class's column alone with --pred."
        )
    if weight is None:
        _notice_weights(columns, found)
    id_column = None if own_id is None else own_id.position
    is_unique = own_id is not None and (options.id is not None or not own_id.is_index)
    return Layout(found, truth, id_column, is_unique, pair and pair[1].position, weight, cluster)


def ids_for_rival(rival: Table, layout: Layout, options: Options) -> tuple[int, int] | None:
    """The columns that join the first predictions and the rival's, or None for by position."""
    own = layout.forecasts.table
    used = {*layout.forecasts.columns, *(layout.truth.columns if layout.truth.table is own else ())}
    unused = [column for column in columns_of(own) if column.position not in used]
    sides = _for_ids(own, unused, options), _for_ids(rival, columns_of(rival), options)
    pair = ids.in_both(*sides, options.id)
    return pair and (pair[0].position, pair[1].position)


def of_rival(rival: Table, layout: Layout, id_column: int | None, options: Options) -> RivalLayout:
    """Give a rival's columns their roles. The first predictions' classes must be known by now."""
    own, classes, columns = layout.forecasts.table, layout.forecasts.classes, columns_of(rival)
    names = [layout.truth.table.name_of(column) for column in layout.truth.columns]
    has_copy = layout.truth.table is own and own.names and set(names) <= set(rival.names or ())
    copy = [named(columns, name)[0] for name in names] if has_copy else []
    taken = copy if id_column is None else [*copy, columns[id_column]]
    free = Side(rival, columns).without_named([options.weight, options.cluster]).without(taken)
    if not all(named(free.columns, name) for name in options.pred):
        options = replace(options, pred=())
    usual = classes.positive or options.positive
    options = replace(options, positive=None, usual_positive=usual)
    search = Search(*free, classes.names, copy[0] if len(copy) == 1 else None, options)
    truth = Truth(rival, [c.position for c in copy], layout.truth.share_classes) if copy else None
    return RivalLayout(forecasts.find(search), id_column, truth)


def _for_ids(table: Table, columns: list[Column], options: Options) -> Side:
    """The columns that may be the id. One with another role may be so only through --id."""
    others = [options.weight, options.cluster, options.label, *options.pred]
    return Side(table, columns).without_named([] if options.id else others)


def _notice_weights(free: Mapping[Table, list[Column]], found: Forecasts) -> None:
    """Add a notice for each unused column that is named as weights."""
    for table, columns in free.items():
        for column in columns:
            is_named = _words.fold(column.header) in ("weight", "weights", "sampleweight")
            if is_named and not (table is found.table and column.position in found.columns):
                table.notices.append(
                    f"{quoted(column.name)} was not used. To weight the rows by it, pass --weight."
                )
