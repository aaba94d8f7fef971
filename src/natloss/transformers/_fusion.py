"""Makes a model take its training loss through `Linear`, and undoes that.

The model's `forward` is wrapped, as hooks would miss a wrapper that calls it directly. What is kept
on the model pickles as plain values, so it loads without natloss.
"""

from __future__ import annotations

import inspect
import math
import weakref
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from natloss.transformers import _layer, _probe, _trl, _watch
from natloss.transformers._loss import fused_call, require_usual_loss

Model = TypeVar("Model", bound=nn.Module)

_STATE, _REPLICATE = "_natloss_fusion", "_replicate_for_data_parallel"


def fuse(model: Model) -> Model:
    """Make a causal language model compute its training loss without holding its logits.

    A call with `labels` in training mode then returns `logits=None`. Other calls are unchanged.
    The model is changed in place, and returned. It is first called on a few tokens: if the fused
    loss is not its own, `ValueError` says why, and it is left unfused.

    With TRL, call `fuse(trainer.model)` after making the trainer. If an optimiser steps the model
    on a loss that did not come through natloss, there is one warning. `Trainer`'s
    `label_smoothing_factor` and `compute_loss_func` cause it, since they keep the labels from the
    model. DeepSpeed's ZeRO hides the parameters from that check.

    Fuse before `accelerator.prepare`. No other thread may call the model during a fused call.
    `DataParallel` works, unless another library has tied `forward` to the original model. A
    `deepcopy` is fused too, but a model that is saved or pickled loads unfused, without natloss.

    A training call raises if the model has since got another `loss_function`, an output layer that
    is refused, or a new value of a setting whose name speaks of logits, a scale, a cap, a
    temperature or a z-loss. After any other change to what follows that layer, call `fuse` again.

    Args:
        model: A transformers model, bare or wrapped by PEFT, DDP, `DataParallel`, FSDP2 or
            `torch.compile`.
    """
    inner = _layer.language_model(unfuse(model))
    opening = f"This {type(inner).__name__} cannot be fused"
    with _layer.explaining(opening, "Train it unfused."), _probe.probing(model) as probe:
        tail = _checked_tail(probe)
        trl_head = _trl.checked_head(probe, tail)
    _align(probe.layer.weight, inner)
    is_wrapped = _is_wrapped(inner)
    if trl_head or not is_wrapped:  # TRL's forward does not call a wrapper below it
        below = _own_forwards(inner) if is_wrapped else []
        vars(inner)[_STATE] = {"forward": vars(inner).get("forward"), "below": below}
        inner.forward = _wrapper_for(inner, len(below))
        vars(inner)[_REPLICATE] = MethodType(_replicate_for_data_parallel, inner)
    vars(inner)[_STATE].update(tail=tuple(tail), trl=trl_head, settings=_probe.settings_of(inner))
    _watch.start(inner)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, and return the model. One that is not fused is left as it is."""
    inner = _layer.language_model(model)
    attributes = vars(inner)
    if _STATE not in attributes:
        return model
    _watch.stop(inner)
    state = attributes[_STATE]
    state["tail"] = None  # a wrapper that another library has wrapped stays, and passes calls on
    if _is_outermost(inner) or not _is_wrapped(inner):
        attributes.pop("forward", None)
        if state["forward"] is not None:
            inner.forward = state["forward"]
        if state.get("below"):
            state["forward"] = state["below"].pop()
        else:
            del attributes[_STATE]
            attributes.pop(_REPLICATE, None)
    return model


def _align(weight: Tensor, model: nn.Module) -> None:
    """Copy a weight to an address that BLAS can read, unless another parameter shares it."""
    if _layer.is_misaligned(weight):
        others = (other for other in model.parameters() if other is not weight)
        if all(other.data_ptr() != weight.data_ptr() for other in others):
            weight.data = weight.data.clone()


def _is_wrapped(model: Any) -> bool:
    """Whether our wrapper is in the model's `forward`. Pickling keeps the state but drops it."""
    function = getattr(model.forward, "__func__", None)
    return _STATE in vars(model) and function is not type(model).forward


