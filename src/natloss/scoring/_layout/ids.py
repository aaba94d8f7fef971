"""Finds the column that names the rows, in one table or in two that are to be joined."""

from __future__ import annotations

from collections.abc import Sequence

from natloss._display import quoted
from natloss.scoring import _words
from natloss.scoring._layout.columns import Column, names_of, require
from natloss.scoring._reading.table import Table

Side = tuple[Table, Sequence[Column]]


def in_one(side: Side, name: str | None) -> Column | None:
    table, columns = side
    if name is not None:
        return require(table, columns, name, "--id")[0]
    found = _named_ids(columns) or [column for column in columns if column.is_index]
    return found[0] if found else None


def in_both(own: Side, other: Side, name: str | None) -> tuple[Column, Column] | None:
    """None if the rows can only be matched by position."""
    if name is not None:
        return require(*own, name, "--id")[0], require(*other, name, "--id")[0]
    by_name = {_words.fold(column.header): column for column in other[1] if column.header}
    shared = {c: by_name[key] for c in own[1] if (key := _words.fold(c.header)) in by_name}
    found = _named_ids(list(shared))
    if not found and len(firsts := _named_ids(own[1])) == len(seconds := _named_ids(other[1])) == 1:
        return firsts[0], seconds[0]
    found = found or [c for c, twin in shared.items() if _could_be_key(c) and _could_be_key(twin)]
    if len(found) > 1:
        raise own[0].refuse(f"its rows could be joined by {names_of(found)}. Choose with --id.")
    if found:
        return found[0], shared[found[0]]
    _require_same_order(own, other)
    if own[0].names and other[0].names:
        sources = f"{own[0].source} and {other[0].source}"
        own[0].notices.append(f"{sources} share no id, so their rows were matched by position.")
    return None


def _named_ids(columns: Sequence[Column]) -> list[Column]:
    found = [column for column in columns if _words.is_id(column.header) and column.is_whole]
    plain = [column for column in found if column.header.casefold() == "id"]
    return plain or [column for column in found if column.is_unique] or found


def _could_be_key(column: Column) -> bool:
    """Such as a file name. A few rows may well have labels that all differ."""
    has_role = _words.is_truth(column.header) or _words.is_predicted(column.header)
    is_flag = column.is_share and len(column.labels) <= 2
    return (
        not (has_role or is_flag or column.is_index)
        and column.is_whole
        and column.is_unique
        and column.lists is None
    )


def _require_same_order(own: Side, other: Side) -> None:
    """Row names may be ids, or may only have counted the rows of each file."""
    first, second = (in_one(side, None) for side in (own, other))
    if first is None or second is None:
        return
    count = min(len(first.labels), len(second.labels))
    if first.labels[:count] != second.labels[:count] and set(first.labels) == set(second.labels):
        raise own[0].refuse(
            f"its row names are those of {other[0].source} in another order. To join by them, pass "
            f"--id {quoted(first.name)}. To match by position, remove them."
        )
