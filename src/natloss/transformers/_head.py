"""Gives a model's output layer as a `Linear`."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from natloss._distributions import Linear
from natloss._kernels import arrays
from natloss.transformers import _layer, _probe, _watch


class _Findings(NamedTuple):
    settings: dict[str, Any]
    scale: float
    tail: _probe.Tail


_known: WeakKeyDictionary[nn.Module, _Findings] = WeakKeyDictionary()


def head(model: nn.Module, hidden_states: Tensor) -> Linear:
    """The model's logits as a `Linear`, with its output layer's bias and any scale and cap.

    The first use on a model calls it on a few tokens, to find and check these. If a `Linear`
    cannot give the model's logits, `ValueError` says why.

    Args:
        model: A transformers language model, bare or wrapped by PEFT, DDP or `torch.compile`.
        hidden_states: Of shape (..., width): the `last_hidden_state` of the model's body.
    """
    if not isinstance(hidden_states, Tensor):
        raise TypeError(
            f"hidden_states must be a tensor, not {type(hidden_states).__name__}. Pass the body's "
            "last_hidden_state, or the last of the model's hidden_states."
        )
    layer, scale, tail = _examined(model)
    return tail.linear(hidden_states if scale == 1 else hidden_states * scale, layer)


@arrays.untraced
def _examined(wrapped: nn.Module) -> tuple[nn.Linear, float, _probe.Tail]:
    """The output layer, its input's scale and its tail. A change of settings probes again."""
    model = _layer.language_model(wrapped)
    opening = f"The head of this {type(model).__name__} is not a Linear"
    if any(map(_layer.is_fully_sharded, wrapped.modules())):
        raise ValueError(
            f"{opening}: FSDP2 gathers its weight only while the model runs. "
            "Use fuse, or Logits of the model's own logits."
        )
    with _layer.explaining(opening, "Use Logits of the model's own logits."):
        layer, settings = _layer.output_layer(model), _probe.settings_of(model)
        if model not in _known or _known[model].settings != settings:
            with _probe.probing(wrapped) as probe:
                tail = _probe.tail_of_logits(probe)
                _known[model] = _Findings(settings, _probe.scale_of_features(probe), tail)
    _watch.note_use(model)
    return layer, _known[model].scale, _known[model].tail
