"""Cross-entropy: the loss, its gradient and its exponential."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import pairing
from natloss._distributions.options import call_of, checked_class_weight, checked_z_loss
from natloss._kernels import arrays
from natloss._kernels.protocol import Array, Operands, Reduction, Spec
from natloss._measures.arguments import Distribution, Truth


class LinearGradient(NamedTuple):
    """The gradient by each array of a `Linear`. Without a bias, the last is None."""

    features: Array
    weight: Array
    bias: Array | None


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
            It cannot be combined with `base`.
        sample_weight: A weight for each row, with as many axes as the result.
        reduction: "none" gives shape (...); "sum" and "mean" give one number.
        base: Of the logarithm. None gives nats, and 2 bits.

    >>> print(cross_entropy([1, 0, 0], [0.1, 0.3, 0.6]).round(6))
    2.302585
    >>> cross_entropy([0, 1], nl.Logits([[2.0, 0.0], [2.0, 0.0]])).round(6)
    array([0.126928, 2.126928])
    """
    pair = pairing.of_two(p, q)
    spec, operands = _call(pair, class_weight, z_loss, sample_weight, reduction, base)
    return _engine.evaluate(spec, operands)[0]


@arrays.untraced
def cross_entropy_and_grad(
    p: Truth,
    q: Distribution,
    *,
    class_weight: ArrayLike | None = None,
    z_loss: float = 0.0,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> tuple[Any, Any]:
    """`cross_entropy`, and the gradient of its sum by the array in q, from one sweep of memory.

    The gradient has that array's shape and type; lists and integers give the working type. For a
    `Linear` it is the named tuple `(features, weight, bias)`. Tensors have autograd instead.

    >>> loss, gradient = cross_entropy_and_grad([0], nl.Logits([[2.0, 0.0]]), reduction="mean")
    >>> gradient.round(6)
    array([[-0.119203,  0.119203]])
    """
    pair = pairing.of_two(p, q)
    spec, operands = _call(pair, class_weight, z_loss, sample_weight, reduction, base)
    if arrays.any_tensor(operands.arrays()):
        raise TypeError(
            "cross_entropy_and_grad is for NumPy arrays. With tensors, call cross_entropy and "
            "then backward."
        )
    assert pair.q is not None
    if spec.q == "top_k":
        raise TypeError(
            "q is a TopK, which is not differentiable. For the loss, use cross_entropy."
        )
    loss, gradients = _engine.evaluate_with_gradient(spec, operands)
    found = [
        _cast(gradient, spec.dtype if own_type is None else own_type)
        for gradient, own_type in zip(gradients, pair.q._float_types, strict=True)
    ]
    if pair.q._head is None:
        return loss, arrays.move_axis(found[0], -1, pair.q._axis)
    return loss, LinearGradient(found[0], found[1], found[2] if len(found) > 2 else None)


def perplexity(p: Truth, q: Distribution, *, sample_weight: ArrayLike | None = None) -> Any:
    """The exponential of the mean cross-entropy: as hard as choosing among so many equal classes.

    >>> print(perplexity([0, 3], [[0.25, 0.25, 0.25, 0.25]] * 2))
    4.0
    """
    call = call_of("cross_entropy", pairing.of_two(p, q), sample_weight, "mean")
    return _engine.exponential_of(*call)


def _cast(gradient: Array, dtype: np.dtype[Any]) -> Array:
    if gradient.dtype == dtype:
        return gradient
    with np.errstate(all="ignore"):
        return gradient.astype(dtype)


def _call(
    pair: pairing.Pairing,
    class_weight: Any,
    z_loss: float,
    sample_weight: Any,
    reduction: Reduction,
    base: float | None,
) -> tuple[Spec, Operands]:
    weights = None if class_weight is None else checked_class_weight(class_weight, pair)
    if type(z_loss) is float and z_loss == 0:
        return call_of("cross_entropy", pair, sample_weight, reduction, base, weights)
    z_loss = checked_z_loss(z_loss, pair, base)
    return call_of("cross_entropy", pair, sample_weight, reduction, base, weights, z_loss=z_loss)
