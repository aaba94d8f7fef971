"""Measures each row of a batch against its outcome."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting import intervals


@dataclass
class Measured:
    """A batch's loss, margin, likeliest class, hit and Brier score, row by row.

    `scores` are logits, or probabilities whose rows sum to `sums`.
    """

    outcomes: Array
    scores: Array
    sums: Array | None
    clip: float | None

    def __post_init__(self) -> None:
        with np.errstate(all="ignore"):
            if self.outcomes.ndim == 1:
                self._measure_labels()
            else:
                self._measure_shares()
        if self.scores.shape[1] == 2:  # by custom, the error of one probability and not of both
            self.brier /= 2

    def log_probabilities(self, rows: Array | slice) -> Array:
        """The normalised and clipped log-probabilities of some rows."""
        with np.errstate(divide="ignore"):
            logits = self.scores[rows] if self.sums is None else np.log(self.scores[rows])
        return self._clipped(nl.log_softmax(np.ascontiguousarray(logits)))

    def worst_labels(self, rows: Array) -> tuple[Array, Array, Array]:
        """In some rows, the true class that loses most, its probability, and the likeliest."""
        labels = self.outcomes[rows] if self.outcomes.ndim == 1 else self.terms[rows].argmax(axis=1)
        given = np.exp(self.log_probabilities(rows)[np.arange(len(rows)), labels])
        return labels, given, self.top[rows]

    def _clipped(self, logs: Array) -> Array:
        return logs if not self.clip else np.clip(logs, math.log(self.clip), math.log1p(-self.clip))

    def _measure_labels(self) -> None:
        q = nl.Logits(self.scores) if self.sums is None else nl.Counts(self.scores)
        summary = nl.summarize(nl.Labels(self.outcomes), q)
        self.loss: Array = 0 - self._clipped(summary.log_prob)
        self.margin: Array = intervals.margins(-summary.log_prob, summary.entropy)
        if self.clip:
            self.margin = np.minimum(self.margin, math.log1p(-self.clip) - math.log(self.clip))
        self.top: Array = summary.top_class
        #: The truth's share on the likeliest class.
        self.hit: Array = self.top == self.outcomes
        shares = nl.softmax(self.scores) if self.sums is None else self.scores
        squares = np.einsum("ij,ij->i", shares, shares) / (1 if self.sums is None else self.sums**2)
        self.brier: Array = np.maximum(squares - 2 * np.exp(summary.log_prob) + 1, 0)

    def _measure_shares(self) -> None:
        logs = self.log_probabilities(slice(None))
        #: For soft outcomes, each class's part of the loss.
        self.terms: Array = np.where(self.outcomes > 0, self.outcomes * -logs, 0)
        self.loss, self.top = self.terms.sum(axis=1), self.scores.argmax(axis=1)
        self.hit = self.outcomes[np.arange(len(self.top)), self.top]
        # A soft outcome has paid for its share of mistakes already.
        is_hard = self.outcomes.max(axis=1) == 1
        labels = self.outcomes.argmax(axis=1)
        self.margin = np.where(is_hard, replace(self, outcomes=labels).margin, 0)
        shares = (
            nl.softmax(self.scores) if self.sums is None else self.scores / self.sums[:, np.newaxis]
        )
        self.brier = ((shares - self.outcomes) ** 2).sum(axis=1)
