"""Checks that what scikit-learn's conventions pair by position does not disagree by name."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from natloss._distributions import Scores, axis_names
from natloss._engine import listed
from natloss._kernels.protocol import Array
from natloss.sklearn._labels import keys_of


def check_rows(*, warn: bool = False, **arguments: Any) -> None:
    """Refuse, or warn of, two arguments that name the same rows in another order."""
    named = {name: axes[:1] for name, value in arguments.items() if (axes := _axes_of(value))}
    for (a_name, a), (b_name, b) in combinations(named.items(), 2):
        axis_names.check(a, a_name, b, b_name, warn=warn)


def check_columns(
    table: Any, name: str, classes: Array, source: str, *, warn: bool = False
) -> None:
    """Refuse, or warn of, a table that names these classes in another order.

    `source` is the code that gives the classes, for the message.
    """
    if len(axes := _axes_of(table)) == 2:
        keys = keys_of(classes)
        names = None if keys == list(range(len(keys))) else keys
        axis_names.check_classes(names, axes[1], name, source=source, warn=warn)


def check_indicator(y_true: Any, y_proba: Any) -> None:
    """Warn of a matrix of 0s and 1s whose columns are in another order than the probabilities'."""
    a, b = _axes_of(y_true)[1:], _axes_of(y_proba)[1:]
    axis_names.check(a, "y_true", b, "y_proba", last="classes", warn=True)


def check_soft_targets(estimator: Any, y: Any, name: str) -> None:
    """Refuse soft targets whose columns are not in the order of those that were fitted."""
    if hasattr(estimator, "classes_"):
        check_columns(y, name, np.asarray(estimator.classes_), "model.classes_")
    if (fitted := getattr(estimator, "_target_names", None)) and (axes := _axes_of(y)):
        axis_names.check_classes(fitted, axes[-1], name, source=repr(fitted))


def target_names(y: Any) -> list[Any] | None:
    """The names of the columns of soft targets, unless they have none or only default ones."""
    axis = y._rows_names[-1] if isinstance(y, Scores) and y._names else None
    return None if axis is None or axis.names is None or axis.is_default else list(axis.names)


def polars_columns(X: Any) -> list[str] | None:
    """The names of the columns of a Polars frame, or None for anything else."""
    axis = (_axes_of(X) or [None])[-1]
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


def _axes_of(value: Any) -> axis_names.Axes:
    return value._rows_names if isinstance(value, Scores) else axis_names.axes_of(value) or ()
