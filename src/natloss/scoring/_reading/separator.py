"""Finds a delimited file's separator: the one that splits most of its first lines alike."""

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
