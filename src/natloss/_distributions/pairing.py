"""Pairs a measure's arguments: what bare arrays mean, and whether shapes and names agree."""

from __future__ import annotations

from typing import Any, NamedTuple

from natloss._distributions import axis_names, inputs
from natloss._distributions.top_k import TopK
from natloss._distributions.wrappers import Counts, Labels, Probs, Scores
from natloss._kernels import arrays
from natloss._kernels.protocol import UNLIMITED_CLASSES, AnyArray, Kind, Shape

#: The code for a class of no mass, in each kind of scores.
_NO_MASS = {"probs": "0", "counts": "0", "logits": 'float("-inf")'}


class Pairing(NamedTuple):
    """A measure's arguments, wrapped and checked. A lone one is q, or p if it is labels."""

    p: Scores | Labels | None
    q: Scores | None
    batch: Shape
    #: None for an element-wise measure.
    classes: int | None
    p_name: str = "p"
    q_name: str = "q"
    #: How p's scores are to be read, if not as their wrapper says.
    p_kind: Kind | None = None

    def by_name(self) -> list[tuple[str, Scores | Labels]]:
        sides = (self.p_name, self.p), (self.q_name, self.q)
        return [(name, side) for name, side in sides if side is not None]


def of_one(given: Any, name: str) -> Pairing:
    """Read the one argument of a measure: a distribution, or labels."""
    if isinstance(given, Labels):
        if given._classes is None and given._smoothing:
            raise ValueError(
                f"{name} is smoothed over an unknown number of classes: give Labels its classes."
            )
        return Pairing(given, None, given.shape, given._classes or UNLIMITED_CLASSES, name)
    scores = as_scores(given, name)
    shape = _rows_shape(scores, name)
    classes = UNLIMITED_CLASSES if scores._kind == "top_k" else shape[-1]
    return Pairing(None, scores, shape[:-1], classes, q_name=name)


def of_two(p: Any, q: Any) -> Pairing:
    """Pair a truth with a prediction. A bare truth is labels if it has one axis fewer."""
    if not isinstance(q, Scores):
        q = as_scores(q, "q", partner=p)
    if not isinstance(p, (Scores, Labels)):
        array = inputs.as_numbers(p, "p")
        is_labels = array.ndim == q._array.ndim - 1
        p = _bare_p_as_labels(p, array, q) if is_labels else _bare_scores(p, array, "p", q)
    return _with_labels(p, "p", q) if isinstance(p, Labels) else _with_scores(p, "p", q, "q")


def of_observed(measure: str, y: Any, q: Any) -> Pairing:
    """Pair observed classes, as labels or one-hot rows, with a prediction."""
    q = as_scores(q, "q", partner=y)
    if isinstance(y, Probs):
        inputs.refuse_gradient(y._array, "y")
        return _with_scores(y, "y", q, "q", "one_hot")
    if isinstance(y, Scores):
        raise TypeError(
            f"y must be labels, or one-hot rows in Probs, not {type(y).__name__}. "
            "To compare two distributions, use cross_entropy."
        )
    if not isinstance(y, Labels):
        y = Labels(y)
        _refuse_bare_one_hot(y._array, q)
    if y._smoothing:
        raise ValueError(
            f"{measure} is of the observed class, so y cannot be smoothed. Use cross_entropy."
        )
    return _with_labels(y, "y", q)


def of_values(values: Any, p: Any) -> Pairing:
    """Pair a value for each outcome with a distribution over the outcomes."""
    scores = as_scores(p, "p")
    if isinstance(values, (Scores, Labels)):
        raise TypeError("values must be a plain array: the distribution is the second argument.")
    wrapped = as_scores(values, "values", partner=scores)
    return _with_scores(wrapped, "values", scores, "p", "values")


def of_one_event(given: Any, name: str, *, takes_labels: bool = False) -> Pairing:
    """Read the one argument of an element-wise measure: yes-or-no forecasts, or labels."""
    if takes_labels and isinstance(given, Labels):
        return Pairing(_binary_labels(given), None, given.shape, None)
    forecast = _forecast(given, name)
    return Pairing(None, forecast, forecast.shape, None, q_name=name)


