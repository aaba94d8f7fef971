"""Every way to write a distribution, brought to one form: masses measured against the largest.

With s the mass of the other classes, log q = log(mass) - log1p(s). Both parts are at most 0, so
nothing cancels, and leaving the top class out of s keeps a tiny loss from rounding to 0.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor, where

from natloss._kernels.measures import Side
from natloss._kernels.portable.batch import Batch
from natloss._kernels.portable.elementary import Mass, row_sum, weighted
from natloss._kernels.protocol import LABELS, SUM_TOLERANCE


class Rows(ABC):
    """A batch's rows of one distribution, with each mass measured against its row's largest."""

    def __init__(self, scores: Tensor) -> None:
        self.scores = scores
        self.top, self.top_class = scores.max(1, keepdim=True)
        self.masses = self._masses()
        self.rest = row_sum(self.masses.scatter(1, self.top_class, 0))
        self.total = 1 + self.rest
        self.top_surprisal = self.rest.log1p()

    @abstractmethod
    def _masses(self) -> Tensor: ...

    @abstractmethod
    def half_log_of(self, scores: Tensor) -> Tensor:
        """Half of log(mass), which stays finite for any two finite logits."""

    @property
    @abstractmethod
    def mass(self) -> Mass: ...

    @property
    @abstractmethod
    def logsumexp(self) -> Tensor: ...

    @abstractmethod
    def gradient(self, half_slope: Tensor, scale: Tensor, weight: Tensor | None = None) -> Tensor:
        """A measure's gradient by the scores, times `scale`.

        Its derivative by each probability is u = 2 · weight · half_slope, up to a constant. That
        gives probability · (u - mean) by logits, and (u - mean) / sum by masses.
        """

    @abstractmethod
    def by_scores(self, centred_slopes: Tensor, scale: Tensor) -> Tensor:
        """The gradient by the scores, from slopes by the probabilities that have a mean of 0."""

    @cached_property
    def half_log(self) -> Tensor:
        return self.half_log_of(self.scores)

    def log_prob(self, label: Tensor) -> Tensor:
        return 2 * self.half_log_of(self.scores.gather(1, label)) - self.top_surprisal

    def missed(self, label: Tensor) -> Tensor:
        """The mass of all classes but the label's, which stays accurate where the label is top."""
        return where(label == self.top_class, self.rest, self.total - self.masses.gather(1, label))

    def mean(self, values: Tensor, weight: Tensor | None = None) -> Tensor:
        """Each row's mean of the values. It divides each term first, to keep the sum in range."""
        return row_sum(weighted(self.mass.times(values) / self.total, weight))


class LogitRows(Rows):
    """Rows of logits."""

    def _masses(self) -> Tensor:
        return (self.scores - self.top).exp_()

    def half_log_of(self, scores: Tensor) -> Tensor:
        return scores * 0.5 - self.top * 0.5

    @cached_property
    def mass(self) -> Mass:
        return Mass(self.masses, self.scores > -math.inf, self.half_log.exp())

    @property
    def logsumexp(self) -> Tensor:
        return self.top + self.top_surprisal

    def gradient(self, half_slope: Tensor, scale: Tensor, weight: Tensor | None = None) -> Tensor:
        mean = self.mean(half_slope, weight)
        # The mass comes first, as a weight could take the logarithm of a finite mask out of range.
        terms = weighted(self.mass.times(half_slope), weight) - self.mass.times(mean)
        return terms * (2 * scale / self.total)

    def by_scores(self, centred_slopes: Tensor, scale: Tensor) -> Tensor:
        return self.mass.times(centred_slopes) * (scale / self.total)


class MassRows(Rows):
    """Rows of probabilities or counts."""

    def _masses(self) -> Tensor:
        return self.scores / self.top

    def half_log_of(self, scores: Tensor) -> Tensor:
        mass = scores / self.top
        is_normal = mass >= torch.finfo(mass.dtype).smallest_normal
        return where(is_normal, mass.log(), scores.log() - self.top.log()) * 0.5

    @cached_property
    def mass(self) -> Mass:
        return Mass(self.masses, self.scores > 0, self.scores.sqrt() / self.top.sqrt())

    @property
    def logsumexp(self) -> Tensor:
        return self.top.log() + self.top_surprisal

    def gradient(self, half_slope: Tensor, scale: Tensor, weight: Tensor | None = None) -> Tensor:
        centred = weighted(half_slope, weight) - self.mean(half_slope, weight)
        return self.by_scores(centred, 2 * scale)

    def by_scores(self, centred_slopes: Tensor, scale: Tensor) -> Tensor:
        slopes = where(self.mass.possible | centred_slopes.isfinite(), centred_slopes, 0)
        return slopes * (scale / self.total) / self.top


def rows_of(batch: Batch, side: Side) -> Rows:
    """Read a side as a distribution, and flag the rows that are undefined or bad."""
    kind, smoothing, classes = batch.spec.kind(side), batch.options.smoothing, batch.classes
    if kind in LABELS:
        other = smoothing / (classes * (1 - smoothing) + smoothing)
        return MassRows(batch.constant(other).expand(-1, classes).scatter(1, batch.label, 1))
    scores = batch.scores(side)
    rows = LogitRows(scores) if kind == "logits" else MassRows(scores)
    batch.flag(undefined=~rows.top.isfinite())  # the maximum passes NaN on
    if kind != "logits":
        batch.flag(undefined=rows.top <= 0, bad=(scores < 0).any(1, keepdim=True))
    if kind == "probs":
        batch.flag(bad=(row_sum(scores) - 1).abs() > SUM_TOLERANCE)
    return rows


def given_targets(batch: Batch) -> Mass:
    """The masses of a p that is taken as given: smoothed, but neither checked nor normalised."""
    smoothing = batch.options.smoothing
    targets = batch.scores("p") * (1 - smoothing) + smoothing / batch.classes
    return Mass(targets, targets != 0)
