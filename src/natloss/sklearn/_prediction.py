"""What a fitted linear model says about rows, a block at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_consistent_length

from natloss._engine import listed
from natloss._kernels.protocol import Array
from natloss.sklearn import _labels, _weights
from natloss.sklearn._features import working_type
from natloss.sklearn._targets import SoftTargets, is_soft

_BLOCK_ELEMENTS, _FEWEST_ROWS = 2**21, 256


def map_logits(
    function: Callable[[Array], Any], features: Any, coef: Array, intercept: Array
) -> Array:
    """Apply a function of rows to the logits, of which only a block exists at a time."""
    (rows, width), is_sparse = features.shape, sparse.issparse(features)
    dtype = np.result_type(working_type(features), coef)
    weight = np.asarray(coef.T, dtype, "C" if is_sparse else "K")
    step = max(_BLOCK_ELEMENTS // (len(coef) + (0 if is_sparse else width)), _FEWEST_ROWS)
    for start in range(0, rows, step):
        logits = np.asarray((features if rows <= step else features[start : start + step]) @ weight)
        logits += intercept
        block = function(logits)
        if not start:
            result = np.empty((rows, *block.shape[1:]), block.dtype)
        result[start : start + step] = block
    return result


def top_columns(logits: Array) -> Array:
    """The column of each row's likeliest class. Two classes come as one logit."""
    return (logits[:, 0] > 0).astype(np.intp) if logits.shape[1] == 1 else logits.argmax(axis=1)


def for_each_class(logits: Array) -> Array:
    """The logits with a column for each class: of two classes, the first has logit 0."""
    return np.hstack([np.zeros_like(logits), logits]) if logits.shape[1] == 1 else logits


def accuracy(columns: Array, classes: Array, y: Any, sample_weight: Any) -> float:
    """The weighted share of y, labels or soft targets, that is in the predicted columns."""
    weight = _weights.sample_weights(sample_weight, len(columns), signed=True)
    if is_soft(y):
        soft = SoftTargets(y, len(columns), weight, len(classes))
        hits = soft.array[np.arange(len(columns)), columns].astype(np.float64)
        return float(hits @ soft.factor / soft.row_weight.sum())
    labels = _labels.as_labels(y, "y")
    check_consistent_length(columns, labels)
    found, positions = _labels.unique(labels, "y")
    keys, known = _labels.as_list(found), _labels.as_list(classes)
    if {isinstance(key, str) for key in keys}.isdisjoint(isinstance(key, str) for key in known):
        raise ValueError(
            f"Mix of label input types: y holds {listed(keys)}, but the classes are "
            f"{listed(known)}. Spell the labels as they were spelled for the fit."
        )
    column_of = {key: column for column, key in enumerate(known)}
    truth = np.array([column_of.get(key, -1) for key in keys])[positions]
    return float(np.average(truth == columns, weights=weight))
