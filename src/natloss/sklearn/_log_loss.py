"""A drop-in for scikit-learn's `log_loss`."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from natloss._distributions import Labels, axis_names, inputs
from natloss._engine import listed
from natloss._kernels import arrays, threads
from natloss._kernels.protocol import Array
from natloss._measures.binary import binary_cross_entropy
from natloss.sklearn import _labels, _weights

# Small enough to stay in cache between the two looks at it.
_CHECKED_AT_ONCE = 2**19


def log_loss(
    y_true: ArrayLike,
    y_proba: ArrayLike | None = None,
    *,
    normalize: bool = True,
    sample_weight: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    y_pred: Any = "deprecated",
    eps: float | None = None,
) -> float:
    """`sklearn.metrics.log_loss`: the mean of -log(the probability given to the true class).

    Only `labels` and the lack of clipping change its results. As there, probabilities are taken as
    given, and rows and columns pair by position. Names that disagree with that give a warning.

    Args:
        y_true: Labels of shape (rows,), or a matrix of 0s and 1s with a column for each class.
        y_proba: Of shape (rows, classes). One column is the probability of the second class.
        normalize: False gives the sum in place of the mean.
        sample_weight: A weight for each row.
        labels: The class of each column, *in that order*. The default is y_true's, sorted.
            scikit-learn always sorts them, so another order gives a warning.
        y_pred: The name of `y_proba` before scikit-learn 1.9.
        eps: Clip probabilities to [eps, 1 - eps]. Without it, a true class given 0 costs `inf`.

    >>> round(log_loss(["b", "a"], [[0.1, 0.9], [0.8, 0.2]]), 6)
    0.164252
    """
    if not isinstance(normalize, bool | np.bool_):
        raise ValueError(f"normalize must be True or False, not {normalize!r:.60}.")
    if eps is not None and not 0 <= (eps := inputs.real_option(eps, "eps")) <= 0.5:
        raise ValueError(f"eps must be from 0 to 0.5, or None for no clipping, not {eps}.")
    if not (isinstance(y_pred, str) and y_pred == "deprecated"):
        if y_proba is not None:
            raise ValueError("Cannot use both y_pred and y_proba: they are one argument.")
        y_proba = y_pred
    if y_proba is None:
        raise TypeError("log_loss needs y_proba, the predicted probabilities.")
    return loss_by_position(y_true, y_proba, labels, sample_weight, normalize, eps, warn=True)


def loss_by_position(
    y_true: Any,
    y_proba: Any,
    labels: Any,
    sample_weight: Any,
    normalize: bool = True,
    eps: float | None = None,
    *,
    warn: bool = False,
) -> float:
    """`log_loss` with checked options. With `warn`, names or labels out of order give a warning."""
    proba = _probabilities(y_proba)
    rows, columns, classes = _true_cells(y_true, labels, proba.shape)
    if warn:
        axis_names.check_rows(
            y_true=y_true, y_proba=y_proba, sample_weight=sample_weight, warn=True
        )
        source = "np.unique(y_true).tolist()" if labels is None else "np.asarray(labels).tolist()"
        if classes is not None:
            _labels.check_columns(y_proba, "y_proba", classes, source, warn=True)
            if labels is not None:
                _warn_if_sorting_matters(classes, proba, columns)
        else:  # y_true is a matrix of 0s and 1s
            a, b = axis_names.names_of(y_true)[1:], axis_names.names_of(y_proba)[1:]
            axis_names.check(a, "y_true", b, "y_proba", last="classes", warn=True)
            if labels is not None:
                _labels.check_columns(y_true, "y_true", _listed_classes(labels), source, warn=True)
    weight = _weights.sample_weights(sample_weight, len(proba), signed=True)
    _check_values(proba)

    if proba.shape[1] == 1:
        happened, given = columns, proba[rows, 0].astype(np.float64)
    else:
        happened, given = np.ones(len(rows), np.int64), proba[rows, columns].astype(np.float64)
    if eps:
        # 1 - eps may round to 1, so clip the probability of what happened, not of the second class.
        is_clipped = np.where(happened, given, 1 - given) < eps
        is_capped = np.where(happened, 1 - given, given) < eps
        happened = np.where(is_clipped | is_capped, is_clipped, happened)
        given[is_clipped | is_capped] = eps
    total = binary_cross_entropy(
        Labels(happened),
        given,
        sample_weight=None if weight is None else weight[rows],
        reduction="sum",
    )
    if not normalize:
        return float(total)
    if not (denominator := len(proba) if weight is None else float(weight.sum())):
        raise ValueError("sample_weight's values sum to zero, so there is no mean to take.")
    return float(total) / denominator


def _warn_if_sorting_matters(classes: Array, proba: Array, columns: Array) -> None:
    """Warn if scikit-learn, which takes the columns to be in sorted order, reads other cells."""
    keys, rows = _labels.as_list(classes), np.arange(len(proba))
    try:
        order = sorted(range(len(keys)), key=keys.__getitem__)
    except TypeError:  # scikit-learn refuses such labels
        return
    if order == list(range(len(keys))):
        return
    if proba.shape[1] == 1:
        differs, reordered = (proba != 0.5).any(), "1 - np.asarray(y_proba)"
    else:
        differs = (proba[rows, columns] != proba[rows, np.argsort(order)[columns]]).any()
        reordered = "np.asarray(y_proba)[:, np.argsort(labels)]"
    if differs:
        warnings.warn(
            f"labels {listed(keys)} is not sorted, so this result differs from scikit-learn's: "
            "natloss takes labels as the order of the columns, and scikit-learn takes the columns "
            "to be in sorted order. For this result from both:\n"
            f"    y_proba, labels = {reordered}, np.sort(labels)\n"
            "For scikit-learn's:\n    labels = np.sort(labels)",
            stacklevel=4,
        )


def _probabilities(y_proba: Any) -> Array:
    """y_proba as a matrix of floats, with one column for a binary forecast."""
    proba: Array = check_array(
        _unwrapped(y_proba, "y_proba"),
        ensure_2d=False,
        dtype=[np.float64, np.float32, np.float16],
        ensure_all_finite=False,
        input_name="y_proba",
    )
    return proba.reshape(len(proba), -1)


def _unwrapped(value: Any, name: str) -> Any:
    if isinstance(value, inputs.Wrapped):
        raise TypeError(
            f"{name} must be a plain array. For {type(value).__name__}, use natloss.cross_entropy."
        )
    return arrays.as_numpy(value) if arrays.is_tensor(value) else value


def _true_cells(
    y_true: Any, labels: Any, shape: tuple[int, ...]
) -> tuple[Array, Array, Array | None]:
    """The row and column of each class that happened, and the classes if y_true holds labels."""
    y_true, width = _unwrapped(y_true, "y_true"), max(shape[1], 2)
    classes = None if labels is None else _listed_classes(labels)
    if not hasattr(y_true, "shape"):
        y_true = np.asarray(y_true, _labels.dtype_for(y_true))
    if len(y_true.shape) and y_true.shape[0] != shape[0]:
        raise ValueError(
            "Found input variables with inconsistent numbers of samples: y_true has "
            f"{y_true.shape[0]}, and y_proba {shape[0]}."
        )
    if is_indicator := len(y_true.shape) == 2 and y_true.shape[1] > 1:
        (rows, columns), found = _indicated(y_true), y_true.shape[1]
        described = f"{found} columns"
    else:
        given, rows = _labels.as_labels(y_true, "y_true"), np.arange(shape[0])
        if classes is None:
            classes, columns = _labels.unique(given, "y_true")
            found, described = len(classes), listed(_labels.as_list(classes))
        else:
            found, columns = width, _labels.encode(given, classes, "y_true", "the labels")
    if labels is not None and classes is not None and len(classes) != width:
        raise ValueError(
            f"The number of classes in labels is different from that in y_proba: {len(classes)} vs "
            f"{width}. Name each column, in order."
        )
    if found != width:
        problem = (
            f"y_true contains only one label, {described}."
            if found == 1
            else f"y_true and y_proba contain different number of classes: {found} vs {width}. "
            f"y_true has {described}."
        )
        raise ValueError(f"{problem} Name each column through the labels argument.")
    return rows, columns, None if is_indicator else classes


def _listed_classes(labels: Any) -> Array:
    if isinstance(labels, set | frozenset):
        raise TypeError("labels must list the classes in the order of the columns: a set has none.")
    classes = _labels.as_labels(labels, "labels")
    if len(_labels.unique(classes, "labels")[0]) != len(classes):
        raise ValueError("labels holds a class twice: name each column once, in order.")
    if len(classes) < 2:
        raise ValueError("The labels array needs to contain at least two labels, one a column.")
    return classes


def _indicated(y_true: Any) -> tuple[Array, Array]:
    """The row and column of each 1 in a matrix of 0s and 1s."""
    matrix = check_array(y_true, accept_sparse="csr", input_name="y_true")
    rows, columns = matrix.nonzero()
    if not np.all(matrix[rows, columns] == 1):
        raise ValueError(
            "A y_true with several columns must hold only 0 and 1. For soft targets, use "
            "natloss.cross_entropy."
        )
    return rows, columns


def _check_values(proba: Array) -> None:
    """Raise unless all are from 0 to 1, and warn unless each row sums to 1."""
    step = max(_CHECKED_AT_ONCE // proba.shape[1], 1)
    starts = range(0, len(proba), step)
    # As integers, the bits of any float outside [0, 1] exceed those of 1. So do those of -0.
    bits, one = proba.view(f"u{proba.itemsize}"), np.ones(1, proba.dtype).view(f"u{proba.itemsize}")
    is_suspect, worst_gaps = np.zeros(len(starts), bool), np.zeros(len(starts))

    def look(number: int) -> None:
        rows = slice(starts[number], starts[number] + step)
        is_suspect[number] = bits[rows].max() > one[0]
        if proba.shape[1] > 1:
            with np.errstate(all="ignore"):
                sums = np.einsum("ij->i", proba[rows], dtype=np.result_type(proba, np.float32))
                worst_gaps[number] = max(sums.max() - 1, 1 - sums.min())

    threads.for_each(look, len(starts))
    for number in np.flatnonzero(is_suspect):
        _require_range(proba[starts[number] : starts[number] + step], starts[number])
    if worst_gaps.max() > math.sqrt(np.finfo(proba.dtype).eps) + 1e-8:
        warnings.warn(
            "The y_prob values do not sum to one. Make sure to pass probabilities.", stacklevel=4
        )


def _require_range(block: Array, first_row: int) -> None:
    if (is_valid := (block >= 0) & (block <= 1)).all():
        return
    row, column = np.unravel_index(is_valid.argmin(), block.shape)
    value = block[row, column]
    if np.isfinite(value):
        problem = "values greater than 1" if value > 1 else "values lower than 0"
    else:
        problem = "NaN" if np.isnan(value) else "infinity"
    raise ValueError(
        f"y_proba contains {problem}: {value} in row {first_row + row}, column {column}. Pass "
        "probabilities, such as predict_proba gives."
    )
