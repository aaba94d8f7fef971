"""JSON: an object or a list on each line, or one array of them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.scoring._reading import cells, frames
from natloss.scoring._reading.table import RowBatch, Table
from natloss.scoring._reading.text import Chunk

# Polars parses by recursion: far deeper nesting than this would hang or end the process.
_DEEPEST = 32
# Each key becomes a column, with a cell for every line of the chunk.
_MOST_CELLS = 2**25
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"\n'))
#: The start of JSON, even behind comments or code fences, which are then refused as such.
START = re.compile(
    rb'\s*+(?:(?://|#|```).*+\s*+)*+(\{\s*["}]|\[\s*[\[{]|\[[-+\d.eE\s]+,[-+\d.eE,\s]+\]\s*$)',
    re.MULTILINE,
)
#: An array, bare or as an object's first value, unless each line has one of its own.
ARRAY = re.compile(rb'\s*+(?![\[{].*[\]}][ \t\r]*\n\s*[\[{])(\[|\{\s*"[^"]*"\s*:\s*\[\s*[\[{])')
_ROWS_AT_ONCE = 20_000


def read_array(source: str, data: bytes) -> Table:
    """Read one JSON array, bare or as an object's only value."""
    try:
        whole = json.loads(data, parse_constant=str)
        if isinstance(whole, dict):
            whole = whole.popitem()[1] if len(whole) == 1 else [whole]
        rows = [json.dumps(row).encode() for row in whole]
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large")
        raise Refusal(
            f"{source}, line {getattr(error, 'lineno', 1)}: this is not a JSON array ({cause}). "
            "Write it whole, or an object on each line. The file may be cut short."
        ) from None
    parts = ((n, rows[n : n + _ROWS_AT_ONCE]) for n in range(0, len(rows), _ROWS_AT_ONCE))
    batches = (_parse(source, "row", list(enumerate(part, start))) for start, part in parts)
    return frames.table_of(source, "row", batches)


def read(source: str, chunks: Iterator[Chunk]) -> Table:
    """Read JSON that has an object or a list on each line."""
    parts = (enumerate(chunk.data.split(b"\n"), chunk.first_line) for chunk in chunks)
    filled = ([(number, line) for number, line in part if line.strip()] for part in parts)
    return frames.table_of(source, "line", (_parse(source, "line", p) for p in filled if p))


def _parse(source: str, unit: str, lines: list[tuple[int, bytes]]) -> RowBatch:
    places = np.array([number for number, _ in lines])
    texts = [b'{"":%s}' % text if text.lstrip()[:1] != b"{" else text for _, text in lines]
    data, where = b"\n".join([*texts, b""]), f"{source}, {unit}s {places[0]} to {places[-1]}"
    if (keys := _count_keys(data)) * len(lines) > _MOST_CELLS:
        raise Refusal(
            f"{where}: there are {keys:,} different keys, which is too many for so many lines. "
            "Give every line the same keys, or remove the objects whose keys vary."
        )
    if _is_shallow(data):
        with suppress(ValueError):
            return RowBatch(_as_frame(texts), places)
    texts = list(map(_as_strict_json, (f"{source}, {unit} {n}" for n in places), texts))
    try:
        return RowBatch(_as_frame(texts), places)
    except ValueError as error:
        cause = printable(error, 200)
        raise Refusal(f"{where}: {cause}. Give each key the same type on every line.") from None


def _as_frame(lines: list[bytes]) -> pl.DataFrame:
    try:
        frame = pl.read_ndjson(b"\n".join(lines), infer_schema_length=None)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    if frame.height != len(lines):
        raise ValueError("there is not one row on each line")
    return frame


def _count_keys(data: bytes) -> int:
    # Only a key that follows a brace or a comma, and so none that is quoted inside a string.
    keys = cells.items_of(pl.Series([data.decode()]).str.extract_all(r'[{,]\s*"[^"\n]*"\s*:'))
    return keys.str.strip_chars("{,: \t").n_unique()


def _is_shallow(data: bytes) -> bool:
    """Whether no line nests too deep, or leaves a string or bracket open that would hide that."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    depths, ends = np.cumsum(steps * ~in_string, dtype=np.int32), marks == ord("\n")
    return not (depths.max(initial=0) > _DEEPEST or depths[ends].any() or in_string[ends].any())


def _as_strict_json(where: str, line: bytes) -> bytes:
    """The line with NaN and Infinity, which Python writes and JSON lacks, as strings."""
    try:
        line = json.dumps(json.loads(line, parse_constant=str)).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Refusal(
            f"{where}: this is not a JSON object ({cause}). Write one whole object "
            "on each line. The file may be cut short."
        ) from None
    if not _is_shallow(line):
        raise Refusal(
            f"{where}: its lists and objects are nested past the limit of "
            f"{_DEEPEST} levels. Remove that value."
        )
    return line
