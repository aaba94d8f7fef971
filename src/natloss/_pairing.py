"""Makes a job from a measure's arguments: what bare arrays mean, and whether shapes agree."""

from __future__ import annotations

from typing import Any

import numpy as np

from natloss import _class_names, _inputs
from natloss._distributions import Labels, Logits, Probs, Scores
from natloss._kernels.protocol import UNLIMITED_CLASSES, Array, Job, Kind, Measure, Operand, Shape

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def job_of_one(measure: Measure, given: Any, name: str) -> Job:
    if isinstance(given, Labels):
        if given._classes is None and given._smoothing:
            raise ValueError(
                f"{name} is smoothed over an unknown number of classes: give Labels its classes."
            )
        classes = given._classes or UNLIMITED_CLASSES
        return Job(measure, labels_operand(given, name), None, given.shape, classes, _FLOAT64)
    scores = as_scores(given, name)
    array, dtype = _rows(scores, name), working_type(scores)
    operand = scores_operand(scores, name, array, dtype)
    return Job(measure, None, operand, array.shape[:-1], array.shape[-1], dtype)


def job_of_two(measure: Measure, p: Any, q: Any) -> Job:
    return job_of_read(measure, *read_two(p, q))


def read_two(p: Any, q: Any) -> tuple[Scores | Labels, Scores]:
    """Both arguments as wrappers."""
    q_scores = as_scores(q, "q", partner=p)
    if isinstance(p, Scores | Labels):
        return p, q_scores
    array = _inputs.as_numbers(p, "p")
    if array.ndim == q_scores._array.ndim - 1:
        return _bare_p_as_labels(array, q_scores), q_scores
    return _bare_scores(p, array, "p", q_scores), q_scores


def job_of_read(measure: Measure, p: Scores | Labels, q: Scores) -> Job:
    if isinstance(p, Labels):
        return _job_of_labels(measure, p, "p", q)
    return _job_of_scores(measure, p, "p", q, "q", working_type(p, q))


def job_of_observed(measure: Measure, y: Any, q: Any) -> Job:
    q_scores = as_scores(q, "q", partner=y)
    if isinstance(y, Probs):
        dtype = working_type(y, q_scores)
        return _job_of_scores(measure, y, "y", q_scores, "q", dtype, p_kind="one_hot")
    if isinstance(y, Scores):
        raise TypeError(
            f"y must be labels, or one-hot rows in Probs, not {type(y).__name__}. "
            "To compare two distributions, use cross_entropy."
        )
    if not isinstance(y, Labels):
        y = Labels(y)
        _refuse_bare_one_hot(y._array, q_scores)
    if y._smoothing:
        raise ValueError(
            f"{measure} is of the observed class, so y cannot be smoothed. Use cross_entropy."
        )
    return _job_of_labels(measure, y, "y", q_scores)


def job_of_expectation(values: Any, p: Any) -> Job:
    p_scores = as_scores(p, "p")
    if isinstance(values, Scores | Labels):
        raise TypeError("values must be a plain array: the distribution is the second argument.")
    outcomes = as_scores(values, "values", partner=p_scores)
    dtype = working_type(p_scores)
    return _job_of_scores("expectation", outcomes, "values", p_scores, "p", dtype, p_kind="values")


def as_scores(given: Any, name: str, partner: Any = None) -> Scores:
    """A bare array is probabilities, on its partner's axis."""
    if isinstance(given, Scores):
        return given
    if isinstance(given, Labels):
        raise TypeError(
            f"{name} must be Probs, Counts or Logits: Labels can only be the first argument."
        )
    return _bare_scores(given, _inputs.as_numbers(given, name), name, partner)


def _bare_scores(given: Any, array: Array, name: str, partner: Any) -> Scores:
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
    sizes = [
        scores._array.itemsize
        for scores in distributions
        if not scores._untyped and _inputs.is_float(scores._array.dtype)
    ]
    return _FLOAT32 if sizes and max(sizes) < 8 else _FLOAT64


def scores_operand(scores: Scores, name: str, array: Array, dtype: np.dtype[Any]) -> Operand:
    # Counts keep their digits and range: the back end reads them in float64 where that matters.
    if scores._untyped and scores._kind != "counts" and array.dtype != dtype:
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    return Operand(name, scores._kind, array, scores._temperature, scores._softcap)


def labels_operand(labels: Labels, name: str) -> Operand:
    return Operand(
        name,
        "labels",
        labels._array,
        smoothing=labels._smoothing,
        ignore=labels._ignore,
        columns=labels._columns,
    )


