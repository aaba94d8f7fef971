"""Labels of any type as column numbers, a block at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array, Operand

#: What `encode` makes of a label that names no class, of an ignored one, and of a NaN one-hot row.
UNKNOWN, IGNORED, UNDEFINED = -1, -2, -3

_INT64 = np.iinfo(np.int64)


def is_plain(labels: Operand) -> bool:
    """Whether widening to int64 is all that the labels and their `ignore` need."""
    return (
        labels.kind == "labels"
        and labels.columns is None
        and np.can_cast(labels.array.dtype, np.int64)
        and (
            labels.ignore is None
            or (isinstance(labels.ignore, int) and _INT64.min <= labels.ignore <= _INT64.max)
        )
    )


def encode(labels: Operand, block: Array, classes: int) -> Array:
    """`block` is flat, or for one-hot labels has one row for each."""
    if labels.kind == "one_hot":
        return _encode_one_hot(block)
    if labels.columns is not None:
        return _encode_names(block, labels.columns, labels.ignore)
    if block.dtype.kind not in "iu":
        block = block.astype(np.float64)
    valid = (block >= 0) & (block < classes) & (block == np.floor(block))
    columns = np.where(valid, block, 0).astype(np.int64)
    columns[~valid] = UNKNOWN
    if labels.ignore is not None:
        columns[np.isnan(block) if _is_nan(labels.ignore) else block == labels.ignore] = IGNORED
    return columns


def _encode_one_hot(block: Array) -> Array:
    ones = block == 1
    valid = (np.count_nonzero(ones, axis=1) == 1) & (np.count_nonzero(block != 0, axis=1) == 1)
    columns = np.where(valid, ones.argmax(axis=1), UNKNOWN).astype(np.int64)
    if not valid.all():
        columns[np.isnan(block).any(axis=1)] = UNDEFINED
    return columns


def _encode_names(block: Array, columns: Mapping[Hashable, int], ignore: Any) -> Array:
    names, positions = block, None
    if block.dtype.kind != "O":
        names, positions = np.unique(block, return_inverse=True)
    # `tolist` would turn fine-grained times into integers.
    keys = list(names) if names.dtype.kind in "mM" else names.tolist()
    try:
        found = np.fromiter(map(columns.get, keys, repeat(UNKNOWN)), np.int64, len(keys))
    except TypeError:
        found = np.array(
            [columns.get(key, UNKNOWN) if isinstance(key, Hashable) else UNKNOWN for key in keys]
        )
    if ignore is not None:
        if ignore in columns:
            found[found == columns[ignore]] = IGNORED
        for miss in np.flatnonzero(found == UNKNOWN):
            if _same(keys[miss], ignore):
                found[miss] = IGNORED
    return found if positions is None else found[positions]


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and bool(np.isnan(value))


def _same(label: Any, ignore: Any) -> bool:
    # `is True`, since pandas' NA compares to NA, which has no truth value.
    equal = label == ignore
    return label is ignore or equal is True or equal is np.True_ or _is_nan(label) & _is_nan(ignore)