def of_two_events(p: Any, q: Any) -> Pairing:
    """Pair yes-or-no truths with their forecasts, one to one."""
    forecast = _forecast(q, "q")
    truth = _binary_labels(p) if isinstance(p, Labels) else _forecast(p, "p")
    shape = truth.shape
    if shape != forecast.shape:
        raise ValueError(
            f"p has shape {shape}, but q has shape {forecast.shape}. Binary measures "
            "pair elements one to one and never broadcast: reshape one to match the other."
            + " For a column of q for each class, use cross_entropy or kl_divergence."
            * (forecast.shape[:-1] == shape and forecast.shape[-1] > 1)
        )
    if truth._names and forecast._names:
        axis_names.check_elements(truth._names, "p", forecast._names, "q")
    return Pairing(truth, forecast, shape, None)


def as_scores(given: Any, name: str, partner: Any = None) -> Scores:
    """Wrap a bare array as probabilities, with its classes where its partner has them."""
    if isinstance(given, Scores):
        return given
    if isinstance(given, Labels):
        raise TypeError(
            f"{name} must be Probs, Counts, Logits or Linear: Labels can only come first."
        )
    return _bare_scores(given, inputs.as_numbers(given, name), name, partner)


def _bare_scores(given: Any, array: AnyArray, name: str, partner: Any) -> Scores:
    axis = -1
    if isinstance(partner, Scores) and array.ndim > 1:
        if array.ndim < -partner._axis:
            raise ValueError(
                f"{name} has too few axes to have its classes where {partner!r} has them. "
                "Add axes of size 1."
            )
        axis = partner._axis
    scores = object.__new__(Probs)
    scores._wrap(given, array, name, axis)
    return scores


def _forecast(given: Any, name: str) -> Scores:
    if isinstance(given, Labels):
        raise TypeError(f"{name} must be probabilities, or log-odds in Logits, not Labels.")
    if isinstance(given, (Counts, TopK)):
        raise TypeError(
            f"{name} is {type(given).__name__}, whose rows an element-wise measure cannot read. "
            "Pass probabilities, or log-odds in Logits."
        )
    return as_scores(given, name)


def _binary_labels(p: Labels) -> Labels:
    if p._classes not in (None, 2):
        raise ValueError(
            f"p has {p._classes} classes, but a binary measure has two: name class 0, then class 1."
        )
    return p


def _rows_shape(scores: Scores, name: str) -> Shape:
    shape = scores.shape if scores._axis == -1 else scores._rows_shape
    if not shape:
        raise ValueError(
            f"{name} is a single number, but a distribution has one for each class. For the chance "
            "of one event, use binary_cross_entropy, binary_entropy or surprisal."
        )
    if shape[-1] == 0:
        raise ValueError(f"{name} has no classes: its shape is {scores.shape}.")
    return shape


def _bare_p_as_labels(p: Any, array: AnyArray, q: Scores) -> Labels:
    if not arrays.is_float(array):
        return Labels._of_integers(p, array)
    if 0 in array.shape:  # an empty list is read as floats
        return Labels(array)
    raise TypeError(
        f"p, of shape {arrays.shape_of(array)} and type {arrays.type_of(array)}, has one axis "
        f"fewer than q, of shape {q.shape}. Wrap it in Labels if it holds classes, or in Probs if "
        "it is a distribution for every row." + _binary_hint(q)
    )


def _refuse_bare_one_hot(y: AnyArray, q: Scores) -> None:
    if y.ndim == 0 or y.ndim != len(q.shape) or y.shape != q.shape or 0 in y.shape:
        return
    sign = ""
    if arrays.is_readable(y):
        y = arrays.as_numpy(y)
        if not (((y == 1).sum(axis=q._axis) == 1).all() and ((y == 1) | (y == 0)).all()):
            return
        sign = ", and a single 1 in each row"
    raise ValueError(
        f"y has the shape of q, {q.shape}{sign}. Wrap it in Labels if each entry is an observed "
        "class, or in Probs if it is one-hot." + _binary_hint(q)
    )


def _binary_hint(q: Scores) -> str:
    if q._array.ndim == 1:
        return (
            " A one-dimensional q is one distribution; for separate yes-or-no forecasts, use "
            "binary_cross_entropy."
        )
    if q._array.ndim and q.shape[q._axis] == 1:
        return " For one yes-or-no forecast in each row, use binary_cross_entropy."
    return ""


def _order_hint(p: Scores, q: Scores) -> str:
    if q.shape == p._rows_shape[:-1] and not arrays.is_float(q._array):
        return " The truth comes first: pass the labels as p, and the prediction as q."
    return ""


