"""Takes every measure of a batch of windows, from one product of each head."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from natloss._distributions import Logits
from natloss._kernels.arrays import as_numpy
from natloss._kernels.protocol import Array
from natloss._measures.blocks import for_each_block
from natloss._measures.information import kl_divergence
from natloss._measures.likelihood import summarize
from natloss.lm._corpus import Corpus
from natloss.lm._predictor import Predictor
from natloss.lm._windows import Window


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


def measure(
    batch: list[Window],
    corpus: Corpus,
    predictors: list[Predictor],
    shared: int,
    measures: TokenMeasures,
) -> None:
    """Run the models on a batch of windows, and fill in the measures of each token scored.

    `predictors` has the model, and then any reference. KL is over the first `shared` classes.
    """
    # Padding follows the text, where a causal model cannot see it.
    tokens = torch.zeros(len(batch), max(window.length for window in batch), dtype=torch.int64)
    mask, is_wanted = torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.bool)
    for row, window in enumerate(batch):
        tokens[row, : window.length] = torch.from_numpy(corpus.ids[window.start : window.stop])
        mask[row, : window.length] = 1
        is_wanted[row, window.first - window.start - 1 : window.length - 1] = True
    tokens[:, : len(corpus.opening)] = tokens.new_tensor(corpus.opening[: tokens.shape[1]])
    wanted = is_wanted.flatten().nonzero()[:, 0]
    positions = np.concatenate([np.arange(window.first, window.stop) for window in batch])
    named = zip(("the model", "the reference"), predictors, strict=False)
    sides = {name: each.predictions(tokens, mask, wanted) for name, each in named}

    def measure_block(rows: Array, logits: list[Logits]) -> None:
        at = positions[rows]
        for model, side in enumerate(logits):
            summary = summarize(corpus.ids[at].astype(np.int64), side)
            measures.loss[model, at] = -as_numpy(summary.log_prob)
            measures.entropy[model, at] = as_numpy(summary.entropy)
            measures.top_token[model, at] = as_numpy(summary.top_class)
        if len(logits) == 2:
            q, p = (side._changed(_array=side._array[:, :shared]) for side in logits)
            measures.kl[0, at] = as_numpy(kl_divergence(p, q))

    for_each_block(sides, measure_block)
    measures.is_scored[positions] = True