def _rows(scores: Scores, name: str) -> Array:
    array = scores._classes_last()
    if array.ndim == 0:
        raise ValueError(
            f"{name} is a single number, but a distribution has one for each class. For the chance "
            "of one event, use binary_cross_entropy, binary_entropy or surprisal."
        )
    if array.shape[-1] == 0:
        raise ValueError(f"{name} has no classes: its shape is {scores.shape}.")
    return array


def _bare_p_as_labels(array: Array, q: Scores) -> Labels:
    if array.dtype.kind in "iub" or array.size == 0:
        return Labels(array)
    raise TypeError(
        f"p, of shape {array.shape} and type {array.dtype}, has one axis fewer than q, of shape "
        f"{q.shape}. Wrap it in Labels if it holds classes, or in Probs if it is a distribution "
        "for every row." + _binary_hint(q)
    )


def _refuse_bare_one_hot(y: Array, q: Scores) -> None:
    if y.shape != q.shape or y.ndim == 0 or y.size == 0:
        return
    ones = y == 1
    if (ones.sum(axis=q._axis) == 1).all() and (ones | (y == 0)).all():
        raise ValueError(
            f"y has the shape of q, {q.shape}, and a single 1 in each row. Wrap it in Labels if "
            "each entry is an observed class, or in Probs if it is one-hot." + _binary_hint(q)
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


def _job_of_labels(measure: Measure, labels: Labels, name: str, q: Scores) -> Job:
    array, dtype = _rows(q, "q"), working_type(q)
    classes = array.shape[-1]
    if array.ndim > 1 and labels.shape != array.shape[:-1]:
        fix = "Wrap one-hot rows in Probs." if labels.shape == q.shape else "Give one for each row."
        for axis in range(len(q.shape)):
            if labels.shape == q.shape[:axis] + q.shape[axis + 1 :]:
                fix = f"If the classes are on axis {axis} of q, wrap it with axis={axis}."
        raise ValueError(
            f"{name} has labels of shape {labels.shape}, but q, of shape {q.shape}, has rows of "
            f"shape {array.shape[:-1]}. {fix}{_binary_hint(q)}"
        )
    if labels._classes not in (None, classes):
        raise ValueError(
            f"{name} has {labels._classes} classes, but q has {classes}. "
            f"Name every column of q in classes, in order.{_binary_hint(q)}"
        )
    _class_names.require_order(q._names, "q", labels._columns)
    operand = _broadcast(scores_operand(q, "q", array, dtype), labels.shape)
    return Job(measure, labels_operand(labels, name), operand, labels.shape, classes, dtype)


def _job_of_scores(
    measure: Measure,
    p: Scores,
    p_name: str,
    q: Scores,
    q_name: str,
    dtype: np.dtype[Any],
    p_kind: Kind | None = None,
) -> Job:
    p_rows, q_rows = _rows(p, p_name), _rows(q, q_name)
    if p._axis != q._axis and p_rows.ndim > 1 and q_rows.ndim > 1:
        raise ValueError(
            f"{p_name} and {q_name} have their classes on different axes: {p!r} and {q!r}. "
            "Move one of them with np.moveaxis."
        )
    _class_names.require_same(p._names, p_name, q._names, q_name)
    classes, batch = q_rows.shape[-1], q_rows.shape[:-1]
    if p_rows.shape[-1] != classes:
        could_be_labels = p_kind is None and not isinstance(p, Logits)
        raise ValueError(
            f"{p_name}, of shape {p.shape}, has {p_rows.shape[-1]} classes, but {q_name}, of shape "
            f"{q.shape}, has {classes}."
            + (
                " Wrap observed classes in Labels, with one for each row."
                if could_be_labels
                else ""
            )
            + (_binary_hint(q) if p_kind is None else "")
        )
    if p_rows.shape[:-1] != batch:
        try:
            batch = np.broadcast_shapes(p_rows.shape[:-1], batch)
        except ValueError:
            raise ValueError(
                f"the rows of {p_name}, of shape {p.shape}, do not broadcast with those of "
                f"{q_name}, of shape {q.shape}. Give each batch axis the same size, or size 1."
            ) from None
    first = Operand(p_name, p_kind, p_rows) if p_kind else scores_operand(p, p_name, p_rows, dtype)
    second = scores_operand(q, q_name, q_rows, dtype)
    return Job(measure, _broadcast(first, batch), _broadcast(second, batch), batch, classes, dtype)


def _broadcast(operand: Operand, batch: Shape) -> Operand:
    if operand.array.shape[:-1] != batch:
        operand.given_batch = operand.array.shape[:-1]
        operand.array = np.broadcast_to(operand.array, (*batch, operand.array.shape[-1]))
    return operand
