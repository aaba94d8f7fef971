"""Finds a delimited file's separator: the one that cuts most of its first lines alike."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from natloss.scoring._reading.records import BrokenRecordError, Record, records
from natloss.scoring._words import is_column_name, looks_numeric

# On a tie the first wins: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = "\t;|, "
_SAMPLED_RECORDS = 100


class Cut(NamedTuple):
    """The first records, as one separator cuts them."""

    separator: str
    records: list[Record]
    #: The usual number of cells.
    width: int

    @property
    def full_rows(self) -> list[list[str]]:
        return [record.cells for record in self.records if len(record.cells) == self.width]


def best_cut(text: str) -> Cut:
    """The text's first records, as the best separator cuts them. It may leave one column."""
    return max((_cut(text, separator) for separator in _SEPARATORS), key=_merit)


def _cut(text: str, separator: str) -> Cut:
    sample: list[Record] = []
    with suppress(BrokenRecordError):  # if this is the separator, reading the rows will report it
        sample.extend(islice(records(text, separator), _SAMPLED_RECORDS))
    return Cut(separator, sample, _usual_width(sample) if sample else 0)


def _usual_width(sample: list[Record]) -> int:
    votes: Counter[int] = Counter()
    # Titles may outnumber a few rows of data, but have fewer cells, and no numbers.
    for record in sample:
        votes[len(record.cells)] += 3 if _has_number(record.cells) else 1
    # A header outvotes as many rows that are cut short.
    if any(map(is_column_name, sample[0].cells)):
        votes[len(sample[0].cells)] += 2
    return max(votes, key=lambda width: votes[width])


def _merit(cut: Cut) -> int:
    if cut.width < 2 or _cuts_one_column(cut):
        return 0
    if cut.separator == " " and not all(map(_has_number, cut.full_rows[1:])):
        return 0  # spaces between words
    cuts_first_line = len(cut.records[0].cells) > 1
    return len(cut.full_rows) + cuts_first_line


def _cuts_one_column(cut: Cut) -> bool:
    """Whether this cuts a single column, of numbers with a decimal comma or labels with a space."""
    if len(cut.records[0].cells) > 1:
        return False
    lines = [cut.separator.join(record.cells) for record in cut.records[1:]]
    if cut.separator == ",":
        return all(map(looks_numeric, lines))
    return cut.separator == " " and not any(re.search(r"\d\.\d", line) for line in lines)


def _has_number(cells: list[str]) -> bool:
    return any(map(looks_numeric, cells))
