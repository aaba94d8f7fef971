"""Columns that are named after classes, bare or with a common prefix and suffix."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss.scoring import _words
from natloss.scoring._columns import Column, names_of, sum_error, sums_to_one, without


class Group(NamedTuple):
    """Columns whose names have the same prefix and suffix."""

    #: The prefix and the suffix in one, which is empty for bare names.
    affix: str
    #: The class that each column is named after.
    stems: dict[Column, str]

    @property
    def columns(self) -> list[Column]:
        return list(self.stems)

    @property
    def classes(self) -> list[str]:
        return list(self.stems.values())

    @property
    def is_one_hot(self) -> bool:
        return sums_to_one(self.columns) and all(column.is_whole for column in self.stems)


def groups_of(columns: Sequence[Column], *, at_words: bool = False) -> list[Group]:
    """A group for each affix that any column's name could have."""
    found: dict[tuple[str, str], dict[Column, str]] = defaultdict(dict)
    for column in columns:
        for prefix, stem, suffix in _words.splits(column.header, at_words=at_words):
            found[prefix.casefold(), suffix.casefold()][column] = stem
    return [Group("".join(affix), stems) for affix, stems in found.items()]


def best_for(columns: Sequence[Column], keys: set[_words.Key]) -> list[Group]:
    """The groups that have a column for the most labels. Each is in its plainest reading."""
    by_score: dict[int, dict[tuple[Column, ...], Group]] = defaultdict(dict)
    for group in sorted(groups_of(columns), key=lambda group: len(group.affix)):
        if matched := keys.intersection(map(_words.loose_key, group.classes)):
            by_score[len(matched)].setdefault(tuple(group.stems), group)
    return list(by_score[max(by_score)].values()) if by_score else []


def stripped(columns: Sequence[Column]) -> Group:
    """The columns as a group, by the longest prefix and suffix that they all have."""
    whole = [each for each in groups_of(columns, at_words=True) if len(each.stems) == len(columns)]
    plain = Group("", {column: column.header for column in columns})
    return max(whole, key=lambda group: len(group.affix), default=plain)


def trimmed(group: Group, keys: set[_words.Key], *, are_logits: bool) -> Group:
    """The group's columns that are classes: those of the labels so far, and any yet to occur."""
    seen = [column for column, stem in group.stems.items() if _words.loose_key(stem) in keys]
    find_unseen = _unseen_logits if are_logits else _unseen_probabilities
    kept = {*seen, *find_unseen(seen, without(group.stems, seen), is_bare=not group.affix)}
    return Group(group.affix, {c: stem for c, stem in group.stems.items() if c in kept})


def _unseen_logits(seen: list[Column], others: list[Column], *, is_bare: bool) -> list[Column]:
    """Those of `others` that are logits of a class, by their affix, place or class number."""
    found = [column for column in others if not column.is_whole]
    span = range(seen[0].position, seen[-1].position)
    doubtful = [c for c in found if c.position not in span and not c.header.isdigit()]
    if doubtful and is_bare:
        raise seen[0].table.refuse(
            f"no label so far is {names_of(doubtful)}, so these may not be classes. Choose the "
            "logits with --pred, or all columns of numbers with --pred '*'."
        )
    return found


def _unseen_probabilities(
    seen: list[Column], others: list[Column], *, is_bare: bool
) -> list[Column]:
    """Those of `others` that are probabilities of a class, as the rows' sums show."""
    zeros = [column for column in others if not _shares(column).any()]
    found = _completing(seen, [column for column in without(others, zeros) if column.is_share])
    if sum_error(seen + found) > SUM_TOLERANCE:
        return []
    # A column of zeros says nothing for itself: it must share the affix, or stand beside the rest.
    return found + (_adjoining(seen + found, zeros) if is_bare else zeros)


def _completing(seen: list[Column], others: list[Column]) -> list[Column]:
    """Those of `others` that bring the rows' sums nearer to 1, taking the largest first."""
    total, found = np.sum(list(map(_shares, seen)), axis=0), []
    miss_with_all = _mean_miss(total + np.sum(list(map(_shares, others)), axis=0))
    for column in sorted(others, key=lambda column: -_shares(column).sum()):
        if _mean_miss(total + _shares(column)) < _mean_miss(total):
            total = total + _shares(column)
            found.append(column)
    # Rounding can make any one small class look needless.
    return others if miss_with_all <= min(2 * _mean_miss(total), SUM_TOLERANCE) else found


def _adjoining(classes: list[Column], others: list[Column]) -> list[Column]:
    """Those of `others` that stand in an unbroken run beside any of the classes."""
    left, found = {column.position: column for column in others}, list(classes)
    for column in found:  # which grows as it goes
        found += [left.pop(n) for n in (column.position - 1, column.position + 1) if n in left]
    return found[len(classes) :]


def _shares(column: Column) -> Array:
    """A column's values, bounded so that one wild cell cannot outweigh the rest."""
    shares: Array = np.where(np.isnan(column.values), 0, column.values).clip(-1, 2)
    return shares


def _mean_miss(sums: Array) -> float:
    return float(np.minimum(np.abs(sums - 1), 1).mean())
