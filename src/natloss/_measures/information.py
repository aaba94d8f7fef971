"""Entropy, and the ways to compare two distributions."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import inputs, pairing
from natloss._distributions.options import call_of
from natloss._kernels.protocol import Reduction
from natloss._measures import observations
from natloss._measures.arguments import Distribution, Truth


class Decomposition(NamedTuple):
    """H(p, q) = H(p) + KL(p‖q), each part computed in its own right."""

    cross_entropy: Any
    entropy: Any
    kl_divergence: Any


def entropy(
    p: Truth,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """The entropy H(p) = -Σ p log p of each row.

    Args:
        p: Distributions of shape (..., classes). A bare array holds probabilities. For a column
            of observations, pass `Counts(np.unique(column, return_counts=True)[1])`.
        sample_weight: A weight for each row, with as many axes as the result.
        reduction: "none" gives shape (...); "sum" and "mean" give one number.
        base: Of the logarithm. None gives nats, and 2 bits.

    >>> print(entropy([0.5, 0.5], base=2))
    1.0
    """
    try:
        pair = pairing.of_one(p, "p")
        return _engine.evaluate(*call_of("entropy", pair, sample_weight, reduction, base))[0]
    except (TypeError, ValueError):
        if (error := observations.entropy_error(p, base)) is None:
            raise
        raise error from None


def kl_divergence(
    p: Truth,
    q: Distribution,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """The Kullback-Leibler divergence KL(p‖q) = Σ p log(p / q) of each row.

    It is never negative, exactly 0 for identical rows, and accurate for nearly identical ones.
    Batch axes broadcast. The options are those of `entropy`.

    >>> print(kl_divergence([0.5, 0.5, 0], [0.25, 0.25, 0.5], base=2).round(12))
    1.0
    """
    pair = pairing.of_two(p, q)
    return _engine.evaluate(*call_of("kl_divergence", pair, sample_weight, reduction, base))[0]


def js_divergence(
    p: Truth,
    q: Distribution,
    *,
    beta: float = 0.5,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """The Jensen-Shannon divergence β KL(p‖m) + (1 - β) KL(q‖m), where m = βp + (1 - β)q.

    Unlike KL it is always finite. `beta` lies strictly between 0 and 1; the other options are
    those of `entropy`.

    >>> print(js_divergence([1, 0], [0, 1], base=2).round(12))
    1.0
    """
    pair, weight = pairing.of_two(p, q), inputs.real_option(beta, "beta")
    if not 0 < weight < 1:
        raise ValueError(
            f"beta must lie strictly between 0 and 1, not {beta}. At the ends, use kl_divergence."
        )
    call = call_of("js_divergence", pair, sample_weight, reduction, base, beta=weight)
    return _engine.evaluate(*call)[0]


def decompose(
    p: Truth,
    q: Distribution,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Decomposition:
    """The named tuple `(cross_entropy, entropy, kl_divergence)`, from one sweep of memory.

    The options are those of `entropy`, and apply to all three.

    >>> parts = decompose([0.5, 0.5, 0], [0.25, 0.25, 0.5], base=2)
    >>> print(f"{parts.cross_entropy:.3f} = {parts.entropy:.3f} + {parts.kl_divergence:.3f}")
    2.000 = 1.000 + 1.000
    """
    call = call_of("decompose", pairing.of_two(p, q), sample_weight, reduction, base)
    return Decomposition(*_engine.evaluate(*call))


def expectation(values: ArrayLike, p: Distribution) -> Any:
    """The expected value Σ p · values, a sum over the outcomes of each row.

    An outcome of probability 0 adds nothing, even if its value is infinite or NaN.

    Args:
        values: A value for each outcome, on p's class axis. Its batch axes broadcast with p's.
        p: Distributions of shape (..., classes).

    >>> print(expectation([1, 2, 3, 4, 5, 6], nl.Counts([1, 1, 1, 1, 1, 1])))
    3.5
    """
    return _engine.evaluate(*call_of("expectation", pairing.of_values(values, p)))[0]
