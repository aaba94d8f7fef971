"""What a fitted linear model says about rows, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_consistent_length

from natloss._engine import listed
from natloss._kernels.protocol import Array
from natloss._measures.arrays import log_softmax, softmax
from natloss.sklearn import _labels, _weights
from natloss.sklearn._data import working_type
from natloss.sklearn._soft import SoftTargets, is_soft

_BLOCK_ELEMENTS, _FEWEST_ROWS = 2**21, 256


def logits(features: Any, coef: Array, intercept: Array) -> Array:
    found = np.empty((features.shape[0], len(coef)), _result_type(features, coef))
    for rows, block in _blocks(features, coef, intercept):
        found[rows] = block
    return found


def top_columns(features: Any, coef: Array, intercept: Array) -> Array:
    found = np.empty(features.shape[0], np.intp)
    for rows, block in _blocks(features, coef, intercept):
        found[rows] = block[:, 0] > 0 if len(coef) == 1 else block.argmax(axis=1)
    return found


def probabilities(features: Any, coef: Array, intercept: Array, *, log: bool) -> Array:
    scores = logits(features, coef, intercept)
    if len(coef) == 1:
        scores = np.hstack([np.zeros_like(scores), scores])
    step = max(_BLOCK_ELEMENTS // scores.shape[1], 1)
    for start in range(0, len(scores), step):
        block = scores[start : start + step]
        block[...] = log_softmax(block) if log else softmax(block)
    return scores


def accuracy(columns: Array, classes: Array, y: Any, sample_weight: Any) -> float:
    weight = _weights.of_rows(sample_weight, len(columns), signed=True)
    if is_soft(y):
        soft = SoftTargets(y, len(columns), weight)
        soft.require_classes(len(classes))
        hits = soft.array[np.arange(len(columns)), columns].astype(np.float64)
        return float(hits @ soft.factor / soft.row_weight.sum())
    labels = _labels.as_labels(y, "y")
    check_consistent_length(columns, labels)
    found, positions = _labels.distinct(labels, "y")
    keys, known = _labels.keys_of(found), _labels.keys_of(classes)
    if {isinstance(key, str) for key in keys}.isdisjoint(isinstance(key, str) for key in known):
        raise ValueError(
            f"Mix of label input types: y holds {listed(keys)}, but the classes are "
            f"{listed(known)}. Spell the labels as they were spelled for the fit."
        )
    column_of = {key: column for column, key in enumerate(known)}
    truth = np.array([column_of.get(key, -1) for key in keys])[positions]
    return float(np.average(truth == columns, weights=weight))


def _result_type(features: Any, coef: Array) -> np.dtype[Any]:
    return np.result_type(working_type(features), coef)


def _blocks(features: Any, coef: Array, intercept: Array) -> Iterator[tuple[slice, Array]]:
    (rows, width), dtype = features.shape, _result_type(features, coef)
    is_sparse = sparse.issparse(features)
    weight = np.asarray(coef.T, dtype, "C" if is_sparse else "K")
    step = max(_BLOCK_ELEMENTS // (len(coef) + (0 if is_sparse else width)), _FEWEST_ROWS)
    for start in range(0, rows, step):
        some = slice(start, start + step)
        block = (features if rows <= step else features[some]) @ weight
        block += intercept
        yield some, block
