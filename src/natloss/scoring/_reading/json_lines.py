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

# Polars parses by recursion, and far deeper nesting than this would end the process.
_DEEPEST = 100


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
    is_plain = (
        all(text.lstrip().startswith(b"{") for text in texts) and _depth(chunk.data) <= _DEEPEST
    )
    if is_plain:
        with suppress(ValueError):
            return Batch(_as_frame(texts), places)
    texts = [_rewritten(source, *line) for line in lines]
    try:
        return Batch(_as_frame(texts), places)
    except ValueError as error:
        raise Refusal(
            f"{source}, lines {places[0]} to {places[-1]}: {printable(error, 200)}. Give each key "
            "the same type on every line."
        ) from None


def _as_frame(lines: list[bytes]) -> pl.DataFrame:
    try:
        frame = pl.read_ndjson(b"\n".join(lines), infer_schema_length=None)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(error) from None
    if frame.height != len(lines):
        raise ValueError("there is not one row on each line")
    return frame


def _depth(data: bytes) -> int:
    """Brackets inside strings count too, so this can only raise a suspicion."""
    brackets = np.frombuffer(data.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(np.where(opens, 1, -1)).max(initial=0))


def _rewritten(source: str, number: int, line: bytes) -> bytes:
    """With NaN and Infinity, which Python writes and JSON lacks, as strings."""
    try:
        if not isinstance(row := json.loads(line, parse_constant=str), dict):
            raise ValueError("it holds another kind of value")
        return json.dumps(row).encode()
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise Refusal(
            f"{source}, line {number}: this is not a JSON object ({cause}). Write one whole object "
            "on each line. The file may be cut short."
        ) from None
