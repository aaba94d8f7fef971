"""Cuts a batch into blocks of consecutive rows. The cuts never depend on the number of threads."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from natloss._kernels.protocol import Array, Shape


class Block(NamedTuple):
    #: Selects the block from any array that has the batch's axes first.
    selector: tuple[Any, ...]
    first_row: int
    rows: int

    def selector_for(self, shape: Shape) -> tuple[Any, ...]:
        """For an array that has size 1 on any axis which its rows share."""
        parts = zip(self.selector, shape, strict=False)
        return tuple(slice(None) if size == 1 else part for part, size in parts)


class Blocks:
    """Boxes of at most `most_rows` rows: whole on the last axes, a range on one, then one each."""

    def __init__(self, batch: Shape, most_rows: int) -> None:
        axis, inner = len(batch), 1
        while axis and inner * batch[axis - 1] <= most_rows:
            axis -= 1
            inner *= batch[axis]
        self._outer, self._inner = batch[: max(axis - 1, 0)], inner
        self._length = batch[axis - 1] if axis else 0
        self._cuts = -(-self._length // (most_rows // max(inner, 1))) or 1
        self.count = math.prod(self._outer) * self._cuts

    def __getitem__(self, number: int) -> Block:
        if not self._length:
            return Block((...,), 0, self._inner)
        outer, cut = divmod(number, self._cuts)
        start, stop = self._length * cut // self._cuts, self._length * (cut + 1) // self._cuts
        first_row = (outer * self._length + start) * self._inner
        selector = [slice(start, stop)]
        for size in reversed(self._outer):
            outer, position = divmod(outer, size)
            selector.insert(0, slice(position, position + 1))
        return Block(tuple(selector), first_row, (stop - start) * self._inner)


def evenly_spaced_rows(array: Array, batch_axes: int) -> int:
    """How many consecutive rows share one stride, and so can be flattened without a copy."""
    if array.flags.c_contiguous:
        return math.prod(array.shape[:batch_axes])
    rows, stride = 1, 0
    for axis in reversed(range(batch_axes)):
        if array.shape[axis] == 1:
            continue
        if rows == 1:
            stride = array.strides[axis]
        elif array.strides[axis] != rows * stride:
            break
        rows *= array.shape[axis]
    return rows
