"""Means over tokens, with intervals from groups of them that are nearly independent.

Neighbouring tokens share their topic and difficulty, so an interval from single tokens is too
narrow. A few long blocks are safer than many short ones: Student's t allows for their number.
"""

from __future__ import annotations

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate

# Documents are the clusters if they are this many, or are worth so many of equal length.
_FEWEST_DOCUMENTS, _FEWEST_EFFECTIVE = 5, 2.5
_BLOCKS, _SHORTEST_BLOCK = 20, 64


class Clusters:
    """The scored tokens, grouped into documents or, where those are few, into blocks."""

    def __init__(self, lengths: Array) -> None:
        """Group tokens by `lengths`, the number scored in each document that has any."""
        total = int(lengths.sum())
        #: The index of each cluster's first token.
        self.edges, self.kind = lengths.cumsum() - lengths, "document"
        effective = intervals.effective_count(lengths / total)
        if len(lengths) < _FEWEST_DOCUMENTS and effective < _FEWEST_EFFECTIVE:
            counts = np.minimum(lengths * _BLOCKS // total, lengths // _SHORTEST_BLOCK).clip(1)
            cuts = zip(self.edges, lengths, counts, strict=True)
            self.edges = np.concatenate([start + np.arange(k) * n // k for start, n, k in cuts])
            self.kind = "block" if len(self.edges) > len(lengths) else "document"
        self._tokens = np.diff(self.edges, append=total)
        #: What a reader should know of the intervals.
        self.notices = ["The text is too short for intervals."] if len(self.edges) < 2 else []
        if self.kind == "block" and len(lengths) > 1:
            self.notices.append(
                "There are too few documents to treat each as a unit, so the intervals are by "
                "block. They leave out how much other documents would differ."
            )

    @property
    def of_tokens(self) -> Array:
        """Each token's cluster."""
        return np.repeat(np.arange(len(self.edges)), self._tokens)

    def mean(self, values: Array, per: Array | None = None) -> Estimate:
        """The mean of the values over the tokens, or over whatever `per` counts in each token."""
        # A cluster with no bytes still has a loss to add.
        weights = self._tokens if per is None else np.maximum(self.sums(per), 1e-100)
        with np.errstate(all="ignore"):
            return intervals.estimate(self.sums(values) / weights, weights, None)

    def share(self, happened: Array) -> tuple[float, list[float] | None]:
        """A share of the tokens and its interval, which allows for one more of the rarer kind."""
        found = intervals.estimate(happened.astype(float), None, self.of_tokens)
        if found.interval is None or 0 < found.mean < 1:
            return found.mean, found.allowing(found.mean, 1 - found.mean).within(high=1.0)
        # Clusters that all agree show no spread. This is the exact bound for independent tokens.
        least = 0.025 ** (1 / len(happened))
        return found.mean, [least, 1.0] if found.mean else [0.0, 1 - least]

    def sums(self, values: Array) -> Array:
        """The sum of the values in each cluster."""
        return np.add.reduceat(values, self.edges, dtype=float)
