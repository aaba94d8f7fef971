"""Cuts documents into windows, so that each token after the first is scored exactly once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from natloss._kernels.protocol import Array

# Without a batch size, short windows share a call of up to so many positions, if little is padding.
_POSITIONS, _FREE_PADDING, _PADDED_SHARE = 1024, 32, 0.25


class Window(NamedTuple):
    """The model reads the tokens from `start` to `stop`, and is scored on those from `first` on."""

    start: int
    first: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def windows_of(starts: Array, context: int, stride: int) -> Iterator[Window]:
    for start, end in pairwise(starts.tolist()):
        first = start + 1
        for begin in range(start, end, stride):
            stop = min(begin + context, end)
            yield Window(begin, first, stop)
            if (first := stop) == end:
                break


def batches_of(windows: Iterable[Window], size: int | None) -> Iterator[list[Window]]:
    batch: list[Window] = []
    for window in windows:
        if batch and (
            not _is_worth_batching([*batch, window]) if size is None else len(batch) == size
        ):
            yield batch
            batch = []
        batch.append(window)
    yield batch


def _is_worth_batching(windows: list[Window]) -> bool:
    lengths = [window.length for window in windows]
    padded = len(lengths) * max(lengths)
    return padded <= _POSITIONS and padded - sum(lengths) <= _FREE_PADDING + _PADDED_SHARE * padded
