"""Takes every measure of a batch of windows, from one product of each head."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from natloss import _arrays, _pairing
from natloss._distributions import Logits, Scores
from natloss._engine.tensors.together import run_together
from natloss._kernels.protocol import Array, Job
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
    sides = [predictor.predictions(tokens, mask, wanted) for predictor in reversed(predictors)]

    def measure_block(rows: Array, blocks: list[Tensor]) -> None:
        at = positions[rows]
        labels = ids[at].astype(np.int64)
        found = summarize(labels, _like(sides[-1], blocks[-1]))
        top = _arrays.as_numpy(found.top_class)
        tally.loss[at] = -_arrays.as_numpy(found.log_prob)
        tally.entropy[at], tally.is_correct[at] = _arrays.as_numpy(found.entropy), top == labels
        if len(sides) == 2:
            other = summarize(labels, _like(sides[0], blocks[0]))
            tally.reference_loss[at] = -_arrays.as_numpy(other.log_prob)
            tally.reference_entropy[at] = _arrays.as_numpy(other.entropy)
            tally.agrees[at] = (top == _arrays.as_numpy(other.top_class)) & (top >= 0)
            common = map(_like, sides, (block[:, :shared] for block in blocks))
            tally.kl[at] = _arrays.as_numpy(kl_divergence(*common))

    run_together(_job_of(sides), measure_block)
    tally.is_scored[positions] = True


def _like(scores: Scores, logits: Tensor) -> Logits:
    return Logits(logits, temperature=scores._temperature, softcap=scores._softcap)


def _job_of(sides: list[Scores]) -> Job:
    dtype = _pairing.working_type(*sides)
    names = ("the reference", "the model")[-len(sides) :]
    *p, q = (
        _pairing.scores_operand(side, name, side._array, dtype)
        for side, name in zip(sides, names, strict=True)
    )
    classes = max(side.shape[-1] for side in sides)
    return Job("summarize", p[0] if p else None, q, (len(sides[0]),), classes, dtype)
