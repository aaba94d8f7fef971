"""Finds the columns that could hold the truth."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from natloss.scoring import _words
from natloss.scoring._layout import groups, single_probability
from natloss.scoring._layout.columns import Column, Side, require, sums_to_one, without
from natloss.scoring._layout.groups import Group
from natloss.scoring._outcomes import Truth

# The most columns that are tried as the truth although they are not named as such.
_MOST_GUESSES = 12
_OUTCOMES = "result|outcome|won|win|target|actual|observed"
_NOT_OUTCOMES = "fold|split|seed|epoch|run|correct|hit|error|weight"
_RESULTS = {Decimal(0), Decimal("0.5"), Decimal(1)}


class Candidate(NamedTuple):
    """Columns that could hold the truth."""

    columns: list[Column]
    #: The class of each column or list item, for one-hot and soft rows. None for labels.
    classes: list[str] | None = None
    #: Whether only its values speak for it.
    is_guess: bool = False

    @property
    def labels(self) -> list[str]:
        return self.columns[0].labels if self.classes is None else self.classes

    @property
    def has_sure_name(self) -> bool:
        return _words.is_surely_truth(self.columns[0].header)

    def as_truth(self) -> Truth:
        return Truth(self.columns[0].table, [c.position for c in self.columns], self.classes)


def candidates(observed: Side, predicted: Side, label: str | None) -> list[Candidate]:
    """The user's choice, or else the file's only column, or those found by name, sums or values."""
    is_apart = observed.table is not predicted.table
    if label is not None:
        return [_candidate(require(*observed, label, "--label"))]
    unindexed = [column for column in observed.columns if not column.is_index]
    free = [column for column in unindexed if not _words.is_predicted(column.header)]
    if is_apart and len(unindexed) == len(free) == 1:
        return [_candidate(free)]
    named = [_candidate([column]) for column in _by_name(free, predicted.columns)]
    if found := named or _distributions(free, is_apart):
        is_doubtful = all(map(_may_be_class_names, found))
        others = [c for c in free if is_doubtful and could_be_labels(c, 2) and len(c.keys) == 2]
        rest = without(others, (column for each in found for column in each.columns))
        return found + [Candidate([column], is_guess=True) for column in rest]
    binary = [column for column in free if could_be_labels(column, 2) and len(column.keys) > 1]
    if len(binary) == 1 and _is_result(binary[0], predicted):
        return [_candidate(binary)]
    guesses = [c for c in free if c.is_whole and c.lists is None and c.labels]
    return [Candidate([column], is_guess=True) for column in guesses[:_MOST_GUESSES]]


def could_be_labels(column: Column, classes: int) -> bool:
    """Whether a column has no more values than there are classes, and no name against it."""
    if column.lists is not None or column.is_index or _words.is_predicted(column.header):
        return False
    if not column.labels or _words.has_word(column.header, _NOT_OUTCOMES):
        return False
    if column.is_whole:
        return len(column.labels) <= 2 * classes and len(column.keys) <= classes
    return classes == 2 and len(column.labels) < 6 and column.keys == _RESULTS


def _may_be_class_names(candidate: Candidate) -> bool:
    """Whether what looks like a one-hot row, such as [1, 0], may be two classes in some order."""
    name = candidate.columns[0].header
    is_plural = len(candidate.columns) > 1 or name.endswith("s")
    is_named = _words.mentions_class(name) and not _words.has_word(name, "true|actual|gold")
    return candidate.classes in (["0", "1"], ["1", "2"]) and is_plural and is_named


def _is_result(column: Column, predicted: Side) -> bool:
    """Whether it holds wins, losses and ties, under a name that says so, beside one probability."""
    shares = [c for c in without(predicted.columns, [column]) if c.is_share and not c.is_whole]
    is_named = _words.has_word(column.header, _OUTCOMES)
    return is_named and len(shares) == 1 and column.keys <= _RESULTS


def _candidate(columns: Sequence[Column], *, is_guess: bool = False) -> Candidate:
    first, count = columns[0], len(columns) if len(columns) > 1 else columns[0].width
    if len(columns) == 1 and not first.holds_number_lists:
        return Candidate([first])
    if len(columns) > 1 and first.table.names:
        return Candidate(list(columns), groups.stripped(columns).stems, is_guess)
    return Candidate(list(columns), list(map(str, range(count))), is_guess)


def _by_name(free: Sequence[Column], predicted: Sequence[Column]) -> list[Column]:
    """The columns that are named as the truth: "label", say, or "churn" beside "p_churn"."""
    scores = [c for c in predicted if not c.is_whole and not could_be_labels(c, 2)]
    names = single_probability.subjects_of(scores[0]) if len(scores) == 1 else []
    subjects = set(map(_words.fold, names))
    # A class may be called "true" or "target".
    shares = [column for column in free if column.is_share and not column.is_whole]
    return [
        column
        for column in (without(free, shares) if sums_to_one(shares) else free)
        if (_words.is_truth(column.header) and not _lists_classes(column))
        or (column not in scores and _words.fold(column.header) in subjects)
    ]


def _lists_classes(column: Column) -> bool:
    """Whether its lists hold names or class numbers, where a truth's would be one-hot or soft."""
    if column.holds_number_lists:
        return column.width == 1 or bool((column.items > 1).any())
    return column.lists is not None and (column.width > 1 or column.is_nested)


def _distributions(free: Sequence[Column], is_apart: bool) -> list[Candidate]:
    """The sets of columns that could be a one-hot or soft truth."""
    shares = [column for column in free if column.is_share]
    valid = _groups_that_sum_to_one(shares, is_apart)
    if named := [group for group in valid if _words.is_truth(group.affix_text)]:
        return [_candidate(group.columns) for group in named]
    one_hot = [group for group in valid if group.is_one_hot]
    if is_apart:
        return [_candidate(group.columns) for group in one_hot or valid]
    if one_hot:
        return [_candidate(group.columns, is_guess=True) for group in one_hot]
    # What is left beside columns such as "prob_a" and "prob_b".
    scores = [c for group in valid if _words.is_score(group.affix_text) for c in group.columns]
    rest = without(shares, scores)
    return [_candidate(rest, is_guess=True)] if scores and sums_to_one(rest) else []


def _groups_that_sum_to_one(shares: list[Column], is_apart: bool) -> list[Group]:
    tried = [group.columns for group in groups.groups_of(shares)]
    tried.append([column for column in shares if column.is_whole])
    if is_apart:
        tried.append(shares)
    found = list(map(groups.stripped, filter(sums_to_one, dict.fromkeys(map(tuple, tried)))))
    # A class that has not occurred yet adds nothing to the sums, but belongs with the others.
    members = [set(group.columns) for group in found]
    return [g for g, own in zip(found, members, strict=True) if not any(own < m for m in members)]
