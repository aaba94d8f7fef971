"""Sums over all rows, and the few rows that a report names."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.scoring._measuring import Measured

WORST_ROWS, NAMED_IMPOSSIBLE = 10, 20
RowName = str | int


class BadRow(NamedTuple):
    loss: float
    id: RowName
    label: int
    predicted: int
    probability: float


class Tally:
    """Running sums by class, and the worst and the impossible rows so far."""

    def __init__(self, classes: int) -> None:
        #: By true class: its rows, and its weight, loss and hits, weighted.
        self.rows, self.weight, self.loss, self.hits = np.zeros((4, classes))
        self.brier = 0.0
        self.worst: list[BadRow] = []
        self.impossible: list[RowName] = []
        self.impossible_count = 0

    def add(self, batch: Measured, weight: Array | None, name_of: Callable[[int], RowName]) -> None:
        loss = batch.loss if weight is None else np.where(weight > 0, batch.loss, 0)
        with np.errstate(all="ignore"):
            self._add_by_class(batch, loss, weight)
        self.brier += float(batch.brier.sum() if weight is None else (batch.brier * weight).sum())
        impossible = np.flatnonzero(loss == np.inf)
        self.impossible_count += len(impossible)
        self.impossible += map(
            name_of, impossible[: NAMED_IMPOSSIBLE - len(self.impossible)].tolist()
        )

        rows = np.flatnonzero(loss > (self.worst[-1].loss if len(self.worst) == WORST_ROWS else 0))
        rows = rows[np.argsort(-loss[rows], kind="stable")[:WORST_ROWS]]
        if len(rows):
            outcomes = batch.outcomes[rows]
            labels = outcomes if outcomes.ndim == 1 else batch.terms[rows].argmax(axis=1)
            given = np.exp(batch.log_probabilities(rows)[np.arange(len(rows)), labels])
            parts = loss[rows].tolist(), map(name_of, rows.tolist()), labels.tolist()
            self.worst += map(BadRow, *parts, batch.top[rows].tolist(), given.tolist())
            self.worst = sorted(self.worst, key=lambda row: -row.loss)[:WORST_ROWS]

    def _add_by_class(self, batch: Measured, loss: Array, weight: Array | None) -> None:
        outcomes, classes = batch.outcomes, len(self.rows)
        hits = batch.hit if weight is None else batch.hit * weight
        self.hits += np.bincount(batch.top, hits, classes)
        if outcomes.ndim == 1:
            counts = np.bincount(outcomes, None, classes)
            self.rows += counts
            self.weight += counts if weight is None else np.bincount(outcomes, weight, classes)
            self.loss += np.bincount(outcomes, loss if weight is None else loss * weight, classes)
            return
        factor = np.ones((len(loss), 1)) if weight is None else weight[:, np.newaxis]
        self.rows += outcomes.sum(axis=0)
        self.weight += (outcomes * factor).sum(axis=0)
        self.loss += np.where(factor > 0, batch.terms * factor, 0).sum(axis=0)
