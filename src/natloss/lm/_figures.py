"""Makes one model's figures from each token's measures, for the whole text or a part of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate, Losses
from natloss.lm._clusters import Clusters
from natloss.lm._measuring import Run

_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1.0}
_OF_A_REFERENCE = ("kl", "top_agreement", "top_agreement_interval", "comparison")


class Sample:
    """Some scored tokens of a run, at the rising `positions`, and their measures."""

    def __init__(self, run: Run, positions: Array) -> None:
        self.run, self.positions, corpus = run, positions, run.text.corpus
        #: The documents that have any of the tokens, and how many each has.
        self.documents, self.lengths = np.unique(corpus.documents_at(positions), return_counts=True)
        self.clusters, self.sizes = Clusters(self.lengths), corpus.bytes_at(positions)

    def values(self, key: str) -> Array:
        """Each token's part in the figure of this key, or in the reference's `cross_entropy`."""
        measures, at = self.run.measures, self.positions
        if key in ("accuracy", "top_agreement"):
            other = self.run.text.corpus.ids if key == "accuracy" else measures.top_token[1]
            found: Array = (measures.top_token[0, at] == other[at]) & (other[at] >= 0)
        elif key == "reference_cross_entropy":
            found = measures.loss[1, at]
        else:
            found = getattr(measures, "loss" if key == "cross_entropy" else key)[0, at]
        return found

    def figures(self, reference: str | None) -> dict[str, Any]:
        """The report's figures, from `documents` to `comparison`. `reference` is a name."""
        measures, at, clusters = self.run.measures, self.positions, self.clusters
        own, *others = map(Losses.of, measures.loss[:, at], measures.entropy[:, at])
        counts = {"documents": len(self.documents), "tokens": len(at)}
        figures = counts | {"bytes": int(self.sizes.sum())}
        figures |= _loss_figures(own, self.sizes, clusters)
        figures |= _named("entropy", clusters.mean(self.values("entropy"))) | self._share(
            "accuracy"
        )
        if reference is None:
            return figures | dict.fromkeys(_OF_A_REFERENCE)
        return {
            **figures,
            "kl": _spread(self.values("kl"), clusters),
            **self._share("top_agreement"),
            "comparison": _comparison(own, others[0], reference, clusters),
        }

    def _share(self, key: str) -> dict[str, Any]:
        share, interval = self.clusters.share(self.values(key))
        return {key: share, f"{key}_interval": interval}


def _named(name: str, found: Estimate, low: float = 0.0) -> dict[str, Any]:
    """A figure and its interval, under the report's two keys for them."""
    return {name: found.mean, f"{name}_interval": found.within(low)}


def _loss_figures(model: Losses, sizes: Array, clusters: Clusters) -> dict[str, Any]:
    """The cross-entropy, the perplexity and the bits per byte. `sizes` are the tokens' bytes."""
    loss = intervals.mean_loss(model, None, clusters.of_tokens)
    figures = _named("cross_entropy", loss)
    figures["perplexity"] = _exp(loss.mean)
    figures["perplexity_interval"] = (ends := loss.within()) and list(map(_exp, ends))
    if not sizes.any():
        return figures | {"bits_per_byte": None, "bits_per_byte_interval": None}
    bits = clusters.mean(model.loss / math.log(2), per=sizes)
    # It allows for a missed mistake at least as much as the loss for each token does.
    up = max(bits.shifts[1], loss.shifts[1] / math.log(2) / float(sizes.mean()))
    return figures | _named("bits_per_byte", bits._replace(shifts=(bits.shifts[0], up)))


def _spread(kl: Array, clusters: Clusters) -> dict[str, Any]:
    mean, shares = clusters.mean(kl), list(_QUANTILES.values())
    # Nothing can be interpolated beside an infinity.
    quantiles = np.quantile(kl, shares, method="linear" if math.isfinite(mean.mean) else "higher")
    return _named("mean", mean) | dict(zip(_QUANTILES, quantiles.tolist(), strict=True))


def _comparison(own: Losses, other: Losses, name: str, clusters: Clusters) -> dict[str, Any]:
    loss = clusters.mean(other.loss).mean
    paired = intervals.mean_difference(own, other, None, clusters.of_tokens)
    return {
        "reference": name,
        "cross_entropy": loss,
        "perplexity": _exp(loss),
        **_named("difference", paired, low=-math.inf),
        "verdict": intervals.verdict(paired),
        "impossible": intervals.without_impossible(own, other, None, clusters.of_tokens),
    }


def _exp(nats: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(nats))
