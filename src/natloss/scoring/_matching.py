"""Finds each row of one table among those of another: by id, or else by position."""

from __future__ import annotations

from collections import defaultdict
from itertools import count

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import counted, quoted
from natloss.scoring._outcomes import concatenate
from natloss.scoring._reading import cells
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


def _ids_of(table: Table, batch: RowBatch, column: int) -> pl.Series:
    """A column's ids as text, without the ".0" that a column of floats gives a whole number."""
    ids = cells.texts(table, batch, column, "id")
    return ids.str.replace(r"^(-?\d+)\.0$", "$1") if ids.str.ends_with(".0").any() else ids


class _IdIndex:
    """Looks ids up by their sorted hashes, which unlike a join need no rebuilding per batch."""

    def __init__(self, ids: pl.Series) -> None:
        self.ids = ids.rechunk()
        #: The first row whose id an earlier one has.
        self.repeat: int | None = None
        for self._seed in count():  # until distinct ids have distinct hashes
            hashes = self.ids.hash(self._seed).to_numpy()
            self._order = np.argsort(hashes)
            self._hashes = hashes[self._order]
            if (self._hashes[1:] != self._hashes[:-1]).all():
                return
            if not (is_first := self.ids.is_first_distinct()).all():
                self.repeat = is_first.arg_min()
                return

    def find(self, ids: pl.Series) -> Array:
        """The row of each id, or -1 for an id that is not here."""
        hashes = ids.hash(self._seed).to_numpy()
        # In order, the search stays in cache.
        order, slots = np.argsort(hashes), np.empty(len(ids), np.int64)
        slots[order] = np.searchsorted(self._hashes, hashes[order])
        rows = self._order[np.minimum(slots, len(self._order) - 1)]
        return np.where((self.ids.gather(rows) == ids).to_numpy(), rows, -1)


class KeptRows:
    """Collects a few arrays from each batch of a table, and its ids if `id_column` is given."""

    def __init__(self, table: Table, id_column: int | None) -> None:
        self._table, self._id_column = table, id_column
        self._parts: dict[str, list[Array]] = defaultdict(list)
        self._ids: list[pl.Series] = []

    def add(self, batch: RowBatch, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._parts[name].append(values)
        if self._id_column is not None:
            self._ids.append(_ids_of(self._table, batch, self._id_column))

    def take_arrays(self, classes: int) -> dict[str, Array]:
        """Concatenate each array's parts, freeing them before the next array's."""
        return {name: concatenate(self._parts.pop(name), classes) for name in [*self._parts]}

    def matcher(self, places: Array) -> Matcher:
        ids, self._ids = self._ids, []
        return Matcher(self._table, places, self._id_column, ids)


class Matcher:
    """Pairs each row of a table with exactly one of the `known` table's, or refuses."""

    def __init__(
        self, known: Table, places: Array, column: int | None, ids: list[pl.Series]
    ) -> None:
        self._known, self._places, self._column, self._done = known, places, column, 0
        self._index = None if column is None else _IdIndex(pl.concat(ids))
        self._is_taken = np.zeros(len(places), bool)
        if self._index is not None and (row := self._index.repeat) is not None:
            problem = f"the id {quoted(self._index.ids[row])} {_DUPLICATE}"
            raise known.refuse(problem, places[row], self._column)

    def rows_for(self, table: Table, batch: RowBatch, column: int | None) -> Array:
        start, self._done = self._done, self._done + len(batch.places)
        if self._index is None or column is None:
            if self._done > (rows_known := len(self._places)):
                problem = f"{self._known.source} has only {counted(rows_known, 'row')}."
                raise table.refuse(f"{problem} {_BY_POSITION}", batch.places[rows_known - start])
            return np.arange(start, self._done)
        ids = _ids_of(table, batch, column)

        def refuse_any(is_bad: Array, problem: str) -> None:
            if is_bad[row := int(is_bad.argmax())]:
                problem = f"the id {quoted(ids[row])} {problem}"
                raise table.refuse(problem, batch.places[row], column)

        rows = self._index.find(ids)
        refuse_any(rows < 0, f"is not in {self._known.source}. {_UNPAIRED}")
        refuse_any(self._is_taken[rows] | _is_repeat(rows), _DUPLICATE)
        self._is_taken[rows] = True
        return rows

    def finish(self, table: Table) -> None:
        if not (left := len(self._places) - self._done):
            return
        if self._index is None:
            problem = f"{table.source} has only {counted(self._done, 'row')}."
            raise self._known.refuse(f"{problem} {_BY_POSITION}", self._places[self._done])
        row, others = int(self._is_taken.argmin()), f", nor {left - 1:,} more" * (left > 1)
        problem = f"the id {quoted(self._index.ids[row])} has no prediction in {table.source}"
        raise self._known.refuse(f"{problem}{others}. {_UNPAIRED}", self._places[row], self._column)


class UniqueCheck:
    """Refuses duplicates among ids that no join checks. It keeps only their hashes."""

    def __init__(self, table: Table, column: int) -> None:
        self._table, self._column = table, column
        self._hashes: list[Array] = []
        self._places: list[Array] = []

    def add(self, batch: RowBatch) -> None:
        self._hashes.append(_ids_of(self._table, batch, self._column).hash().to_numpy())
        self._places.append(batch.places)

    def finish(self) -> None:
        (ordered := np.concatenate(self._hashes)).sort()
        if (ordered[1:] != ordered[:-1]).all():
            return
        table, hashes, places = self._table, *map(np.concatenate, (self._hashes, self._places))
        row = int(_is_repeat(hashes).argmax())
        first = int(np.argmax(hashes == hashes[row]))
        head = _ids_of(table, table.head, self._column)
        name = quoted(head[first]) if first < len(head) else f"of {table.unit} {places[first]}"
        raise table.refuse(f"the id {name} {_DUPLICATE}", places[row], self._column)


def _is_repeat(values: Array) -> Array:
    return ~pl.Series(values).is_first_distinct().to_numpy()
