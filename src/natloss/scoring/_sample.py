"""A seeded sample of the rows, taken as they go by. It is all of them if they are few."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss.scoring import _outcomes
from natloss.scoring._measuring import Measured

MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS = 100_000, 2**22, 200


class Sample(NamedTuple):
    """The sampled rows, on which the calibration is estimated and drawn."""

    #: A random number for each row. The rows with the lowest are the sample.
    keys: Array
    #: Each sampled row's index among all rows.
    positions: Array
    log_probabilities: Array
    outcomes: Array


class Sampler:
    """Keeps the rows with the lowest random keys so far, in bounded memory."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._size = min(max(_MOST_CELLS // classes, _FEWEST_ROWS), MOST_ROWS)
        self._rng, self._threshold, self._seen = np.random.default_rng(0), 1.0, 0
        self._parts: list[Sample] = []

    def add(self, measured: Measured, weight: Array | None) -> None:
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
        *plain, outcomes = zip(*self._parts, strict=True)
        parts = [*map(np.concatenate, plain), _outcomes.concatenate(outcomes, self._classes)]
        if len(parts[0]) <= self._size:
            return Sample(*parts)
        kept = np.sort(np.argpartition(parts[0], self._size)[: self._size])
        return Sample(*(part[kept] for part in parts))
