"""Turns labels of any type into column numbers, and checks columns that name classes."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from natloss._distributions import axis_names
from natloss._engine import listed
from natloss._kernels import arrays
from natloss._kernels.labels import is_missing
from natloss._kernels.protocol import Array

_SOFT_HINT = (
    " Wrap soft targets in natloss.Probs or natloss.Counts. If you did, the tool that called fit "
    "has unwrapped them, and takes only labels."
)


def as_labels(y: Any, name: str, *, warn: bool = False) -> Array:
    """Labels as an array of one axis. With `warn`, a column vector gives a warning."""
    if hasattr(y, "toarray"):
        raise ValueError(f"{name} is a sparse matrix, but must list one label for each row.")
    if arrays.is_tensor(y):
        y = arrays.as_numpy(y)
    labels = np.asarray(y, dtype_for(y))
    if labels.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold class labels.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        if warn:
            message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=5)
        return labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(
            f"{name} should be a 1d array, got an array of shape {labels.shape} instead."
            + _SOFT_HINT * (name == "y")
        )
    return labels


def dtype_for(y: Any) -> type | None:
    """`object` for a list of text and other values, all of which NumPy would turn into text."""
    types = set(map(type, y)) if isinstance(y, list | tuple) else ()
    return object if len({issubclass(kind, str) for kind in types}) == 2 else None


def unique(labels: Array, name: str) -> tuple[Array, Array]:
    """The classes, sorted if they can be, and the position of each label among them."""
    if labels.dtype.kind == "O":
        classes, positions = _unique_objects(labels, name)
    elif labels.dtype.kind in "iu" and _is_compact(labels):
        offsets = np.subtract(labels, labels.min(), dtype=np.int64)
        is_present = np.bincount(offsets) > 0
        classes = (np.flatnonzero(is_present) + int(labels.min())).astype(labels.dtype)
        return classes, (np.cumsum(is_present) - 1)[offsets]
    else:
        classes = np.unique(labels)
        positions = np.searchsorted(classes, labels)
    for position, label in enumerate(classes.tolist()):
        if is_missing(label):
            row = int(np.argmax(positions == position))
            raise ValueError(
                f"{name} contains NaN or another missing label, in row {row}: drop such rows."
            )
        if isinstance(label, float | np.floating) and not float(label).is_integer():
            raise ValueError(
                f"Unknown label type: {name} is continuous, as it holds {label}. Give classes: "
                "whole numbers, or names. Soft targets go in natloss.Probs, one column a class."
            )
    return classes, positions


def encode(labels: Array, classes: Array, name: str, classes_name: str) -> Array:
    """The position of each label among `classes`. The two names are for the error's message."""
    found, positions = unique(labels, name)
    columns = {key: column for column, key in enumerate(as_list(classes))}
    keys = as_list(found)
    if unknown := [key for key in keys if key not in columns]:
        raise ValueError(
            f"{name} contains values {listed(unknown)} not belonging to {classes_name} "
            f"{listed(list(columns))}. Every class must be listed there."
        )
    return np.array([columns[key] for key in keys], np.int64)[positions]


def as_list(classes: Array) -> list[Any]:
    """The classes as Python's values, but for times, which `tolist` may turn into integers."""
    return list(classes) if classes.dtype.kind in "mM" else list(classes.tolist())


def check_columns(table: Any, name: str, classes: Any, source: str, *, warn: bool = False) -> None:
    """Refuse, or warn of, a table whose columns name these classes in another order.

    `source` is the code that gives the classes, for the message.
    """
    if len(axes := axis_names.names_of(table)) == 2:
        keys = as_list(np.asarray(classes))
        names = None if keys == list(range(len(keys))) else keys
        axis_names.check_classes(names, axes[1], name, source=source, warn=warn)


def check_fitted_columns(model: Any, y: Any, name: str) -> None:
    """Refuse soft targets whose columns are not in the order of those that were fitted."""
    if hasattr(model, "classes_"):
        check_columns(y, name, model.classes_, "model.classes_")
    if (fitted := getattr(model, "_target_names", None)) and (axes := axis_names.names_of(y)):
        axis_names.check_classes(fitted, axes[-1], name, source=repr(fitted))


def _is_compact(labels: Array) -> bool:
    """Whether integer labels span so short a range that counting is quicker than sorting."""
    low, high = (int(labels.min()), int(labels.max())) if labels.size else (0, 2**63)
    return high < 2**63 and high - low <= labels.size


def _unique_objects(labels: Array, name: str) -> tuple[Array, Array]:
    numbers: dict[Any, int] = {}
    try:
        arrivals = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)
    except TypeError as error:
        raise TypeError(
            f"Unknown label type: {name} must hold one label a row ({error})."
        ) from None
    try:
        ordered = sorted(numbers)
    except TypeError:  # enumerations and mixed types
        ordered = sorted(numbers, key=repr)
    ranks = np.argsort([numbers[label] for label in ordered])
    return np.fromiter(ordered, object, len(ordered)), ranks[arrivals]
