"""The options of an evaluation, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import torch

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal

_TYPES = ("float32", "bfloat16", "float16", "float64")
_START_TOKENS = ("auto", "every-window", "first-window")
_LEAST = {"context": 2, "stride": 1, "max_tokens": 1, "batch_size": 1}


@dataclass
class EvaluationOptions:
    """The keywords of `evaluate` that say how to run the models. Making one checks them."""

    context: int | None
    stride: int | None
    start_token: str
    max_tokens: int | None
    batch_size: int | None
    device: torch.device | None
    dtype: torch.dtype | None
    by: str | None
    trust_remote_code: bool

    def __post_init__(self) -> None:
        if not isinstance(trust := self.trust_remote_code, bool):
            raise TypeError(f"trust_remote_code must be True or False, not {trust!r:.60}.")
        if not isinstance(self.by, str | None):
            raise TypeError(f"by must be the name of one field, not {self.by!r:.60}.")
        _require_choice("--start-token", self.start_token, _START_TOKENS)
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _count(name, value, least))
        if self.device is not None:
            self.device = _device(self.device)
        if self.dtype is not None:
            _require_choice("--dtype", name := str(self.dtype).removeprefix("torch."), _TYPES)
            self.dtype = getattr(torch, name)

    @property
    def forces_start(self) -> bool:
        """Whether to use a start token even if the tokenizer adds none."""
        return self.start_token == "every-window"


def _require_choice(flag: str, given: Any, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise Refusal(f"{flag} is {quoted(given)}. Choose one of {', '.join(choices)}.")


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}.")
    if int(value) < least:
        raise Refusal(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
    return int(value)


def _device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise Refusal(
            f"--device is {quoted(given)}. Name one such as cpu, cuda or cuda:1."
        ) from None
    if device.type != "cpu" and (
        device.type != default_device().type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise Refusal(f"--device is {device}, but torch finds no such device. Try --device cpu.")
    return device


def default_device() -> torch.device:
    """The accelerator, if there is one, or else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
