"""Makes a job from a measure's arguments: what bare arrays mean, and whether shapes agree."""

from __future__ import annotations

from typing import Any

import numpy as np

from natloss import _arrays, _axis_names, _inputs
from natloss._distributions import Labels, Probs, Scores, Sides
from natloss._kernels.protocol import (
    UNLIMITED_CLASSES,
    AnyArray,
    Job,
    Kind,
    Measure,
    Operand,
    Shape,
)

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
#: The code for a class of no mass, in each kind of scores.
_NO_MASS = {"probs": "0", "counts": "0", "logits": 'float("-inf")'}


def job_of_one(measure: Measure, given: Scores | Labels, name: str) -> Job:
    if isinstance(given, Labels):
        if given._classes is None and given._smoothing:
            raise ValueError(
                f"{name} is smoothed over an unknown number of classes: give Labels its classes."
            )
        classes = given._classes or UNLIMITED_CLASSES
        return Job(measure, labels_operand(given, name), None, given.shape, classes, _FLOAT64)
    shape, dtype = _rows_shape(given, name), working_type(given)
    operand = scores_operand(given, name, given._classes_last(), dtype)
    return Job(measure, None, operand, shape[:-1], shape[-1], dtype)


def _read_two(p: Any, q: Any) -> tuple[Scores | Labels, Scores]:
    """The truth and the prediction as wrappers, with a bare array read by its partner's shape."""
    q_scores = as_scores(q, "q", partner=p)
    if isinstance(p, Scores | Labels):
        return p, q_scores
    array = _inputs.as_numbers(p, "p")
    if array.ndim == q_scores._array.ndim - 1:
        return _bare_p_as_labels(p, array, q_scores), q_scores
    return _bare_scores(p, array, "p", q_scores), q_scores


def job_of_two(measure: Measure, given_p: Any, given_q: Any) -> tuple[Job, Sides]:
    """The job of a truth and a prediction, and the two as wrappers."""
    p, q = _read_two(given_p, given_q)
    if isinstance(p, Labels):
        return _job_of_labels(measure, p, "p", q), {"p": p, "q": q}
    return _job_of_scores(measure, p, "p", q, "q", working_type(p, q)), {"p": p, "q": q}


def job_of_observed(measure: Measure, y: Any, q: Any) -> tuple[Job, Sides]:
    """The job of observed classes and a prediction, and the two as wrappers."""
    q = as_scores(q, "q", partner=y)
    if isinstance(y, Probs):
        _inputs.refuse_gradient(y._array, "y")
        job = _job_of_scores(measure, y, "y", q, "q", working_type(y, q), p_kind="one_hot")
        return job, {"y": y, "q": q}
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
    return _job_of_labels(measure, y, "y", q), {"y": y, "q": q}


def job_of_expectation(values: Any, p: Any) -> Job:
    p_scores = as_scores(p, "p")
    if isinstance(values, Scores | Labels):
        raise TypeError("values must be a plain array: the distribution is the second argument.")
    outcomes = as_scores(values, "values", partner=p_scores)
    dtype = working_type(p_scores)
    return _job_of_scores("expectation", outcomes, "values", p_scores, "p", dtype, p_kind="values")


def as_scores(given: Any, name: str, partner: Any = None) -> Scores:
    """Wrap a bare array as probabilities, with its classes where its partner has them."""
    if isinstance(given, Scores):
        return given
    if isinstance(given, Labels):
        raise TypeError(
            f"{name} must be Probs, Counts, Logits or Linear: Labels can only come first."
        )
    return _bare_scores(given, _inputs.as_numbers(given, name), name, partner)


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


def working_type(*distributions: Scores) -> np.dtype[Any]:
    widest = 0
    for scores in distributions:
        for dtype in scores._float_types:
            if dtype is not None and dtype.itemsize > widest:
                widest = dtype.itemsize
    return _FLOAT32 if 0 < widest < 8 else _FLOAT64


def scores_operand(scores: Scores, name: str, array: AnyArray, dtype: np.dtype[Any]) -> Operand:
    # Counts keep their digits and range: the back end reads them in float64 where that matters.
    is_rounded = scores._untyped and scores._kind != "counts" and not _arrays.is_in_dynamo()
    if is_rounded and array.dtype != dtype:
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    return Operand(
        name, scores._kind, array, scores._temperature, scores._softcap, head=scores._head
    )


