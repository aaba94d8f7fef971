"""Finds each row of one table among those of another: by id, or else by position."""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import counted, quoted
from natloss.scoring._columns import Column
from natloss.scoring._reading.table import RowBatch, Table

_BY_POSITION = (
    "Rows without ids are matched by position: give both as many, or join them with --id. If a "
    "file has no header, or one of only numbers, give it one with a name such as 'label'."
)
_DUPLICATE = (
    "is a duplicate. Give each row its own, or choose another column with --id. If rows share it "
    "on purpose, pass it as --cluster."
)
_UNPAIRED = "Add it there, or remove it here."


class Join(NamedTuple):
    """The columns of ids in a table that is already known, and in one that is looked up in it."""

    known: Column
    sought: Column


def read_ids(batch: RowBatch, column: Column) -> pl.Series:
    """A batch's ids as text, without the ".0" that a column of floats gives a whole number."""
    ids = column.read_texts(batch, "id")
    return ids.str.replace(r"^(-?\d+)\.0$", "$1") if ids.str.ends_with(".0").any() else ids


class ByPosition:
    """Pairs a table's rows in order with those of a `known` one, which stand at `places`."""

    def __init__(self, table: Table, known: Table, places: Array) -> None:
        self._table, self._known, self._places, self._done = table, known, places, 0

    def rows_for(self, batch: RowBatch) -> Array:
        """The known row for each of a batch's rows."""
        start, self._done = self._done, self._done + len(batch.places)
        if self._done > (rows := len(self._places)):
            problem = f"{self._known.source} has only {counted(rows, 'row')}. {_BY_POSITION}"
            raise self._table.refuse(
                problem + _about_parts(self._table), batch.places[rows - start]
            )
        return np.arange(start, self._done)

    def finish(self) -> None:
        """Refuse if any known row is left over."""
        if self._done < len(self._places):
            problem = f"{self._table.source} has only {counted(self._done, 'row')}. {_BY_POSITION}"
            raise self._known.refuse(problem, self._places[self._done])


class IdIndex:
    """A table's ids, which must be unique, for others to be looked up in.

    They are found by their sorted hashes, which unlike a join need no rebuilding for each batch.
    """

    def __init__(self, column: Column, ids: pl.Series, places: Array) -> None:
        self.column, self.ids, self.places = column, ids.rechunk(), places
        for self._seed in count():  # until distinct ids have distinct hashes
            hashes = self.ids.hash(self._seed).to_numpy()
            self._order = np.argsort(hashes)
            self._hashes = hashes[self._order]
            if (self._hashes[1:] != self._hashes[:-1]).all():
                break
            _refuse_ids(column, ids, places, _is_repeat(ids), _DUPLICATE)

    def rows_of(self, ids: pl.Series) -> Array:
        """The row of each id, or any row for one that is not there."""
        hashes = ids.hash(self._seed).to_numpy()
        # In order, the search stays in cache.
        order, slots = np.argsort(hashes), np.empty(len(ids), np.int64)
        slots[order] = np.searchsorted(self._hashes, hashes[order])
        rows: Array = self._order[np.minimum(slots, len(self._order) - 1)]
        return rows


class ById:
    """Pairs each row of a table with the one known row that has its id."""

    def __init__(self, known: IdIndex, column: Column) -> None:
        self._known, self._column, self._done = known, column, 0
        self._is_taken = np.zeros(len(known.places), bool)

    def rows_for(self, batch: RowBatch) -> Array:
        """The known row for each of a batch's rows."""
        known, ids = self._known, read_ids(batch, self._column)
        refuse = partial(_refuse_ids, self._column, ids, batch.places)
        start, self._done = self._done, self._done + len(ids)
        if known.ids[start : self._done].equals(ids):  # files are often in the same order
            rows = np.arange(start, self._done)
            refuse(self._is_taken[rows], _DUPLICATE)
        else:
            rows = known.rows_of(ids)
            problem = f"is not in {known.column.table.source}. {_UNPAIRED}"
            refuse((known.ids.gather(rows) != ids).to_numpy(), problem)
            refuse(self._is_taken[rows] | _is_repeat(rows), _DUPLICATE)
        self._is_taken[rows] = True
        return rows

    def finish(self) -> None:
        """Refuse if any known row is left over."""
        known, is_left = self._known, ~self._is_taken
        others = f", nor {is_left.sum() - 1:,} more" if is_left.sum() > 1 else ""
        problem = f"has no prediction in {self._column.table.source}{others}. {_UNPAIRED}"
        _refuse_ids(known.column, known.ids, known.places, is_left, problem)


def require_unique(column: Column, places: Array, hashes: Array) -> None:
    """Refuse a duplicate among ids that no join checks, of which only the hashes were kept."""
    ordered, table = np.sort(hashes), column.table
    if (ordered[1:] == ordered[:-1]).any():
        row = int(_is_repeat(hashes).argmax())
        first, head = int(np.argmax(hashes == hashes[row])), read_ids(table.head, column)
        name = quoted(head[first]) if first < len(head) else f"of {table.locate(places[first])}"
        raise column.refuse(f"the id {name} {_DUPLICATE}{_about_parts(table)}", places[row])


def _refuse_ids(column: Column, ids: pl.Series, places: Array, is_bad: Array, problem: str) -> None:
    """Refuse the first bad id, if there is one, by its name and its place."""
    if is_bad[row := int(is_bad.argmax())]:
        more = _about_parts(column.table) if problem == _DUPLICATE else ""
        raise column.refuse(f"the id {quoted(ids[row])} {problem}{more}", places[row])


def _about_parts(table: Table) -> str:
    """Advice for a table of several files that has too many rows."""
    advice = " These files were read as parts of one table. For a model in each, repeat --against."
    return advice if table.parts else ""


def _is_repeat(values: Array | pl.Series) -> Array:
    return ~pl.Series(values).is_first_distinct().to_numpy()
