"""Makes the report's figures from each token's measures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.display import counted
from natloss._reporting.intervals import Estimate, Losses
from natloss.lm._clusters import Clusters, within
from natloss.lm._corpus import Corpus
from natloss.lm._excerpts import Excerpts
from natloss.lm._measuring import TokenMeasures
from natloss.lm._report import Report

_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1.0}
_OF_A_REFERENCE = ("kl", "top_agreement", "top_agreement_interval", "comparison", "worst_passages")


def report_of(
    corpus: Corpus, measures: TokenMeasures, presentation: dict[str, Any], notices: list[str]
) -> Report:
    """The report on the tokens scored so far. It completes `presentation`, which `Report` lists."""
    names, excerpts = presentation["names"], Excerpts(corpus, measures)
    lengths = np.add.reduceat(measures.is_scored, corpus.starts[:-1], dtype=np.int64)
    clusters, at = Clusters(lengths[lengths > 0]), np.flatnonzero(measures.is_scored)
    scored, sizes = measures.take(at), np.diff(corpus.offsets)[at]
    losses = list(map(Losses.of, scored.loss, scored.entropy))
    figures = dict[str, Any](documents=int(np.count_nonzero(lengths)), tokens=len(at))
    figures |= _loss_figures(losses[0], sizes, clusters)
    figures |= _named("entropy", clusters.mean(scored.entropy[0]))
    figures |= _share("accuracy", scored.top_token[0] == corpus.ids[at], clusters)
    if len(names) == 1:
        figures |= dict.fromkeys(_OF_A_REFERENCE)
    else:
        own, other = scored.top_token
        figures |= _share("top_agreement", (own == other) & (own >= 0), clusters)
        figures["kl"] = _spread(scored.kl[0], clusters)
        figures["comparison"] = _comparison(losses[0], losses[1], names[1], clusters)
        figures["worst_passages"] = excerpts.worst_passages()

    if is_partial := len(at) < corpus.to_score:
        notices.insert(0, f"Stopped after {len(at):,} of {counted(corpus.to_score, 'token')}.")
    for name, is_bad in zip(names, ~np.isfinite(scored.loss), strict=True):
        if is_bad.any():
            notices.append(
                f"The loss of {name} is not finite at {counted(int(is_bad.sum()), 'token')}, first "
                f"at {corpus.describe(int(at[is_bad.argmax()]))}. If it overflowed in float16, "
                "pass --dtype bfloat16 or float32."
            )
    return Report(
        **figures,
        bytes=int(sizes.sum()),
        partial=is_partial,
        notices=notices + clusters.notices,
        start_token=corpus.start_token,
        _presentation=presentation | {"unit": clusters.kind} | excerpts.for_page(),
    )


def _named(name: str, found: Estimate, low: float = 0.0) -> dict[str, Any]:
    """A figure and its interval, under the report's two keys for them."""
    return {name: found.mean, f"{name}_interval": within(found, low)}


def _share(name: str, happened: Array, clusters: Clusters) -> dict[str, Any]:
    return dict(zip((name, f"{name}_interval"), clusters.share(happened), strict=True))


def _loss_figures(model: Losses, sizes: Array, clusters: Clusters) -> dict[str, Any]:
    """The cross-entropy, the perplexity and the bits per byte. `sizes` are the tokens' bytes."""
    loss = intervals.mean_loss(model, None, clusters.of_tokens)
    figures = _named("cross_entropy", loss)
    figures["perplexity"] = _exp(loss.mean)
    figures["perplexity_interval"] = (ends := within(loss)) and list(map(_exp, ends))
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
