"""Makes the report from each token's measures."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.display import counted
from natloss._reporting.intervals import Estimate, Losses
from natloss.lm import _excerpts
from natloss.lm._corpus import Corpus
from natloss.lm._measuring import Tally
from natloss.lm._report import Report
from natloss.lm._report_data import Heading, Presentation
from natloss.lm._units import Units, within

_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1.0}


def report_of(
    corpus: Corpus, tally: Tally, heading: Heading, start_token: str, notices: list[str]
) -> Report:
    scored, has_reference = tally.is_scored, len(tally.kl) > 0
    lengths = np.add.reduceat(scored, corpus.starts[:-1], dtype=np.int64)
    lengths = lengths[lengths > 0]
    tokens, units, sizes = int(lengths.sum()), Units(lengths), np.diff(corpus.offsets)[scored]
    own = _losses(tally.loss[scored], tally.entropy[scored])
    loss, entropy = units.loss(own), units.mean(tally.entropy[scored])
    accuracy, accuracy_interval = units.share(tally.is_correct[scored])
    in_bits = _bits_per_byte(own, loss, sizes, units) if sizes.any() else None
    agreement = units.share(tally.agrees[scored]) if has_reference else (None, None)
    peaks = _excerpts.peaks(corpus, tally) if has_reference else []
    passages = [_excerpts.described(corpus, tally, peak) for peak in peaks]
    shaded = partial(_excerpts.shaded, corpus, tally)
    if tokens < corpus.to_score:
        notices.insert(0, f"Stopped after {tokens:,} of {counted(corpus.to_score, 'token')}.")
    notices += _doubts(corpus, tally, heading, units, len(lengths))
    return Report(
        documents=len(lengths),
        tokens=tokens,
        bytes=int(sizes.sum()),
        cross_entropy=loss.mean,
        cross_entropy_interval=within(loss),
        perplexity=_exp(loss.mean),
        perplexity_interval=(ends := within(loss)) and list(map(_exp, ends)),
        bits_per_byte=in_bits and in_bits.mean,
        bits_per_byte_interval=in_bits and within(in_bits),
        entropy=entropy.mean,
        entropy_interval=within(entropy),
        accuracy=accuracy,
        accuracy_interval=accuracy_interval,
        kl=_spread(tally.kl[scored], units) if has_reference else None,
        top_agreement=agreement[0],
        top_agreement_interval=agreement[1],
        comparison=_comparison(own, tally, units, heading["names"][1]) if has_reference else None,
        worst_passages=passages if has_reference else None,
        partial=tokens < corpus.to_score,
        notices=notices,
        start_token=start_token,
        _presentation=Presentation(
            **heading,
            unit=units.kind,
            sample=list(map(shaded, _excerpts.sample(corpus, tally))),
            passages=[shaded(_excerpts.around(corpus, peak)) for peak in peaks],
        ),
    )


def _losses(loss: Array, entropy: Array) -> Losses:
    return Losses(loss, intervals.margins(loss, entropy))


def _bits_per_byte(own: Losses, per_token: Estimate, sizes: Array, units: Units) -> Estimate:
    """The loss in bits for each byte, with at least the allowance that it has for each token."""
    found = units.mean(own.loss / math.log(2), per=sizes)
    up = per_token.shifts[1] / math.log(2) / float(sizes.mean())
    return found._replace(shifts=(found.shifts[0], max(found.shifts[1], up)))


def _spread(kl: Array, units: Units) -> dict[str, Any]:
    mean, shares = units.mean(kl), list(_QUANTILES.values())
    # Nothing can be interpolated beside an infinity.
    quantiles = np.quantile(kl, shares, method="linear" if math.isfinite(mean.mean) else "higher")
    named = zip(_QUANTILES, quantiles.tolist(), strict=True)
    return {"mean": mean.mean, "mean_interval": within(mean), **dict(named)}


def _comparison(own: Losses, tally: Tally, units: Units, name: str) -> dict[str, Any]:
    other = _losses(tally.reference_loss[tally.is_scored], tally.reference_entropy[tally.is_scored])
    loss, clusters = units.mean(other.loss).mean, units.clusters
    paired = intervals.mean_difference(own, other, None, clusters)
    return {
        "reference": name,
        "cross_entropy": loss,
        "perplexity": _exp(loss),
        "difference": paired.mean,
        "difference_interval": within(paired, low=-math.inf),
        "verdict": intervals.verdict(paired),
        "impossible": intervals.without_impossible(own, other, None, clusters),
    }


def _doubts(
    corpus: Corpus, tally: Tally, heading: Heading, units: Units, documents: int
) -> list[str]:
    found = []
    for name, losses in zip(heading["names"], (tally.loss, tally.reference_loss), strict=False):
        if (is_bad := ~np.isfinite(losses) & tally.is_scored).any():
            found.append(
                f"The loss of {name} is not finite at {counted(int(is_bad.sum()), 'token')}, first "
                f"at {corpus.describe(int(is_bad.argmax()))}. If it overflowed in float16, pass "
                "--dtype bfloat16 or float32."
            )
    if units.count < 2:
        found.append("The text is too short for intervals.")
    elif units.kind == "block" and documents > 1:
        found.append(
            "There are too few documents to treat each as a unit, so the intervals are by block. "
            "They leave out how much other documents would differ."
        )
    return found


def _exp(nats: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(nats))
