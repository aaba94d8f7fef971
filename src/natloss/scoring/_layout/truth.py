"""Finds the columns that could hold the truth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from natloss.scoring import _words
from natloss.scoring._layout import groups, lists, lone
from natloss.scoring._layout.columns import Column, Side, require, sums_to_one, without
from natloss.scoring._layout.groups import Group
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


def candidates(observed: Side, predicted: Side, label: str | None) -> list[Candidate]:
    """In order: the user's choice, a file's only column, by name, by sums of 1, and guesses."""
    table, is_apart = observed.table, observed.table is not predicted.table
    if label is not None:
        return [_of(table, require(*observed, label, "--label"))]
    unindexed = [column for column in observed.columns if not column.is_index]
    free = [column for column in unindexed if not _words.is_predicted(column.header)]
    if is_apart and len(unindexed) == len(free) == 1:
        return [_of(table, free)]
    if named := _by_name(free, predicted.columns):
        return [_of(table, [column]) for column in named]
    if spread := _distributions(table, free, is_apart):
        return spread
    guesses = [c for c in free if c.is_whole and c.lists is None and c.labels]
    return [Candidate([column], is_guess=True) for column in guesses[:_MOST_GUESSES]]


def _of(table: Table, columns: Sequence[Column], *, is_guess: bool = False) -> Candidate:
    if len(columns) > 1:
        names = groups.stripped(columns).stems if table.names else _numbers(len(columns))
        return Candidate(list(columns), names, is_guess)
    if columns[0].holds_number_lists:
        return Candidate(list(columns), _numbers(lists.width_of(columns[0])))
    return Candidate(list(columns))


def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))


def _by_name(free: Sequence[Column], predicted: Sequence[Column]) -> list[Column]:
    """Such as "label", or "churn" beside "p_churn"."""
    scores = [column for column in predicted if not column.is_whole]
    subjects = set(map(_words.fold, lone.subjects_of(scores[0]))) if len(scores) == 1 else set()
    # A class may be called "true" or "target".
    shares = [column for column in free if column.is_share and not column.is_whole]
    return [
        column
        for column in (without(free, shares) if sums_to_one(shares) else free)
        if _words.is_truth(column.header)
        or (column.is_whole and _words.fold(column.header) in subjects)
    ]


def _distributions(table: Table, free: Sequence[Column], is_apart: bool) -> list[Candidate]:
    """One-hot or soft columns."""
    shares = [column for column in free if column.is_share]
    valid = _groups_that_sum_to_one(shares, is_apart)
    if named := [group for group in valid if _words.is_truth(group.affix_text)]:
        return [_of(table, group.columns) for group in named]
    one_hot = [group for group in valid if group.is_one_hot]
    if is_apart:
        return [_of(table, group.columns) for group in one_hot or valid]
    if one_hot:
        return [_of(table, group.columns, is_guess=True) for group in one_hot]
    # What is left beside columns such as "prob_a" and "prob_b".
    scores = [c for group in valid if _words.is_score(group.affix_text) for c in group.columns]
    rest = without(shares, scores)
    return [_of(table, rest, is_guess=True)] if scores and sums_to_one(rest) else []


def _groups_that_sum_to_one(shares: list[Column], is_apart: bool) -> list[Group]:
    tried = [group.columns for group in groups.groups_of(shares)]
    tried.append([column for column in shares if column.is_whole])
    if is_apart:
        tried.append(shares)
    found = [
        groups.stripped(each) for each in dict.fromkeys(map(tuple, tried)) if sums_to_one(each)
    ]
    # A class that has not occurred yet adds nothing to the sums, but belongs with the others.
    members = [set(group.columns) for group in found]
    return [g for g, own in zip(found, members, strict=True) if not any(own < m for m in members)]
