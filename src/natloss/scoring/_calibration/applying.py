"""Finds the predictions in a table that may have no truth, and calibrates them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting.display import listed, quoted
from natloss.scoring import _words
from natloss.scoring._classes import Classes
from natloss.scoring._columns import Column, names_of
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._layout import Layout, forecasts
from natloss.scoring._layout.search import Options, Search
from natloss.scoring._maps import Map
from natloss.scoring._reading.table import Table

# So that neither a probability nor 1 less it rounds to 0.
_LEAST = 1e-15
# So many rows may all be sorted by chance.
_FEW_ROWS = 20


class Calibrated(NamedTuple):
    """New values for a table's columns of predictions."""

    table: Table
    #: A number for each row, or for a column of lists, a row of them.
    values: dict[Column, Array]
    #: Each row's line, or index.
    places: Array


def columns_to_remember(layout: Layout) -> dict[str, Any]:
    """What a calibrator keeps of a layout, to find the predictions in the next table."""
    found, options = layout.forecasts, layout.spare.options
    others = [*layout.truth.columns, layout.weight, *layout.clusters]
    # Several columns are found anew, so that one more class does not go unseen.
    sole = [column.name for column in found.columns if len(found.columns) == 1 and column.header]
    return {
        "pred": sole or list(options.pred),
        "others": [c.header for c in others if c and c.header and c.table is found.table],
        "positive": found.classes.positive,
        "logits": found.are_logits,
    }


def find(table: Table, classes: list[str], columns: dict[str, Any], options: Options) -> Forecasts:
    """The predictions that the options name, or else those like the remembered `columns`."""
    search = Search.of(table, options)
    if not options.pred:
        others = [column for column in search.free if column.header in columns["others"]]
        # Lists of text name the numbers' classes, even if they are called as the truth was.
        search = search.without(c for c in others if c.lists is None or c.holds_number_lists)
        if all(map(search.named, columns["pred"])):
            options = replace(options, pred=tuple(columns["pred"]))
    if options.positive is None and len(classes) == 2:
        is_numbered = Classes.numbered(2).order_of(classes) is not None
        usual = columns["positive"] or ("1" if is_numbered else None)
        if list(options.pred) == columns["pred"] != []:
            options = replace(options, positive=usual)
        else:
            options = replace(options, usual_positive=usual)
    found = forecasts.find(replace(search, options=options, labels=classes))
    # Any column of fractions would pass for one probability, and be written over.
    column, is_guess = found.columns[0], not options.pred and found.classes.positive is not None
    if is_guess and columns["pred"] and column.header and not _is_about_a_class(column, classes):
        raise table.refuse(
            f"the calibrator was fitted to {listed(columns['pred'])}, which is not here. If "
            f"{quoted(column.header)} holds the same model's predictions, choose it with --pred."
        )
    return found


def _is_about_a_class(column: Column, classes: list[str]) -> bool:
    subject = _words.plainest_subject(column.header)
    return bool(subject or Classes(classes).matches(column.header))


def log_probabilities(scores: Array, are_logits: bool) -> Array:
    """Normalised logs of probabilities or logits. Those of many classes are float32."""
    dtype = np.float32 if scores.shape[1] > 100 else np.float64
    with np.errstate(divide="ignore", over="ignore"):
        logits = np.ascontiguousarray(scores if are_logits else np.log(scores, dtype=float), dtype)
    logs: Array = nl.log_softmax(logits)
    return logs


def calibrated(found: Forecasts, classes: list[str], change: Map) -> Calibrated:
    """Read the predictions, and apply a map that is for these classes."""
    table, order, parts, places = found.table, _order(found, classes), [], []
    is_falling = found.is_assumed and len(classes) > 2 and change.biases is not None
    for batch in table.batches(found.positions_of_numbers):
        scores = found.read(batch).astype(float, copy=False)
        is_falling = is_falling and bool((scores[:, 1:] <= scores[:, :-1]).all())
        if not found.are_logits:
            found.sum_check.sums(batch, scores)
            with np.errstate(divide="ignore"):
                scores = np.log(scores)
        shares = nl.softmax(change.logits(nl.log_softmax(scores[:, np.argsort(order)])))
        parts.append(found.as_stored(batch, shares[:, order].clip(_LEAST, 1 - _LEAST)))
        places.append(batch.places)
    found.finish()
    values = np.concatenate(parts)
    if is_falling and len(values) > _FEW_ROWS and (values != values[0]).any():
        raise found.columns[0].refuse(
            "every row is sorted, so the numbers may be ranked and not in class order. Give each "
            "class its own column, named after it, or add a list of the classes to each row."
        )
    by_column = zip(found.columns, [values] if found.is_list else values.T, strict=True)
    return Calibrated(table, dict(by_column), np.concatenate(places))


def _order(found: Forecasts, classes: list[str]) -> list[int]:
    """The index in `classes` of each class of the predictions. Refuses if they are others."""
    known, own = Classes(classes), found.classes
    order, shown = known.order_of(own.names), listed(own.names)
    if own.positive is not None:
        subject = _words.plainest_subject(found.columns[0].header)
        is_in_words = _words.value_of(own.positive) is None
        positive = subject if subject and is_in_words and found.is_assumed else own.positive
        matches, shown = known.matches(positive), f"{quoted(positive)} and one other"
        order = [1 - matches[0], matches[0]] if matches and len(classes) == 2 else None
    elif order is None and own.are_numbered and len(own) == len(classes):
        order = list(range(len(classes)))
    if order is None:
        raise found.table.refuse(
            f"the predictions in {names_of(found.columns)} are for the classes {shown}, but the "
            f"calibrator is for {listed(classes)}. Fit one for these, or choose with --pred."
        )
    return order
