"""JSON Lines: an object on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import NoReturn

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
    problem = "its lines do not have the same structure"
    if (
        not all(line.lstrip().startswith(b"{") for _, line in lines)
        or _depth(chunk.data) > _DEEPEST
    ):
        _check_each(source, lines)
    try:
        frame = pl.read_ndjson(b"\n".join(line for _, line in lines), infer_schema_length=None)
        if frame.height == len(lines):
            return Batch(frame, np.array([number for number, _ in lines]))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        problem = printable(error, 200)
    _check_each(source, lines)
    raise Refusal(
        f"{source}, lines {lines[0][0]} to {lines[-1][0]}: {problem}. Give each key the same type "
        "on every line."
    )


def _depth(data: bytes) -> int:
    """Brackets inside strings count too, so this can only raise a suspicion."""
    brackets = np.frombuffer(data.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    return int(np.cumsum(np.where((brackets & 2) != 0, 1, -1)).max(initial=0))


def _check_each(source: str, lines: list[tuple[int, bytes]]) -> None:
    def refuse_constant(name: str) -> NoReturn:
        raise ValueError(f"JSON has no {name}")

    for number, line in lines:
        try:
            if not isinstance(json.loads(line, parse_constant=refuse_constant), dict):
                raise ValueError("it holds another kind of value")
        except (ValueError, RecursionError) as error:
            raise Refusal(
                f"{source}, line {number}: this is not a JSON object "
                f"({getattr(error, 'msg', error)}). "
                "Write one whole object on each line. The file may be cut short."
            ) from None
