"""Element-wise measures: every entry is a distribution over two outcomes."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import Labels, pairing
from natloss._distributions.options import call_of, checked_pos_weight
from natloss._kernels.protocol import Reduction
from natloss._measures.arguments import Forecast


def binary_cross_entropy(
    p: Labels | Forecast,
    q: Forecast,
    *,
    pos_weight: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """-pos_weight · p · log q - (1 - p) · log(1 - q), for each element.

    Args:
        p: The truth. A bare array or `Probs` holds P(class 1), and `Logits` holds log-odds.
            `Labels` can mark missing targets, or name the classes 0 and 1.
        q: The forecast, of the same shape.
        pos_weight: Multiplies the term of class 1. It broadcasts on the last axis, and does not
            enter the denominator of a mean.
        sample_weight: A weight for each element, with as many axes as p.
        reduction: "none" keeps the shape; "sum" and "mean" give one number.
        base: Of the logarithm. None gives nats, and 2 bits.

    >>> binary_cross_entropy([1, 0], nl.Logits([2.0, 2.0])).round(6)
    array([0.126928, 2.126928])
    """
    pair = pairing.of_two_events(p, q)
    weights = None if pos_weight is None else checked_pos_weight(pos_weight, pair)
    call = call_of("binary_cross_entropy", pair, sample_weight, reduction, base, weights)
    return _engine.evaluate(*call)[0]


def binary_entropy(
    p: Labels | Forecast,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """-p log p - (1 - p) log(1 - p), for each element. Options as for `binary_cross_entropy`.

    >>> binary_entropy([0, 0.5, 1], base=2)
    array([0., 1., 0.])
    """
    pair = pairing.of_one_event(p, "p", takes_labels=True)
    return _engine.evaluate(*call_of("binary_entropy", pair, sample_weight, reduction, base))[0]


def binary_kl_divergence(
    p: Labels | Forecast,
    q: Forecast,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """p log(p / q) + (1 - p) log((1 - p) / (1 - q)). Arguments as for `binary_cross_entropy`.

    >>> binary_kl_divergence([1, 0.5], [0.25, 0.5], base=2).round(12)
    array([2., 0.])
    """
    pair = pairing.of_two_events(p, q)
    call = call_of("binary_kl_divergence", pair, sample_weight, reduction, base)
    return _engine.evaluate(*call)[0]


def surprisal(probability: Forecast, *, base: float | None = None) -> Any:
    """-log of each probability. `Logits` gives the probabilities as log-odds.

    >>> surprisal([1, 0.5, 0.25, 0], base=2)
    array([ 0.,  1.,  2., inf])
    """
    pair = pairing.of_one_event(probability, "probability")
    return _engine.evaluate(*call_of("surprisal", pair, base=base))[0]
