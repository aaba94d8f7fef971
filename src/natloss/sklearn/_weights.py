"""Reads `sample_weight` and `class_weight` by scikit-learn's conventions."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils import check_array

from natloss._engine import listed
from natloss._kernels import arrays
from natloss._kernels.protocol import Array
from natloss.sklearn._labels import as_list


def sample_weights(sample_weight: Any, rows: int, *, signed: bool = False) -> Array | None:
    """The checked weight of each row, in float64. `signed` allows negative ones."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Real):
        sample_weight = np.full(rows, sample_weight)
    elif arrays.is_tensor(sample_weight):  # or `array_api_dispatch` would leave it a tensor
        sample_weight = arrays.as_numpy(sample_weight)
    weights: Array = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but there are {rows} rows: give one weight "
            "for each."
        )
    if not signed and weights.min() < 0:
        row = int(np.argmax(weights < 0))
        raise ValueError(
            f"Negative values in sample_weight, first {weights[row]} in row {row}. To leave a row "
            "out, give it weight 0."
        )
    if not weights.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def class_weights(class_weight: Any, classes: Array, totals: Array) -> Array | None:
    """The checked weight of each class. `totals` is the sample weight that each one has."""
    if class_weight is None:
        return None
    if isinstance(class_weight, str):
        shares = totals * (len(classes) / totals.sum())
        balanced: Array = np.divide(1, shares, out=np.zeros(len(classes)), where=shares > 0)
        return balanced
    keys = as_list(classes)
    # A split may lack a class, so a key that matches none is a mistake only beside a gap.
    known = set(keys)
    strays = [key for key in class_weight if key not in known]
    if strays and (gaps := [key for key in keys if key not in class_weight]):
        raise ValueError(
            f"The classes {listed(gaps)} are not in class_weight, whose keys {listed(strays)} are "
            "not classes. Spell its keys as y spells them."
        )
    for key, weight in class_weight.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"class_weight[{key!r}] is {weight!r}: a weight must be finite and at least 0."
            )
    return np.array([class_weight.get(key, 1) for key in keys], np.float64)
