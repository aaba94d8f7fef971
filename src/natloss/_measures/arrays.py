"""Functions from plain arrays to plain arrays."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import Labels, Logits, pairing
from natloss._distributions.options import call_of
from natloss._kernels.arrays import move_axis
from natloss._kernels.protocol import Spec


def softmax(z: ArrayLike, *, axis: int = -1) -> Any:
    """exp(z) / Σ exp(z) along an axis. A logit of -inf gives exactly 0.

    >>> softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return _normalised("softmax", z, axis)


def log_softmax(z: ArrayLike, *, axis: int = -1) -> Any:
    """z - logsumexp(z) along an axis, accurate for the top class too.

    >>> print(f"{log_softmax([50.0, 0.0])[0]:.6g}")
    -1.92875e-22
    """
    return _normalised("log_softmax", z, axis)


def logsumexp(z: ArrayLike, *, axis: int = -1) -> Any:
    """log Σ exp(z) along an axis: +inf if any entry is, and -inf if all are.

    Entries of +inf share the gradient equally, and a wholly masked row has none.

    >>> print(logsumexp([1000.0, 1000.0]).round(6))
    1000.693147
    """
    return _engine.evaluate(*call_of("logsumexp", pairing.of_one(Logits(z, axis=axis), "z")))[0]


def one_hot(y: ArrayLike, classes: int | Iterable[Hashable]) -> Any:
    """A float32 row for each label, with 1 in its column and 0 elsewhere.

    Args:
        y: Labels of shape (...), as for `Labels`.
        classes: The number of classes, or their names in order.

    >>> one_hot(["fig", "pear"], ["pear", "apple", "fig"])
    array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    if classes is None:
        raise TypeError("classes must be the number of classes, or their names in order, not None.")
    given, operands = call_of("entropy", pairing.of_one(Labels(y, classes=classes), "y"))
    advice = "List every label in classes."
    spec = Spec(given.measure, given.p, None, in_float64=False, p_name="y", label_advice=advice)
    return _engine.one_hot(spec, operands)


def _normalised(measure: str, z: ArrayLike, axis: int) -> Any:
    logits = Logits(z, axis=axis)
    (rows,) = _engine.evaluate(*call_of(measure, pairing.of_one(logits, "z")))
    return move_axis(rows, -1, logits._axis)
