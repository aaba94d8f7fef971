"""Reads X, and holds its columns to those of the fit."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from natloss._distributions import axis_names
from natloss._engine import listed
from natloss._kernels import arrays


def working_type(features: Any) -> np.dtype[Any]:
    """The float type of the arithmetic: float32 for float32 features, and otherwise float64."""
    return np.dtype(np.float32 if features.dtype == np.float32 else np.float64)


def read_features(model: Any, X: Any, *, reset: bool, check_finite: bool = False) -> Any:
    """X as an array or a CSR matrix. With `reset`, the model records its width and names.

    A fit finds NaN and infinity later, in `moments_of`.
    """
    if arrays.is_tensor(X):  # or `array_api_dispatch` would leave it a tensor
        X = arrays.as_numpy(X)
    # A file may be too large to convert, so its blocks are converted as they are used.
    is_file = isinstance(X, np.memmap) and X.dtype.kind in "fiub"
    dtype = None if is_file else [np.float64, np.float32]
    options = {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": check_finite}
    axis = (axis_names.names_of(X) or [None])[-1]
    # Before 1.9, scikit-learn reads a Polars frame's names by a protocol that Polars 2 dropped.
    is_polars = axis is not None and axis.library == "polars"
    if is_polars and not reset and hasattr(model, "feature_names_in_"):
        _require_polars_columns(X.columns, list(model.feature_names_in_))
        return check_array(X.to_numpy(), input_name="X", estimator=model, **options)
    table = X.to_numpy() if is_polars and reset else X
    features = validate_data(model, table, reset=reset, **options)
    if reset and is_polars:
        model.feature_names_in_ = np.array(X.columns, object)

    # scikit-learn compares only the strings that name a data frame's columns.
    names, is_public = axis_names.column_names(X), hasattr(model, "feature_names_in_")
    if reset:
        model._feature_names = None if is_public else names
    fitted = list(model.feature_names_in_) if is_public else model._feature_names
    if names not in (None, fitted):
        source = "model.feature_names_in_" if is_public else repr(fitted)
        axis_names.check_classes(fitted, axis, "X", source=source, noun="features", warn=not fitted)
    return features


def _require_polars_columns(names: list[str], fitted: list[str]) -> None:
    """Refuse a Polars frame whose columns are not those of the fit, in their order."""
    if names != fitted:
        missing = sorted(set(fitted) - set(names))
        fix = "Select them:\n    X = X.select(list(model.feature_names_in_))"
        raise ValueError(
            "The feature names should match those that were passed during fit, in order: "
            f"{listed(fitted)}. " + (f"X lacks {listed(missing)}." if missing else fix)
        )
