"""Runs independent pieces of work, such as each model's, on several threads."""

from __future__ import annotations

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import natloss as nl

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Each thread holds some batches, so that more would cost memory.
_MOST_THREADS = 4


def in_parallel(work: Callable[[_Item], _Result], items: Collection[_Item]) -> list[_Result]:
    """The result for each item, in order. Raises the error of the first item that has one."""
    if len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(min(nl.get_num_threads(), _MOST_THREADS)) as pool:
        return list(pool.map(work, items))
