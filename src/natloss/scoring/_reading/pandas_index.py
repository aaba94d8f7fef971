"""Pairs the rows of pandas objects whose indexes hold the same labels in different orders."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal

_ONLY_DEFAULT_DIFFERS = (
    "have the same index in different orders, but one is pandas' default, so it was not used to "
    "match their rows. To use it, call sort_index() on both."
)
_PARTLY_SHARED = (
    "share only some of their index labels, so their rows were matched by position. If that is "
    "right, call reset_index(drop=True) on both. If not, keep only the rows that they share."
)


def index_of(data: Any) -> Any:
    """The index of a pandas Series or DataFrame, or None for anything else."""
    pandas = sys.modules.get("pandas")
    is_pandas = pandas is not None and isinstance(data, pandas.Series | pandas.DataFrame)
    return data.index if is_pandas else None


def is_default(index: Any) -> bool:
    """Whether an index is the 0, 1, 2, ... that pandas gives when none is set."""
    is_range = isinstance(index, sys.modules["pandas"].RangeIndex)
    return is_range and index.name is None and (index.start, index.step) == (0, 1)


def _counts_rows(index: Any) -> bool:
    """Whether an index only numbers its rows in order, from 0 or from 1."""
    counts = (sys.modules["pandas"].RangeIndex(start, start + len(index)) for start in (0, 1))
    return any(map(index.equals, counts))


class RowOrder:
    """Puts each pandas object in the order of the first, if their indexes have the same labels."""

    def __init__(self) -> None:
        self._seen: list[tuple[str, Any]] = []
        self.notices: list[str] = []

    def arrange(self, source: str, data: Any) -> tuple[Any, Array | None]:
        """Any object, reordered if it is pandas', and its rows' old positions if any moved."""
        if index_of(data) is None:
            return data, None
        rows = None
        for first_source, first in sorted(self._seen, key=lambda seen: is_default(seen[1])):
            index = _with_levels_of(first, data.index)
            if len(index) != len(first) or index.nlevels != first.nlevels:
                continue
            if index.equals(first):
                data = data.set_axis(index)
                break
            is_shared = index.isin(first)
            if not (is_shared.all() and first.isin(index).all()):
                if is_shared.any() and not (_counts_rows(first) or _counts_rows(index)):
                    self.notices.append(f"{first_source} and {source} {_PARTLY_SHARED}")
                continue
            if is_default(first) or is_default(index):
                self.notices.append(f"{first_source} and {source} {_ONLY_DEFAULT_DIFFERS}")
                break
            if not (index.is_unique and first.is_unique):
                raise Refusal(
                    f"{source} has the index of {first_source} in another order, but its labels "
                    "repeat. Give each row its own, or to match the rows by position, call "
                    "reset_index(drop=True) on both."
                )
            rows = np.asarray(index.get_indexer(first))
            data = data.set_axis(index).iloc[rows]
            break
        self._seen.append((source, data.index))
        return data, rows


def _with_levels_of(first: Any, index: Any) -> Any:
    """The index with its levels in the order of the first's, if they have the same names."""
    names = list(first.names)
    has_same = len(set(names) - {None}) == index.nlevels > 1 and set(index.names) == set(names)
    return index.reorder_levels(names) if has_same else index
