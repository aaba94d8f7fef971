"""A table's columns, and what their first cells look like."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from natloss._display import listed, quoted
from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss.scoring import _words
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Table

_SAMPLED_ROWS = 1000


class Column:
    def __init__(self, table: Table, position: int) -> None:
        self.position, self.name, self._table = position, table.name_of(position), table
        #: As the file has it, and so blank if it has none.
        self.header = table.names[position] if table.names else ""
        self._whole, stride = table.head.frame.to_series(position), stride_of(table)
        self._sample = self._whole if stride == 1 else self._whole.gather_every(stride)

    @cached_property
    def values(self) -> Array:
        """Of a sample of rows, the same for all columns."""
        return cells.as_numbers(self._sample.to_frame(), self._table.has_decimal_comma)[:, 0]

    @cached_property
    def is_numeric(self) -> bool:
        """A few bad cells are left to be reported when they are read."""
        return 2 * int(np.isnan(self.values).sum()) <= len(self.values)

    @cached_property
    def is_share(self) -> bool:
        return self.is_numeric and bool(np.mean((self.values >= 0) & (self.values <= 1)) >= 0.5)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds no fraction, which is so of text too."""
        return not (self.values > np.floor(self.values)).any()

    @cached_property
    def texts(self) -> pl.Series:
        return cells.as_texts(self._sample).fill_null("")

    @cached_property
    def labels(self) -> list[str]:
        """Those of the whole head, in order of appearance."""
        texts = cells.as_texts(self._whole).drop_nulls().unique(maintain_order=True)
        return [text for text in texts.to_list() if text]

    @cached_property
    def is_unique(self) -> bool:
        return self._whole.n_unique() == len(self._whole)

    @cached_property
    def lists(self) -> pl.Series | None:
        lists = cells.as_lists(self._whole)
        return lists if lists is not None and lists.list.len().max() else None

    @cached_property
    def holds_number_lists(self) -> bool:
        if self.lists is None:
            return False
        filled = self.lists.filter(self.lists.list.len() > 0)
        values = cells.as_numbers(filled.head(10).explode().to_frame(), False)
        return bool(np.isnan(values).mean() <= 0.5)

    @property
    def is_named_as_labels(self) -> bool:
        """True ones or predicted ones."""
        return _words.is_truth(self.header) or _words.is_predicted(self.header)

    @property
    def is_index(self) -> bool:
        if self._table.names is None or self._table.width == 1 or not _words.is_index(self.header):
            return False
        return bool(self.header) or (self.position == 0 and self.is_whole)


class Side(NamedTuple):
    """A table, and those of its columns that have no role yet."""

    table: Table
    columns: Sequence[Column]


def stride_of(table: Table) -> int:
    """Between the rows of the head that are sampled."""
    return -(-len(table.head.places) // _SAMPLED_ROWS)


def columns_of(table: Table) -> list[Column]:
    return [Column(table, position) for position in range(table.width)]


def named(columns: Sequence[Column], name: str) -> list[Column]:
    """By exact name, then without case and spacing, then as a pattern, then by number."""
    for test in (
        lambda column: column.name == name,
        lambda column: _words.fold(column.name) == _words.fold(name),
        lambda column: "*" in name and fnmatch.fnmatchcase(column.name, name.replace("[", "[[]")),
        lambda column: name == str(column.position + 1),
    ):
        if found := list(filter(test, columns)):
            return found
    return []


def without(columns: Sequence[Column], taken: Iterable[Column]) -> list[Column]:
    unwanted = set(taken)
    return [column for column in columns if column not in unwanted]


def without_named(columns: Sequence[Column], names: Iterable[str | None]) -> list[Column]:
    """A pattern takes nothing away, since it passes over columns that have another role."""
    exact = [name for name in names if name and "*" not in name]
    return without(columns, (column for name in exact for column in named(columns, name)))


def require(table: Table, columns: Sequence[Column], name: str, flag: str) -> list[Column]:
    """Only a pattern may give several."""
    if not (found := named(columns, name)):
        raise table.refuse(
            f"there is no column {quoted(name)} for {flag}. Choose from {names_of(columns)}."
        )
    if len(found) > 1 and ("*" not in name or flag not in ("--pred", "--label")):
        numbers = listed(column.position + 1 for column in found)
        raise table.refuse(f"{flag} {quoted(name)} could be column {numbers}. Give its number.")
    return found


def names_of(columns: Sequence[Column]) -> str:
    return listed(column.name for column in columns)


def sums_to_one(columns: Sequence[Column]) -> bool:
    return len(columns) > 1 and miss_of(columns) <= SUM_TOLERANCE


def miss_of(columns: Sequence[Column]) -> float:
    """How far a typical row's sum is from 1."""
    with np.errstate(all="ignore"):
        misses = np.abs(np.sum([column.values for column in columns], axis=0) - 1)
    misses = misses[~np.isnan(misses)]
    return float(np.quantile(np.minimum(misses, 1e9), 0.75, method="lower")) if len(misses) else 0