def _with_labels(labels: Labels, name: str, q: Scores) -> Pairing:
    shape = _rows_shape(q, "q")
    classes, batch = shape[-1], labels.shape
    if len(shape) > 1 and batch != shape[:-1]:
        fix = "Wrap one-hot rows in Probs." if labels.shape == q.shape else "Give one for each row."
        for axis in range(len(q.shape)):
            if labels.shape == q.shape[:axis] + q.shape[axis + 1 :]:
                fix = f"If the classes are on axis {axis} of q, wrap it with axis={axis}."
        raise ValueError(
            f"{name} has labels of shape {labels.shape}, but q, of shape {q.shape}, has rows of "
            f"shape {shape[:-1]}. {fix}{_binary_hint(q)}"
        )
    if q._kind == "top_k":
        classes = labels._classes or UNLIMITED_CLASSES
        if labels._smoothing:
            raise ValueError(
                f"{name} is smoothed, but q is a TopK. Pass {name}'s whole rows in Probs."
            )
    if labels._classes is not None and labels._classes != classes:
        raise ValueError(
            f"{name} has {labels._classes} classes, but q has {classes}. "
            f"Name every column of q in classes, in order.{_binary_hint(q)}"
        )
    if q._names:
        *rows, named_classes = q._rows_names
        axis_names.check(labels._names or (), name, tuple(rows), "q")
        axis_names.check_classes(labels._columns, named_classes, "q")
    return Pairing(labels, q, batch, classes, name)


def _with_scores(
    p: Scores, p_name: str, q: Scores, q_name: str, p_kind: Kind | None = None
) -> Pairing:
    p_shape, q_shape = _rows_shape(p, p_name), _rows_shape(q, q_name)
    if p._kind == "top_k" or q._kind == "top_k":
        return _with_top_k(p, p_name, q, q_name, p_kind)
    if p._axis != q._axis and len(p_shape) > 1 and len(q_shape) > 1:
        raise ValueError(
            f"{p_name} and {q_name} have their classes on different axes: {p!r} and {q!r}. "
            "Move one of them with moveaxis."
        )
    if p._names and q._names:
        can_grow = p_kind != "values" and p._head is None and q._head is None
        fills = (_NO_MASS[p._kind], _NO_MASS[q._kind]) if can_grow else None
        axis_names.check(p._rows_names, p_name, q._rows_names, q_name, last="classes", fills=fills)
    classes = q_shape[-1]
    if p_shape[-1] != classes:
        fix = "" if p_kind else _order_hint(p, q) or _binary_hint(q)
        if p_kind is None and p._kind != "logits":
            fix = " Wrap observed classes in Labels, with one for each row and no class axis." + fix
        raise ValueError(
            f"{p_name}, of shape {p.shape}, has {p_shape[-1]} classes, but {q_name}, of shape "
            f"{q.shape}, has {classes}.{fix}"
        )
    batch = _common_rows(p, p_name, p_shape, q, q_name, q_shape)
    return Pairing(p, q, batch, classes, p_name, q_name, p_kind)


def _with_top_k(p: Scores, p_name: str, q: Scores, q_name: str, p_kind: Kind | None) -> Pairing:
    if p_kind == "values":
        raise TypeError("a TopK has no one value for its unlisted classes: pass p whole.")
    if p_kind == "one_hot":
        raise TypeError("y is one-hot, but q is a TopK. Pass the labels themselves.")
    p_shape, q_shape = p._rows_shape, q._rows_shape
    if p._kind == q._kind and p_shape[-1] != q_shape[-1]:
        raise ValueError(
            f"p lists {p_shape[-1]} classes in each row, but q lists {q_shape[-1]}. Two TopKs must "
            "list the same classes: pass one side whole."
        )
    if p._names and q._names:
        axis_names.check(p._rows_names, p_name, q._rows_names, q_name, last="classes")
    whole = [shape[-1] for side, shape in ((p, p_shape), (q, q_shape)) if side._kind != "top_k"]
    batch = _common_rows(p, p_name, p_shape, q, q_name, q_shape)
    return Pairing(p, q, batch, whole[0] if whole else UNLIMITED_CLASSES, p_name, q_name)


def _common_rows(
    p: Scores, p_name: str, p_shape: Shape, q: Scores, q_name: str, q_shape: Shape
) -> Shape:
    batch = arrays.broadcast_shapes(p_shape[:-1], q_shape[:-1])
    if batch is None:
        raise ValueError(
            f"the rows of {p_name}, of shape {p.shape}, do not broadcast with those of "
            f"{q_name}, of shape {q.shape}. Give each batch axis the same size, or size 1."
        )
    return batch
