"""JSON Lines: an object on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from natloss._display import printable
from natloss._refusal import Refusal
from natloss.scoring._reading import frames
from natloss.scoring._reading.table import Batch, Table
from natloss.scoring._reading.text import Chunk

# Polars parses by recursion: far deeper nesting than this would hang or end the process.
_DEEPEST = 32
# Each key becomes a column, with a cell for every line of the chunk.
_MOST_CELLS = 2**25
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"\n'))


def read(source: str, chunks: Iterator[Chunk]) -> Table:
    batches = (_parse(source, chunk) for chunk in chunks if not chunk.data.isspace())
    return frames.table_of(source, "line", batches)


def _parse(source: str, chunk: Chunk) -> Batch:
    lines = [
        (n, line)
        for n, line in enumerate(chunk.data.split(b"\n"), chunk.first_line)
        if line.strip()
    ]
    places, texts = np.array([number for number, _ in lines]), [line for _, line in lines]
    where = f"{source}, lines {places[0]} to {places[-1]}"
    if (keys := _count_keys(chunk.data)) * len(lines) > _MOST_CELLS:
        raise Refusal(
            f"{where}: there are {keys:,} different keys, which is too many for so many lines. "
            "Give every line the same keys, or remove the objects whose keys vary."
        )
    if all(text.lstrip().startswith(b"{") for text in texts) and _is_shallow(chunk.data):
        with suppress(ValueError):
            return Batch(_as_frame(texts), places)
    texts = [_rewritten(source, *line) for line in lines]
    try:
        return Batch(_as_frame(texts), places)
    except ValueError as error:
        raise Refusal(
            f"{where}: {printable(error, 200)}. Give each key the same type on every line."
        ) from None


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
    keys = pl.Series([data.decode()]).str.extract_all(r'[{,]\s*"[^"\n]*"\s*:').explode()
    return keys.str.strip_chars("{,: \t").n_unique()


def _is_shallow(data: bytes) -> bool:
    """False too if a line leaves a string or a bracket open, which would hide the next's depth."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    depths, ends = np.cumsum(steps * ~in_string, dtype=np.int32), marks == ord("\n")
    return not (depths.max(initial=0) > _DEEPEST or depths[ends].any() or in_string[ends].any())


def _rewritten(source: str, number: int, line: bytes) -> bytes:
    """With NaN and Infinity, which Python writes and JSON lacks, as strings."""
    try:
        if not isinstance(row := json.loads(line, parse_constant=str), dict):
            raise ValueError("it holds another kind of value")
        line = json.dumps(row).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Refusal(
            f"{source}, line {number}: this is not a JSON object ({cause}). Write one whole object "
            "on each line. The file may be cut short."
        ) from None
    if not _is_shallow(line):
        raise Refusal(
            f"{source}, line {number}: its lists and objects are nested past the limit of "
            f"{_DEEPEST} levels. Remove that value."
        )
    return line
