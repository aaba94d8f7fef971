"""Runs a model, and gives its predictions as a `Linear` wherever that is exact."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from natloss._distributions import Logits, Scores
from natloss._linear import Linear
from natloss._refusal import Refusal
from natloss.lm._loading import CAUSAL_ONLY
from natloss.transformers import _layer, _probe
from natloss.transformers._interception import standing_in

# A mixture of experts, or a layer that quantises its input, lets later tokens add a little noise.
_LEAK = 0.1


class Predictor:
    """For a model in evaluation mode, under `no_grad`."""

    def __init__(self, model: nn.Module, name: str, context: int, notices: list[str]) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.name, self._model, self._inner = name, model, _layer.language_model(model)
        self.classes = self._classes_if_causal(min(context, 8))
        self._tail = None
        try:
            if any(map(_layer.is_fully_sharded, model.modules())):
                raise _layer.InexactError("FSDP2 gathers its head only while it runs")
            with _probe.probing(model) as probe:
                self._tail, self._layer = _probe.tail_of_logits(probe), probe.layer
        except _layer.InexactError as reason:
            notices.append(f"Full logits are used for {name}, which takes more memory: {reason}.")

    def predictions(self, tokens: Tensor, mask: Tensor, wanted: Tensor) -> Scores:
        """A row for each position that `wanted` picks from the flattened batch."""
        if self._tail is None:
            logits = self._call(tokens, mask).logits
            return Logits(logits.flatten(0, 1)[wanted.to(logits.device)])
        with standing_in(self._inner, self._layer) as stand_in:
            self._call(tokens, mask)
        weight, features = self._layer.weight, stand_in.features.flatten(0, 1)
        features = features.to(weight.device)[wanted.to(weight.device)]
        return Linear(features, weight, self._layer.bias, **self._tail._asdict())

    def _call(self, tokens: Tensor, mask: Tensor) -> Any:
        device = self._inner.device
        return self._model(
            input_ids=tokens.to(device),
            attention_mask=mask.to(device),
            use_cache=False,
            return_dict=True,
        )

    def _classes_if_causal(self, length: int) -> int:
        """A model that sees later tokens would get a perplexity that is too good to be true."""
        known = min(getattr(self._inner.get_input_embeddings(), "num_embeddings", 256), 1000)
        tokens, half = torch.arange(3, 3 + length)[None] * 37 % known, length // 2
        changed = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % known], 1)
        before, after = (
            getattr(self._call(some, torch.ones_like(some)), "logits", None)
            for some in (tokens, changed)
        )
        if (
            before is None
            or after is None
            or before.shape[:-1] != tokens.shape
            or before.shape[-1] * 2 < known
        ):
            raise Refusal(f"{self.name} does not predict a token at each position. {CAUSAL_ONLY}")
        moved = (after.float() - before.float())[0].nan_to_num(0.0).norm(dim=1)
        if moved[:half].max() > _LEAK * moved[half:].max():
            raise Refusal(
                f"{self.name} is not causal: its predictions depend on later tokens. {CAUSAL_ONLY}"
            )
        return int(before.shape[-1])
