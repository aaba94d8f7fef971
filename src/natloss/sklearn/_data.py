"""Checks what is passed to `fit` and `partial_fit`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import check_consistent_length, validate_data

from natloss._distributions import axis_names
from natloss._engine import listed
from natloss._kernels import arrays
from natloss._kernels.protocol import Array
from natloss.sklearn import _labels, _names, _targets, _weights
from natloss.sklearn._soft import SoftTargets, is_soft


class Data(NamedTuple):
    #: An array, or a CSR matrix.
    features: Any
    classes: Array
    targets: _targets.Targets


def working_type(features: Any) -> np.dtype[Any]:
    return np.dtype(np.float32 if features.dtype == np.float32 else np.float64)


def features_of(estimator: Any, X: Any, *, reset: bool, check_finite: bool = False) -> Any:
    """X as an array or a CSR matrix. A fit finds NaN and infinity later, in `moments_of`."""
    if arrays.is_tensor(X):  # or `array_api_dispatch` would leave it a tensor
        X = arrays.as_numpy(X)
    # A file may be too large to convert, so its blocks are converted as they are used.
    is_file = isinstance(X, np.memmap) and X.dtype.kind in "fiub"
    dtype = None if is_file else [np.float64, np.float32]
    options = {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": check_finite}
    names = _names.polars_columns(X)
    if names is None or not (reset or hasattr(estimator, "feature_names_in_")):
        features = validate_data(estimator, X, reset=reset, **options)
        if not reset:
            _names.check_features(estimator, X)
        elif not hasattr(estimator, "feature_names_in_"):
            estimator._feature_names = _names.column_names(X)
        return features
    # Before 1.9, scikit-learn reads a Polars frame's names by a protocol that Polars 2 dropped.
    if not reset:
        _names.require_features(names, list(estimator.feature_names_in_))
        return check_array(X.to_numpy(), input_name="X", estimator=estimator, **options)
    features = validate_data(estimator, X.to_numpy(), reset=True, **options)
    estimator.feature_names_in_ = np.array(names, object)
    return features


def for_fit(estimator: Any, X: Any, y: Any, sample_weight: Any, *, reset: bool) -> Data:
    axis_names.check_rows(X=X, y=y, sample_weight=sample_weight)
    data = _read(estimator, features_of(estimator, X, reset=reset), y, sample_weight, None)
    if is_soft(y):
        _names.check_columns(y, "y", data.classes, "model.classes_")
    return data


def for_partial_fit(
    estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any, known: Array | None
) -> Data:
    if isinstance(estimator.class_weight, str):
        raise ValueError(
            "class_weight 'balanced' is not supported for partial_fit, which sees only part of y. "
            "Pass a dict, made by sklearn.utils.class_weight.compute_class_weight from a sample."
        )
    if classes is not None:
        given, _ = _labels.distinct(_labels.as_labels(classes, "classes"), "classes")
        if known is not None and _labels.keys_of(given) != _labels.keys_of(known):
            raise ValueError(
                f"classes={listed(_labels.keys_of(given))} is not the same as on the last "
                f"call, {listed(_labels.keys_of(known))}. To change them, start afresh."
            )
    elif known is None and not is_soft(y):
        raise ValueError("classes must be passed on the first call to partial_fit.")
    features = features_of(estimator, X, reset=known is None)
    if known is None and classes is not None:
        known = given
    axis_names.check_rows(X=X, y=y, sample_weight=sample_weight)
    data = _read(estimator, features, y, sample_weight, known)
    if is_soft(y) and hasattr(estimator, "classes_"):
        _names.check_soft_targets(estimator, y, "y")
    elif is_soft(y):
        _names.check_columns(y, "y", data.classes, "sorted(classes)")
    return data


def _read(estimator: Any, features: Any, y: Any, sample_weight: Any, known: Array | None) -> Data:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    rows = features.shape[0]
    weight = _weights.of_rows(sample_weight, rows)
    if is_soft(y):
        soft = SoftTargets(y, rows, weight)
        classes = np.arange(soft.classes) if known is None else known
        soft.require_classes(len(classes))
        targets = _targets.of_soft(soft, classes, estimator.class_weight)
    else:
        labels = _labels.as_labels(y, "y", warn=True)
        check_consistent_length(features, labels)
        if known is None:
            classes, columns = _labels.distinct(labels, "y")
        else:
            classes, columns = known, _labels.columns_of(labels, known, "y", "the classes")
        if len(classes) < 2:
            raise ValueError(
                "A classifier needs samples of at least 2 classes, but the data contains only one "
                f"class: {_labels.keys_of(classes)[0]!r}."
            )
        targets = _targets.of_labels(columns, classes, weight, estimator.class_weight)
    if not targets.totals.any():
        raise ValueError("class_weight leaves every row with a weight of zero.")
    return Data(features, classes, targets)
