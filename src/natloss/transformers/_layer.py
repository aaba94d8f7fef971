"""Finds a model's output layer, and checks that it is no more than a weight and a bias."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class InexactError(ValueError):
    """A `Linear` would not give the model's own result. The message is a clause that says why."""


@contextmanager
def explaining(opening: str, fix: str) -> Iterator[None]:
    """Turn an `InexactError` into a `ValueError` that puts its reason between these two texts."""
    try:
        yield
    except InexactError as reason:
        raise ValueError(f"{opening}: {reason}. {fix}") from reason.__cause__


def language_model(model: Any) -> Any:
    """The model itself, inside any wrappers of PEFT, DDP or `torch.compile`."""
    for part in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(part, PreTrainedModel):
            return part
    raise TypeError(
        f"model must be a transformers model, not {type(model).__name__}. "
        "Load one with AutoModelForCausalLM.from_pretrained."
    )


def input_device(model: Any) -> torch.device:
    """The device for the model's input: the CPU if its first weights are offloaded."""
    device: torch.device = model.device
    return torch.device("cpu") if device.type == "meta" else device


def is_fully_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def output_layer(model: Any) -> nn.Linear:
    """The model's output layer, or PEFT's active copy of it, which must be a plain `nn.Linear`.

    Under FSDP2, its weight is whole only while the layer is being called.
    """
    layer = model.get_output_embeddings()
    if layer is None:
        raise InexactError("it has no output layer over a vocabulary")
    if "peft" in sys.modules and type(layer) is sys.modules["peft"].utils.ModulesToSaveWrapper:
        _require_no_hooks(layer)
        active = [] if layer.disable_adapters else layer.active_adapters
        copies = (layer.modules_to_save[name] for name in active if name in layer.modules_to_save)
        layer = next(copies, layer.original_module)
    if not isinstance(layer, nn.Linear) or type(layer).forward is not nn.Linear.forward:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise InexactError(f"its output layer is a {kind}, not a plain torch.nn.Linear")
    _require_no_hooks(layer)
    if layer.weight.is_meta:
        raise InexactError("its output layer's weight is offloaded or not yet loaded")
    if not any(is_fully_sharded(part) and layer in part.modules() for part in model.modules()):
        require_plain_weight(layer)
    return layer


def hooks_of(layer: nn.Module) -> list[Any]:
    return [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]


def _require_no_hooks(layer: nn.Module) -> None:
    """Raise `InexactError` if other code could see or change what the layer returns."""
    if "forward" in vars(layer) and not _only_moves_tensors(layer):
        raise InexactError("its output layer's forward has been replaced")
    for hook in hooks_of(layer):
        if not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp."):
            name = getattr(hook, "__qualname__", type(hook).__name__)
            raise InexactError(f"its output layer has a hook ({name}), which would see no logits")


def require_plain_weight(layer: nn.Linear) -> None:
    """Raise `InexactError` if the layer's weight is quantised, or a subclass of `Tensor`."""
    weight = layer.weight
    if type(weight) not in (nn.Parameter, torch.Tensor):
        raise InexactError(f"its output layer's weight is a {type(weight).__name__}")
    if not weight.is_floating_point() or weight.itemsize < 2:
        raise InexactError(f"its output layer's weight is quantised to {weight.dtype}")


def is_misaligned(weight: torch.Tensor) -> bool:
    """Whether each product would copy a weight, as one mapped from an older safetensors file."""
    return type(weight) is nn.Parameter and weight.data_ptr() % weight.itemsize != 0


def _only_moves_tensors(layer: Any) -> bool:
    """Whether the layer's `forward` is accelerate's for `device_map`, which changes no value."""
    wrapper = getattr(layer.forward, "func", None)
    return (
        getattr(wrapper, "__module__", None) == "accelerate.hooks"
        and type(layer._hf_hook).__name__ == "AlignDevicesHook"
        and getattr(layer._old_forward, "__func__", None) is type(layer).forward
    )
