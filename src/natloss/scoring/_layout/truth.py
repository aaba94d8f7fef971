"""Finds the truth, by trying each candidate with the predictions that would go with it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._columns import Column, names_of, sums_to_one, without
from natloss.scoring._forecasts import Forecasts, SingleForecasts
from natloss.scoring._layout import forecasts, groups
from natloss.scoring._layout.search import Search
from natloss.scoring._outcomes import Truth

# The most columns that are tried as the truth although they are not named as such.
_MOST_GUESSES = 12
_OUTCOMES = "result|outcome|won|win|target|actual|observed"
_NOT_OUTCOMES = "fold|split|seed|epoch|run|correct|hit|error|weight"
_RESULTS = {Decimal(0), Decimal("0.5"), Decimal(1)}


class Reading(NamedTuple):
    """One way to read the columns: a possible truth, and the predictions that go with it."""

    truth: Truth
    forecasts: Forecasts


def with_forecasts(observed: Search, predicted: Search) -> Reading:
    """Find the truth among the `observed` columns, and the predictions. They may share a table."""
    table, options = observed.table, observed.options
    if table is predicted.table and options.label is None:
        observed = observed.without_named(*options.pred)
    readings = _readings(observed, predicted)
    if len(readings) > 1:
        choices = " or ".join(names_of(reading.truth.columns) for reading in readings[:4])
        raise table.refuse(f"the truth could be {choices}. Choose it with --label.")
    if not readings:
        # A message lists only the first few.
        likely = sorted(observed.free, key=lambda column: not _could_be_labels(column, 2))
        raise table.refuse(
            f"none of the columns {names_of(likely)} is clearly the truth. Choose it "
            "with --label, or give its file with --truth."
        )
    truth, found = readings[0]
    if options.label is None and not truth.has_sure_name:
        rest = without(observed.free, [*truth.columns, *found.columns, *found.names_columns])
        truth.alternatives = [each for each in rest if _could_be_labels(each, len(found.classes))]
    return readings[0]


def _readings(observed: Search, predicted: Search) -> list[Reading]:
    """Try each possible truth, and keep the distinct readings that nothing speaks against."""
    is_together, candidates = observed.table is predicted.table, _candidates(observed, predicted)
    readings, refusals = [], []
    for truth in candidates:
        column = truth.columns[0] if is_together and truth.share_classes is None else None
        search = replace(predicted.without(truth.columns), labels=truth.labels, truth=column)
        try:
            readings.append(Reading(truth, forecasts.find(search)))
        except Refusal as refusal:
            refusals.append(refusal)
    is_certain = len(candidates) == 1 and not candidates[0].is_guess
    if not is_certain:
        readings = [r for r in readings if _is_plausible(r, is_alone=len(observed.free) <= 2)]
    if refusals and not readings:
        # The fault is in the predictions, if the labels are hardly in doubt.
        first = candidates[0]
        is_sole = len(candidates) == 1 and len(first.labels) < 10
        if is_certain or (first.share_classes is None and (is_sole or not first.is_guess)):
            raise refusals[0]
    if is_certain:
        return readings
    return _distinct(_without_predicted_labels(readings) if is_together else readings)


def _is_plausible(reading: Reading, *, is_alone: bool) -> bool:
    """Whether most labels have a class. A few bad ones deserve a message of their own."""
    truth, classes = reading.truth, reading.forecasts.classes
    if classes.positive is not None:  # any column of two values would fit
        return not truth.is_guess or (is_alone and len(truth.labels) <= 2)
    return 2 * sum(bool(classes.matches(label)) for label in truth.labels) > len(truth.labels)


def _without_predicted_labels(readings: list[Reading]) -> list[Reading]:
    """Drop a truth that holds the predicted labels, unless it has the best name."""
    sure = [found for truth, found in readings if truth.has_sure_name]

    def is_predicted(reading: Reading) -> bool:
        truth = reading.truth
        is_doubtful = truth.is_guess or (bool(sure) and not truth.has_sure_name)
        return is_doubtful and (
            _is_top_class(reading) or any(_is_confidence_in(each, truth.columns) for each in sure)
        )

    return [reading for reading in readings if not is_predicted(reading)]


def _is_confidence_in(found: Forecasts, columns: list[Column]) -> bool:
    """Whether the predictions are one number, the confidence in the labels of these columns."""
    if not isinstance(found, SingleForecasts) or found.names_columns != columns:
        return False
    with suppress(Refusal):
        (found := copy(found)).read(found.table.head)
    return bool(found.is_confidence)


def _is_top_class(reading: Reading) -> bool:
    """Whether a reading's truth is the likeliest class in every row of the head."""
    codes = _codes(reading) if reading.truth.share_classes is None else None
    if codes is None or (scores := reading.forecasts.preview()) is None:
        return False
    return bool((scores[np.arange(len(codes)), codes] == scores.max(axis=1)).all())


def _distinct(readings: list[Reading]) -> list[Reading]:
    """Keep one of the readings that say the same, as a label and its number do."""
    found: dict[object, Reading] = {}
    for reading in readings:
        codes = _codes(reading)
        key = id(reading) if codes is None else (codes.tobytes(), *reading.forecasts.names_columns)
        found.setdefault(key, reading)
    return list(found.values())


def _codes(reading: Reading) -> Array | None:
    """The class of each row of the head, or None if the truth is soft or cannot be read."""
    with suppress(Refusal):  # reading changes both the truth and the classes, hence the copies
        truth, classes = replace(reading.truth), deepcopy(reading.forecasts.classes)
        if (codes := truth.read(truth.table.head, classes)).ndim == 1:
            return codes
    return None


