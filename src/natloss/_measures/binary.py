"""Element-wise measures: every entry is a distribution over two outcomes."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from natloss import _axis_names, _engine, _options, _pairing
from natloss._distributions import Counts, Labels, Scores, Sides
from natloss._kernels.protocol import Job, Measure, Operand, Reduction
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
    job, sides = _job_of_two("binary_cross_entropy", p, q)
    if pos_weight is not None:
        _options.set_pos_weight(job, sides, pos_weight)
    return _engine.evaluate(_options.set_common(job, sides, sample_weight, reduction, base))[0]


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
    side = p if isinstance(p, Labels) else _forecast(p, "p")
    if isinstance(side, Labels):
        job = Job("binary_entropy", _labels(side), None, side.shape, None, _pairing.working_type())
    else:
        job = _job_of_one("binary_entropy", side, "p")
    return _engine.evaluate(_options.set_common(job, {"p": side}, sample_weight, reduction, base))[
        0
    ]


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
    job, sides = _job_of_two("binary_kl_divergence", p, q)
    if job.p is not None and job.p.is_hard_labels:
        job.measure = "binary_cross_entropy"  # the same, as a certain outcome has no entropy
    return _engine.evaluate(_options.set_common(job, sides, sample_weight, reduction, base))[0]


def surprisal(probability: Forecast, *, base: float | None = None) -> Any:
    """-log of each probability. `Logits` gives the probabilities as log-odds.

    >>> surprisal([1, 0.5, 0.25, 0], base=2)
    array([ 0.,  1.,  2., inf])
    """
    job = _job_of_one("surprisal", probability, "probability")
    return _engine.evaluate(_options.set_common(job, {}, None, "none", base))[0]


def _job_of_one(measure: Measure, given: Any, name: str) -> Job:
    forecast = _forecast(given, name)
    dtype = _pairing.working_type(forecast)
    operand = _pairing.scores_operand(forecast, name, forecast._array, dtype)
    return Job(measure, None, operand, forecast.shape, None, dtype)


def _job_of_two(measure: Measure, p: Any, q: Any) -> tuple[Job, Sides]:
    forecast = _forecast(q, "q")
    truth = p if isinstance(p, Labels) else _forecast(p, "p")
    if isinstance(truth, Labels):
        dtype, first = _pairing.working_type(forecast), _labels(truth)
    else:
        dtype = _pairing.working_type(truth, forecast)
        first = _pairing.scores_operand(truth, "p", truth._array, dtype)
    shape = truth.shape
    if shape != forecast.shape:
        raise ValueError(
            f"p has shape {shape}, but q has shape {forecast.shape}. Binary measures "
            "pair elements one to one and never broadcast: reshape one to match the other."
            + " For a column of q for each class, use cross_entropy or kl_divergence."
            * (forecast.shape[:-1] == shape and forecast.shape[-1] > 1)
        )
    if truth._names and forecast._names:
        _axis_names.check_elements(truth._names, "p", forecast._names, "q")
    second = _pairing.scores_operand(forecast, "q", forecast._array, dtype)
    return Job(measure, first, second, shape, None, dtype), {"p": truth, "q": forecast}


def _forecast(given: Any, name: str) -> Scores:
    if isinstance(given, Labels):
        raise TypeError(f"{name} must be probabilities, or log-odds in Logits, not Labels.")
    if isinstance(given, Counts):
        raise TypeError(
            f"{name} is Counts, which have no total in an element-wise measure. "
            "Pass probabilities, or log-odds in Logits."
        )
    return _pairing.as_scores(given, name)


def _labels(p: Labels) -> Operand:
    if p._classes not in (None, 2):
        raise ValueError(
            f"p has {p._classes} classes, but a binary measure has two: name class 0, then class 1."
        )
    return _pairing.labels_operand(p, "p")
