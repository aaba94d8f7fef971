"""Reads the truth as outcomes: the predictions' class numbers, or rows of shares if it is soft."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import quoted
from natloss.scoring import _words
from natloss.scoring._classes import Classes, NoMatchError
from natloss.scoring._columns import Column, SumCheck, read_matrix
from natloss.scoring._forecasts import Forecasts
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table

_NOT_ONE = (
    "Each row has one true class, or shares that sum to 1. To choose another truth, pass --label. "
    "To score several true classes a row, pass --multilabel."
)


@dataclass(eq=False)
class Truth:
    """The columns that say what happened in each row: labels, or one-hot or soft shares."""

    columns: list[Column]
    #: The class of each column or list item, for one-hot and soft rows. None for labels.
    share_classes: list[str] | None = None
    #: Whether only its values speak for it.
    is_guess: bool = False
    #: Other columns that could be the truth. None if the user, or the name, leaves no doubt.
    alternatives: list[Column] | None = None

    def __post_init__(self) -> None:
        self.table, self.sum_check = self.columns[0].table, SumCheck(self.columns, _NOT_ONE)

    @property
    def labels(self) -> list[str]:
        """The classes that the table's head shows."""
        return self.share_classes or self.columns[0].labels

    @property
    def has_sure_name(self) -> bool:
        return _words.is_surely_truth(self.columns[0].header)

    def read(self, batch: RowBatch, classes: Classes) -> Array:
        """A batch's outcomes, in terms of the predictions' classes."""
        if self.share_classes is None:
            return _read_labels(batch, self.columns[0], classes)
        shares = read_matrix(batch, self.columns).astype(float, copy=False)
        if shares.min() < 0:
            row, position = np.argwhere(shares < 0)[0]
            problem = f"the share {shares[row, position]:.6g} is negative. Make it from 0 to 1."
            raise self.columns[position % len(self.columns)].refuse(problem, batch.places[row])
        shares = shares / self.sum_check.sums(batch, shares)[:, np.newaxis]
        return _renumbered(self.table, as_labels_if_one_hot(shares), self.share_classes, classes)

    def renumbered(self, outcomes: Array, own: Classes, other: Forecasts) -> Array:
        """Outcomes in terms of another model's classes."""
        return _renumbered(other.table, outcomes, own.names, other.classes)

    def require_equal(self, batch: RowBatch, classes: Classes, known: Array, source: str) -> None:
        """Refuse a row whose outcome is not the one that is `known` from `source`."""
        own = self.read(batch, classes)
        if own.ndim == known.ndim == 1:
            differs = own != known
        else:
            gaps = as_shares(own, len(classes)) - as_shares(known, len(classes))
            differs = np.abs(gaps).max(axis=1) > SUM_TOLERANCE
        problem = (
            f"the truth is not that of the same row in {source}. "
            "Compare predictions for the same examples, in the same order or joined with --id. "
            "If this column holds predicted labels, rename it to 'predicted'."
        )
        self.columns[0].refuse_any(batch, differs, problem)


def _read_labels(batch: RowBatch, column: Column, classes: Classes) -> Array:
    """The outcomes in a column of labels. For classes 0 and 1, a label may be any share."""
    labels = column.read_texts(batch, "label")
    if (one := classes.column_of_one) is not None:
        share = cells.as_numbers(labels, column.table.has_decimal_comma)
        if (is_share := (share >= 0) & (share <= 1)).all():
            if not share.all():
                classes.column_of("0")  # so that a later -1 is not taken for the same class
            second = share if one else 1 - share
            if ((share == 0) | (share == 1)).all():
                return second.astype(np.int64)
            return np.column_stack([1 - share if one else share, second])
        if ((share > 0) & (share < 1)).any():
            row = int(is_share.argmin())
            problem = f"{quoted(labels[row])} is not from 0 to 1, as the other outcomes are."
            raise column.refuse(f"{problem} Correct it.", batch.places[row])
    try:
        return classes.encode(labels)
    except NoMatchError as error:
        raise column.refuse(str(error), batch.places[error.row]) from None


def as_labels_if_one_hot(shares: Array) -> Array:
    """The rows' class numbers if every row is one-hot, or else their shares."""
    return shares.argmax(axis=1) if np.count_nonzero(shares) == len(shares) else shares


def as_shares(outcomes: Array, classes: int) -> Array:
    """Outcomes as a matrix with a column for each class."""
    return outcomes if outcomes.ndim == 2 else (outcomes[:, np.newaxis] == np.arange(classes)) * 1.0


def class_totals(outcomes: Array, classes: int, weight: Array | None = None) -> Array:
    """The rows of each class, or their weight. A soft row counts towards each by its share."""
    if outcomes.ndim == 1:
        return np.bincount(outcomes, weight, classes)
    totals: Array = (outcomes if weight is None else outcomes * weight[:, np.newaxis]).sum(axis=0)
    return totals


def concatenate(parts: Sequence[Array]) -> Array:
    """Concatenate the batches of an array. Outcomes all become shares if any batch is soft."""
    width = next((part.shape[1] for part in parts if part.ndim == 2), 0)
    return np.concatenate([as_shares(part, width) if width else part for part in parts])


def _renumbered(table: Table, outcomes: Array, names: Sequence[str], classes: Classes) -> Array:
    """Renumber outcomes from the classes `names` to `classes`, which may lack unused ones."""
    if names == classes.names:
        return outcomes
    present = np.flatnonzero(class_totals(outcomes, len(names)))
    columns = np.zeros(len(names), np.int64)
    try:
        columns[present] = [classes.column_of(names[column]) for column in present.tolist()]
    except NoMatchError as error:
        raise table.refuse(str(error)) from None
    if outcomes.ndim == 1:
        return columns[outcomes]
    shares = np.zeros((len(outcomes), len(classes)))
    np.add.at(shares.T, columns[present], outcomes.T[present])
    return shares