def _own_forwards(model: Any) -> list[Any]:
    """The `forward` that each of our wrappers replaced, innermost first. None is the class's."""
    state = vars(model).get(_STATE, {})
    return [*state.get("below", ()), state.get("forward")]


def _is_outermost(model: Any) -> bool:
    """Whether the model's `forward` is our wrapper itself, and not another library's around it."""
    return getattr(model.forward, "__globals__", None) is globals()


def _replicate_for_data_parallel(model: Any) -> Any:
    """A replica whose `forward` is bound to it. torch would copy the one bound to the original."""
    replica, state = getattr(type(model), _REPLICATE)(model), vars(model)[_STATE]
    is_method = getattr(model.forward, "__self__", None) is model
    if model.training and state["tail"] and (state["forward"] or not is_method):
        raise ValueError(
            f"This {type(model).__name__} cannot be fused under DataParallel: another library has "
            "tied its forward to the original model. Launch with torchrun, which uses DDP."
        )
    if is_method:
        # A cycle would keep each step's copy of the weights until the collector ran.
        function, itself = model.forward.__func__, weakref.ref(replica)
        replica.forward = lambda *arguments, **options: function(itself(), *arguments, **options)
    return replica


def _checked_tail(probe: _probe.Probe) -> _probe.Tail:
    """The model's scale and cap, once a trial has shown that the fused loss equals its own."""

    def nan_logits(features: Tensor, classes: int) -> Tensor:
        return features.new_full((*features.shape[:-1], classes), math.nan)

    model, run = probe.model, partial(probe.run, with_labels=True)
    model.training = True  # its own branches for training, without its parts' dropout
    tail = _probe.tail_of_loss(probe)
    require_usual_loss(model)
    own = run()
    if not torch.isfinite(own.loss):
        raise _layer.InexactError("its own loss on a few tokens is not finite")
    if fused_call(model, tail, run, nan_logits).loss.isnan():
        raise _layer.InexactError("its loss makes a second use of the logits")
    found, expected = float(fused_call(model, tail, run).loss), float(own.loss)
    slack = probe.rounding() * (expected + float(own.logits.abs().max()))
    if not abs(found - expected) <= slack:
        raise _layer.InexactError(f"on a few tokens its loss is {expected:.6g}, not {found:.6g}")
    return tail


def _wrapper_for(model: Any, depth: int) -> MethodType:
    """The fused `forward`, as a method that `deepcopy` rebinds and `Trainer` can inspect."""

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return _forward(self, depth, arguments, options)

    vars(forward)["__signature__"] = inspect.signature(type(model).forward)
    forward.__doc__ = type(model).forward.__doc__
    return MethodType(forward, model)


# `torch.compile` takes up the model's own `forward` below this, with the stand-in in place.
@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _forward(model: Any, depth: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    state, forwards = vars(model).get(_STATE, {}), _own_forwards(model)
    own = forwards[depth] or MethodType(type(model).forward, model)
    call = partial(own, *arguments, **options)
    is_on = state.get("tail") and depth == len(forwards) - 1
    is_for_trl = is_on and state["trl"] and options.get("fused_lm_head")
    if not (is_for_trl or (is_on and model.training and _has_labels(model, arguments, options))):
        return call()
    opening = f"This {type(model).__name__} can no longer be fused"
    with _layer.explaining(opening, "Call fuse again, or unfuse."):
        if is_for_trl:
            return _trl.fused_call(model, state["trl"], call)
        if changed := _probe.settings_of(model).items() ^ state["settings"].items():
            raise _layer.InexactError(f"its {min(changed)[0]} has changed")
        _watch.note_use(model)
        return fused_call(model, _probe.Tail(*state["tail"]), call)


def _has_labels(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if len(arguments) > 1:
        given = inspect.signature(type(model).forward).bind(model, *arguments, **options)
        options = options | given.arguments
    return options.get("labels") is not None
