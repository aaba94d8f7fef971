"""Opens any source as a `Table`. A file's format is told by its content, not by its name."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any

import numpy as np

from natloss._reporting.refusal import Refusal
from natloss._reporting.text import Input, as_utf8, damaged
from natloss.scoring._reading import delimited, frames, json_lines, parquet, text, totals, workbook
from natloss.scoring._reading.heading import Hints
from natloss.scoring._reading.pandas_index import RowOrder
from natloss.scoring._reading.table import Table

# The first block settles the columns' roles, so a small file is judged whole.
_FIRST_BLOCK, _BLOCK = 2**20, 2**23
#: A JSON array is held in memory. So are Parquet, .npy and .xlsx, if piped or compressed.
MOST_IN_MEMORY = 2**31
_PARQUET, _NUMPY, _ZIP = b"PAR1", b"\x93NUMPY", b"PK\x03\x04"


def open_table(data: Any, role: str, hints: Hints, order: RowOrder, resources: ExitStack) -> Table:
    """Open a path, "-" for standard input, or an object, which messages then call `role`."""
    is_path = isinstance(data, str | os.PathLike)
    table = _open_file(data, hints, resources) if is_path else frames.of_object(role, data, order)
    totals.checked(table, table.head)
    rest = table.rest
    table.rest = lambda numbers: (totals.checked(table, batch) for batch in rest(numbers))
    return table


def _open_file(path: Any, hints: Hints, resources: ExitStack) -> Table:
    file = Input(path, resources)
    source, first = file.name, file.read(_FIRST_BLOCK)
    blocks = chain([first], iter(lambda: file.read(_BLOCK), b""))
    notices: list[str] = []
    if first.startswith((_PARQUET, _NUMPY, _ZIP)):
        is_plain = file.size > 0 and not file.is_packed
        (whole := file.stored if is_plain else _in_memory(source, blocks)).seek(0)
        if first.startswith(_PARQUET):
            return parquet.read(source, whole, resources)
        if first.startswith(_NUMPY):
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
