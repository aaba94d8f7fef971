"""Takes every measure of a batch of windows, from one product of each head."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from natloss._distributions import Logits, Scores
from natloss._kernels.arrays import as_numpy
from natloss._kernels.protocol import Array
from natloss._measures.blocks import for_each_block
from natloss._measures.information import kl_divergence
from natloss._measures.likelihood import summarize
from natloss.lm._corpus import Corpus
from natloss.lm._models import Predictor, Source
from natloss.lm._windows import Batch, WindowedCorpus


class TokenMeasures(NamedTuple):
    """What is measured at each token of a corpus, which is the last axis of every array."""

    #: Set last, so that an interrupted batch does not count.
    is_scored: Array
    #: These three have a row for the model, and then one for any reference.
    loss: Array
    entropy: Array
    top_token: Array
    #: A row for each model that is compared with the reference, so none without one.
    kl: Array

    @classmethod
    def blank(cls, models: int, tokens: int) -> TokenMeasures:
        loss, entropy, top = (np.zeros((models, tokens), kind) for kind in (float, float, np.int32))
        return cls(np.zeros(tokens, bool), loss, entropy, top, np.zeros((models - 1, tokens)))


class Run(NamedTuple):
    """One model on its text."""

    source: Source
    text: WindowedCorpus
    measures: TokenMeasures

    @property
    def is_finished(self) -> bool:
        return np.array_equal(self.measures.is_scored, self.text.corpus.is_target)


def measure(
    batch: Batch, corpus: Corpus, predictors: list[Predictor], shared: int, measures: TokenMeasures
) -> None:
    """Run the models on a batch of windows, and fill in the measures of each target.

    `predictors` has the model, and then any reference. KL is over the first `shared` classes.
    """

    def measure_block(positions: Array, rows: Array, logits: list[Logits]) -> None:
        at = positions[rows]
        for model, side in enumerate(logits):
            summary = summarize(corpus.ids[at].astype(np.int64), side)
            measures.loss[model, at] = -as_numpy(summary.log_prob)
            measures.entropy[model, at] = as_numpy(summary.entropy)
            measures.top_token[model, at] = as_numpy(summary.top_class)
        if len(logits) == 2:
            q, p = (side._changed(_array=side._array[:, :shared]) for side in logits)
            measures.kl[0, at] = as_numpy(kl_divergence(p, q))

    for positions, pieces in _in_step(batch, predictors):
        sides = dict(zip(("the model", "the reference"), _on_one_device(pieces), strict=False))
        for_each_block(sides, partial(measure_block, positions))
    measures.is_scored[batch.positions] = True


def _in_step(batch: Batch, predictors: list[Predictor]) -> Iterator[tuple[Array, list[Scores]]]:
    """Runs of a batch's targets, with each model's predictions for just those."""
    streams, left = [each.predictions(batch) for each in predictors], batch.positions
    unused: list[Scores | None] = [None] * len(streams)
    while len(left):
        pieces = [rest or next(stream) for rest, stream in zip(unused, streams, strict=True)]
        count = min(map(len, pieces))
        yield left[:count], [piece[:count] for piece in pieces]
        unused = [piece[count:] if len(piece) > count else None for piece in pieces]
        left = left[count:]


def _on_one_device(pieces: list[Scores]) -> list[Scores]:
    """Move whole logits, such as llama.cpp's, to the device of the other model's head."""
    device = max(pieces, key=lambda piece: piece._head is not None)._array.device
    return [p if p._head else p._changed(_array=p._array.to(device)) for p in pieces]
