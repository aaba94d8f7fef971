"""Opens any source as a `Table`. A file's format is told by its content, not by its name."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat, takewhile
from typing import IO, Any

import numpy as np

from natloss._reporting.refusal import Refusal
from natloss._reporting.text import Input, as_utf8, damaged
from natloss.scoring._reading import (
    delimited,
    frames,
    json_lines,
    parquet,
    parts,
    text,
    totals,
    workbook,
)
from natloss.scoring._reading.heading import Hints
from natloss.scoring._reading.pandas_index import RowOrder
from natloss.scoring._reading.table import Table

# The first block settles the columns' roles, so a small file is judged whole.
_FIRST_BLOCK, _BLOCK = 2**20, 2**23
#: A JSON array is held in memory. So are Parquet, .npy and .xlsx, if piped or compressed.
MOST_IN_MEMORY = 2**31
#: How the binary formats start.
PARQUET, NUMPY, ZIP = b"PAR1", b"\x93NUMPY", b"PK\x03\x04"


class Sources:
    """Opens the sources of one command. Their files are closed with `resources`."""

    def __init__(self, resources: ExitStack) -> None:
        self.order, self._resources = RowOrder(), resources
        self._parquet = parquet.Reader(resources)
        #: Every file that has been opened, or is a part of a table that has.
        self.paths: list[Any] = []

    def open(self, data: Any, role: str, hints: Hints) -> Table:
        """Open a path, a pattern, "-" for standard input, or an object, which is called `role`."""
        if (paths := parts.find(data)) is not None:
            self.paths += paths
            open_part = partial(self._open_file, hints)
            table = parts.read(os.fspath(data), paths, open_part, self._resources)
        elif isinstance(data, str | os.PathLike):
            self.paths.append(data)
            table = self._open_file(hints, data, self._resources)
        else:
            table = frames.of_object(role, data, self.order)
        totals.checked(table, table.head)
        rest = table.rest
        table.rest = lambda numbers: (totals.checked(table, batch) for batch in rest(numbers))
        return table

    def _open_file(self, hints: Hints, path: Any, resources: ExitStack) -> Table:
        file = Input(path, resources)
        source, first = file.name, file.read(_FIRST_BLOCK)
        # The readers look two blocks ahead, and every rival's file is open at once.
        sizes = chain([_FIRST_BLOCK] * 2, repeat(_BLOCK))
        blocks = chain([first], takewhile(bool, map(file.read, sizes)))
        notices: list[str] = []
        if first.startswith((PARQUET, NUMPY, ZIP)):
            is_plain = file.size > 0 and not file.is_packed
            (whole := file.stored if is_plain else _in_memory(source, blocks)).seek(0)
            if first.startswith(PARQUET):
                is_named = is_plain and os.path.isfile(real := os.path.realpath(path))
                return self._parquet.read(source, real if is_named else whole.read())
            if first.startswith(NUMPY):
                return frames.of_array(source, _load_array(source, is_plain and path, whole))
            lines = text.chunks(source, workbook.blocks(source, whole, notices))
            table = delimited.read(source, lines, hints, notices)
        else:
            table = _read_text(source, as_utf8(source, blocks, notices), hints, notices)
        table.notices = notices
        if file.size:
            table.progress = lambda: file.stored.tell() / file.size
        return table


def _read_text(source: str, blocks: Iterator[bytes], hints: Hints, notices: list[str]) -> Table:
    first = next(blocks, b"")
    if first.count(b"\r") > 2 * first.count(b"\n"):  # the line ends of old Macs
        first, blocks = first.replace(b"\r", b"\n"), (b.replace(b"\r", b"\n") for b in blocks)
    blocks = chain([first], blocks)
    if not json_lines.START.match(first):
        return delimited.read(source, text.chunks(source, blocks, has_quotes=True), hints, notices)
    if json_lines.ARRAY.match(first):
        return json_lines.read_array(source, _in_memory(source, blocks).getvalue())
    return json_lines.read(source, text.chunks(source, blocks))


def _load_array(source: str, path: Any, file: IO[bytes]) -> Any:
    try:
        return np.load(path, mmap_mode="r") if path else np.load(file)
    except Exception as error:  # noqa: BLE001 - a bad header can cause almost any
        if "object" in str(error).lower():
            raise Refusal(
                f"{source} holds Python objects, which are not safe to load. Save the array as "
                "numbers, or after .astype(str)."
            ) from None
        raise damaged(source, ".npy file", error) from None


def _in_memory(source: str, blocks: Iterator[bytes]) -> io.BytesIO:
    buffer = io.BytesIO()
    for block in blocks:
        buffer.write(block)
        if buffer.tell() > MOST_IN_MEMORY:
            raise Refusal(
                f"{source} is over the limit of {MOST_IN_MEMORY >> 30} GiB for a format that is "
                "held in memory. Give the path of a plain file, or JSON with an object on each "
                "line."
            )
    return buffer
