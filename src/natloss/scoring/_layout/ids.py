"""Finds the column that names the rows, in one table or in two that are to be joined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._columns import Column, names_of
from natloss.scoring._layout.search import Search

Pair = tuple[Column, Column]


def in_one(search: Search) -> Column | None:
    """The column of ids in a table that is not joined to another, if it has one."""
    if (name := search.options.id) is not None:
        return search.require(name, "--id")[0]
    free = _without_other_roles(search).free
    found = [c for c in _named_ids(free) if c.is_unique or c.header.casefold() == "id"]
    found = found or [column for column in free if column.is_index]
    return found[0] if found else None


def in_both(own: Search, other: Search) -> Pair | None:
    """The columns that join two tables, or None if rows can only be matched by position."""
    if (name := own.options.id) is not None:
        return own.require(name, "--id")[0], other.require(name, "--id")[0]
    own, other = _without_other_roles(own), _without_other_roles(other)
    by_name = {_words.fold(column.header): column for column in other.free if column.header}
    shared = {c: by_name[key] for c in own.free if (key := _words.fold(c.header)) in by_name}
    found = (
        [(column, shared[column]) for column in _named_ids(list(shared))]
        or _sole_named_ids(own, other)
        or [pair for pair in shared.items() if all(map(_could_be_key, pair))]
        or _sole_keys_of_same_texts(own, other)
        or _same_indexes(own, other)
    )
    if len(found) > 1:
        choices = names_of(column for column, _ in found)
        raise own.table.refuse(f"its rows could be joined by {choices}. Choose with --id.")
    if found:
        return found[0]
    _require_same_order(own, other, shared)
    if own.table.names and other.table.names:
        sources = f"{own.table.source} and {other.table.source}"
        own.table.notices.append(f"{sources} share no id, so their rows were matched by position.")
    return None


def _without_other_roles(search: Search) -> Search:
    options = search.options
    return search.without_named(*options.weight_and_clusters, options.label, *options.pred)


def _named_ids(columns: Sequence[Column]) -> list[Column]:
    """The columns that are named as ids. One called "id", or else a unique one, is preferred."""
    found = [column for column in columns if _words.is_id(column.header) and column.is_whole]
    plain = [column for column in found if column.header.casefold() == "id"]
    return plain or [column for column in found if column.is_unique] or found


def _sole_named_ids(own: Search, other: Search) -> list[Pair]:
    """Each table's only id, whatever its name: "ID" in one, say, and "image_id" in the other."""
    firsts, seconds = _named_ids(own.free), _named_ids(other.free)
    return [(firsts[0], seconds[0])] if len(firsts) == len(seconds) == 1 else []


def _could_be_key(column: Column) -> bool:
    """Whether a column's values all differ, as file names do, and are no labels."""
    if not column.is_whole or _words.is_labels(column.header) or column.is_index:
        return False
    is_flag = column.is_share and len(column.labels) <= 2
    return not is_flag and column.is_unique and column.lists is None


def _sole_keys_of_same_texts(own: Search, other: Search) -> list[Pair]:
    """Each table's only column of unique texts that the other has too, whatever its name."""
    firsts, seconds = (
        [c for c in side.free if _could_be_key(c) and not c.is_numeric and len(c.labels) > 2]
        for side in (own, other)
    )
    common = {text for c in firsts for text in c.labels} & {t for c in seconds for t in c.labels}
    firsts, seconds = ([c for c in cs if common.intersection(c.labels)] for cs in (firsts, seconds))
    is_sole = len(firsts) == len(seconds) == 1 and other.table.width > 1
    return [(firsts[0], seconds[0])] if is_sole else []


def _same_indexes(own: Search, other: Search) -> list[Pair]:
    """The columns that hold one and the same pandas index."""
    first, second = own.table.index, other.table.index
    if first is None or second is None or not (first.is_unique and first.equals(second)):
        return []
    found = [c for side in (own, other) for c in side.free if c.is_pandas_index]
    is_same = len(found) == 2 and found[0].labels[:1] == found[1].labels[:1]
    return [(found[0], found[1])] if is_same else []


def _require_same_order(own: Search, other: Search, shared: Mapping[Column, Column]) -> None:
    """Refuse a column that both tables have in different orders: it may or may not be an id."""
    firsts, seconds = (
        [c for c in side.free if (c.is_index or _could_be_key(c)) and not c.is_pandas_index]
        for side in (own, other)
    )
    by_values: defaultdict[frozenset[str], list[Column]] = defaultdict(list)
    for column in seconds if other.table.width > 1 else []:
        by_values[frozenset(column.labels)].append(column)
    pairs = [(first, second) for first in firsts for second in by_values[frozenset(first.labels)]]
    mostly_distinct = [c for c in shared if 2 * len(c.labels) > len(c.texts) > 2]
    pairs += [(column, shared[column]) for column in mostly_distinct if not column.is_numeric]
    for first, second in pairs:
        is_shuffled = first.labels != second.labels and set(first.labels) == set(second.labels)
        if is_shuffled and not _words.is_labels(first.header):
            is_shared = first.name == second.name
            name = quoted(first.name) if is_shared else "with a name that both files give it"
            raise first.refuse(
                f"its values are those of {other.table.source} in another order. To join by them, "
                f"pass --id {name}. To match by position, remove the column."
            )
