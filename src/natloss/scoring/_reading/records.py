"""Splits delimited text into records of cells, and finds the separator that does so best."""

from __future__ import annotations

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from natloss.scoring._reading.text import LONGEST_LINE
from natloss.scoring._words import is_column_name, looks_numeric

# A cell that starts with a quotation and goes on after it, such as: "Hello" she said
_QUOTATION = re.compile(r'(?:^|\t)"[^"\t\n]*" *[^"\t\r\n ]', re.MULTILINE)
# On a tie the first wins: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = "\t;|, "
_SAMPLED_RECORDS = 100


class Record(NamedTuple):
    """A row of delimited text."""

    #: Its first and last lines, counted from 0 in the text that it came from.
    first: int
    last: int
    cells: list[str]


class BrokenRecordError(Exception):
    """A quote is not closed properly. The argument is its record's first line, from 0."""


def records(text: str, separator: str) -> Iterator[Record]:
    """The records of a text that are not blank, by Python's reader, which knows their lines."""
    csv = _private_csv()
    # Tab-separated text often leaves its cells unquoted, though they may start with a quotation.
    is_unquoted = separator == "\t" and '"' in text and _QUOTATION.search(text) is not None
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
    # Lazily, as a sample needs only the first few.
    lines = (line[0] for line in re.finditer(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+", text))
    if separator == " ":
        return (line.strip() + "\n" for line in lines)
    # The strict reader would refuse spaces after a closing quote.
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|\r?$)')
    return (padding.sub("", line) if '" ' in line else line for line in lines)


class Split(NamedTuple):
    """The first records, as one separator splits them."""

    separator: str
    records: list[Record]
    #: The usual number of cells.
    width: int

    @property
    def full_rows(self) -> list[list[str]]:
        return [record.cells for record in self.records if len(record.cells) == self.width]


def best_split(text: str) -> Split:
    """The text's first records, as the best separator splits them. It may leave one column."""
    return max((_split(text, separator) for separator in _SEPARATORS), key=_merit)


def _split(text: str, separator: str) -> Split:
    sample: list[Record] = []
    with suppress(BrokenRecordError):  # if this is the separator, reading the rows will report it
        sample.extend(islice(records(text, separator), _SAMPLED_RECORDS))
    return Split(separator, sample, _usual_width(sample) if sample else 0)


def _usual_width(sample: list[Record]) -> int:
    votes: Counter[int] = Counter()
    # Titles may outnumber a few rows of data, but have fewer cells, and no numbers.
    for record in sample:
        votes[len(record.cells)] += 3 if any(map(looks_numeric, record.cells)) else 1
    # A header outvotes as many rows that are cut short.
    if any(map(is_column_name, sample[0].cells)):
        votes[len(sample[0].cells)] += 2
    return max(votes, key=lambda width: votes[width])


def _merit(split: Split) -> int:
    """How many sampled rows a separator splits alike, or 0 if it cannot be the file's."""
    if split.width < 2 or _splits_one_column(split):
        return 0
    if split.separator == " " and not all(
        any(map(looks_numeric, row)) for row in split.full_rows[1:]
    ):
        return 0  # spaces between words
    splits_first_line = len(split.records[0].cells) > 1
    return len(split.full_rows) + splits_first_line


def _splits_one_column(split: Split) -> bool:
    """Whether the separator is only the decimal comma, or a label's space, in a single column."""
    if len(split.records[0].cells) > 1:
        return False
    lines = [split.separator.join(record.cells) for record in split.records[1:]]
    if split.separator == ",":
        return all(map(looks_numeric, lines))
    return split.separator == " " and not any(re.search(r"\d\.\d", line) for line in lines)
