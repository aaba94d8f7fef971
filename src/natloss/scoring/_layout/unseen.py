"""Decides whether a column that no label matches is a class that has not occurred yet."""

from __future__ import annotations

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss.scoring import _words
from natloss.scoring._layout.columns import Column, names_of, sum_error
from natloss.scoring._layout.groups import Group


def trimmed(group: Group, keys: set[_words.Key], *, are_logits: bool) -> Group:
    """The group without its columns that are not classes. `keys` are those of the labels so far."""
    seen: list[Column] = []
    others: list[Column] = []
    for column, stem in zip(group.columns, group.stems, strict=True):
        (seen if _words.loose_key(stem) in keys else others).append(column)
    if are_logits:
        return group.keeping(seen + _of_logits(seen, others, is_bare=group.is_bare))
    return group.keeping(seen + _of_probabilities(seen, others, is_bare=group.is_bare))


def _of_logits(seen: list[Column], others: list[Column], *, is_bare: bool) -> list[Column]:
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


def _of_probabilities(seen: list[Column], others: list[Column], *, is_bare: bool) -> list[Column]:
    """Those of `others` that are probabilities of a class, as the rows' sums show."""
    zeros = [column for column in others if not _shares(column).any()]
    found = _completing(seen, [c for c in others if c.is_share and _shares(c).any()])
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
    left, found = {column.position: column for column in others}, []
    for column in classes:
        for step in (-1, 1):
            position = column.position
            while (position := position + step) in left:
                found.append(left.pop(position))
    return found


def _shares(column: Column) -> Array:
    """A column's values, bounded so that one wild cell cannot outweigh the rest."""
    shares: Array = np.where(np.isnan(column.values), 0, column.values).clip(-1, 2)
    return shares


def _mean_miss(sums: Array) -> float:
    return float(np.minimum(np.abs(sums - 1), 1).mean())
