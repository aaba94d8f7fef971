"""Reads and measures predictions in which each class is a yes-or-no forecast of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import listed
from natloss._reporting.intervals import Losses
from natloss.scoring._classes import Classes, NoMatchError
from natloss.scoring._columns import Column, read_matrix
from natloss.scoring._forecasts import Forecasts, PairedForecasts
from natloss.scoring._measuring import Measured
from natloss.scoring._outcomes import Truth
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table


class MultilabelForecasts(Forecasts):
    """A probability, or its log-odds, for each class. A row may have any sum."""

    are_exclusive = False


class PairedMultilabelForecasts(PairedForecasts):
    """The same, in rows that say which class each number is for."""

    are_exclusive = False


@dataclass(eq=False)
class MultilabelTruth(Truth):
    """A share from 0 to 1 for each class, or one column that lists the classes of each row."""

    def read(self, batch: RowBatch, classes: Classes) -> Array:
        if self.share_classes is None:
            return _read_lists(batch, self.columns[0], classes)
        shares = read_matrix(batch, self.columns).astype(float, copy=False)
        if (is_bad := (shares < 0) | (shares > 1)).any():
            row, position = np.argwhere(is_bad)[0]
            problem = f"{shares[row, position]:.6g} is not from 0 to 1. Write 1 for yes, 0 for no."
            raise self.columns[position % len(self.columns)].refuse(problem, batch.places[row])
        return _reordered(self.table, shares, self.share_classes, classes)

    def renumbered(self, outcomes: Array, own: Classes, other: Forecasts) -> Array:
        return _reordered(other.table, outcomes, own.names, other.classes)


def as_label_lists(series: pl.Series, names: Sequence[str] = ()) -> pl.Series:
    """Each cell's labels: a list, or text such as "a|b" or "a b". An empty cell has none."""
    if (lists := cells.as_lists(series)) is not None:
        return lists
    texts = cells.as_texts(series).str.strip_chars("[]")
    has_spaces = any(" " in name for name in names)
    return texts.str.extract_all(r"[^|;,\s]([^|;,]*[^|;,\s])?" if has_spaces else r"[^|;,\s]+")


def _read_lists(batch: RowBatch, column: Column, classes: Classes) -> Array:
    lists = as_label_lists(batch.frame.to_series(column.position), classes.names)
    rows = np.repeat(np.arange(len(lists)), lists.list.len().fill_null(0).to_numpy())
    shares = np.zeros((len(lists), len(classes)))
    try:
        shares[rows, classes.encode(cells.as_texts(cells.items_of(lists)).fill_null(""))] = 1
    except NoMatchError as error:
        raise column.refuse(str(error), batch.places[rows[error.row]]) from None
    return shares


def _reordered(table: Table, shares: Array, names: Sequence[str], classes: Classes) -> Array:
    """Put the columns of `shares`, which are for `names`, in the order of the same `classes`."""
    if (order := classes.order_of(names)) is None:
        raise table.refuse(
            f"the predictions are for {listed(classes.names)}, but the truth is for "
            f"{listed(names)}. Choose the same classes with --pred and --label."
        )
    return shares[:, np.argsort(order)]


def mean_of_labels(loss: Array, margin: Array) -> Losses:
    """Each row's loss and margin, given a column of each for every class."""
    # A mistake would come in the least sure class, and cost the row one class's share.
    return Losses(loss.mean(axis=1), margin.min(axis=1) / loss.shape[1])


class MeasuredLabels:
    """Like `Measured`, with each row's figures the means over its yes-or-no forecasts."""

    def __init__(self, outcomes: Array, scores: Array, are_logits: bool, clip: float | None):
        self.outcomes, self._rows, flat = outcomes, len(scores), scores.ravel()
        both = np.minimum(np.c_[-flat, flat], 0) if are_logits else np.c_[1 - flat, flat]
        truth = outcomes.ravel()
        is_hard = (truth == truth.round()).all()
        truth = truth.astype(np.int64) if is_hard else np.c_[1 - truth, truth]
        self._cells = Measured(truth, both, None if are_logits else np.ones(len(flat)), clip)
        #: Each class's loss and hit, in each row.
        self.terms, self.hits = self._by_row(self._cells.loss), self._by_row(self._cells.hit)
        self.loss, self.margin = mean_of_labels(self.terms, self._by_row(self._cells.margin))
        self.hit, self.brier = self.hits.mean(axis=1), self._by_row(self._cells.brier).mean(axis=1)

    def log_probabilities(self, rows: Array) -> Array:
        """The log-probabilities of no and yes in some rows, with shape (rows, classes, 2)."""
        classes = self.terms.shape[1]
        chosen = (rows[:, np.newaxis] * classes + np.arange(classes)).ravel()
        return self._cells.log_probabilities(chosen).reshape(len(rows), classes, 2)

    def worst_labels(self, rows: Array) -> tuple[Array, Array, Array]:
        """In some rows, the answer that loses most, its probability, and the likelier answer."""
        classes, worst = self.terms.shape[1], self.terms[rows].argmax(axis=1)
        is_yes, given, says_yes = self._cells.worst_labels(rows * classes + worst)
        return worst + classes * (1 - is_yes), given, worst + classes * (1 - says_yes)

    def _by_row(self, values: Array) -> Array:
        return values.reshape(self._rows, -1)
