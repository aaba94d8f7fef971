"""A table's columns: what their first cells look like, and how a batch's cells are read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import counted, listed, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table

_SAMPLED_ROWS = 1000
# Smaller misses of a sum of 1 are those of float32, or of six decimals.
_NOTICEABLE = 1e-5


class Column:
    """One column of a table. Its properties describe the table's first batch, the head."""

    def __init__(self, table: Table, position: int) -> None:
        self.position, self.name, self.table = position, table.name_of(position), table
        #: The name as the file has it, which is blank if it has none.
        self.header = table.names[position] if table.names else ""
        self._cells = table.head.frame.to_series(position)
        self.is_nested = self._cells.dtype == pl.List
        #: The step between the rows that are sampled.
        self.stride = -(-len(self._cells) // _SAMPLED_ROWS)

    def refuse(self, problem: str, place: int | None = None) -> Refusal:
        """An error that names this column and its table, and the line or row if given."""
        return self.table.refuse(problem, place, self.position)

    def refuse_any(self, batch: RowBatch, is_bad: Array, problem: str) -> None:
        """Refuse the first of a batch's rows that is bad, if any is."""
        if is_bad.any():
            raise self.refuse(problem, batch.places[is_bad.argmax()])

    def read_texts(self, batch: RowBatch, noun: str) -> pl.Series:
        """A batch's cells as text. Refuses an empty one; "NA" is a name like any other."""
        texts = cells.as_texts(batch.frame.to_series(self.position))
        problem = f"the {noun} is missing. Fill it in, or remove the {self.table.unit}."
        self.refuse_any(batch, (texts == "").fill_null(True).to_numpy(), problem)
        return texts

    def read_lists(self, batch: RowBatch) -> tuple[pl.Series, Array]:
        """The items of a batch's lists, end to end, and how many each row has."""
        series = batch.frame.to_series(self.position)
        if (lists := cells.as_lists(series)) is None:
            lists = cells.as_bare_lists(series)
        lengths = np.zeros(1) if lists is None else lists.list.len().fill_null(0).to_numpy()
        problem = f"the list is missing. Fill it in, or remove the {self.table.unit}."
        self.refuse_any(batch, lengths == 0, problem)
        assert lists is not None
        return cells.items_of(lists), lengths.astype(np.int64)

    @cached_property
    def _sample(self) -> pl.Series:
        return self._cells.gather_every(self.stride)

    @cached_property
    def values(self) -> Array:
        """The numbers in a sample of rows, which is the same for all columns. Text is NaN."""
        if self._cells.dtype == pl.Float64:  # NumPy is quicker, which counts with many columns
            return self._cells.to_numpy()[:: self.stride]
        return cells.as_numbers(self._sample, self.table.has_decimal_comma)

    @cached_property
    def texts(self) -> pl.Series:
        """The sampled rows' cells as text."""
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
    def lists(self) -> pl.Series | None:
        """The head's cells as lists, or None if they are no lists or all empty."""
        lists = cells.as_lists(self._cells)
        return lists if lists is not None and lists.list.len().max() else None

    @cached_property
    def sampled_lists(self) -> pl.Series | None:
        """The sampled rows as lists, for which text needs no brackets."""
        if self.lists is not None:
            return cells.as_lists(self._sample)
        return None if self.is_numeric else cells.as_bare_lists(self._sample)

    @cached_property
    def width(self) -> int:
        """The length of its first list that holds anything, or 1 if it has no lists."""
        return 1 if self.lists is None else next(filter(None, self.lists.list.len()))

    @cached_property
    def items(self) -> Array:
        """The numbers in its first lists, end to end, with NaN for text."""
        assert self.lists is not None
        first = self.lists.filter(self.lists.list.len() > 0).head(100)
        return cells.as_numbers(cells.items_of(first))

    @cached_property
    def is_numeric(self) -> bool:
        """Whether most cells are numbers. The others are reported when they are read."""
        return bool(np.isnan(self.values).mean() <= 0.5)

    @cached_property
    def is_share(self) -> bool:
        """Whether most cells are numbers from 0 to 1."""
        return bool(np.mean((self.values >= 0) & (self.values <= 1)) >= 0.5)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds no fraction, which is so of text too."""
        return not (self.values > np.floor(self.values)).any()

    @cached_property
    def is_unique(self) -> bool:
        return self._cells.n_unique() == len(self._cells)

    @cached_property
    def holds_number_lists(self) -> bool:
        return self.lists is not None and bool(np.isnan(self.items).mean() <= 0.5)

    @property
    def has_fractions_in_lists(self) -> bool:
        return self.holds_number_lists and bool((self.items > np.floor(self.items)).any())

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


def read_numbers(batch: RowBatch, columns: Sequence[Column]) -> Array:
    """A batch's cells as float64, or an array's float32. Refuses the first that is no number."""
    positions = [column.position for column in columns]
    if batch.matrix is None:
        values = cells.as_matrix(batch.frame[:, positions], columns[0].table.has_decimal_comma)
    else:
        is_whole = positions == list(range(batch.matrix.shape[1]))
        values = batch.matrix if is_whole else batch.matrix[:, positions]
    if np.isnan(values.min()):
        row, position = map(int, np.argwhere(np.isnan(values))[0])
        cell = batch.frame[row, positions[position]] if batch.matrix is None else np.nan
        raise columns[position].refuse(_not_a_number(cell), batch.places[row])
    return values


def read_number_lists(batch: RowBatch, column: Column) -> tuple[Array, Array]:
    """The numbers of a batch's lists, end to end, and how many each row has."""
    items, lengths = column.read_lists(batch)
    if (is_missing := np.isnan(values := cells.as_numbers(items))).any():
        item = int(is_missing.argmax())
        raise column.refuse(_not_a_number(items[item]), np.repeat(batch.places, lengths)[item])
    return values, lengths


def read_matrix(batch: RowBatch, columns: Sequence[Column]) -> Array:
    """The numbers of several columns, or of one column's lists, which must be of one length."""
    if len(columns) > 1 or columns[0].lists is None:
        return read_numbers(batch, columns)
    (values, lengths), width = read_number_lists(batch, columns[0]), columns[0].width
    if lengths[row := np.argmax(lengths != width)] != width:
        problem = f"the list has {lengths[row]} numbers, and the first has {width}."
        raise columns[0].refuse(f"{problem} Give one for each class.", batch.places[row])
    return values.reshape(-1, width)


def _not_a_number(cell: object) -> str:
    if isinstance(cell, pl.Series):
        cell = cells.as_texts(cell.implode())[0]
    if cell is None or cell == "":
        return "the number is missing. Fill it in, or remove the row."
    fix = "Write one, without a thousands separator, or remove the row."
    return f"{quoted(cell)} is not a number. {fix}"


class SumCheck:
    """Refuses rows that are far from summing to 1, and counts those that miss by rounding."""

    def __init__(self, columns: Sequence[Column], fix: str) -> None:
        self._table, self._columns, self._fix = columns[0].table, columns, fix
        self._rescaled, self._worst = 0, 0.0

    def sums(self, batch: RowBatch, shares: Array) -> Array:
        """Each row's sum. Refuses the first that is far from 1."""
        sums: Array = shares.sum(axis=1)
        misses = np.abs(sums - 1)
        if (worst := misses.max()) > SUM_TOLERANCE:
            row = np.argmax(misses > SUM_TOLERANCE)
            what = "columns" if len(self._columns) > 1 else "numbers in"
            problem = f"the {what} {names_of(self._columns)} sum to {sums[row]:.6g}, not 1."
            raise self._table.refuse(f"{problem} {self._fix}", batch.places[row])
        if worst > _NOTICEABLE:
            self._rescaled += int(np.count_nonzero(misses > _NOTICEABLE))
            self._worst = max(self._worst, worst)
        return sums

    def finish(self) -> None:
        """Give the table a notice of the rows that were rescaled, if any were."""
        if self._rescaled:
            rows = counted(self._rescaled, "row")
            self._table.note(f"rescaled {rows} that missed a sum of 1 by up to {self._worst:.2g}.")


def sums_to_one(columns: Sequence[Column]) -> bool:
    """Whether these are several columns whose sum is near 1 in a typical row."""
    return len(columns) > 1 and sum_error(columns) <= SUM_TOLERANCE


def sum_error(columns: Sequence[Column]) -> float:
    """How far the columns' sum is from 1 in a typical row."""
    with np.errstate(all="ignore"):
        misses = np.abs(np.sum([column.values for column in columns], axis=0) - 1)
    misses = misses[~np.isnan(misses)]
    return float(np.quantile(np.minimum(misses, 1e9), 0.75, method="lower")) if len(misses) else 0


def names_of(columns: Iterable[Column]) -> str:
    """The columns' names, as a message lists them."""
    return listed(column.name for column in columns)


def without(columns: Iterable[Column], taken: Iterable[Column]) -> list[Column]:
    unwanted = set(taken)
    return [column for column in columns if column not in unwanted]


def are_one_to_one(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two columns' values vary, and each one's value in a row gives away the other's."""
    pairs = set(zip(first, second, strict=True))
    return 1 < len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
