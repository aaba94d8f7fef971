"""Settles the truth and the predictions together, since each is known by the other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from natloss._display import quoted
from natloss._refusal import Refusal
from natloss.scoring import _words
from natloss.scoring._classes import OneAgainstOther
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import forecasts, truth
from natloss.scoring._layout.columns import Column, named, names_of, stride_of
from natloss.scoring._layout.truth import Candidate
from natloss.scoring._options import Options
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading.table import Table

Reading = tuple[Candidate, Forecasts]
# A model may well be right in fewer rows than this.
_TELLING_ROWS = 20


def settle(
    predicted: tuple[Table, Sequence[Column]],
    observed: tuple[Table, Sequence[Column]],
    options: Options,
) -> tuple[Truth, Forecasts]:
    """Each is a table and its free columns. They may be the same."""
    (table, free), (truth_table, truth_free) = predicted, observed
    is_apart = truth_table is not table
    if not is_apart and options.label is None:
        chosen = {c for name in options.pred if "*" not in name for c in named(free, name)}
        truth_free = [column for column in truth_free if column not in chosen]
    found = truth.candidates(truth_table, truth_free, options, free, is_apart=is_apart)

    def read(candidate: Candidate) -> Reading:
        others = [column for column in free if column not in candidate.columns]
        return candidate, forecasts.find(table, others, candidate.labels, options)

    if len(found) == 1 and not found[0].is_guess:
        readings = [read(found[0])]
    else:
        readings, refusals = [], []
        for candidate in found:
            try:
                reading = read(candidate)
                readings += [reading] * _is_plausible(reading, is_alone=len(truth_free) <= 2)
            except Refusal as refusal:
                refusals.append(refusal)
        if not readings and refusals and (len(found) == 1 or not found[0].is_guess):
            raise refusals[0] if found[0].classes is None else _no_truth(truth_table, truth_free)
        readings = _likeliest(readings, is_apart)
    if not readings:
        raise _no_truth(truth_table, truth_free)
    if len(readings) > 1:
        choices = " or ".join(names_of(candidate.columns) for candidate, _ in readings[:4])
        raise truth_table.refuse(f"the truth could be {choices}. Choose it with --label.")
    candidate, found_forecasts = readings[0]
    is_telling = not is_apart and options.label is None and len(table.head.places) >= _TELLING_ROWS
    if is_telling and _is_top_class(readings[0]):
        table.notices.append(
            f"{quoted(candidate.columns[0].name)} is the likeliest class in every row that was "
            "sampled. If it holds predicted labels, choose the truth with --label or --truth."
        )
    positions = [column.position for column in candidate.columns]
    return Truth(truth_table, positions, candidate.classes), found_forecasts


def _no_truth(table: Table, free: Sequence[Column]) -> Refusal:
    return table.refuse(
        f"none of the columns {names_of(free)} is clearly the truth. Choose it with --label, or "
        "give its file with --truth."
    )


def _is_plausible(reading: Reading, *, is_alone: bool) -> bool:
    """Most labels must have a column. A few bad ones deserve a message of their own."""
    candidate, found = reading
    if isinstance(found.classes, OneAgainstOther):  # any column of two values would fit
        return not candidate.is_guess or (is_alone and len(candidate.labels) <= 2)
    matches = [bool(found.classes.matches(label)) for label in candidate.labels]
    return 2 * sum(matches) > len(matches)


def _likeliest(readings: list[Reading], is_apart: bool) -> list[Reading]:
    """Without columns that are the predicted class under another name, or that say the same."""
    if not is_apart:
        is_sure = [_words.is_surely_truth(candidate.columns[0].header) for candidate, _ in readings]
        readings = [
            reading
            for reading, sure in zip(readings, is_sure, strict=True)
            if not ((reading[0].is_guess or (any(is_sure) and not sure)) and _is_top_class(reading))
        ]
    distinct: dict[object, Reading] = {}
    for reading in readings:
        codes = _codes(reading)
        distinct.setdefault(id(reading) if codes is None else codes.tobytes(), reading)
    return list(distinct.values())


def _codes(reading: Reading) -> np.ndarray | None:
    """The class of each sampled row, if the truth is a column of labels."""
    candidate, found = reading
    if candidate.classes is not None:
        return None
    texts = candidate.columns[0].texts.to_list()
    codes = {text: (found.classes.matches(text) or [0])[0] for text in set(texts)}
    return np.array([codes[text] for text in texts])


def _is_top_class(reading: Reading) -> bool:
    if (codes := _codes(reading)) is None:
        return False
    found = reading[1]
    try:
        scores = found.read(found.table.head)
    except Refusal:
        return False
    scores = scores[:: stride_of(found.table)]
    return bool((scores[np.arange(len(codes)), codes] == scores.max(axis=1)).all())
