"""Runs a model, and gives its predictions as a `Linear` wherever that is exact."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from natloss._distributions import Linear, Logits, Scores
from natloss._reporting.refusal import Refusal
from natloss.lm._models import CAUSAL_ONLY
from natloss.lm._windows import Batch
from natloss.transformers import _layer, _probe
from natloss.transformers._interception import standing_in

_TRIAL_POSITIONS = 8
# Beside the change that other tokens make, less than this is taken for rounding.
_NOISE, _ROUNDINGS = 0.01, 4


class TransformersPredictor:
    """A `Predictor` for a transformers model. It needs evaluation mode and `no_grad`."""

    def __init__(self, model: nn.Module, name: str, context: int, notices: list[str]) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.name, self._model, self._inner = name, model, _layer.language_model(model)
        self.classes, self.mixes_rows = self._try_out(min(context, _TRIAL_POSITIONS))
        if self.mixes_rows:
            notices.append(
                f"The predictions of {name} depend on the rest of its batch, as they do where "
                "activations are quantised. So the batch size is 1 by default."
            )
        self._tail, self.device = None, _layer.input_device(self._inner)
        try:
            if any(map(_layer.is_fully_sharded, model.modules())):
                raise _layer.InexactError("FSDP2 gathers its head only while it runs")
            with _probe.probing(model) as probe:
                self._tail, self._layer = _probe.tail_of_logits(probe), probe.layer
        except _layer.InexactError as reason:
            notices.append(f"Full logits are used for {name}, which takes more memory: {reason}.")
        else:
            weight = self._layer.weight
            self._weight = weight.clone() if _layer.is_misaligned(weight) else weight
            self.device = weight.device

    def predictions(self, batch: Batch) -> Iterator[Scores]:
        # Padding follows the text, where a causal model cannot see it.
        tokens, mask, is_wanted = (
            pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True).long()
            for rows in (batch.tokens, map(np.ones_like, batch.tokens), batch.is_wanted)
        )
        device = _layer.input_device(self._inner)
        yield self._at(tokens.to(device), mask.to(device), is_wanted.flatten().nonzero()[:, 0])

    def _at(self, tokens: Tensor, mask: Tensor, wanted: Tensor) -> Scores:
        """The next token's distribution at each position `wanted` of the flattened batch."""
        if self._tail is None:
            logits = _probe.call(self._model, tokens, mask).logits
            return Logits(logits.flatten(0, 1)[wanted.to(logits.device)])
        with standing_in(self._inner, self._layer) as stand_in:
            _probe.call(self._model, tokens, mask)
        weight, features = self._weight, stand_in.features.flatten(0, 1)
        features = features.to(weight.device)[wanted.to(weight.device)]
        return Linear(features, weight, self._layer.bias, **self._tail._asdict())

    def _try_out(self, length: int) -> tuple[int, bool]:
        """Refuse a model that looks ahead. Returns its classes, and whether a batch's rows mix."""
        tokens, half = _probe.trial_tokens(self._inner, 2, length), length // 2
        tokens[1, :half] = tokens[0, :half]
        # In one batch, the two rows share any scale by which activations are quantised.
        both, alone = self._trial_logits(tokens), self._trial_logits(tokens[:1])
        moved = (both[1] - both[0]).norm(dim=1)
        rounding = _probe.rounding_of(self._inner.dtype, tokens.device)
        noise = max(_NOISE, _ROUNDINGS * rounding) * moved[half:].max()
        if moved[:half].max() > noise:
            raise Refusal(
                f"{self.name} is not causal: its predictions depend on later tokens. {CAUSAL_ONLY}"
            )
        return both.shape[-1], bool((alone[0] - both[0]).norm(dim=1).max() > noise)

    def _trial_logits(self, tokens: Tensor) -> Tensor:
        z = getattr(_probe.call(self._model, tokens, torch.ones_like(tokens)), "logits", None)
        # A tagger has logits at each position too, but for a few classes.
        if z is None or z.shape[:-1] != tokens.shape or z.shape[-1] < tokens.max() / 2:
            raise Refusal(f"{self.name} does not predict one token at each position. {CAUSAL_ONLY}")
        masked_as_zero: Tensor = z.float().nan_to_num(0.0, 0.0, 0.0)
        return masked_as_zero
