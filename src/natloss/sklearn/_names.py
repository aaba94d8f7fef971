"""Checks that what scikit-learn's conventions pair by position does not disagree by name."""

from __future__ import annotations

from typing import Any

import numpy as np

from natloss._distributions import axis_names
from natloss._engine import listed
from natloss._kernels.protocol import Array
from natloss.sklearn._labels import keys_of


def check_columns(
    table: Any, name: str, classes: Array, source: str, *, warn: bool = False
) -> None:
    """Refuse, or warn of, a table that names these classes in another order.

    `source` is the code that gives the classes, for the message.
    """
    if len(axes := axis_names.names_of(table)) == 2:
        keys = keys_of(classes)
        names = None if keys == list(range(len(keys))) else keys
        axis_names.check_classes(names, axes[1], name, source=source, warn=warn)


def check_soft_targets(estimator: Any, y: Any, name: str) -> None:
    """Refuse soft targets whose columns are not in the order of those that were fitted."""
    if hasattr(estimator, "classes_"):
        check_columns(y, name, np.asarray(estimator.classes_), "model.classes_")
    if (fitted := getattr(estimator, "_target_names", None)) and (axes := axis_names.names_of(y)):
        axis_names.check_classes(fitted, axes[-1], name, source=repr(fitted))


def check_features(estimator: Any, X: Any) -> None:
    """Refuse columns in another order than the fit's, where scikit-learn does not read the names.

    It reads only the strings of a data frame. After a fit without names, this only warns.
    """
    is_public = hasattr(estimator, "feature_names_in_")
    fitted = list(estimator.feature_names_in_) if is_public else estimator._feature_names
    if column_names(X) not in (None, fitted):
        source = "model.feature_names_in_" if is_public else repr(fitted)
        axis = axis_names.names_of(X)[1]
        axis_names.check_classes(fitted, axis, "X", source=source, noun="features", warn=not fitted)


def column_names(table: Any) -> list[Any] | None:
    """The names of a table's columns, unless it has none or only default ones."""
    axes = axis_names.names_of(table)
    axis = axes[1] if len(axes) == 2 else None
    return None if axis is None or axis.names is None or axis.is_default else axis.names.tolist()


def polars_columns(X: Any) -> list[str] | None:
    """The names of the columns of a Polars frame, or None for anything else."""
    axis = (axis_names.names_of(X) or [None])[-1]
    return list(axis.names) if axis is not None and axis.library == "polars" else None


def require_features(names: list[str], fitted: list[str]) -> None:
    """Refuse a Polars frame whose columns are not those of the fit, in their order."""
    if names != fitted:
        missing = sorted(set(fitted) - set(names))
        fix = "Select them:\n    X = X.select(list(model.feature_names_in_))"
        raise ValueError(
            "The feature names should match those that were passed during fit, in order: "
            f"{listed(fitted)}. " + (f"X lacks {listed(missing)}." if missing else fix)
        )
