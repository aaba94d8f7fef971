"""Labels of any type as column numbers, a block at a time."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array, Kind, Options

#: What `encode` makes of a label that names no class, of an ignored one, and of a NaN one-hot row.
UNKNOWN, IGNORED, UNDEFINED = -1, -2, -3

_INT64 = np.dtype(np.int64)
_COLUMNS_AT_ONCE = 2**18


def is_plain(labels: Array, options: Options) -> bool:
    """Whether widening to int64 is all that class numbers and their `ignore` need."""
    ignore = options.ignore
    return (
        options.columns is None
        and (labels.dtype == _INT64 or np.can_cast(labels.dtype, _INT64))
        and (ignore is None or (isinstance(ignore, int) and -(2**63) <= ignore < 2**63))
    )


def encode(kind: Kind | None, block: Array, options: Options, classes: int) -> Array:
    """The column of each label in a flat block, or of each one-hot row."""
    if kind == "one_hot":
        return _encode_one_hot(block)
    if options.columns is not None:
        return _encode_names(block, options.columns, options.ignore)
    if block.dtype.kind not in "iu":
        block = block.astype(np.float64)
    valid = (block >= 0) & (block < classes) & (block == np.floor(block))
    columns = np.where(valid, block, 0).astype(np.int64)
    columns[~valid] = UNKNOWN
    if options.ignore is not None:
        columns[np.isnan(block) if is_missing(options.ignore) else block == options.ignore] = (
            IGNORED
        )
    return columns


def _encode_one_hot(block: Array) -> Array:
    columns, others = np.full(len(block), UNKNOWN, np.int64), np.full(len(block), -1)
    undefined = np.zeros(len(block), bool)
    for start in range(0, block.shape[1], _COLUMNS_AT_ONCE):
        part = block[:, start : start + _COLUMNS_AT_ONCE]
        ones = part == 1
        columns = np.where(ones.any(axis=1), start + ones.argmax(axis=1), columns)
        others += np.count_nonzero(part != 0, axis=1)
        undefined |= np.isnan(part).any(axis=1)
    return np.where(undefined, UNDEFINED, np.where(others == 0, columns, UNKNOWN))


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


def is_missing(label: Any) -> bool:
    """None, NaN, NaT or pandas' NA, which compares to NA and so is neither true nor false."""
    return label is None or not _is_true(label == label)  # noqa: PLR0124


def _is_true(answer: Any) -> bool:
    return answer is True or answer is np.True_


def _same(label: Any, ignore: Any) -> bool:
    if not isinstance(label, Hashable):
        return False
    return is_missing(label) if is_missing(ignore) else _is_true(label == ignore)
