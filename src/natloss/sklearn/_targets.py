"""What a fit aims at, with every weight worked in, in the form that the kernels take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array, Kind
from natloss.sklearn import _weights
from natloss.sklearn._soft import SoftTargets


@dataclass(frozen=True)
class Targets:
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

    @property
    def logits(self) -> int:
        """Two classes share one logit."""
        return 1 if len(self.totals) == 2 else len(self.totals)

    def take(self, rows: Array) -> Targets:
        """`totals` stay those of all rows."""
        weight = None if self.kernel_weight is None else self.kernel_weight[rows]
        return replace(self, array=self.array[rows], weight=None, kernel_weight=weight)


def of_labels(
    columns: Array, classes: Array, sample_weight: Array | None, class_weight: Any
) -> Targets:
    weight = sample_weight
    totals = np.bincount(columns, weight, len(classes)).astype(np.float64)
    if (by_class := _weights.of_classes(class_weight, classes, totals)) is not None:
        weight = by_class[columns] if weight is None else by_class[columns] * weight
        totals = totals * by_class
    array = columns[:, np.newaxis] if len(classes) == 2 else columns
    return Targets("labels", array, totals, weight, weight)


def of_soft(soft: SoftTargets, classes: Array, class_weight: Any) -> Targets:
    totals, weight = soft.class_totals(), soft.row_weight
    if (by_class := _weights.of_classes(class_weight, classes, totals)) is not None:
        totals, weight = totals * by_class, soft.weighted_rows(by_class)
    if len(classes) == 2:
        second = soft.weighted_rows(np.array([0, 1 if by_class is None else by_class[1]], float))
        share = np.divide(second, weight, out=np.zeros(len(weight)), where=weight > 0)
        return Targets("probs", np.minimum(share, 1)[:, np.newaxis], totals, weight, weight)
    if by_class is None:
        return Targets(soft.kind, soft.array, totals, weight, weight)
    largest = by_class.max() or 1  # the kernels hold class weights in the working type
    return Targets(
        soft.kind, soft.array, totals, weight, soft.row_weight * largest, by_class / largest
    )
