"""Reads the names along the axes of a data frame, a series or a labelled array."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Hashable
from typing import Any, Literal, NamedTuple

import numpy as np

from natloss._distributions.inputs import Wrapped
from natloss._kernels import arrays
from natloss._kernels.labels import is_missing

_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")
_UNNAMED = (np.ndarray, type(None), list, tuple, int, float)


class Axis(NamedTuple):
    """The names along one axis, and enough about their container to say how to reorder it.

    Pickled wrappers hold these, so this module's path and the fields' order are a stored format.
    """

    library: Literal["pandas", "xarray", "polars", "polars struct", "pyarrow", "list"]
    #: Among the container's axes.
    position: int
    #: A pandas index or an array of objects. None for an xarray dimension without coordinates.
    names: Any
    #: The library made the names up, as pandas does with 0, 1, 2 and so on.
    is_default: bool = False
    #: Two strict axes of classes must have equal names. Others may have unrelated ones.
    is_strict: bool = False
    #: xarray's names for all the container's dimensions.
    dims: tuple[Hashable, ...] = ()
    #: What a message calls the container, if it is only a part of an argument.
    variable: str = ""


#: An entry for each axis of an array, which is None where that axis has no names.
Axes = tuple[Axis | None, ...]


def axes_of(value: Any, variable: str = "", *, strict: bool = False) -> Axes | None:
    """The names on each axis of a container, or None if it is of a kind that has none.

    `strict` applies to pandas alone, whose `value_counts` leaves out the classes that it lacks.
    """
    if isinstance(value, _UNNAMED) or arrays.is_tensor(value):
        return None
    if _is_instance(value, "pandas", "Series", "DataFrame"):
        return tuple(
            of_index(index, position)._replace(is_strict=strict, variable=variable)
            for position, index in enumerate(value.axes)
        )
    if _is_instance(value, "xarray", "DataArray"):
        return tuple(
            Axis("xarray", position, value.indexes.get(dim), dims=value.dims, variable=variable)
            for position, dim in enumerate(value.dims)
        )
    if _is_instance(value, "polars", "DataFrame"):
        is_default = all(name == f"column_{k}" for k, name in enumerate(value.columns))
        return None, Axis("polars", 1, as_names(value.columns), is_default, variable=variable)
    if _is_instance(value, "polars", "Series") and hasattr(value.dtype, "fields"):
        return None, Axis("polars struct", 1, as_names(value.struct.fields), variable=variable)
    if _is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return None, Axis("pyarrow", 1, as_names(value.column_names), variable=variable)
    return None


def names_of(value: Any) -> Axes:
    """The names on each axis of a container or a wrapper, with a wrapper's classes last."""
    if isinstance(value, Wrapped):
        return getattr(value, "_rows_names", None) or getattr(value, "_names", None) or ()
    return axes_of(value) or ()


def column_names(table: Any) -> list[Any] | None:
    """The names of a table's columns, unless it has none or only default ones."""
    axes = names_of(table)
    axis = axes[1] if len(axes) == 2 else None
    return None if axis is None or axis.names is None or axis.is_default else axis.names.tolist()


def of_index(index: Any, position: int) -> Axis:
    """The axis that a pandas index names."""
    is_default = (
        index.name is None
        and index.dtype.kind == "i"
        and index.equals(sys.modules["pandas"].RangeIndex(len(index)))
    )
    return Axis("pandas", position, index, is_default)


def as_names(names: Collection[Hashable]) -> Any:
    """An array with one object for each name, even where the names are tuples."""
    return np.fromiter(names, object, len(names))


def keys_of(names: Any) -> list[Hashable]:
    """Names in the form in which they are compared: Polars and CSV files spell 1 as "1"."""
    return [
        (int(name) if _INTEGER.fullmatch(name) else name)
        if isinstance(name, str)
        else (None if is_missing(name) else name)
        for name in names
    ]


def are_indexes(a: Axis, b: Axis) -> bool:
    """Whether both keep their names in a pandas index, as xarray does too."""
    return {a.library, b.library} <= {"pandas", "xarray"}


def indexed(axes: Axes, key: Any) -> Axes:
    """The axes of `array[key]`, for a valid key.

    Integers and slices keep names, and so does a lone list of rows. Other keys mix the axes, and
    give an empty tuple.
    """
    parts = list(key) if isinstance(key, tuple) else [key]
    arrays = [part for part in parts if not (part is None or part is ... or type(part) is slice)]
    is_basic = all(np.ndim(part) == 0 and np.asarray(part).dtype != bool for part in arrays)
    if not is_basic and (len(arrays) > 1 or np.ndim(arrays[0]) != 1):
        return ()
    remaining, found = list(axes), list[Axis | None]()
    spanned = len(axes) - sum(part is not None and part is not ... for part in parts)
    for part in parts:
        if part is None:
            found.append(None)
        elif part is ...:
            found, remaining = found + remaining[:spanned], remaining[spanned:]
        elif isinstance(part, slice) or np.ndim(part):
            found.append(_picked(remaining.pop(0), part))
        else:
            remaining.pop(0)
    return (*found, *remaining)


def _picked(axis: Axis | None, rows: Any) -> Axis | None:
    if axis is None or axis.names is None:
        return axis
    if not isinstance(rows, slice):
        rows = arrays.as_numpy(rows) if len(rows) else slice(0)
    return axis._replace(names=axis.names[rows])


def _is_instance(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and any(isinstance(value, getattr(module, c)) for c in classes)
