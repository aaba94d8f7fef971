"""Puts new values in a copy of a frame, an array, or nested lists and dicts."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from natloss._kernels import arrays
from natloss._kernels.protocol import Array
from natloss.scoring._calibration.applying import Calibrated
from natloss.scoring._reading.pandas_index import index_of


def replaced(data: Any, new: Calibrated) -> Any:
    """A copy of the object that `new` was read from, with its values in their columns."""
    if new.table.names is None:
        return _in_array(data, new)
    values = {column.header: each for column, each in new.values.items()}
    if isinstance(data, pl.LazyFrame):
        return replaced(data.collect(), new).lazy()
    if isinstance(data, pl.DataFrame):
        return pl.DataFrame([_in_column(each, each.name, values) for each in data])
    if isinstance(data, Mapping):
        return {name: _in_column(data[name], name, values) for name in data}
    if index_of(data) is not None and data.ndim == 2:
        data = data.copy()
        for position, name in enumerate(data.columns):
            data.isetitem(position, _in_column(data.iloc[:, position], name, values))
        return data
    if isinstance(data, np.ndarray) and (names := data.dtype.names):
        columns = [_in_column(data[name], name, values) for name in names]
        types = [(name, c.dtype, c.shape[1:]) for name, c in zip(names, columns, strict=True)]
        return np.rec.fromarrays(columns, dtype=types).view(np.ndarray)
    name = getattr(data, "name", None)
    return _in_column(data, "" if name is None else name, values)


def in_rows(rows: Iterable[Any], name: str, values: Mapping[str, Array]) -> list[Any]:
    """Copies of the nested cells of a column, with the `values` of their keys, such as "a.b"."""
    new = zip(*(each.tolist() for each in values.values()), strict=True)
    pairs = zip(rows, new, strict=True)
    return [_in_cell(row, name, dict(zip(values, own, strict=True))) for row, own in pairs]


def _in_array(data: Any, new: Calibrated) -> Any:
    old = arrays.as_numpy(data)
    copy = old.astype(object if old.dtype.kind in "OSUT" else np.float64, order="C")
    for column, values in new.values.items():
        cells = values.tolist() if values.ndim == 2 else values
        copy.reshape(len(copy), -1)[:, column.position] = pl.Series(cells).to_numpy()
    return _like(data, copy)


def _in_column(old: Any, name: Any, values: Mapping[str, Array]) -> Any:
    name = str(name).strip()
    if name in values and values[name].ndim == 1:
        return _like(old, values[name])
    if not (own := _within(name, values)):
        return old
    if isinstance(old, pl.Series) and old.dtype == pl.Struct:  # its other fields keep their types
        parts = [_in_column(f, f"{name}.{f.name}".lstrip("."), own) for f in old.struct.unnest()]
        return pl.DataFrame(parts).to_struct(old.name)
    return _like(old, in_rows(old.to_list() if isinstance(old, pl.Series) else old, name, own))


def _within(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values for this name, or for the keys inside it."""
    return {key: values[key] for key in values if not name or f"{key}.".startswith(f"{name}.")}


def _in_cell(old: Any, name: str, new: Mapping[str, Any]) -> Any:
    """A copy of a value, whose parts are named as `_reading.frames` names its columns."""
    if isinstance(old, Mapping):
        keys = {key: f"{name}.{key}".strip() if name else str(key).strip() for key in old}
        return {key: _in_cell(old[key], inner, new) for key, inner in keys.items()}
    if name in new and not isinstance(new[name], list):
        return new[name]
    if name in new:
        return json.dumps(new[name]) if isinstance(old, str) else _like(old, new[name])
    if not isinstance(old, list | tuple | np.ndarray) or not (own := _within(name, new)):
        return old
    items = []
    for index, item in enumerate(old):
        is_pair = not isinstance(item, Mapping)
        fields = dict(zip(("first", "second"), item, strict=True)) if is_pair else item
        fields = _in_cell(fields, name, {key: each[index] for key, each in own.items()})
        items.append(_like(item, list(fields.values())) if is_pair else fields)
    return _like(old, items)


def _like(old: Any, values: Array | list[Any]) -> Any:
    """The values in the kind of container that `old` is."""
    if isinstance(old, pl.Series):
        series = pl.Series(old.name, values, strict=False)
        return series.list.to_array(old.dtype.size) if isinstance(old.dtype, pl.Array) else series
    if (index := index_of(old)) is not None:
        return sys.modules["pandas"].Series(values, index, name=old.name)
    if isinstance(old, list | tuple):
        items = values if isinstance(values, list) else values.tolist()
        return items if isinstance(old, list) else tuple(items)
    if arrays.any_tensor([old]):
        return sys.modules["torch"].as_tensor(np.asarray(values), device=old.device)
    return np.asarray(values)
