"""Finds the column that names the rows, in one table or in two that are to be joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from natloss._display import quoted
from natloss.scoring import _words
from natloss.scoring._layout.columns import Column, names_of, require
from natloss.scoring._reading.table import Table

Side = tuple[Table, Sequence[Column]]


def in_one(side: Side, name: str | None) -> Column | None:
    table, columns = side
    if name is not None:
        return require(table, columns, name, "--id")[0]
    found = [c for c in _named_ids(columns) if c.is_unique or c.header.casefold() == "id"]
    found = found or [column for column in columns if column.is_index]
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
    if twins := _twin_keys(own, other):
        return twins
    _require_same_order(own, other, shared)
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


def _twin_keys(own: Side, other: Side) -> tuple[Column, Column] | None:
    """Columns of different names, or of none, that hold the same unique texts."""
    firsts, seconds = (
        [c for c in columns if _could_be_key(c) and not c.is_numeric and len(c.labels) > 2]
        for _, columns in (own, other)
    )
    pairs = [(a, b) for a in firsts for b in seconds if not set(a.labels).isdisjoint(b.labels)]
    return pairs[0] if len(pairs) == 1 and other[0].width > 1 else None


def _require_same_order(own: Side, other: Side, shared: Mapping[Column, Column]) -> None:
    """Such columns may be ids, or like row names may only have counted the rows of each file."""
    firsts, seconds = (
        [c for c in side[1] if c.is_index or _could_be_key(c)] for side in (own, other)
    )
    pairs = [(a, b) for a in firsts for b in seconds if other[0].width > 1]
    pairs += [
        (a, b)
        for a, b in shared.items()
        if not a.is_numeric and 2 * len(a.labels) > len(a.texts) > 2
    ]
    for first, second in pairs:
        has_role = _words.is_truth(first.header) or _words.is_predicted(first.header)
        if (
            not has_role
            and first.labels != second.labels
            and set(first.labels) == set(second.labels)
        ):
            name = (
                quoted(first.name)
                if first.name == second.name
                else "with a name that both files give it"
            )
            raise own[0].refuse(
                f"its values are those of {other[0].source} in another order. To join by them, "
                f"pass --id {name}. To match by position, remove the column.",
                column=first.position,
            )
