"""Reads the truth as the predictions' class numbers, or as rows of shares if it is soft."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import quoted
from natloss.scoring._classes import Classes, NoMatchError
from natloss.scoring._reading import cells
from natloss.scoring._reading.table import RowBatch, Table
from natloss.scoring._sums import SumCheck

_NOT_ONE = (
    "Each row has one true class, or shares that sum to 1. To choose another truth, pass --label."
)


class Alternative(NamedTuple):
    """Another column that could be the truth, as the first batch shows it."""

    name: str
    #: Whether it is constant, or only spells the truth in another way.
    adds_nothing: bool
    #: Whether its name or its values suggest labels.
    is_likely: bool


class Truth:
    """The columns that say what happened in each row: labels, or one-hot or soft shares."""

    def __init__(self, table: Table, columns: list[int], classes: list[str] | None) -> None:
        """`classes` names those of one-hot or soft rows, and is None for a column of labels."""
        self.table, self.columns, self.share_classes = table, columns, classes
        #: None if the user, or a name such as "y_true", leaves no doubt that this is the truth.
        self.alternatives: list[Alternative] | None = None
        self.sum_check = SumCheck(table, columns, _NOT_ONE)

    @property
    def number_columns(self) -> list[int]:
        return self.columns if len(self.columns) > 1 else []

    def read(self, batch: RowBatch, classes: Classes) -> Array:
        if self.share_classes is None:
            return self._labels(batch, classes)
        shares = cells.matrix(self.table, batch, self.columns, len(self.share_classes))
        if shares.min() < 0:
            row, position = np.argwhere(shares < 0)[0]
            problem = f"the share {shares[row, position]:.6g} is negative. Make it from 0 to 1."
            column = self.columns[position % len(self.columns)]
            raise self.table.refuse(problem, batch.places[row], column)
        shares = shares / self.sum_check.sums(batch, shares)[:, np.newaxis]
        return renumbered(self.table, _as_labels_if_one_hot(shares), self.share_classes, classes)

    def require_equal(
        self, batch: RowBatch, classes: Classes, outcomes: Array, source: str
    ) -> None:
        own = self.read(batch, classes)
        if own.ndim == outcomes.ndim == 1:
            differs = own != outcomes
        else:
            gaps = as_shares(own, len(classes)) - as_shares(outcomes, len(classes))
            differs = np.abs(gaps).max(axis=1) > SUM_TOLERANCE
        if differs.any():
            problem = (
                f"the truth is not that of the same row in {source}. "
                "Compare predictions for the same examples, in the same order or joined with --id. "
                "If this column holds predicted labels, rename it to 'predicted'."
            )
            raise self.table.refuse(problem, batch.places[differs.argmax()], self.columns[0])

    def _labels(self, batch: RowBatch, classes: Classes) -> Array:
        column = self.columns[0]
        labels = cells.texts(self.table, batch, column, "label")
        if (one := classes.column_of_one) is not None:
            share = cells.as_numbers(labels, self.table.has_decimal_comma)
            if (is_share := (share >= 0) & (share <= 1)).all():
                if not share.all():
                    classes.column_of("0")  # so that a later -1 is not taken for the same class
                return _as_labels_if_one_hot(
                    np.column_stack([1 - share, share] if one else [share, 1 - share])
                )
            if ((share > 0) & (share < 1)).any():
                row = int(is_share.argmin())
                problem = f"{quoted(labels[row])} is not from 0 to 1, as the other outcomes are."
                raise self.table.refuse(f"{problem} Correct it.", batch.places[row], column)
        try:
            return classes.encode(labels)
        except NoMatchError as error:
            raise self.table.refuse(str(error), batch.places[error.row], column) from None


def _as_labels_if_one_hot(shares: Array) -> Array:
    """The rows' class numbers if every row is one-hot, or else their shares."""
    return shares.argmax(axis=1) if np.count_nonzero(shares) == len(shares) else shares


def as_shares(outcomes: Array, classes: int) -> Array:
    return outcomes if outcomes.ndim == 2 else (outcomes[:, np.newaxis] == np.arange(classes)) * 1.0


def concatenate(parts: Sequence[Array], classes: int) -> Array:
    """Concatenate batches of outcomes, as shares if any batch is soft."""
    is_soft = any(part.ndim == 2 for part in parts)
    return np.concatenate([as_shares(part, classes) if is_soft else part for part in parts])


def renumbered(table: Table, outcomes: Array, names: Sequence[str], classes: Classes) -> Array:
    """Renumber outcomes from the classes `names` to `classes`, which may lack unused ones."""
    totals = outcomes.sum(axis=0) if outcomes.ndim == 2 else np.bincount(outcomes, None, len(names))
    present, columns = np.flatnonzero(totals), np.zeros(len(names), np.int64)
    try:
        columns[present] = [classes.column_of(names[column]) for column in present.tolist()]
    except NoMatchError as error:
        raise table.refuse(str(error)) from None
    if outcomes.ndim == 1:
        return columns[outcomes]
    shares = np.zeros((len(outcomes), len(classes)))
    np.add.at(shares.T, columns[present], outcomes.T[present])
    return shares
