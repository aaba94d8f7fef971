"""Opens any source as a `Table`. A file's format is told by its content, not by its name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any

import numpy as np

from natloss._display import printable
from natloss._refusal import Refusal
from natloss.scoring._reading import delimited, frames, json_lines, parquet, text, totals, workbook
from natloss.scoring._reading.heading import Hints
from natloss.scoring._reading.pandas_index import RowOrder
from natloss.scoring._reading.table import Table, damaged

# The first block settles the columns' roles, so a small file is judged whole.
_FIRST_BLOCK, _BLOCK = 2**20, 2**23
#: A JSON array is held in memory. So are Parquet, .npy and .xlsx, if piped or compressed.
MOST_HELD = 2**31
_PACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_PARQUET, _NUMPY, _ZIP = b"PAR1", b"\x93NUMPY", b"PK\x03\x04"


def open_table(data: Any, role: str, hints: Hints, order: RowOrder, resources: ExitStack) -> Table:
    """Open a path, "-" for standard input, or an object, which messages then call `role`."""
    is_path = isinstance(data, str | os.PathLike)
    table = _open_file(data, hints, resources) if is_path else frames.of_object(role, data, order)
    totals.checked(table, table.head)
    rest = table.rest
    table.rest = lambda numbers: (totals.checked(table, batch) for batch in rest(numbers))
    return table


def _open_file(data: Any, hints: Hints, resources: ExitStack) -> Table:
    source = "standard input" if data == "-" else printable(os.fspath(data))
    try:
        file = sys.stdin.buffer if data == "-" else resources.enter_context(open(data, "rb"))  # noqa: SIM115
    except OSError as error:
        raise Refusal(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    size = os.fstat(file.fileno()).st_size if data != "-" and file.seekable() else 0
    table = _read(source, file, hints, resources, path=data if size else None)
    if size and table.progress() is None:
        table.progress = lambda: file.tell() / size
    return table


def _read(source: str, file: IO[bytes], hints: Hints, resources: ExitStack, *, path: Any) -> Table:
    first = next(_blocks(source, file, _FIRST_BLOCK), b"")
    for magic, unpack in _PACKERS.items():
        if first.startswith(magic):
            file, path = unpack(_Resumed(first, file)), None
            first = next(_blocks(source, file, _FIRST_BLOCK), b"")
            break
    blocks: Iterator[bytes] = chain([first], _blocks(source, file, _BLOCK))
    if not first.startswith((_PARQUET, _NUMPY, _ZIP)):
        return _read_text(source, text.decoded(source, blocks), hints)
    file = file if path else _held(source, blocks)
    file.seek(0)
    if first.startswith(_PARQUET):
        return parquet.read(source, file, resources)
    if first.startswith(_NUMPY):
        return frames.of_array(source, _load_array(source, path, file))
    notices: list[str] = []
    blocks = workbook.blocks(source, file, notices)
    return delimited.read(source, text.chunks(source, blocks, quoted_lines=False), hints, notices)


def _read_text(source: str, blocks: Iterator[bytes], hints: Hints) -> Table:
    first = next(blocks, b"")
    blocks, is_json = chain([first], blocks), json_lines.is_json(first)
    if is_json and json_lines.is_one_array(first):
        return json_lines.read_array(source, _held(source, blocks).read())
    chunks = text.chunks(source, blocks, quoted_lines=not is_json)
    return json_lines.read(source, chunks) if is_json else delimited.read(source, chunks, hints, [])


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


def _blocks(source: str, file: IO[bytes], size: int) -> Iterator[bytes]:
    try:
        while block := file.read(size):
            yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(source, "file", error) from None


def _held(source: str, blocks: Iterator[bytes]) -> IO[bytes]:
    held = io.BytesIO()
    for block in blocks:
        held.write(block)
        if held.tell() > MOST_HELD:
            raise Refusal(
                f"{source} is over the limit of {MOST_HELD >> 30} GiB for a format that is held "
                "in memory. Give the path of a plain file, and write JSON with an object on each line."
            )
    held.seek(0)
    return held


class _Resumed:
    """A stream whose start has been read already."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int) -> bytes:
        start = self._start.read(size)
        return start + self._rest.read(size - len(start))
