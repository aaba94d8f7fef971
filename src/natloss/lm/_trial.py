"""Checks on a few tokens that a model predicts each next token from the earlier ones alone."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from natloss._reporting.refusal import Refusal
from natloss.lm._loading import CAUSAL_ONLY
from natloss.transformers import _layer, _probe

_POSITIONS = 8
# Beside the change that other tokens make, less than this is taken for rounding.
_NOISE, _ROUNDINGS = 0.01, 4


class Behaviour(NamedTuple):
    classes: int
    #: Whether a row's predictions depend on the other rows of its batch.
    mixes_rows: bool


def examine(model: nn.Module, name: str, context: int) -> Behaviour:
    inner, length = _layer.language_model(model), min(context, _POSITIONS)
    tokens, half = _probe.trial_tokens(inner, 2, length), length // 2
    tokens[1, :half] = tokens[0, :half]
    # In one batch, the two rows share any scale by which activations are quantised.
    both, alone = _logits(model, name, tokens), _logits(model, name, tokens[:1])
    moved = (both[1] - both[0]).norm(dim=1)
    rounding = _probe.rounding_of(inner.dtype, tokens.device)
    noise = max(_NOISE, _ROUNDINGS * rounding) * moved[half:].max()
    if moved[:half].max() > noise:
        raise Refusal(
            f"{name} is not causal: its predictions depend on later tokens. {CAUSAL_ONLY}"
        )
    return Behaviour(both.shape[-1], bool((alone[0] - both[0]).norm(dim=1).max() > noise))


def _logits(model: nn.Module, name: str, tokens: Tensor) -> Tensor:
    logits = getattr(_probe.call(model, tokens, torch.ones_like(tokens)), "logits", None)
    # A tagger has logits at each position too, but for a few classes.
    if logits is None or logits.shape[:-1] != tokens.shape or logits.shape[-1] < tokens.max() / 2:
        raise Refusal(f"{name} does not predict one token at each position. {CAUSAL_ONLY}")
    masked_as_zero: Tensor = logits.float().nan_to_num(0.0, 0.0, 0.0)
    return masked_as_zero
