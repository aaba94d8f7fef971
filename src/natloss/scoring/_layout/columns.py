"""A table's columns, and what their first cells look like."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._options import Options
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Table

_SAMPLED_ROWS = 1000


class Column:
    """One column of a table, as the table's first batch, its head, shows it."""

    def __init__(self, table: Table, position: int) -> None:
        self.position, self.name, self.table = position, table.name_of(position), table
        #: The name as the file has it, which is blank if it has none.
        self.header = table.names[position] if table.names else ""
        self._cells = table.head.frame.to_series(position)
        self.is_nested = self._cells.dtype == pl.List
        #: The step between the rows that are sampled.
        self.stride = -(-len(self._cells) // _SAMPLED_ROWS)
        self._sample = self._cells.gather_every(self.stride)

    def refuse(self, problem: str) -> Refusal:
        """An error that names this column and its table."""
        return self.table.refuse(problem, column=self.position)

    @cached_property
    def values(self) -> Array:
        """The numbers in a sample of rows, which is the same for all columns. Text is NaN."""
        return cells.as_numbers(self._sample, self.table.has_decimal_comma)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers. The others are reported when they are read."""
        return 2 * int(np.isnan(self.values).sum()) <= len(self.values)

    @cached_property
    def is_share(self) -> bool:
        """Whether most cells are numbers from 0 to 1."""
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
        """The distinct texts of the whole head, in order of appearance."""
        is_wrapped = self.is_nested and self.width == 1
        texts = cells.as_texts(cells.items_of(self._cells) if is_wrapped else self._cells)
        return [text for text in texts.unique(maintain_order=True).to_list() if text]

    @cached_property
    def keys(self) -> set[_words.Key]:
        """The distinct labels, with the spellings of one class counted as one."""
        return set(map(_words.class_key, self.labels))

    @cached_property
    def is_unique(self) -> bool:
        return self._cells.n_unique() == len(self._cells)

    @cached_property
    def lists(self) -> pl.Series | None:
        """The head's cells as lists, or None if they are no lists or all empty."""
        lists = cells.as_lists(self._cells)
        return lists if lists is not None and lists.list.len().max() else None

    @cached_property
    def width(self) -> int:
        """The length of its first list that holds anything, or 1 if it has no lists."""
        if self.lists is None:
            return 1
        lengths = self.lists.list.len()
        return int(lengths.filter(lengths > 0)[0])

    @cached_property
    def items(self) -> Array:
        """The numbers in its first lists, end to end, with NaN for text."""
        assert self.lists is not None
        first = self.lists.filter(self.lists.list.len() > 0).head(100)
        return cells.as_numbers(cells.items_of(first))

    @cached_property
    def holds_number_lists(self) -> bool:
        return self.lists is not None and bool(np.isnan(self.items).mean() <= 0.5)

    @property
    def holds_printed_probabilities(self) -> bool:
        """Whether it is text with probabilities in it, such as a printed dict or "b:0.9 a:0.1"."""
        if self.is_numeric or self.lists is not None:
            return False
        has_fractions = 2 * self.texts.str.contains(r"\b0\.\d").sum() > len(self.texts)
        return has_fractions and len(self.labels) > min(len(self.texts) // 2, 20)

    @property
    def has_fractions_in_lists(self) -> bool:
        return self.holds_number_lists and bool((self.items > np.floor(self.items)).any())

    @cached_property
    def sampled_lists(self) -> pl.Series | None:
        """The sampled rows as lists, for which text needs no brackets."""
        if self.lists is not None:
            return cells.as_lists(self._sample)
        return None if self.is_numeric else cells.as_bare_lists(self._sample)

    @property
    def is_named_as_labels(self) -> bool:
        """Whether its name is one for true labels, or for predicted ones."""
        return _words.is_truth(self.header) or _words.is_predicted(self.header)

    @property
    def is_pandas_index(self) -> bool:
        return self.table.index is not None and self.position == self.table.width - 1

    @property
    def is_index(self) -> bool:
        """Whether it holds row names, which a data frame writes without being asked."""
        if self.table.names is None or self.table.width == 1 or not _words.is_index(self.header):
            return False
        is_series = self.table.index is not None  # whose values have no name
        return bool(self.header) or (self.position == 0 and self.is_whole and not is_series)


class Side(NamedTuple):
    """A table, and those of its columns that have no role yet."""

    table: Table
    columns: Sequence[Column]

    def without(self, taken: Iterable[Column]) -> Side:
        return Side(self.table, without(self.columns, taken))

    def without_named(self, names: Iterable[str | None]) -> Side:
        """Leave out the columns with these names. Patterns are ignored: they yield to any role."""
        exact = [name for name in names if name and "*" not in name]
        return self.without(column for name in exact for column in named(self.columns, name))


class Search(NamedTuple):
    """What is known when the predictions are looked for among a table's `free` columns."""

    table: Table
    free: Sequence[Column]
    #: The true labels so far, and their column if it is in this table.
    labels: Sequence[str]
    truth: Column | None
    options: Options


def columns_of(table: Table) -> list[Column]:
    return [Column(table, position) for position in range(table.width)]


def named(columns: Sequence[Column], name: str) -> list[Column]:
    """The columns that have this exact name, or else its loose spelling, pattern or number."""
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


def require(table: Table, columns: Sequence[Column], name: str, flag: str) -> list[Column]:
    """The column that a flag names, or those of its pattern. Refuses if there is none."""
    if not (found := named(columns, name)):
        raise table.refuse(
            f"there is no column {quoted(name)} for {flag}. Choose from {names_of(columns)}."
            + " Columns are numbered from 1, and classes from 0." * (name == "0")
        )
    if len(found) > 1 and ("*" not in name or flag not in ("--pred", "--label")):
        numbers = listed(column.position + 1 for column in found)
        raise table.refuse(f"{flag} {quoted(name)} could be column {numbers}. Give its number.")
    return found


def names_of(columns: Sequence[Column]) -> str:
    return listed(column.name for column in columns)


def are_one_to_one(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two columns' values vary, and each one's value in a row gives away the other's."""
    pairs = set(zip(first, second, strict=True))
    return 1 < len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def sums_to_one(columns: Sequence[Column]) -> bool:
    return len(columns) > 1 and sum_error(columns) <= SUM_TOLERANCE


def sum_error(columns: Sequence[Column]) -> float:
    """How far a typical row's sum is from 1."""
    with np.errstate(all="ignore"):
        misses = np.abs(np.sum([column.values for column in columns], axis=0) - 1)
    misses = misses[~np.isnan(misses)]
    return float(np.quantile(np.minimum(misses, 1e9), 0.75, method="lower")) if len(misses) else 0
