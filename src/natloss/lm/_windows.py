"""Cuts documents into windows, so that each target is scored exactly once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal
from natloss.lm._corpus import Corpus
from natloss.lm._options import EvaluationOptions

# A model may take a million tokens, which few machines could run.
_LONGEST_DEFAULT = 2048
# Without a batch size, short windows share a call of up to so many positions, if little is padding.
_POSITIONS, _FREE_PADDING, _PADDED_SHARE = 1024, 32, 0.25


class Window(NamedTuple):
    """The model reads the tokens from `start` to `stop`, and predicts the targets from `first`."""

    start: int
    first: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Batch(NamedTuple):
    """Some windows, as a model reads them."""

    tokens: list[Array]
    #: For each window, whether the prediction made at each of its tokens is scored.
    is_wanted: list[Array]
    #: The positions of the targets in the corpus, in order.
    positions: Array


class WindowedCorpus(NamedTuple):
    """A corpus with its windows, which is all that a model is given."""

    corpus: Corpus
    context: int
    stride: int
    batch_size: int | None
    windows: list[Window]

    @classmethod
    def of(cls, corpus: Corpus, context: int, stride: int, size: int | None) -> WindowedCorpus:
        """Cut a corpus into windows, and keep those that have a target."""
        if len(corpus.opening) > context - stride:
            raise Refusal(
                f"Every window begins with the tokenizer's {len(corpus.opening)} start tokens, but "
                f"windows overlap by only {context - stride}. Lower --stride, or raise --context."
            )
        windows = list(windows_of(corpus.starts, context, stride))
        return cls(corpus, context, stride, size, windows).scoring(corpus.is_target)

    def scoring(self, is_target: Array) -> WindowedCorpus:
        """The same text with fewer targets, and without the windows that then have none."""
        windows = [window for window in self.windows if is_target[window.first : window.stop].any()]
        return self._replace(corpus=replace(self.corpus, is_target=is_target), windows=windows)

    def batch(self, windows: list[Window]) -> Batch:
        corpus, tokens, is_wanted, positions = self.corpus, [], [], []
        opening = corpus.opening
        for start, first, stop in windows:
            tokens.append(corpus.ids[start:stop].copy())
            # A chat has a start token only if its template gives it one.
            beginning = corpus.ids[corpus.starts[corpus.document_at(start)] :][: len(opening)]
            if beginning.tolist() == opening:
                tokens[-1][: len(opening)] = opening[: stop - start]
            positions.append(first + np.flatnonzero(corpus.is_target[first:stop]))
            is_wanted.append(np.zeros(stop - start, bool))
            is_wanted[-1][positions[-1] - start - 1] = True
        return Batch(tokens, is_wanted, np.concatenate(positions))


def context_and_stride(
    options: EvaluationOptions, limits: dict[str, int], notices: list[str]
) -> tuple[int, int]:
    """The windows' length and step. `limits` has the longest context of each model with one."""
    name, limit = min(limits.items(), key=lambda pair: pair[1], default=("", None))
    context = options.context or min(limit or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    if limit is not None and context > limit:
        raise Refusal(
            f"--context is {context:,}, but {name} reads at most {limit:,} tokens. Lower it."
        )
    stride = options.stride or context // 2
    if stride >= context:
        raise Refusal(
            f"--stride is {stride:,}, but windows of {context:,} tokens must overlap by one, or "
            f"their first would not be scored. Pass --stride {context - 1} or less."
        )
    if options.context is None and context != limit:
        notices.append(f"The context is {context:,} tokens by default. --context can raise it.")
    return context, stride


def windows_of(starts: Array, context: int, stride: int) -> Iterator[Window]:
    """Every document's windows, in order. `starts` is as in a `Corpus`."""
    for start, end in pairwise(starts.tolist()):
        first = start + 1
        for begin in range(start, end, stride):
            stop = min(begin + context, end)
            yield Window(begin, first, stop)
            if (first := stop) == end:
                break


def batches_of(windows: Iterable[Window], size: int | None) -> Iterator[list[Window]]:
    """Group windows by `size` or, without one, for as long as little of a batch is padding."""
    batch: list[Window] = []
    for window in windows:
        if batch and (len(batch) == size if size else not _is_worth_batching([*batch, window])):
            yield batch
            batch = []
        batch.append(window)
    yield batch


def _is_worth_batching(windows: list[Window]) -> bool:
    lengths = [window.length for window in windows]
    padded = len(lengths) * max(lengths)
    return padded <= _POSITIONS and padded - sum(lengths) <= _FREE_PADDING + _PADDED_SHARE * padded
