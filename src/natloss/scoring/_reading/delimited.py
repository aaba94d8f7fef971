"""CSV and its relatives.

Polars reads a chunk if its lines are all rows of the right width. Any other chunk goes to Python's
reader, which is slower but knows each row's line.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import chain

import numpy as np
import polars as pl

from natloss._reporting.display import counted, quoted
from natloss._reporting.refusal import Refusal
from natloss.scoring._reading.heading import Heading, Hints, heading_of
from natloss.scoring._reading.records import BrokenRecordError, records
from natloss.scoring._reading.table import RowBatch, Table, no_rows, require_width
from natloss.scoring._reading.text import Chunk

# A stray quote at the start of a cell would swallow the rows up to the next.
_SPANS = "were read as one row, since a quoted cell spans them. There may be more such."


def read(source: str, chunks: Iterator[Chunk], hints: Hints, notices: list[str]) -> Table:
    """Read delimited text. `notices` becomes the table's, and grows as it is read."""
    first = next((chunk for chunk in chunks if not chunk.data.isspace()), None)
    if first is None:
        raise no_rows(source)
    if first.lines < 3 and (second := next(chunks, None)):
        first = Chunk(first.data + second.data, first.first_line, first.lines + second.lines)
    heading = heading_of(source, first.data.decode(), hints)
    require_width(source, heading.width)
    body = b"".join(first.data.splitlines(keepends=True)[heading.lines :])
    chunks = chain([Chunk(body, first.first_line + heading.lines, body.count(b"\n"))], chunks)

    def rest(numbers: Collection[int]) -> Iterator[RowBatch]:
        return (_parse(source, chunk, heading, numbers, notices) for chunk in chunks)

    if (head := next((batch for batch in rest(()) if len(batch.places)), None)) is None:
        raise no_rows(source)
    table = Table(source, "line", heading.names, head, rest, notices, heading.has_decimal_comma)
    table.separator = heading.separator
    if titles := heading.titles:
        text = quoted(heading.separator.join(filter(None, titles[0].cells)))
        table.note(f"skipped {counted(len(titles), 'title line')}: {text}.")
    return table


def _parse(
    source: str, chunk: Chunk, heading: Heading, numbers: Collection[int], notices: list[str]
) -> RowBatch:
    # Polars would keep the quotes of a cell that starts with a space.
    has_padded_quotes = b'"' in chunk.data and f'{heading.separator} "'.encode() in chunk.data
    if not has_padded_quotes:
        if numbers and (batch := _parse_plain(chunk, heading, numbers)):
            return batch
        if batch := _parse_plain(chunk, heading, ()):  # such as percentages, which come as text
            return batch
    return _parse_carefully(source, chunk, heading, notices)


def _parse_plain(chunk: Chunk, heading: Heading, numbers: Collection[int]) -> RowBatch | None:
    """Parse a chunk with Polars. Returns None unless each line is a row of the right width."""
    schema = {str(n): pl.Float64 if n in numbers else pl.String for n in range(heading.width)}
    try:
        frame = pl.read_csv(
            chunk.data,
            has_header=False,
            separator=heading.separator,
            schema=schema,
            decimal_comma=heading.has_decimal_comma and heading.separator != ",",
        )
    except (pl.exceptions.PolarsError, OSError):  # it takes text that starts with x^ for zlib's
        return None
    if frame.height != chunk.lines:
        return None
    places = np.arange(chunk.first_line, chunk.first_line + chunk.lines)
    last, texts = frame.to_series(heading.width - 1), pl.col(pl.String).str.strip_chars()
    if numbers and not any(frame.to_series(n).has_nulls() for n in (*numbers, heading.width - 1)):
        return RowBatch(frame.with_columns(texts), places)
    # A row that is cut short looks like one whose last cells are empty.
    separators = chunk.lines * (heading.width - 1)
    if last.has_nulls() and chunk.data.count(heading.separator.encode()) != separators:
        return None
    frame = frame.with_columns(texts)
    is_filled = frame.select(
        pl.any_horizontal(pl.all().cast(pl.String) != "").fill_null(False)
    ).to_series()
    return RowBatch(frame.filter(is_filled), places[is_filled.to_numpy()])


def _parse_carefully(source: str, chunk: Chunk, heading: Heading, notices: list[str]) -> RowBatch:
    """Parse a chunk with Python's reader, and refuse a bad row by its line."""
    rows, places, width = [], [], heading.width
    try:
        for record in records(chunk.data.decode(), heading.separator):
            line, cells = chunk.first_line + record.first, record.cells
            # Empty cells may be left off the end, where no column has a name.
            is_short = len(cells) < width and any((heading.names or ["?"] * width)[len(cells) :])
            if is_short or any(cells[width:]):
                raise Refusal(f"{source}, line {line}: {_ragged(len(cells), heading)}")
            if record.last > record.first and not any(_SPANS in notice for notice in notices):
                last = chunk.first_line + record.last
                notices.append(f"{source}: lines {line} to {last} {_SPANS}")
            rows.append(cells[:width] + [""] * (width - len(cells)))
            places.append(line)
    except BrokenRecordError as error:
        raise Refusal(
            f"{source}, line {chunk.first_line + error.args[0]}: a quote is not closed properly. "
            'The file may be cut short. Inside a quoted cell, write a quote as "".'
        ) from None
    columns = zip(*rows, strict=True) if rows else [()] * width
    frame = pl.DataFrame([pl.Series(str(n), cells, pl.String) for n, cells in enumerate(columns)])
    return RowBatch(frame, np.array(places, np.int64))


def _ragged(cells: int, heading: Heading) -> str:
    found = f"it has {counted(cells, 'cell')}, where the other rows have {heading.width}."
    if cells > heading.width:
        return f"{found} Put quotes around any cell that holds {heading.separator!r}."
    missing = quoted(heading.names[cells]) if heading.names else cells + 1
    return (
        f"{found} It ends before column {missing}: complete or remove it. The file may be cut "
        "short."
    )
