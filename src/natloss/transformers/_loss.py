"""Runs one call of a model with its loss taken through `Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from natloss._distributions import Labels
from natloss._measures.loss import cross_entropy
from natloss.transformers import _layer
from natloss.transformers._interception import no_logits, patched, replacing_loss, standing_in
from natloss.transformers._probe import Tail

Found = TypeVar("Found")


def require_usual_loss(model: Any) -> None:
    """Raise `InexactError` unless the model's loss is the usual one, of the next token."""
    if model.loss_function is not ForCausalLMLoss:
        name = getattr(model.loss_function, "__name__", type(model.loss_function).__name__)
        raise _layer.InexactError(f"its loss_function is {name}, not ForCausalLMLoss")


def fused_call(
    model: Any,
    tail: Tail,
    call: Callable[[], Any],
    answer: Callable[[Tensor, int], Tensor] = no_logits,
) -> Any:
    """Run `call` with the model's loss taken through `Linear`. Its output has None for logits."""
    require_usual_loss(model)
    layer = _layer.output_layer(model)

    # The parameters are those of `ForCausalLMLoss`.
    def loss_function(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        def loss_of(features: Tensor, labels: Tensor) -> Any:
            p, q = Labels(labels, ignore=ignore_index), tail.linear(features, layer)
            return cross_entropy(p, q, reduction="mean" if num_items_in_batch is None else "sum")

        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss: Tensor = measured(layer, stand_in.features, shift_labels, loss_of)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    with standing_in(model, layer, answer) as stand_in, replacing_loss(model, loss_function):
        output = call()
    if not isinstance(output, tuple):
        return type(output)(**{**output, "logits": None})
    shape = no_logits(stand_in.features, stand_in.out_features).shape
    return tuple(None if getattr(part, "shape", None) == shape else part for part in output)


def measured(
    layer: nn.Linear, features: Tensor, labels: Tensor, measure: Callable[[Tensor, Tensor], Found]
) -> Found:
    """Run `measure(features, labels)` as a call of the layer, so that FSDP2 gathers its weight."""
    if labels.numel() != features.shape[:-1].numel():
        raise ValueError(
            f"labels have shape {tuple(labels.shape)}, but the model predicts "
            f"{tuple(features.shape[:-1])} tokens. Give one label for each token of the input."
        )

    def forward(features: Tensor) -> Found:
        _layer.require_plain_weight(layer)
        device = layer.weight.device
        return measure(features.to(device), labels.reshape(features.shape[:-1]).to(device))

    if not _layer.hooks_of(layer):  # compiled by torch 2.8, a call would miss the patch
        return forward(features)
    with patched(vars(layer), "forward", forward):
        found: Found = layer(features)
    return found
