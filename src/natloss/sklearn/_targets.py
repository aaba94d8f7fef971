"""Reads labels or soft targets, with their weights, into the form that the kernels take."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_consistent_length

from natloss._distributions import Counts, Labels, Probs, Scores
from natloss._kernels import arrays
from natloss._kernels.protocol import SUM_TOLERANCE, Array, Kind
from natloss.sklearn import _labels, _weights

# Just within the kernels' own, whose sums are rounded differently.
_SUM_TOLERANCE = SUM_TOLERANCE - 9e-7


class Targets(NamedTuple):
    """What a fit aims at, with sample weights and class weights worked in."""

    classes: Array
    kind: Kind
    #: With two classes, one column: the label, or the probability of the second class.
    array: Array
    #: The weight of each class, summed over the rows.
    totals: Array
    #: The weight of each row. None stands for ones.
    weight: Array | None
    #: For soft targets the kernels apply class weights, and so need rows' weights without them.
    kernel_weight: Array | None
    kernel_class_weight: Array | None = None

    def take(self, rows: Array) -> Targets:
        """The targets of a minibatch. `totals` stay those of all rows."""
        weight = None if self.kernel_weight is None else self.kernel_weight[rows]
        return self._replace(array=self.array[rows], weight=None, kernel_weight=weight)


def is_soft(y: Any) -> bool:
    """Whether y is `Probs` or `Counts`, and not labels. It refuses every other wrapper."""
    if isinstance(y, Labels):
        raise TypeError("y must be plain labels here: pass them without the Labels wrapper.")
    if isinstance(y, Scores) and not isinstance(y, Probs | Counts):
        raise TypeError(
            f"soft targets must be Probs or Counts, not {type(y).__name__}. For a teacher's "
            "logits z, pass natloss.Probs(natloss.softmax(z))."
        )
    return isinstance(y, Scores)


class SoftTargets:
    """A checked distribution for each row, not copied. A row of counts is that many labels."""

    def __init__(self, y: Scores, rows: int, weight: Array | None, classes: int | None) -> None:
        self.kind: Kind = "counts" if isinstance(y, Counts) else "probs"
        self.array = array = arrays.as_numpy(y._classes_last())
        if array.ndim != 2 or len(array) != rows or array.shape[1] < 2:
            raise ValueError(
                f"y has shape {array.shape}, but soft targets need one row for each of the {rows} "
                "samples, and a column for each of at least 2 classes."
            )
        with np.errstate(all="ignore"):
            sums = array.sum(axis=1, dtype=np.float64)
            self._check_values(sums)
        weight = np.ones(rows) if weight is None else weight
        #: The weight of each row, before any class weights.
        self.row_weight: Array = weight * sums if self.kind == "counts" else weight
        #: Turns a row's entries into the weights of its labels.
        self.factor: Array = weight if self.kind == "counts" else weight / sums
        if not self.row_weight.any():
            raise ValueError("y holds no count in any row whose sample_weight is not zero.")
        if classes not in (None, array.shape[1]):
            raise ValueError(
                f"y has {array.shape[1]} columns, but the model has {classes} classes: give one "
                "column for each, in the order of classes_."
            )

    def weighted_rows(self, class_weight: Array) -> Array:
        """The weight of each row, with these class weights."""
        sums: Array = np.einsum("ij,j->i", self.array, class_weight, dtype=np.float64)
        return sums * self.factor

    def _check_values(self, sums: Array) -> None:
        if not (is_finite := np.isfinite(sums)).all():
            raise ValueError(f"row {is_finite.argmin()} of y contains NaN or infinity: drop it.")
        if self.array.min() < 0:
            row = int(np.argmax(self.array.min(axis=1) < 0))
            raise ValueError(
                f"row {row} of y has a negative entry, {self.array[row].min()}. For logits z, "
                "pass natloss.Probs(natloss.softmax(z))."
            )
        if self.kind == "probs" and (is_off := abs(sums - 1) > _SUM_TOLERANCE).any():
            row = int(is_off.argmax())
            raise ValueError(f"row {row} of y sums to {sums[row]:.6g}: wrap counts in Counts.")


def read_targets(
    features: Any, y: Any, sample_weight: Any, class_weight: Any, classes: Array | None
) -> Targets:
    """Check y and the weights. If `classes` is None, the classes are those found in y."""
    rows = features.shape[0]
    weight = _weights.sample_weights(sample_weight, rows)
    if is_soft(y):
        soft = SoftTargets(y, rows, weight, None if classes is None else len(classes))
        classes = np.arange(soft.array.shape[1]) if classes is None else classes
        return _from_soft(soft, classes, class_weight)
    labels = _labels.as_labels(y, "y", warn=True)
    check_consistent_length(features, labels)
    if classes is None:
        classes, columns = _labels.unique(labels, "y")
    else:
        columns = _labels.encode(labels, classes, "y", "the classes")
    if len(classes) < 2:
        raise ValueError(
            "A classifier needs samples of at least 2 classes, but the data contains only one "
            f"class: {_labels.as_list(classes)[0]!r}."
        )
    totals = np.bincount(columns, weight, len(classes)).astype(np.float64)
    if (by_class := _weights.class_weights(class_weight, classes, totals)) is not None:
        weight = by_class[columns] if weight is None else by_class[columns] * weight
        totals = totals * by_class
    array = columns[:, np.newaxis] if len(classes) == 2 else columns
    return Targets(classes, "labels", array, totals, weight, weight)


def _from_soft(soft: SoftTargets, classes: Array, class_weight: Any) -> Targets:
    totals = np.einsum("i,ij->j", soft.factor, soft.array, dtype=np.float64)
    weight = soft.row_weight
    if (by_class := _weights.class_weights(class_weight, classes, totals)) is not None:
        totals, weight = totals * by_class, soft.weighted_rows(by_class)
    if len(classes) == 2:
        second = soft.weighted_rows(np.array([0, 1 if by_class is None else by_class[1]], float))
        share = np.divide(second, weight, out=np.zeros(len(weight)), where=weight > 0)
        column = np.minimum(share, 1)[:, np.newaxis]
        return Targets(classes, "probs", column, totals, weight, weight)
    if by_class is None:
        return Targets(classes, soft.kind, soft.array, totals, weight, weight)
    largest = by_class.max() or 1  # the kernels hold class weights in the working type
    for_kernels = soft.row_weight * largest, by_class / largest
    return Targets(classes, soft.kind, soft.array, totals, weight, *for_kernels)
