"""What is kept of the batches in bounded memory: sums, the worst rows, and a sample."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.scoring import _outcomes
from natloss.scoring._measuring import Measured
from natloss.scoring._multilabel import MeasuredLabels

WORST_ROWS, NAMED_IMPOSSIBLE = 10, 20
# The size of the sample.
MOST_ROWS, MOST_CELLS, _FEWEST_ROWS = 100_000, 2**22, 200
RowName = str | int


class BadRow(NamedTuple):
    """One of the rows with the highest loss. Its classes are numbers.

    Of several labels, it has the one that loses most. Class k + classes then stands for "not k".
    """

    id: RowName
    label: int
    probability: float
    predicted: int
    loss: float


class Tally:
    """Running sums by class, and the worst and the impossible rows so far."""

    def __init__(self, classes: int) -> None:
        #: By true class: its rows, and its weight, loss and hits, weighted.
        self.rows, self.weight, self.loss, self.hits = np.zeros((4, classes))
        self.total, self.impossible_count = 0.0, 0
        self.worst: list[BadRow] = []
        self.impossible: list[RowName] = []

    @np.errstate(all="ignore")
    def add(
        self,
        new: Measured | MeasuredLabels,
        weight: Array | None,
        name_of: Callable[[int], RowName],
    ) -> None:
        """Count a batch's rows. `name_of` gives the id of one that the report may name."""
        outcomes, classes = new.outcomes, len(self.rows)
        loss = new.loss if weight is None else np.where(weight > 0, new.loss, 0)
        self.rows += _outcomes.class_totals(outcomes, classes)
        self.weight += _outcomes.class_totals(outcomes, classes, weight)
        self.total += len(loss) if weight is None else float(weight.sum())
        factor = 1.0 if weight is None else weight
        if isinstance(new, Measured):
            self.hits += np.bincount(new.top, new.hit * factor, classes)
        else:
            self.hits += (new.hits.T * factor).sum(axis=1)
        if outcomes.ndim == 1:
            self.loss += np.bincount(outcomes, loss * factor, classes)
        else:
            self.loss += np.where(np.greater(factor, 0), new.terms.T * factor, 0).sum(axis=1)

        impossible = np.flatnonzero(loss == np.inf)
        self.impossible_count += len(impossible)
        self.impossible += map(name_of, map(int, impossible[:NAMED_IMPOSSIBLE]))
        del self.impossible[NAMED_IMPOSSIBLE:]

        rows = np.flatnonzero(loss > (self.worst[-1].loss if len(self.worst) == WORST_ROWS else 0))
        rows = rows[np.argsort(-loss[rows], kind="stable")[:WORST_ROWS]]
        if len(rows):
            parts = (part.tolist() for part in (*new.worst_labels(rows), loss[rows]))
            self.worst += map(BadRow, map(name_of, rows.tolist()), *parts)
            self.worst = sorted(self.worst, key=lambda row: -row.loss)[:WORST_ROWS]


class Sample(NamedTuple):
    """A seeded sample of the rows, on which the calibration is estimated and drawn."""

    #: A random number for each row. The rows with the lowest are the sample.
    keys: Array
    #: Each sampled row's index among all rows.
    positions: Array
    log_probabilities: Array
    outcomes: Array

    def of_rows(self, rows: Array) -> Sample:
        return Sample(*(part[rows] for part in self))


class Sampler:
    """Keeps the rows with the lowest random keys so far, in bounded memory."""

    def __init__(self, classes: int) -> None:
        self._size = min(max(MOST_CELLS // classes, _FEWEST_ROWS), MOST_ROWS)
        self._rng, self._threshold, self._seen = np.random.default_rng(0), 1.0, 0
        self._parts: list[Sample] = []

    def add(self, measured: Measured | MeasuredLabels, weight: Array | None) -> None:
        keys = self._rng.random(len(measured.loss))
        is_taken = keys < self._threshold
        rows = np.flatnonzero(is_taken if weight is None else is_taken & (weight > 0))
        logs = measured.log_probabilities(rows)
        self._parts.append(Sample(keys[rows], self._seen + rows, logs, measured.outcomes[rows]))
        self._seen += len(keys)
        if sum(len(part.keys) for part in self._parts) > 2 * self._size:
            self._parts = [self.sample()]
            self._threshold = self._parts[0].keys.max()

    def sample(self) -> Sample:
        """The sample of the rows so far, which is all of them if they are few."""
        whole = Sample(*map(_outcomes.concatenate, zip(*self._parts, strict=True)))
        if len(whole.keys) <= self._size:
            return whole
        return whole.of_rows(np.sort(np.argpartition(whole.keys, self._size)[: self._size]))
