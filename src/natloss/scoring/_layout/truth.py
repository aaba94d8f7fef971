"""Finds the columns that could hold the truth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from natloss.scoring import _words
from natloss.scoring._layout import groups, lone
from natloss.scoring._layout.columns import Column, require, sums_to_one
from natloss.scoring._options import Options
from natloss.scoring._reading.table import Table

# Beyond this, a column that is not named as the truth is not worth trying as such.
_MOST_GUESSES = 12


class Candidate(NamedTuple):
    columns: list[Column]
    #: The class of each column or list item, for one-hot and soft rows. None for labels.
    classes: list[str] | None = None
    #: Whether only its values speak for it.
    is_guess: bool = False

    @property
    def labels(self) -> list[str]:
        return self.columns[0].labels if self.classes is None else self.classes


def candidates(
    table: Table,
    free: Sequence[Column],
    options: Options,
    predicted: Sequence[Column],
    *,
    is_apart: bool,
) -> list[Candidate]:
    """`predicted` are the columns of the predictions' table, which `is_apart` or is this one."""
    if options.label is not None:
        return [_of(table, require(table, free, options.label, "--label"))]
    free = [column for column in free if not column.is_index]
    if is_apart and len(free) == 1 and not _words.is_predicted(free[0].header):
        return [_of(table, free)]
    free = [column for column in free if not _words.is_predicted(column.header)]
    scores = [column for column in predicted if not column.is_whole]
    subjects = {_words.fold(s) for s in lone.subjects_of(scores[0])} if len(scores) == 1 else set()
    named = [
        column
        for column in free
        if (_words.is_truth(column.header) and not _is_class_column(column, free))
        or (column.is_whole and _words.fold(column.header) in subjects)
    ]
    if named:
        return [_of(table, [column]) for column in named]
    if spread := _distributions(table, free, is_apart):
        return spread
    guesses = [
        column for column in free if column.is_whole and column.lists is None and column.labels
    ]
    return [Candidate([column], is_guess=True) for column in guesses[:_MOST_GUESSES]]


def _of(table: Table, columns: Sequence[Column], *, is_guess: bool = False) -> Candidate:
    if len(columns) > 1:
        numbers = list(map(str, range(len(columns))))
        classes = groups.stripped(columns).stems if table.names else numbers
        return Candidate(list(columns), classes, is_guess)
    if (lists := columns[0].lists) is not None and columns[0].holds_number_lists:
        width = int(lists.list.len().drop_nulls()[0])
        return Candidate(list(columns), list(map(str, range(width))))
    return Candidate(list(columns))


def _is_class_column(column: Column, free: Sequence[Column]) -> bool:
    """A class may be called "true" or "target"."""
    shares = [other for other in free if other.is_share and not other.is_whole]
    return column in shares and sums_to_one(shares)


def _distributions(table: Table, free: Sequence[Column], is_apart: bool) -> list[Candidate]:
    shares = [column for column in free if column.is_share]
    found = [group.columns for group in groups.groups_of(shares)]
    found.append([column for column in shares if column.is_whole])
    if is_apart:
        found.append(shares)
    distinct = dict.fromkeys(map(tuple, found))
    valid = [groups.stripped(columns) for columns in distinct if sums_to_one(columns)]
    # A class that has not occurred yet adds nothing to the sums, but belongs with the others.
    valid = [g for g in valid if not any(set(g.columns) < set(other.columns) for other in valid)]
    named = [group for group in valid if _words.is_truth("".join(group.affix))]
    one_hot = [group for group in valid if group.is_one_hot]
    if not (named or one_hot or is_apart):
        bare = [
            c
            for c in shares
            if not any(c in g.columns and _words.is_score("".join(g.affix)) for g in valid)
        ]
        is_truth = sums_to_one(bare) and len(bare) < len(shares)
        return [_of(table, bare, is_guess=True)] if is_truth else []
    return [
        _of(table, group.columns, is_guess=not (named or is_apart))
        for group in named or one_hot or valid
    ]
