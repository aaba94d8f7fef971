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
    scored = measures.is_scored
    lengths = np.add.reduceat(scored, corpus.starts[:-1], dtype=np.int64)
    clusters, sizes = Clusters(lengths[lengths > 0]), np.diff(corpus.offsets)[scored]
    pairs = zip(measures.loss, measures.entropy, strict=True)
    own, *references = (Losses.of(loss[scored], entropy[scored]) for loss, entropy in pairs)
    top = measures.top_token
    figures = _loss_figures(own, sizes, clusters)
    figures |= _named("entropy", clusters.mean(measures.entropy[0][scored]))
    figures |= _share("accuracy", (top[0] == corpus.ids)[scored], clusters)
    if references:
        figures |= _share("top_agreement", ((top[0] == top[1]) & (top[0] >= 0))[scored], clusters)
        figures["kl"] = _spread(measures.kl[0][scored], clusters)
        figures["comparison"] = _comparison(own, references[0], names[1], clusters)
        figures["worst_passages"] = excerpts.worst_passages()
    else:
        figures |= dict.fromkeys(_OF_A_REFERENCE)

    if is_partial := (tokens := len(sizes)) < corpus.to_score:
        notices.insert(0, f"Stopped after {tokens:,} of {counted(corpus.to_score, 'token')}.")
    for name, is_bad in zip(names, ~np.isfinite(measures.loss) & scored, strict=True):
        if is_bad.any():
            notices.append(
                f"The loss of {name} is not finite at {counted(int(is_bad.sum()), 'token')}, first "
                f"at {corpus.describe(int(is_bad.argmax()))}. If it overflowed in float16, "
                "pass --dtype bfloat16 or float32."
            )
    return Report(
        **figures,
        documents=int(np.count_nonzero(lengths)),
        tokens=tokens,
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
