"""Makes a copy of a file in which only the predictions are new."""

from __future__ import annotations

import codecs
import io
import json
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from xopen import xopen

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import Input
from natloss.scoring._calibration import containers
from natloss.scoring._calibration.applying import Calibrated
from natloss.scoring._reading import NUMPY, PARQUET, ZIP, json_lines, workbook

_PACKED = (".gz", ".bz2", ".xz", ".zst")
_FORMATS = {
    "Parquet": (".parquet", ".pq"),
    "a NumPy array": (".npy",),
    "a workbook": (".xlsx",),
    "JSON": (".json", ".jsonl", ".ndjson"),
    "delimited text": (".csv", ".tsv"),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def rewritten(source: Path, new: Calibrated, output: Path) -> bytes:
    """The content of `output`: that of `source` with new values, packed if its name says so."""
    with ExitStack() as resources:
        kind, content = _unpacked(Input(source, resources).read(), new)
    is_packed = output.suffix in _PACKED
    suffix = (output.with_suffix("") if is_packed else output).suffix.lower()
    is_misnamed = any(suffix in _FORMATS[other] for other in _FORMATS if other != kind)
    if is_misnamed and suffix not in source.suffixes:
        raise Refusal(
            f"{printable(output)} would hold {kind}, as {new.table.source} does. Give it a name "
            f"that ends in {_FORMATS[kind][0]}."
        )
    if not is_packed:
        return content
    with xopen(packed := io.BytesIO(), "wb", threads=0, format=output.suffix[1:]) as file:
        file.write(content)
    return packed.getvalue()


def _unpacked(data: bytes, new: Calibrated) -> tuple[str, bytes]:
    """The name of the file's format, and its new content."""
    old, file = io.BytesIO(data), io.BytesIO()
    if data.startswith(PARQUET):
        containers.replaced(pl.read_parquet(old), new).write_parquet(file, metadata=_notes(data))
        return "Parquet", file.getvalue()
    if data.startswith(NUMPY):
        array = containers.replaced(np.load(old), new)
        np.save(file, array.astype(str) if array.dtype == object else array)
        return "a NumPy array", file.getvalue()
    if data.startswith(ZIP):
        _in_workbook(old, new).save(file)
        return "a workbook", file.getvalue()
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark) or json.detect_encoding(data)
    # Bytes that are no UTF-8 pass through as they are.
    text = data[len(mark) :].decode(encoding, "surrogateescape")
    if new.table.separator is None:
        return "JSON", mark + _in_json(text, new).encode(encoding, "backslashreplace")
    return "delimited text", mark + _in_delimited(text, new).encode(encoding, "surrogateescape")


def _notes(parquet: bytes) -> dict[str, str]:
    """A Parquet file's note of which column is a pandas index, if it has one."""
    notes = pl.read_parquet_metadata(io.BytesIO(parquet))
    return {key: notes[key] for key in notes if key == "pandas"}


def _in_workbook(file: io.BytesIO, new: Calibrated) -> Any:
    import openpyxl  # noqa: PLC0415 - slow to import

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions
        title = workbook.filled_sheets(openpyxl.load_workbook(file, read_only=True))[0].title
        book = openpyxl.load_workbook(file)
    for column, values in new.values.items():
        for row, value in zip(new.places.tolist(), values.tolist(), strict=True):
            book[title].cell(row, column.position + 1, value if values.ndim == 1 else str(value))
    return book


def _in_json(text: str, new: Calibrated) -> str:
    values = {column.header: each for column, each in new.values.items()}
    if json_lines.ARRAY.match(text[: 2**20].encode(errors="replace")):
        whole = rows = json.loads(text)
        if isinstance(whole, dict):
            rows = next(iter(whole.values())) if len(whole) == 1 else [whole]
        is_one_row = len(rows) == 1 and rows[0] is whole
        rows[:] = containers.in_rows(rows, "", values)
        return json.dumps(rows[0] if is_one_row else whole, ensure_ascii=False) + "\n"
    lines = (line for line in re.split("[\r\n]", text) if line.strip())
    rows = containers.in_rows(map(json.loads, lines), "", values)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _in_delimited(text: str, new: Calibrated) -> str:
    """Replace cells where they stand, which keeps titles, quotes, padding and line ends."""
    separator, quoted = re.escape(new.table.separator or ""), '"(?:[^"]|"")*+"'
    cell = rf"(?:^|(?<={separator}))( *{quoted} *(?={separator}|[\r\n]|$)|[^{separator}\r\n]*)"
    split = re.compile(rf"({quoted}|\S+)" if new.table.separator == " " else cell).split
    lines = io.StringIO(text, newline="\n" if text.count("\r") <= 2 * text.count("\n") else "\r")
    rows, starts = lines.readlines(), (new.places - 1).tolist()
    slots = [2 * column.position + 1 for column in new.values]
    texts = zip(*(_as_cells(values, new) for values in new.values.values()), strict=True)
    written = rows[: starts[0]]
    for start, end, cells in zip(starts, [*starts[1:], None], texts, strict=True):
        pieces = split("".join(rows[start:end]))
        for slot, value in zip(slots, cells, strict=True):
            pieces[slot] = value
        written.append("".join(pieces))
    return "".join(written)


def _as_cells(values: Any, new: Calibrated) -> list[str]:
    if values.ndim == 2:
        return [f'"{row}"' for row in values.tolist()]
    texts = pl.Series(values).cast(pl.String)
    if new.table.has_decimal_comma:
        texts = texts.str.replace(".", ",", literal=True)
        texts = '"' + texts + '"' if new.table.separator == "," else texts
    return texts.to_list()
