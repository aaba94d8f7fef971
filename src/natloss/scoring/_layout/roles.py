"""Settles the truth and the predictions together, since each is known by the other."""

from __future__ import annotations

from contextlib import suppress
from copy import copy, deepcopy
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._forecasts import Forecasts, SingleForecasts
from natloss.scoring._layout import forecasts, truth
from natloss.scoring._layout.columns import Search, Side, are_one_to_one, names_of, without
from natloss.scoring._layout.truth import Candidate
from natloss.scoring._options import Options
from natloss.scoring._outcomes import Alternative, Truth


class Reading(NamedTuple):
    """One way to read the columns: a possible truth, and the predictions that go with it."""

    truth: Candidate
    forecasts: Forecasts


def settle(predicted: Side, observed: Side, options: Options) -> tuple[Truth, Forecasts]:
    """Find the truth among the `observed` columns, and the predictions. They may share a table."""
    table = observed.table
    if table is predicted.table and options.label is None:
        observed = observed.without_named(options.pred)
    readings = _readings(predicted, observed, options)
    if len(readings) > 1:
        choices = " or ".join(names_of(reading.truth.columns) for reading in readings[:4])
        raise table.refuse(f"the truth could be {choices}. Choose it with --label.")
    if not readings:
        raise table.refuse(
            f"none of the columns {names_of(observed.columns)} is clearly the truth. Choose it "
            "with --label, or give its file with --truth."
        )
    (reading,) = readings
    found = reading.truth.as_truth()
    if options.label is None and not reading.truth.has_sure_name:
        found.alternatives = _alternatives(observed, reading)
    return found, reading.forecasts


def _readings(predicted: Side, observed: Side, options: Options) -> list[Reading]:
    """Try each possible truth, and keep the distinct readings that nothing speaks against."""
    is_together = observed.table is predicted.table

    def read(candidate: Candidate) -> Reading:
        free = without(predicted.columns, candidate.columns)
        column = candidate.columns[0] if is_together and candidate.classes is None else None
        search = Search(predicted.table, free, candidate.labels, column, options)
        return Reading(candidate, forecasts.find(search))

    candidates = truth.candidates(observed, predicted, options.label)
    if len(candidates) == 1 and not candidates[0].is_guess:
        return [read(candidates[0])]
    readings, refusals = [], []
    for candidate in candidates:
        try:
            readings.append(read(candidate))
        except Refusal as refusal:
            refusals.append(refusal)
    readings = [r for r in readings if _is_plausible(r, is_alone=len(observed.columns) <= 2)]
    if refusals and not readings:
        # The fault is in the predictions, if the labels are hardly in doubt.
        first = candidates[0]
        is_sole = len(candidates) == 1 and len(first.labels) < 10
        if first.classes is None and (is_sole or not first.is_guess):
            raise refusals[0]
    if is_together:
        readings = _without_predicted_labels(readings)
    return _distinct(readings)


def _is_plausible(reading: Reading, *, is_alone: bool) -> bool:
    """Whether most labels have a class. A few bad ones deserve a message of their own."""
    candidate, classes = reading.truth, reading.forecasts.classes
    if isinstance(classes, OneAgainstOther):  # any column of two values would fit
        return not candidate.is_guess or (is_alone and len(candidate.labels) <= 2)
    matches = [bool(classes.matches(label)) for label in candidate.labels]
    return 2 * sum(matches) > len(matches)


def _without_predicted_labels(readings: list[Reading]) -> list[Reading]:
    """Drop a truth that holds the predicted labels, unless it has the best name."""
    is_any_sure = any(reading.truth.has_sure_name for reading in readings)

    def is_doubtful(reading: Reading) -> bool:
        return reading.truth.is_guess or (is_any_sure and not reading.truth.has_sure_name)

    def is_predicted(reading: Reading) -> bool:
        place = [column.position for column in reading.truth.columns]
        return _is_top_class(reading) or any(_has_confidence_in(r, place) for r in readings)

    return [reading for reading in readings if not (is_doubtful(reading) and is_predicted(reading))]


def _has_confidence_in(reading: Reading, columns: list[int]) -> bool:
    """Whether a reading's one number is the confidence in the labels of these columns."""
    found = copy(reading.forecasts)
    if not isinstance(found, SingleForecasts) or found.names_columns != columns:
        return False
    with suppress(Refusal):
        found.read(found.table.head)
    return bool(found.is_confidence) and reading.truth.has_sure_name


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
    found = reading.truth.as_truth()
    try:
        codes = found.read(found.table.head, deepcopy(reading.forecasts.classes))
    except Refusal:
        return None
    return codes if codes.ndim == 1 else None


def _is_top_class(reading: Reading) -> bool:
    """Whether a reading's truth is the likeliest class in every row of the head."""
    codes = _codes(reading) if reading.truth.classes is None else None
    if codes is None or (scores := reading.forecasts.preview()) is None:
        return False
    return bool((scores[np.arange(len(codes)), codes] == scores.max(axis=1)).all())


def _alternatives(observed: Side, reading: Reading) -> list[Alternative]:
    """The other columns that could be the truth, should this one turn out to be a prediction."""
    found, own = reading.forecasts, reading.truth.columns
    taken = {*found.columns, *found.names_columns} if found.table is observed.table else set()
    return [
        Alternative(
            column.name,
            adds_nothing=len(column.labels) == 1 or are_one_to_one(column.texts, own[0].texts),
            is_likely=_words.is_truth(column.header)
            or all(map(found.classes.matches, column.labels))
            or column.keys == {"yes", "no"}
            or len(column.keys) == len(found.classes) > 2,
        )
        for column in without(observed.columns, own)
        if column.position not in taken and truth.could_be_labels(column, len(found.classes))
    ]
