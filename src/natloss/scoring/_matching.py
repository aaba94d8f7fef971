"""Finds each row of one table among those of another: by id, or else by position."""

from __future__ import annotations

from itertools import count

import numpy as np
import polars as pl

from natloss._display import counted, quoted
from natloss._kernels.protocol import Array
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import Batch, Table


def ids_of(table: Table, batch: Batch, column: int) -> pl.Series:
    """A whole number is the same id when a column of floats has given it a ".0"."""
    ids = cells.texts(table, batch, column, "id")
    return ids.str.replace(r"^(-?\d+)\.0$", "$1") if ids.str.ends_with(".0").any() else ids


class IdIndex:
    """Sorted hashes, which unlike a join need no rebuilding for each batch."""

    def __init__(self, ids: pl.Series) -> None:
        self.ids = ids.rechunk()
        #: The first row whose id an earlier one has.
        self.repeat: int | None = None
        for self._seed in count():
            hashes = self.ids.hash(self._seed).to_numpy()
            self._order = np.argsort(hashes)
            self._hashes = hashes[self._order]
            if (self._hashes[1:] != self._hashes[:-1]).all():
                return
            if not (is_first := self.ids.is_first_distinct()).all():
                self.repeat = is_first.arg_min()
                return

    def find(self, ids: pl.Series) -> Array:
        """-1 for an id that is not here."""
        hashes = ids.hash(self._seed).to_numpy()
        # In order, the search stays in cache.
        order, slots = np.argsort(hashes), np.empty(len(ids), np.int64)
        slots[order] = np.searchsorted(self._hashes, hashes[order])
        rows = self._order[np.minimum(slots, len(self._order) - 1)]
        return np.where((self.ids.gather(rows) == ids).to_numpy(), rows, -1)


class Matcher:
    """Every row must have exactly one partner."""

    def __init__(self, known: Table, places: Array, ids: tuple[int, pl.Series] | None) -> None:
        """`ids` are the known table's column of them, and its contents."""
        self._known, self._places, self._done = known, places, 0
        self._index = None if ids is None else IdIndex(ids[1])
        self._is_taken = np.zeros(len(places), bool)
        if ids is not None and self._index is not None:
            self._column = ids[0]
            if (row := self._index.repeat) is not None:
                problem = f"the id {quoted(ids[1][row])} {_DUPLICATE}"
                raise known.refuse(problem, places[row], self._column)

    def rows_for(self, table: Table, batch: Batch, column: int | None) -> Array:
        start, self._done = self._done, self._done + len(batch.places)
        if self._index is None or column is None:
            if self._done > len(self._places):
                problem = f"{self._known.source} has only {counted(len(self._places), 'row')}."
                raise table.refuse(
                    f"{problem} {_BY_POSITION}", batch.places[len(self._places) - start]
                )
            return np.arange(start, self._done)
        ids = ids_of(table, batch, column)
        rows = self._index.find(ids)
        if (is_bad := rows < 0).any():
            problem = f"is not in {self._known.source}. Add it there, or remove it here."
        elif (
            is_bad := self._is_taken[rows] | ~pl.Series(rows).is_first_distinct().to_numpy()
        ).any():
            problem = _DUPLICATE
        else:
            self._is_taken[rows] = True
            return rows
        row = int(is_bad.argmax())
        raise table.refuse(f"the id {quoted(ids[row])} {problem}", batch.places[row], column)

    def finish(self, table: Table) -> None:
        if not (left := len(self._places) - self._done):
            return
        if self._index is None:
            problem = f"{table.source} has only {counted(self._done, 'row')}."
            raise self._known.refuse(f"{problem} {_BY_POSITION}", self._places[self._done])
        row, others = int(self._is_taken.argmin()), f", nor {left - 1:,} more" * (left > 1)
        problem = (
            f"the id {quoted(self._index.ids[row])} has no prediction in {table.source}{others}."
        )
        raise self._known.refuse(
            f"{problem} Add it there, or remove it here.", self._places[row], self._column
        )


_BY_POSITION = (
    "Rows without ids are matched by position: give both as many, or join them with --id. If a "
    "header is only numbers, put a name in it."
)
_DUPLICATE = "is a duplicate. Give each row its own, or choose another column with --id."


def require_unique(table: Table, column: int, hashes: Array, places: Array) -> None:
    """For ids that no join has checked. Their hashes take far less room than they would."""
    ordered = np.sort(hashes)
    if not (is_repeat := ordered[1:] == ordered[:-1]).any():
        return
    rows = np.flatnonzero(np.isin(hashes, ordered[1:][is_repeat]))
    row = int(rows[pl.Series(hashes[rows]).is_first_distinct().to_numpy().argmin()])
    first, head = int(np.argmax(hashes == hashes[row])), ids_of(table, table.head, column)
    name = quoted(head[first]) if first < len(head) else f"of {table.unit} {places[first]}"
    problem = f"the id {name} {_DUPLICATE} If rows share it on purpose, pass it as --cluster."
    raise table.refuse(problem, places[row], column)
