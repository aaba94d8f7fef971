"""Cross-entropy: the loss, its gradient and its exponential."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from natloss import _engine, _inputs, _options, _pairing
from natloss._distributions import Distribution, Scores, Truth
from natloss._kernels.protocol import Array, Job
from natloss._options import Reduction


def cross_entropy(
    p: Truth,
    q: Distribution,
    *,
    class_weight: ArrayLike | None = None,
    z_loss: float = 0.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """The cross-entropy H(p, q) = -Σ class_weight · p · log q of each row.

    For labels this is the negative log-likelihood.

    Args:
        p: The truth: labels of shape (...), or distributions of shape (..., classes). A bare
            array is labels if it holds integers and has one axis fewer than q.
        q: The prediction, of shape (..., classes). A bare array holds probabilities.
        class_weight: A non-negative weight for each class. A row then counts Σ p · class_weight
            times in a mean.
        z_loss: Adds z_loss · logsumexp(logits)² to each row, which keeps logits from drifting.
        sample_weight: A weight for each row, with as many axes as the result.
        reduction: "none" gives shape (...); "sum" and "mean" give one number.
        base: Of the logarithm. None gives nats, and 2 bits.

    >>> print(cross_entropy([1, 0, 0], [0.1, 0.3, 0.6]).round(6))
    2.302585
    >>> cross_entropy([0, 1], nl.Logits([[2.0, 0.0], [2.0, 0.0]])).round(6)
    array([0.126928, 2.126928])
    """
    job, _ = _job(p, q, class_weight, z_loss, base)
    return _engine.evaluate(_options.set_common(job, sample_weight, reduction, base))[0]


def cross_entropy_and_grad(
    p: Truth,
    q: Distribution,
    *,
    class_weight: ArrayLike | None = None,
    z_loss: float = 0.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> tuple[Any, Array]:
    """`cross_entropy`, and the gradient of its sum by the array in q, from one sweep of memory.

    The gradient has that array's shape and type; lists and integers give the working type.

    >>> loss, gradient = cross_entropy_and_grad([0], nl.Logits([[2.0, 0.0]]), reduction="mean")
    >>> gradient.round(6)
    array([[-0.119203,  0.119203]])
    """
    job, scores = _job(p, q, class_weight, z_loss, base)
    _options.set_common(job, sample_weight, reduction, base)
    given = scores._array
    has_own_type = _inputs.is_float(given.dtype) and not scores._untyped
    gradient = np.empty_like(given, given.dtype if has_own_type else job.dtype)
    rows = gradient if scores._axis == -1 else np.moveaxis(gradient, scores._axis, -1)
    job.out = rows[(np.newaxis,) * (len(job.batch) + 1 - rows.ndim)]
    return _engine.evaluate_with_gradient(job), gradient


def perplexity(p: Truth, q: Distribution, *, sample_weight: ArrayLike | None = None) -> Any:
    """The exponential of the mean cross-entropy: as hard as choosing among so many equal classes.

    >>> print(perplexity([0, 3], [[0.25, 0.25, 0.25, 0.25]] * 2))
    4.0
    """
    job = _pairing.job_of_two("cross_entropy", p, q)
    mean = _engine.evaluate_mean(_options.set_common(job, sample_weight, "mean", None))
    try:
        return _engine.to_working_type(math.exp(mean), job)
    except OverflowError:
        return _engine.to_working_type(math.inf, job)


def _job(p: Any, q: Any, class_weight: Any, z_loss: float, base: Any) -> tuple[Job, Scores]:
    truth, scores = _pairing.read_two(p, q)
    job = _pairing.job_of_read("cross_entropy", truth, scores)
    if class_weight is not None:
        p_names = truth._names if isinstance(truth, Scores) else None
        _options.set_class_weight(job, class_weight, p_names, scores._names)
    _options.set_z_loss(job, z_loss, base)
    return job, scores