def _candidates(observed: Search, predicted: Search) -> list[Truth]:
    """The user's choice, or else the file's only column, or those found by name, sums or values."""
    is_apart = observed.table is not predicted.table
    if (label := observed.options.label) is not None:
        return [_truth_in(observed.require(label, "--label"))]
    unindexed = [column for column in observed.free if not column.is_index]
    free = [column for column in unindexed if not _words.is_predicted(column.header)]
    if is_apart and len(unindexed) == len(free) == 1:
        return [_truth_in(free)]
    named = [_truth_in([column]) for column in _by_name(free, predicted.free)]
    if found := named or _distributions(free, is_apart):
        is_doubtful = all(map(_may_be_class_names, found))
        others = [c for c in free if is_doubtful and _could_be_labels(c, 2) and len(c.keys) == 2]
        rest = without(others, (column for each in found for column in each.columns))
        return found + [Truth([column], is_guess=True) for column in rest]
    binary = [column for column in free if _could_be_labels(column, 2) and len(column.keys) > 1]
    if len(binary) == 1 and _is_result(binary[0], predicted):
        return [_truth_in(binary)]
    guesses = [c for c in free if c.is_whole and c.lists is None and c.labels]
    return [Truth([column], is_guess=True) for column in guesses[:_MOST_GUESSES]]


def _truth_in(columns: list[Column], *, is_guess: bool = False) -> Truth:
    """The truth that some columns would hold: labels, or shares by name or by position."""
    first, count = columns[0], len(columns) if len(columns) > 1 else columns[0].width
    if len(columns) == 1 and not first.holds_number_lists:
        return Truth(columns)
    if len(columns) > 1 and first.table.names:
        return Truth(columns, groups.stripped(columns).classes, is_guess)
    return Truth(columns, list(map(str, range(count))), is_guess)


def _could_be_labels(column: Column, classes: int) -> bool:
    """Whether a column has no more values than there are classes, and no name against it."""
    if column.lists is not None or column.is_index or _words.is_predicted(column.header):
        return False
    if not column.labels or _words.has_word(column.header, _NOT_OUTCOMES):
        return False
    if column.is_whole:
        return len(column.labels) <= 2 * classes and len(column.keys) <= classes
    return classes == 2 and len(column.labels) < 6 and column.keys == _RESULTS


def _may_be_class_names(truth: Truth) -> bool:
    """Whether what looks like a one-hot row, such as [1, 0], may be two classes in some order."""
    name = truth.columns[0].header
    is_plural = len(truth.columns) > 1 or name.endswith("s")
    is_named = _words.mentions_class(name) and not _words.has_word(name, "true|actual|gold")
    return truth.share_classes in (["0", "1"], ["1", "2"]) and is_plural and is_named


def _is_result(column: Column, predicted: Search) -> bool:
    """Whether a column is named as results, and holds wins, losses and ties of one probability."""
    shares = [c for c in without(predicted.free, [column]) if c.is_share and not c.is_whole]
    is_named = _words.has_word(column.header, _OUTCOMES)
    return is_named and len(shares) == 1 and column.keys <= _RESULTS


def _by_name(free: Sequence[Column], predicted: Sequence[Column]) -> list[Column]:
    """The columns that are named as the truth: "label", say, or "churn" beside "p_churn"."""
    scores = [c for c in predicted if not c.is_whole and not _could_be_labels(c, 2)]
    subjects = set(map(_words.fold, _words.subjects(scores[0].header) if len(scores) == 1 else []))
    # A class may be called "true" or "target".
    shares = [column for column in free if column.is_share and not column.is_whole]
    return [
        column
        for column in (without(free, shares) if sums_to_one(shares) else free)
        if (_words.is_truth(column.header) and not _lists_classes(column))
        or (column not in scores and _words.fold(column.header) in subjects)
    ]


def _lists_classes(column: Column) -> bool:
    """Whether a column's lists hold names or class numbers, and so are not one-hot or soft."""
    if column.holds_number_lists:
        return column.width == 1 or bool((column.items > 1).any())
    return column.lists is not None and (column.width > 1 or column.is_nested)


def _distributions(free: Sequence[Column], is_apart: bool) -> list[Truth]:
    """The sets of columns that could be a one-hot or soft truth."""
    shares = [column for column in free if column.is_share]
    tried = [group.columns for group in groups.groups_of(shares)]
    tried += [[column for column in shares if column.is_whole], shares if is_apart else []]
    summing = [each for each in dict.fromkeys(map(tuple, tried)) if sums_to_one(each)]
    # A class that has not occurred yet adds nothing to the sums, but belongs with the others.
    sets = {columns: set(columns) for columns in summing}
    valid = [groups.stripped(c) for c in sets if not any(sets[c] < each for each in sets.values())]
    if named := [group for group in valid if _words.is_truth(group.affix)]:
        return [_truth_in(group.columns) for group in named]
    one_hot = [group for group in valid if group.is_one_hot]
    if is_apart or one_hot:
        return [_truth_in(group.columns, is_guess=not is_apart) for group in one_hot or valid]
    # What is left beside columns such as "prob_a" and "prob_b".
    scores = [c for group in valid if _words.is_score(group.affix) for c in group.columns]
    rest = without(shares, scores)
    return [_truth_in(rest, is_guess=True)] if scores and sums_to_one(rest) else []
