"""Delimited text as records of cells, by Python's reader, which knows each one's lines."""

from __future__ import annotations

import importlib.util
import io
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from natloss.scoring._reading.text import LONGEST_LINE

# A cell that starts with a quotation and goes on after it, such as: "Hello" she said
_QUOTATION = re.compile(r'(?:^|\t)"[^"\t\n]*" *[^"\t\r\n ]', re.MULTILINE)


class Record(NamedTuple):
    #: Its first and last lines, counted from 0 in the text that it came from.
    first: int
    last: int
    cells: list[str]


class BrokenRecordError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def records(text: str, separator: str) -> Iterator[Record]:
    """The records of a text that are not blank."""
    csv = _private_csv()
    # Tab-separated text often leaves its cells unquoted, though they may start with a quotation.
    is_unquoted = separator == "\t" and _QUOTATION.search(text) is not None
    reader = csv.reader(
        _unpadded_lines(text, separator),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    first = 0
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Record(first, reader.line_num - 1, stripped)
            first = reader.line_num
    except csv.Error:
        raise BrokenRecordError(first) from None


@cache
def _private_csv() -> Any:
    """A copy of Python's CSV reader with a field limit of its own, so that the process's stays."""
    spec: Any = importlib.util.find_spec("_csv")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(LONGEST_LINE)
    return module


def _unpadded_lines(text: str, separator: str) -> Iterator[str]:
    lines = io.StringIO(text, newline="")
    if separator == " ":
        return (line.strip() + "\n" for line in lines)
    # The strict reader would refuse spaces after a closing quote.
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|\r?$)')
    return (padding.sub("", line) for line in lines)
