"""Every column's role, in the predictions and in any file of the truth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, ids, roles
from natloss.scoring._layout.columns import (
    Column,
    Side,
    columns_of,
    named,
    require,
    without,
    without_named,
)
from natloss.scoring._options import Options
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading.table import Table
from natloss.scoring._weighting import Place


@dataclass
class Plan:
    forecasts: Forecasts
    truth: Truth
    #: In the predictions.
    id: int | None
    #: Row names, which a data frame writes unasked, may repeat.
    has_unique_ids: bool
    #: In a file of the truth, if that is joined by id.
    truth_id: int | None
    weight: Place | None
    cluster: Place | None


@dataclass
class RivalPlan:
    forecasts: Forecasts
    #: In these, if they are joined to the first by id.
    id: int | None
    #: Their own copy of the truth, which must agree.
    truth: Truth | None


def plan_for(
    table: Table, truth_table: Table, options: Options, given: Mapping[str, Table]
) -> Plan:
    """Give each column its role. `given` has any weights and clusters that came as arrays."""
    columns = {each: columns_of(each) for each in dict.fromkeys([table, truth_table])}

    def place_of(role: str, name: str | None) -> Place | None:
        if name is None:
            return Place(given[role], 0) if role in given else None
        home = next((each for each in columns if named(columns[each], name)), table)
        return Place(home, require(home, columns[home], name, f"--{role}")[0].position)

    weight, cluster = place_of("weight", options.weight), place_of("cluster", options.cluster)
    own, other = (_for_ids(each, columns[each], options) for each in (table, truth_table))
    pair = None if truth_table is table else ids.in_both(own, other, options.id)
    own_id = ids.in_one(own, options.id) if pair is None else pair[0]

    def rest(each: Table) -> Side:
        free = without_named(columns[each], [options.weight, options.cluster])
        return Side(each, [column for column in free if column not in (pair or [own_id])])

    truth, found = roles.settle(rest(table), rest(truth_table), options)
    _check_positive(found, options)
    if weight is None:
        _notice_weights(columns, found)
    id_column = None if own_id is None else own_id.position
    is_unique = own_id is not None and (options.id is not None or not own_id.is_index)
    return Plan(found, truth, id_column, is_unique, pair and pair[1].position, weight, cluster)


def ids_for_rival(
    rival: Table, plan: Plan, options: Options
) -> tuple[int, int] | tuple[None, None]:
    """The columns that join the first predictions and the rival's."""
    own = plan.forecasts.table
    used = {*plan.forecasts.columns, *(plan.truth.columns if plan.truth.table is own else ())}
    unused = [column for column in columns_of(own) if column.position not in used]
    sides = _for_ids(own, unused, options), _for_ids(rival, columns_of(rival), options)
    pair = ids.in_both(*sides, options.id)
    return (None, None) if pair is None else (pair[0].position, pair[1].position)


def plan_for_rival(rival: Table, plan: Plan, id_column: int | None, options: Options) -> RivalPlan:
    """Give a rival's columns their roles. The first predictions' classes must be known by now."""
    own, classes, columns = plan.forecasts.table, plan.forecasts.classes, columns_of(rival)
    names = [plan.truth.table.name_of(column) for column in plan.truth.columns]
    has_copy = plan.truth.table is own and own.names and set(names) <= set(rival.names or ())
    copy = [named(columns, name)[0] for name in names] if has_copy else []
    taken = copy if id_column is None else [*copy, columns[id_column]]
    free = without(without_named(columns, [options.weight, options.cluster]), taken)
    if not all(named(free, name) for name in options.pred):
        options = replace(options, pred=())
    usual = classes.positive or options.positive
    options = replace(options, positive=None, usual_positive=usual)
    found = forecasts.find(rival, free, classes.names, copy[0] if len(copy) == 1 else None, options)
    truth = plan.truth.in_table(rival, [column.position for column in copy]) if copy else None
    return RivalPlan(found, id_column, truth)


def _for_ids(table: Table, columns: list[Column], options: Options) -> Side:
    """The columns that may be the id. One that has another role may only on request."""
    others = [options.weight, options.cluster, options.label, *options.pred]
    return Side(table, columns if options.id else without_named(columns, others))


def _check_positive(found: Forecasts, options: Options) -> None:
    if options.positive is not None and not found.classes.matches(options.positive):
        raise found.table.refuse(
            f"--positive {quoted(options.positive)} is none of the classes that the columns are "
            "named after. Drop it, or choose that class's column alone with --pred."
        )


def _notice_weights(free: Mapping[Table, list[Column]], found: Forecasts) -> None:
    for table, columns in free.items():
        for column in columns:
            is_named = _words.fold(column.header) in ("weight", "weights", "sampleweight")
            if is_named and not (table is found.table and column.position in found.columns):
                table.notices.append(
                    f"{quoted(column.name)} was not used. To weight the rows by it, pass --weight."
                )
