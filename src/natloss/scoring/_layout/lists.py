"""Predictions that are a column of lists: which column, and which names their classes?"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from natloss._display import quoted
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._layout.columns import Column, names_of
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Table


def likely_predictions(columns: list[Column]) -> list[Column]:
    """Whole numbers are token ids or one-hot rows, unless there is nothing else."""
    found = [c for c in columns if not (_holds_whole_numbers(c) or _words.is_truth(c.name))]
    return found or columns


def width_of(column: Column) -> int:
    """Of the first list that holds anything."""
    lengths = _lengths(column)
    return int(lengths.filter(lengths > 0)[0])


def parallel_to(
    table: Table, column: Column, free: Sequence[Column], keys: set[_words.Key]
) -> Column | None:
    """The column of lists that names its classes. `keys` are those of the labels."""
    found = [other for other in free if other is not column and _is_parallel(other, column, keys)]
    if len(found) > 1:
        problem = f"the classes of {quoted(column.name)} could be in {names_of(found)}."
        raise table.refuse(f"{problem} Keep one of those.")
    return found[0] if found else None


def classes_in(parallel: Column, column: Column) -> Classes:
    names = _distinct_items(parallel)
    first_spellings: dict[_words.Key, str] = {}
    for name in names:
        first_spellings.setdefault(_words.loose_key(name), name)
    # If a row lists every class, other spellings are not further classes.
    is_complete = len(first_spellings) == _lengths(column).max()
    return Classes(list(first_spellings.values()) if is_complete else names)


def _is_parallel(other: Column, column: Column, keys: set[_words.Key]) -> bool:
    if other.lists is None:
        return False
    is_as_long = _lengths(other) == _lengths(column)
    return (
        2 * is_as_long.sum() > len(is_as_long)
        and not keys.isdisjoint(map(_words.loose_key, _distinct_items(other)))
        and (not other.holds_number_lists or _holds_class_numbers(other))
    )


def _holds_class_numbers(column: Column) -> bool:
    """Unlike one-hot rows or token ids."""
    is_named = any(word in column.name.casefold() for word in ("class", "label", "indices"))
    are_distinct = (_lists(column).list.n_unique() == _lengths(column)).all()
    return is_named and are_distinct and _holds_whole_numbers(column)


def _holds_whole_numbers(column: Column) -> bool:
    values = cells.as_numbers(_lists(column).head(100).explode().to_frame(), False)
    return not (values > np.floor(values)).any()


def _distinct_items(column: Column) -> list[str]:
    items = cells.as_texts(_lists(column).explode()).drop_nulls()
    return items.unique(maintain_order=True).to_list()


def _lengths(column: Column) -> pl.Series:
    return _lists(column).list.len()


def _lists(column: Column) -> pl.Series:
    assert column.lists is not None
    return column.lists
