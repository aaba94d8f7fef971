"""Settles the truth and the predictions together, since each is known by the other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._display import quoted
from natloss._kernels.protocol import Array
from natloss._refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, truth
from natloss.scoring._layout.columns import Side, names_of, stride_of, without, without_named
from natloss.scoring._layout.truth import Candidate
from natloss.scoring._options import Options
from natloss.scoring._outcomes import Truth

# A model may well be right in fewer rows than this.
_TELLING_ROWS = 20


class Reading(NamedTuple):
    truth: Candidate
    forecasts: Forecasts


def settle(predicted: Side, observed: Side, options: Options) -> tuple[Truth, Forecasts]:
    """The two may be of one table."""
    table = observed.table
    may_be_predicted = table is predicted.table and options.label is None
    if may_be_predicted:
        observed = Side(table, without_named(observed.columns, options.pred))
    readings = _readings(predicted, observed, options)
    if len(readings) > 1:
        choices = " or ".join(names_of(reading.truth.columns) for reading in readings[:4])
        raise table.refuse(f"the truth could be {choices}. Choose it with --label.")
    if not readings:
        raise table.refuse(
            f"none of the columns {names_of(observed.columns)} is clearly the truth. Choose it "
            "with --label, or give its file with --truth."
        )
    candidate, found = readings[0]
    if may_be_predicted and len(table.head.places) >= _TELLING_ROWS and _is_top_class(readings[0]):
        table.notices.append(
            f"{quoted(candidate.columns[0].name)} is the likeliest class in every row that was "
            "sampled. If it holds predicted labels, choose the truth with --label or --truth."
        )
    positions = [column.position for column in candidate.columns]
    return Truth(table, positions, candidate.classes), found


def _readings(predicted: Side, observed: Side, options: Options) -> list[Reading]:
    def read(candidate: Candidate) -> Reading:
        free = without(predicted.columns, candidate.columns)
        return Reading(candidate, forecasts.find(predicted.table, free, candidate.labels, options))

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
        if first.classes is None and (len(candidates) == 1 or not first.is_guess):
            raise refusals[0]
    if observed.table is predicted.table:
        readings = _without_predicted_labels(readings)
    return _distinct(readings)


def _is_plausible(reading: Reading, *, is_alone: bool) -> bool:
    """Most labels must have a column. A few bad ones deserve a message of their own."""
    candidate, classes = reading.truth, reading.forecasts.classes
    if isinstance(classes, OneAgainstOther):  # any column of two values would fit
        return not candidate.is_guess or (is_alone and len(candidate.labels) <= 2)
    matches = [bool(classes.matches(label)) for label in candidate.labels]
    return 2 * sum(matches) > len(matches)


def _without_predicted_labels(readings: list[Reading]) -> list[Reading]:
    """A column that is always the likeliest class is the truth only if it has the best name."""

    def has_sure_name(reading: Reading) -> bool:
        return _words.is_surely_truth(reading.truth.columns[0].header)

    def is_doubtful(reading: Reading) -> bool:
        is_outranked = not has_sure_name(reading) and any(map(has_sure_name, readings))
        return reading.truth.is_guess or is_outranked

    return [
        reading for reading in readings if not (is_doubtful(reading) and _is_top_class(reading))
    ]


def _distinct(readings: list[Reading]) -> list[Reading]:
    """Two columns may say the same, as a label and its number do."""
    found: dict[object, Reading] = {}
    for reading in readings:
        codes = _codes(reading)
        found.setdefault(id(reading) if codes is None else codes.tobytes(), reading)
    return list(found.values())


def _codes(reading: Reading) -> Array | None:
    """The class of each sampled row, if the truth is a column of labels."""
    if reading.truth.classes is not None:
        return None
    texts, classes = reading.truth.columns[0].texts.to_list(), reading.forecasts.classes
    codes = {text: (classes.matches(text) or [0])[0] for text in set(texts)}
    return np.array([codes[text] for text in texts])


def _is_top_class(reading: Reading) -> bool:
    if (codes := _codes(reading)) is None:
        return False
    table = reading.forecasts.table
    try:
        scores = reading.forecasts.read(table.head)[:: stride_of(table)]
    except Refusal:
        return False
    return bool((scores[np.arange(len(codes)), codes] == scores.max(axis=1)).all())
