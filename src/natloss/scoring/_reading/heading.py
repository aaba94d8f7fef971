"""Tells a delimited file's titles, header and data apart, from its first lines."""

from __future__ import annotations

import re
from typing import NamedTuple

from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._reading.records import Record, Split, best_split
from natloss.scoring._reading.table import no_rows
from natloss.scoring._words import is_column_name, looks_numeric

Row = list[str]
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Hints(NamedTuple):
    """Folded texts that tell a header from a row of data, where both hold only words."""

    column_names: frozenset[str] = frozenset()
    #: The names of another file's columns, which hold the classes.
    class_columns: tuple[str, ...] = ()


class Heading(NamedTuple):
    """What the first lines of delimited text say about the rest."""

    separator: str
    width: int
    names: list[str] | None
    #: The number of lines before the data, and those among them that were a title.
    lines: int
    titles: list[Record]
    has_decimal_comma: bool


def heading_of(source: str, text: str, hints: Hints) -> Heading:
    """Find the separator, the titles and the header at the start of a text."""
    split = best_split(text)
    if not split.records:
        if text.strip(' \t\r\n,;|"'):
            raise Refusal(f"{source}, line 1: a quote is not closed properly. Mend or remove it.")
        raise no_rows(source)
    numeric = _numeric_columns(split)
    start = _count_titles(split, numeric)
    titles, first = split.records[:start], split.records[start]
    body = [record.cells for record in split.records[start + 1 :]]
    has_comma = _has_decimal_comma(body or [first.cells])
    names = _as_names(first.cells, body, split)
    if not _is_header(names, body, numeric, hints):
        return Heading(split.separator, split.width, None, first.first, titles, has_comma)
    names = names + [""] * (split.width - len(names))
    return Heading(split.separator, len(names), names, first.last + 1, titles, has_comma)


def _later_half(rows: list[Row]) -> list[Row]:
    """The later rows, which are data even if the file starts with titles."""
    return rows[len(rows) // 2 :]


def _numeric_columns(split: Split) -> list[int]:
    columns = enumerate(zip(*_later_half(split.full_rows), strict=True))
    return [n for n, cells in columns if 2 * sum(map(looks_numeric, cells)) >= len(cells)]


def _cells_at(row: Row, columns: list[int]) -> Row:
    return [row[column] for column in columns if column < len(row)]


def _is_word(cell: str) -> bool:
    return not looks_numeric(cell) and cell.casefold() not in _MISSING


def _has_decimal_comma(rows: list[Row]) -> bool:
    numbers = [cell for row in rows for cell in row if looks_numeric(cell)]
    commas = sum("," in number and not _THOUSANDS.fullmatch(number) for number in numbers)
    return commas > sum("." in number for number in numbers)


def _count_titles(split: Split, numeric: list[int]) -> int:
    rows = [record.cells for record in split.records]
    used_columns = {n for row in _later_half(rows) for n, cell in enumerate(row) if cell}
    width, count = min(len(used_columns), split.width), 0
    while count + 1 < len(rows) and _is_title(rows[count], rows[count + 1], width, numeric):
        count += 1
    return count


def _is_title(row: Row, following: Row, width: int, numeric: list[int]) -> bool:
    """Whether a row is a title above the header. `width` counts the columns that hold anything."""
    filled = [cell for cell in row if cell]
    if all(map(looks_numeric, filled)):
        return False
    if len(filled) < width - 1:  # a header may leave only its index without a name
        return True
    has_names_below = any(map(is_column_name, following))
    if any(map(is_column_name, filled)) and not has_names_below:
        return False
    if len(filled) == 1 < width and row[0]:
        return True
    # Only a header, further down, shows that a line as wide as the data is a title.
    words_below = sum(map(_is_word, _cells_at(following, numeric)))
    return 2 * words_below > len(numeric) or (words_below > 0 and has_names_below)


def _as_names(row: Row, body: list[Row], split: Split) -> list[str]:
    """The names that a row would give the columns, if it were the header."""
    # NumPy puts "# " before its header. Elsewhere a bare "#" names a column of row numbers.
    if row[0] == "#":
        row = row[1:] if split.separator == " " else row
    elif row[0].startswith("#"):
        row = [row[0].lstrip("# "), *row[1:]]
    # R gives the row names no header. But an empty last cell is only a trailing separator.
    full_rows = [below for below in body if len(below) == split.width]
    if len(row) == split.width - 1 and any(below[-1] for below in body):
        is_shifted = split.separator != "," or _has_row_names(row, full_rows)
        return ["", *row] if is_shifted else row
    names = row[: _filled_width(row)]
    lacks_one = len(names) == max(map(_filled_width, full_rows), default=0) - 1
    is_shifted = lacks_one and row[0] != "" and _has_row_names(row, full_rows)
    return ["", *names] if is_shifted else row


def _filled_width(row: Row) -> int:
    """The number of a row's cells, without the empty ones at its end."""
    return max((n for n, cell in enumerate(row, 1) if cell), default=0)


def _has_row_names(names: Row, body: list[Row]) -> bool:
    """Whether the column without a header is the first, and not the last or a decimal part."""
    columns = list(zip(*body, strict=True))
    is_fractional = [any("." in c and looks_numeric(c) for c in cells) for cells in columns]
    if not any(is_fractional) or len(set(columns[0])) < len(body):
        return False

    def misfits(shift: int) -> int:
        return sum(
            (_words.is_score(name) and not has_fractions)
            or (_words.is_truth(name) and has_fractions)
            for name, has_fractions in zip(names, is_fractional[shift:], strict=False)
        )

    if misfits(1) != misfits(0):
        return misfits(1) < misfits(0)
    # A header as wide as the rows stands, unless it takes cells that all differ for the labels.
    return _words.is_truth(names[0]) if len(names) == len(columns) else not _words.is_id(names[0])


def _is_header(row: Row, body: list[Row], numeric: list[int], hints: Hints) -> bool:
    """Whether the first row after the titles names the columns, and is no example."""
    # A cell that comes again in its column is a value, even if it reads like a name.
    once = [cell for n, cell in enumerate(row) if all(below[n : n + 1] != [cell] for below in body)]
    words = filter(_is_word, once)
    is_known = any(is_column_name(c) or _words.fold(c) in hints.column_names for c in words)
    above = _cells_at(row, numeric)
    # One "NA" is a missing number, but classes may be called "NA" and "None".
    has_no_number = len(numeric) > 1 and all(cell and not looks_numeric(cell) for cell in above)
    if is_known or has_no_number or any(map(_is_word, above)):
        return True
    if not body:
        return not any(map(looks_numeric, row))
    if numeric:
        return _is_numbering(row) or _has_whole_numbers_above_fractions(row, body)
    # All is words, as in a file of labels.
    is_class = any(_words.fold(row[-1]) in name for name in hints.class_columns)
    return once == row and not is_class and _words.value_of(row[-1]) is None


def _is_numbering(row: Row) -> bool:
    """Whether a row is the header that pandas gives to columns without names: 0, 1, 2."""
    numbers = list(filter(looks_numeric, row))
    counts_up = bool(numbers) and numbers == list(map(str, range(len(numbers))))
    return counts_up and (len(numbers) > 2 or not row[0])


def _has_whole_numbers_above_fractions(row: Row, body: list[Row]) -> bool:
    """Whether a row may be class numbers, such as -1 and 1, above their probabilities."""
    are_classes = len(set(row)) == len(row) and all(re.fullmatch(r"-?\d+", cell) for cell in row)
    return are_classes and all(re.search("[.,]", cell) for below in body for cell in below)
