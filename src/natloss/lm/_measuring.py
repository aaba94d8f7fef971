"""Takes every measure of a batch of windows, from one product of each head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from natloss._distributions import Logits
from natloss._kernels.arrays import as_numpy
from natloss._kernels.protocol import Array
from natloss._measures.blocks import for_each_block
from natloss._measures.information import kl_divergence
from natloss._measures.likelihood import summarize
from natloss.lm._predictor import Predictor
from natloss.lm._windows import Window


@dataclass(frozen=True)
class Tally:
    """An entry for each token of the corpus. The last four are empty without a reference."""

    #: Set last, so that an interrupted batch does not count.
    is_scored: Array
    loss: Array
    entropy: Array
    is_correct: Array
    kl: Array
    reference_loss: Array
    reference_entropy: Array
    agrees: Array

    @classmethod
    def blank(cls, tokens: int, has_reference: bool) -> Tally:
        own = (np.zeros(tokens, kind) for kind in (bool, float, float, bool))
        paired = (np.zeros(tokens * has_reference, kind) for kind in (float, float, float, bool))
        return cls(*own, *paired)


def measure(
    batch: list[Window],
    ids: Array,
    opening: list[int],
    predictors: list[Predictor],
    shared: int,
    tally: Tally,
) -> None:
    """Run the models on a batch of windows, and enter each scored token's measures in the tally.

    `opening` replaces each window's first tokens. `predictors` has the model, and then any
    reference. KL is over `shared` classes.
    """
    # Padding follows the text, where a causal model cannot see it.
    tokens = torch.zeros(len(batch), max(window.length for window in batch), dtype=torch.int64)
    mask, is_wanted = torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.bool)
    for row, window in enumerate(batch):
        tokens[row, : window.length] = torch.from_numpy(ids[window.start : window.stop])
        mask[row, : window.length] = 1
        is_wanted[row, window.first - window.start - 1 : window.length - 1] = True
    tokens[:, : len(opening)] = tokens.new_tensor(opening[: tokens.shape[1]])
    wanted = is_wanted.flatten().nonzero()[:, 0]
    positions = np.concatenate([np.arange(window.first, window.stop) for window in batch])
    named = zip(("the model", "the reference"), predictors, strict=False)
    sides = {name: each.predictions(tokens, mask, wanted) for name, each in reversed([*named])}

    def measure_block(rows: Array, logits: list[Logits]) -> None:
        at = positions[rows]
        labels = ids[at].astype(np.int64)
        found = summarize(labels, logits[-1])
        top = as_numpy(found.top_class)
        tally.loss[at] = -as_numpy(found.log_prob)
        tally.entropy[at], tally.is_correct[at] = as_numpy(found.entropy), top == labels
        if len(logits) == 2:
            other = summarize(labels, logits[0])
            tally.reference_loss[at] = -as_numpy(other.log_prob)
            tally.reference_entropy[at] = as_numpy(other.entropy)
            tally.agrees[at] = (top == as_numpy(other.top_class)) & (top >= 0)
            common = (side._changed(_array=side._array[:, :shared]) for side in logits)
            tally.kl[at] = as_numpy(kl_divergence(*common))

    for_each_block(sides, measure_block)
    tally.is_scored[positions] = True
