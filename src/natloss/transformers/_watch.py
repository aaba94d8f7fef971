"""Warns when a fused model is trained without natloss.

The check follows each step of an optimiser, as a trainer may never call the model's `forward`.
"""

from __future__ import annotations

import copy
import warnings
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from natloss._kernels.arrays import untraced

_WATCH = "_natloss_watch"
_UNUSED = (
    "it was trained on a loss from elsewhere. With TRL, call fuse(trainer.model) after making the "
    "trainer. Otherwise pass labels to the model in training mode, which label_smoothing_factor "
    "and compute_loss_func prevent, or make the loss from head"
)


class _Watch:
    """Counts a model's uses of natloss. A deep copy is watched too, and a pickle is not."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.uses = model, 0
        #: The count at each optimiser's last step, or None if it trains another model.
        self._uses_at_step: WeakKeyDictionary[Optimizer, int | None] = WeakKeyDictionary()
        _watches().add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Watch:
        return _Watch(copy.deepcopy(self.model, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def check(self, optimizer: Optimizer) -> None:
        groups, counts = optimizer.param_groups, self._uses_at_step
        if optimizer not in counts:
            trained = {parameter for group in groups for parameter in group["params"]}
            counts[optimizer] = None if trained.isdisjoint(self.model.parameters()) else 0
        # Loading a sharded checkpoint makes a step at a rate of 0, which trains nothing.
        if counts[optimizer] == self.uses and any(group.get("lr") != 0 for group in groups):
            warn_once(self.model, _UNUSED)
        if counts[optimizer] is not None:
            counts[optimizer] = self.uses


@cache
def _watches() -> WeakSet[_Watch]:
    """The watches that have not yet warned. The first call hooks every optimiser's step."""
    watches: WeakSet[_Watch] = WeakSet()

    @untraced
    def after_step(optimizer: Optimizer, *call: Any) -> None:
        for watch in list(watches):
            watch.check(optimizer)

    register_optimizer_step_post_hook(after_step)
    return watches


def start(model: nn.Module) -> None:
    vars(model)[_WATCH] = _Watch(model)


def stop(model: nn.Module) -> bool:
    """Stop watching a model. Returns whether it was watched."""
    if watch := vars(model).pop(_WATCH, None):
        _watches().discard(watch)
    return bool(watch)


@untraced
def note_use(model: nn.Module) -> None:
    """Record that natloss is making a loss of this model, if one that can be trained on."""
    if torch.is_grad_enabled() and (watch := vars(model).get(_WATCH)):
        watch.uses += 1


def warn_once(model: nn.Module, reason: str) -> None:
    if stop(model):
        opening = f"natloss is not in use for this fused {type(model).__name__}"
        warnings.warn(f"{opening}: {reason}. To go on without it, call unfuse.", stacklevel=2)
