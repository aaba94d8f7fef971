"""Finds a delimited file's separator and header, from its first lines."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from natloss._refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._reading.table import no_rows
from natloss.scoring._reading.text import LONGEST_LINE

# On a tie the first wins: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = "\t;|, "
_SAMPLED_RECORDS = 100
_NUMBER = re.compile(
    r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s*%?|[-+]?inf(inity)?", re.IGNORECASE
)
_QUOTATION = re.compile(r'(?:^|\t)"[^"\t\n]*" *[^"\t\r\n ]', re.MULTILINE)
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}


class Record(NamedTuple):
    #: Its first and last lines, counted from 0 in the text that it came from.
    first: int
    last: int
    cells: list[str]


class Hints(NamedTuple):
    """Folded texts that tell a header from a row of data, where both hold only words."""

    column_names: frozenset[str] = frozenset()
    #: The names of another file's columns, which hold the classes.
    class_columns: tuple[str, ...] = ()


class Heading(NamedTuple):
    separator: str
    width: int
    names: list[str] | None
    #: The number of lines before the data, and those among them that were a title.
    lines: int
    titles: list[Record]
    has_decimal_comma: bool


class BrokenRecordError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def records(text: str, separator: str) -> Iterator[Record]:
    """Those that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    # A quote may be followed by padding, which the strict reader would refuse.
    padded = re.compile(rf'(?<=") +(?={re.escape(separator)}|\r?$)' if separator != " " else "(?!)")
    lines = (padded.sub("", line) for line in io.StringIO(text, newline=""))
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    # Tab-separated text often leaves its cells unquoted, though they may start with a quotation.
    is_unquoted = separator == "\t" and _QUOTATION.search(text) is not None
    reader = csv.reader(
        lines,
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


def find(source: str, text: str, hints: Hints) -> Heading:
    samples = {separator: _sample(text, separator) for separator in _SEPARATORS}
    separator = max(samples, key=lambda separator: _merit(separator, samples[separator]))
    if not _merit(separator, samples[separator]):
        separator = "\t"  # one column
    if not (sample := samples[separator]):
        if text.strip(' \t\r\n,;|"'):
            raise Refusal(f"{source}, line 1: a quote is not closed properly. Mend or remove it.")
        raise no_rows(source)
    width = _usual_width(sample)
    numeric = _numeric_columns(sample, width)
    filled = len(
        {n for record in sample[len(sample) // 2 :] for n, cell in enumerate(record.cells) if cell}
    )
    titles = (_is_title(sample, n, min(filled, width), numeric) for n in range(len(sample)))
    start = next((n for n, is_title in enumerate(titles) if not is_title), 0)
    first, body = sample[start], [record.cells for record in sample[start + 1 :]]
    names = _as_names(first.cells, body, width, separator)
    is_header = _is_header(names, body, numeric, hints)
    cells = [cell for row in body or [first.cells] for cell in row if _NUMBER.fullmatch(cell)]
    commas = sum("," in cell and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in cells)
    return Heading(
        separator,
        max(width, len(names)) if is_header else width,
        names + [""] * (width - len(names)) if is_header else None,
        first.last + 1 if is_header else first.first,
        sample[:start],
        commas > sum("." in cell for cell in cells),
    )


def _sample(text: str, separator: str) -> list[Record]:
    sample: list[Record] = []
    try:
        sample.extend(islice(records(text, separator), _SAMPLED_RECORDS))
    except BrokenRecordError:
        return sample  # if this is the separator, reading the rows will report it
    return sample


def _usual_width(sample: list[Record]) -> int:
    """Titles may outnumber a few rows of data, but have fewer cells, and no numbers."""
    votes: Counter[int] = Counter()
    for record in sample:
        votes[len(record.cells)] += 1 + 2 * any(map(_NUMBER.fullmatch, record.cells))
    # A header outvotes as many rows that are cut short.
    for record in sample[:1]:
        votes[len(record.cells)] += 2 * any(map(_words.is_column_name, record.cells))
    return max(votes, key=lambda width: votes[width])


def _merit(separator: str, sample: list[Record]) -> int:
    if not sample or (width := _usual_width(sample)) == 1:
        return 0
    rows = [record.cells for record in sample if len(record.cells) == width]
    if separator == " " and not all(any(map(_NUMBER.fullmatch, cells)) for cells in rows[1:]):
        return 0
    if separator in ", " and len(sample[0].cells) == 1 and _is_one_column(sample, separator):
        return 0
    return len(rows) + (len(sample[0].cells) > 1)


def _is_one_column(sample: list[Record], separator: str) -> bool:
    """Under a lone name: numbers with a decimal comma, or labels such as "class 1"."""
    rows = [separator.join(record.cells) for record in sample[1:]]
    if separator == ",":
        return all(map(_NUMBER.fullmatch, rows))
    return not any(re.search(r"\d\.\d", row) for row in rows)


def _numeric_columns(sample: list[Record], width: int) -> list[int]:
    rows = [record.cells for record in sample if len(record.cells) == width]
    rows = rows[len(rows) // 2 :]
    counts = [
        sum(bool(_NUMBER.fullmatch(cell)) for cell in column) for column in zip(*rows, strict=True)
    ]
    return [column for column, count in enumerate(counts) if 2 * count >= len(rows)]


def _as_names(cells: list[str], body: list[list[str]], width: int, separator: str) -> list[str]:
    if cells[0].startswith("#") and (cells[0] != "#" or separator == " "):  # NumPy's header
        cells = [cells[0].lstrip("# "), *cells[1:]] if cells[0] != "#" else cells[1:]
    # R gives the row names no header. But an empty last cell is only a trailing separator.
    has_row_names = len(cells) == width - 1 and separator != "," and any(row[-1] for row in body)
    return ["", *cells] if has_row_names else cells


def _is_title(sample: list[Record], position: int, width: int, numeric: list[int]) -> bool:
    """`width` counts the columns that hold anything."""
    filled = [cell for cell in sample[position].cells if cell]
    if all(map(_NUMBER.fullmatch, filled)) or position + 1 == len(sample):
        return False
    following = sample[position + 1].cells
    words = [
        column for column in numeric if column < len(following) and _is_word(following[column])
    ]
    has_names, next_has_names = (
        any(map(_words.is_column_name, row)) for row in (filled, following)
    )
    if has_names and not next_has_names and len(filled) >= width - 1:
        return False
    # Only a header, further down, shows that a line as wide as the data is a title.
    is_above_header = bool(words) and (2 * len(words) > len(numeric) or next_has_names)
    is_alone = len(filled) == 1 < width and bool(sample[position].cells[0])
    return is_above_header or is_alone or len(filled) < width - 1


def _is_word(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) and cell.casefold() not in _MISSING


def _is_header(cells: list[str], body: list[list[str]], numeric: list[int], hints: Hints) -> bool:
    columns = [[row[n] for row in body if n < len(row)] for n in range(len(cells))]
    recurs = [cell in column for cell, column in zip(cells, columns, strict=True)]
    named = [
        (_words.is_column_name(cell) or _words.fold(cell) in hints.column_names) and _is_word(cell)
        for cell in cells
    ]
    if any(name and not again for name, again in zip(named, recurs, strict=True)):
        return True
    if any(_is_word(cells[column]) for column in numeric if column < len(cells)):
        return True
    if len(numeric) > 1 and all(
        cells[n] and not _NUMBER.fullmatch(cells[n]) for n in numeric if n < len(cells)
    ):
        return True  # classes may be called "NA" and "None"
    if not body:
        return not any(map(_NUMBER.fullmatch, cells))
    if not numeric:
        is_class = any(_words.fold(cells[-1]) in name for name in hints.class_columns)
        return not any(recurs) and not is_class and _words.value_of(cells[-1]) is None
    # pandas numbers the columns that have no names, and leaves its index without one.
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    is_range = bool(numbers) and numbers == [str(number) for number in range(len(numbers))]
    is_whole = len(set(cells)) == len(cells) and all(re.fullmatch(r"-?\d+", cell) for cell in cells)
    is_above_fractions = is_whole and all(re.search("[.,]", cell) for row in body for cell in row)
    return is_above_fractions or (is_range and (len(numbers) > 2 or not cells[0]))
