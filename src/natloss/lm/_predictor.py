"""Runs a model, and gives its predictions as a `Linear` wherever that is exact."""

from __future__ import annotations

from torch import Tensor, nn

from natloss._distributions import Linear, Logits, Scores
from natloss.lm import _trial
from natloss.transformers import _layer, _probe
from natloss.transformers._interception import standing_in


class Predictor:
    """Gives a model's next-token predictions. It needs evaluation mode and `no_grad`."""

    def __init__(self, model: nn.Module, name: str, context: int, notices: list[str]) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.name, self._model, self._inner = name, model, _layer.language_model(model)
        self.classes, self.mixes_rows = _trial.examine(model, name, context)
        if self.mixes_rows:
            notices.append(
                f"The predictions of {name} depend on the rest of its batch, as they do where "
                "activations are quantised. So the batch size is 1 by default."
            )
        self._tail = None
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

    def predictions(self, tokens: Tensor, mask: Tensor, wanted: Tensor) -> Scores:
        """A row for each position that `wanted` picks from the flattened batch."""
        device = _layer.input_device(self._inner)
        tokens, mask = tokens.to(device), mask.to(device)
        if self._tail is None:
            logits = _probe.call(self._model, tokens, mask).logits
            return Logits(logits.flatten(0, 1)[wanted.to(logits.device)])
        with standing_in(self._inner, self._layer) as stand_in:
            _probe.call(self._model, tokens, mask)
        weight, features = self._weight, stand_in.features.flatten(0, 1)
        features = features.to(weight.device)[wanted.to(weight.device)]
        return Linear(features, weight, self._layer.bias, **self._tail._asdict())
