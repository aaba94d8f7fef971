"""Soft targets: a distribution over the classes 0..K-1 in each row."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from natloss._distributions import Counts, Labels, Probs, Scores
from natloss._kernels import arrays
from natloss._kernels.protocol import SUM_TOLERANCE, Array

# Just within the kernels' own, whose sums are rounded differently.
_SUM_TOLERANCE = SUM_TOLERANCE - 9e-7


def is_soft(y: Any) -> bool:
    if isinstance(y, Labels):
        raise TypeError("y must be plain labels here: pass them without the Labels wrapper.")
    if isinstance(y, Scores) and not isinstance(y, Probs | Counts):
        raise TypeError(
            f"soft targets must be Probs or Counts, not {type(y).__name__}. For a teacher's "
            "logits z, pass natloss.Probs(natloss.softmax(z))."
        )
    return isinstance(y, Scores)


class SoftTargets:
    """Checked, and not copied. A row of counts stands for that many labels."""

    def __init__(self, y: Scores, rows: int, sample_weight: Array | None) -> None:
        self.kind: Literal["probs", "counts"] = "counts" if isinstance(y, Counts) else "probs"
        self.array = array = arrays.as_numpy(y._classes_last())
        if array.ndim != 2 or len(array) != rows or array.shape[1] < 2:
            raise ValueError(
                f"y has shape {array.shape}, but soft targets need one row for each of the {rows} "
                "samples, and a column for each of at least 2 classes."
            )
        with np.errstate(all="ignore"):
            self.sums: Array = array.sum(axis=1, dtype=np.float64)
            self._check()
        weight = np.ones(rows) if sample_weight is None else sample_weight
        #: Of each row, before any class weights.
        self.row_weight: Array = weight * self.sums if self.kind == "counts" else weight
        #: Turns a row's entries into the weights of its labels.
        self.factor: Array = weight if self.kind == "counts" else weight / self.sums
        if not self.row_weight.any():
            raise ValueError("y holds no count in any row whose sample_weight is not zero.")

    @property
    def classes(self) -> int:
        return int(self.array.shape[1])

    def require_classes(self, count: int) -> None:
        if self.classes != count:
            raise ValueError(
                f"y has {self.classes} columns, but the model has {count} classes: give one "
                "column for each, in the order of classes_."
            )

    def class_totals(self) -> Array:
        totals: Array = np.einsum("i,ij->j", self.factor, self.array, dtype=np.float64)
        return totals

    def weighted_rows(self, class_weight: Array) -> Array:
        sums: Array = np.einsum("ij,j->i", self.array, class_weight, dtype=np.float64)
        return sums * self.factor

    def _check(self) -> None:
        if not (is_finite := np.isfinite(self.sums)).all():
            raise ValueError(f"row {is_finite.argmin()} of y contains NaN or infinity: drop it.")
        if self.array.min() < 0:
            row = int(np.argmax(self.array.min(axis=1) < 0))
            raise ValueError(
                f"row {row} of y has a negative entry, {self.array[row].min()}. For logits z, "
                "pass natloss.Probs(natloss.softmax(z))."
            )
        if self.kind == "probs" and (is_off := abs(self.sums - 1) > _SUM_TOLERANCE).any():
            row = int(is_off.argmax())
            raise ValueError(f"row {row} of y sums to {self.sums[row]:.6g}: wrap counts in Counts.")