def labels_operand(labels: Labels, name: str) -> Operand:
    return Operand(
        name,
        "labels",
        labels._array,
        smoothing=labels._smoothing,
        ignore=labels._ignore,
        columns=labels._columns,
    )


def _rows_shape(scores: Scores, name: str) -> Shape:
    shape = scores._rows_shape
    if not shape:
        raise ValueError(
            f"{name} is a single number, but a distribution has one for each class. For the chance "
            "of one event, use binary_cross_entropy, binary_entropy or surprisal."
        )
    if shape[-1] == 0:
        raise ValueError(f"{name} has no classes: its shape is {scores.shape}.")
    return shape


def _bare_p_as_labels(p: Any, array: AnyArray, q: Scores) -> Labels:
    if not _arrays.is_float(array):
        return Labels._of_integers(p, array)
    if 0 in array.shape:  # an empty list is read as floats
        return Labels(array)
    raise TypeError(
        f"p, of shape {_arrays.shape_of(array)} and type {_arrays.type_of(array)}, has one axis "
        f"fewer than q, of shape {q.shape}. Wrap it in Labels if it holds classes, or in Probs if "
        "it is a distribution for every row." + _binary_hint(q)
    )


def _refuse_bare_one_hot(y: AnyArray, q: Scores) -> None:
    if y.ndim == 0 or y.ndim != len(q.shape) or y.shape != q.shape or 0 in y.shape:
        return
    sign = ""
    if _arrays.is_readable(y):
        y = _arrays.as_numpy(y)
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
    if q.shape == p._rows_shape[:-1] and not _arrays.is_float(q._array):
        return " The truth comes first: pass the labels as p, and the prediction as q."
    return ""


def _job_of_labels(measure: Measure, labels: Labels, name: str, q: Scores) -> Job:
    shape, dtype = _rows_shape(q, "q"), working_type(q)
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
    if labels._classes is not None and labels._classes != classes:
        raise ValueError(
            f"{name} has {labels._classes} classes, but q has {classes}. "
            f"Name every column of q in classes, in order.{_binary_hint(q)}"
        )
    if q._names:
        *rows, named_classes = q._rows_names
        _axis_names.check(labels._names or (), name, tuple(rows), "q")
        _axis_names.check_classes(labels._columns, named_classes, "q")
    operand = scores_operand(q, "q", q._classes_last(), dtype)
    return Job(measure, labels_operand(labels, name), operand, batch, classes, dtype)


def _job_of_scores(
    measure: Measure,
    p: Scores,
    p_name: str,
    q: Scores,
    q_name: str,
    dtype: np.dtype[Any],
    p_kind: Kind | None = None,
) -> Job:
    p_shape, q_shape = _rows_shape(p, p_name), _rows_shape(q, q_name)
    if p._axis != q._axis and len(p_shape) > 1 and len(q_shape) > 1:
        raise ValueError(
            f"{p_name} and {q_name} have their classes on different axes: {p!r} and {q!r}. "
            "Move one of them with moveaxis."
        )
    if p._names and q._names:
        can_grow = p_kind != "values" and p._head is None and q._head is None
        fills = (_NO_MASS[p._kind], _NO_MASS[q._kind]) if can_grow else None
        _axis_names.check(p._rows_names, p_name, q._rows_names, q_name, last="classes", fills=fills)
    classes = q_shape[-1]
    if p_shape[-1] != classes:
        could_be_labels = p_kind is None and p._kind != "logits"
        raise ValueError(
            f"{p_name}, of shape {p.shape}, has {p_shape[-1]} classes, but {q_name}, of shape "
            f"{q.shape}, has {classes}."
            + (
                " Wrap observed classes in Labels, with one for each row and no class axis."
                if could_be_labels
                else ""
            )
            + (_order_hint(p, q) or _binary_hint(q) if p_kind is None else "")
        )
    batch = _arrays.broadcast_shapes(p_shape[:-1], q_shape[:-1])
    if batch is None:
        raise ValueError(
            f"the rows of {p_name}, of shape {p.shape}, do not broadcast with those of "
            f"{q_name}, of shape {q.shape}. Give each batch axis the same size, or size 1."
        )
    p_rows = p._classes_last()
    first = Operand(p_name, p_kind, p_rows) if p_kind else scores_operand(p, p_name, p_rows, dtype)
    second = scores_operand(q, q_name, q._classes_last(), dtype)
    return Job(measure, first, second, batch, classes, dtype)
