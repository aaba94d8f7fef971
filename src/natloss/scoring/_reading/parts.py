"""A folder or a pattern of files, as Spark writes them, read as one table."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl

from natloss._reporting.display import listed, printable
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import PLACES_IN_PART, NoRowsError, RowBatch, Table, no_rows

# Small parts are joined until the head, which settles the columns' roles, has so many cells.
_HEAD_CELLS = 100_000
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def find(source: Any) -> list[str] | None:
    """The files in a folder or a pattern, in order. None for anything else, or for no match."""
    if not isinstance(source, str | os.PathLike) or source == "-":
        return None
    if os.path.lexists(name := os.fspath(source)):
        matches = [name] if os.path.isdir(name) else []
    else:
        found, depth = glob.glob(name, recursive=True), _depth(name)
        matches = [m for m in found if not any(map(_is_bookkeeping, Path(m).parts[depth:]))]
    if not matches:
        return None
    files = {path for match in matches for path in _files_in(Path(match))}
    return sorted(map(str, files), key=_natural_order)


def _depth(source: str) -> int:
    """How many of a source's folders are named outright, before any wildcard."""
    names = Path(source).parts
    plain = takewhile(lambda name: glob.escape(name) == name, names)
    return len(names if os.path.lexists(source) else list(plain))


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        yield from [] if _is_bookkeeping(child.name) else _files_in(child)


def _is_bookkeeping(name: str) -> bool:
    """Whether a name is like _SUCCESS, _temporary or .part-0.crc."""
    return name.startswith(("_", ".")) and "=" not in name and name != ".."


def _natural_order(path: str) -> list[str | int]:
    """A key that puts part-2 before part-10."""
    return [int(text) if n % 2 else text for n, text in enumerate(re.split(r"(\d+)", path))]


def read(
    source: str, paths: list[str], open_part: Callable[[str, ExitStack], Table], files: ExitStack
) -> Table:
    """One table of all the parts. A folder named as `key=value` gives its rows a column."""
    reading = _Reading(source, paths, open_part)
    batches, heads = reading.batches(), list[RowBatch]()
    files.callback(batches.close)
    for batch in batches:
        heads.append(batch)
        if sum(len(head.places) for head in heads) * batch.frame.width >= _HEAD_CELLS:
            break
    if (first := reading.first) is None:
        raise no_rows(printable(source))

    def rest(numbers: Collection[int]) -> Iterator[RowBatch]:
        reading.numbers.update(numbers)
        return batches

    head = RowBatch(_stacked([h.frame for h in heads]), np.concatenate([h.places for h in heads]))
    names = first.names and [*first.names, *reading.partition(first, paths[0])]
    table = Table(printable(source), first.unit, names, head, rest, reading.notices)
    table.has_decimal_comma, table.parts = first.has_decimal_comma, paths
    table.progress = lambda: reading.done / len(paths)
    if os.path.isdir(os.path.join(source, "_delta_log")):
        table.note("every file was read, with any that its _delta_log marks as removed.")
    return table


class _Reading:
    """Opens one part after another, and puts each one's columns in the order of the first's."""

    def __init__(
        self, source: str, paths: list[str], open_part: Callable[[str, ExitStack], Table]
    ) -> None:
        self._paths, self._open = paths, open_part
        # Folders above the one that was named, such as lr=0.1, give no columns.
        self._depth = _depth(source)
        self.first: Table | None = None
        #: The columns to parse straight to numbers, once they are known.
        self.numbers: set[int] = set()
        self.notices: list[str] = []
        self.done = 0

    def batches(self) -> Generator[RowBatch, None, None]:
        for index, path in enumerate(self._paths):
            self.done = index
            with ExitStack() as resources:
                try:
                    part = self._open(path, resources)
                except NoRowsError:  # Spark writes a file for an empty partition too
                    continue
                self.first = self.first or part
                order, keys = self._order(self.first, part), self.partition(self.first, path)
                if list(keys) != list(self.partition(self.first, self._paths[0])):
                    problem = f"its folders name other columns than those of {self.first.source}."
                    raise part.refuse(f"{problem} Keep only the parts of one table together.")
                is_alike = order == sorted(order)
                for frame, places, _ in part.batches(self.numbers if is_alike else ()):
                    columns = [*map(frame.to_series, order)]
                    columns += [
                        pl.repeat(value, len(places), dtype=pl.String, eager=True)
                        for value in keys.values()
                    ]
                    named = pl.DataFrame({str(n): column for n, column in enumerate(columns)})
                    yield RowBatch(named, places + index * PLACES_IN_PART)
                self.notices += part.notices

    def partition(self, first: Table, path: str) -> dict[str, str | None]:
        """The columns that a part's folders give it, but for those that the files hold."""
        pairs = (unquote(name).partition("=") for name in Path(path).parts[self._depth : -1])
        found = {key: None if value == _NO_VALUE else value for key, sign, value in pairs if sign}
        return {key: found[key] for key in found if first.names and key not in first.names}

    @staticmethod
    def _order(first: Table, part: Table) -> list[int]:
        """Where a part has each of the first one's columns. Refuses if they are not the same."""
        wanted, names = first.names, part.names
        if part.width == first.width and names in (wanted, None):
            return list(range(part.width))
        if wanted and names and sorted(names) == sorted(set(wanted)) == sorted(wanted):
            return [names.index(name) for name in wanted]
        own, usual = (listed(map(t.name_of, range(t.width))) for t in (part, first))
        raise part.refuse(
            f"its columns are {own}, but those of {first.source} are {usual}. Give every part the "
            "same header, or choose the parts with a pattern such as 'folder/*.csv'."
        )


def _stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Frames one below another. If their columns' types have nothing in common, as text."""
    try:
        return pl.concat(frames, how="vertical_relaxed", rechunk=True)
    except pl.exceptions.PolarsError:
        return pl.concat(pl.DataFrame({c.name: cells.as_texts(c) for c in f}) for f in frames)
