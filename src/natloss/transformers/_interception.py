"""Runs a model's own `forward` with its output layer, or its loss, replaced for that one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from natloss.transformers._layer import InexactError


@contextmanager
def patched(entries: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Set one entry of a dict for the length of a block."""
    before = {name: entries[name]} if name in entries else {}
    entries[name] = value
    try:
        yield
    finally:
        if not before:
            del entries[name]
        entries.update(before)


class StandIn(nn.Module):
    """A fake output layer, which keeps its input and answers with made-up logits."""

    def __init__(self, layer: nn.Linear, answer: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._inputs: list[Tensor] = []
        self._answer, self.out_features = answer, layer.weight.shape[0]
        # Some models read the weight's type or device. It is not a parameter of this module.
        vars(self).update(weight=layer.weight, bias=layer.bias)

    def forward(self, features: Tensor) -> Tensor:
        self._inputs.append(features)
        return self._answer(features, self.out_features)

    @property
    def features(self) -> Tensor:
        if len(self._inputs) != 1:
            raise InexactError(f"it calls its output layer {len(self._inputs)} times, not once")
        return self._inputs[0]


def no_logits(features: Tensor, classes: int) -> Tensor:
    """Logits for no positions, so that whatever follows the layer costs nothing."""
    return features.new_empty((*features.shape[:-2], 0, classes))


@contextmanager
def standing_in(
    model: nn.Module, layer: nn.Linear, answer: Callable[[Tensor, int], Tensor] = no_logits
) -> Iterator[StandIn]:
    """Replace the model's output layer by a `StandIn` for the length of a block."""
    for parent in model.modules():
        for name, child in parent.named_children():
            if child is layer:
                with patched(parent._modules, name, stand_in := StandIn(layer, answer)):
                    yield stand_in
                return
    raise InexactError("its output layer is not one of its modules")


@contextmanager
def replacing_loss(model: nn.Module, loss_function: Callable[..., Tensor]) -> Iterator[None]:
    """Replace the model's `loss_function` for a block, which must call it exactly once."""
    calls = 0

    def counting(*arguments: Any, **options: Any) -> Tensor:
        nonlocal calls
        calls += 1
        return loss_function(*arguments, **options)

    # This is where `PreTrainedModel.loss_function` looks first.
    with patched(vars(model), "_loss_function", counting):
        yield
    if calls != 1:
        raise InexactError("its forward computes the loss itself, not by one call of loss_function")
