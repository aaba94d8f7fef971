"""The options of an evaluation, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

import torch

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal

_TYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}
_START_TOKENS = ("auto", "every-window", "first-window")
# A model may take a million tokens, which few machines could run.
_LONGEST_DEFAULT = 2048


@dataclass(frozen=True)
class Options:
    context: int | None
    stride: int | None
    start_token: str
    max_tokens: int | None
    batch_size: int | None
    device: torch.device | None
    dtype: torch.dtype | None
    trust_remote_code: bool


def options_of(
    device: Any, dtype: Any, start_token: Any, trust_remote_code: Any, **counts: Any
) -> Options:
    if not isinstance(trust_remote_code, bool):
        raise TypeError(f"trust_remote_code must be True or False, not {trust_remote_code!r:.60}.")
    if start_token not in _START_TOKENS:
        choices = ", ".join(_START_TOKENS)
        raise Refusal(f"--start-token is {quoted(start_token)}. Choose one of {choices}.")
    return Options(
        **{name: _count(name, value) for name, value in counts.items()},
        device=None if device is None else _device(device),
        dtype=None if dtype is None else _type(dtype),
        start_token=start_token,
        trust_remote_code=trust_remote_code,
    )


def context_and_stride(
    options: Options, limits: dict[str, int], notices: list[str]
) -> tuple[int, int]:
    """The windows' length and step. `limits` has the longest context of each model with one."""
    name, limit = min(limits.items(), key=lambda pair: pair[1], default=("", None))
    context = options.context or min(limit or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    if limit is not None and context > limit:
        raise Refusal(
            f"--context is {context:,}, but {name} reads at most {limit:,} tokens. Lower it."
        )
    stride = options.stride or context // 2
    if stride >= context:
        raise Refusal(
            f"--stride is {stride:,}, but windows of {context:,} tokens must overlap by one, or "
            f"their first would not be scored. Pass --stride {context - 1} or less."
        )
    if options.context is None and context != limit:
        notices.append(f"The context is {context:,} tokens by default. --context can raise it.")
    return context, stride


def window_opening(options: Options, start_tokens: list[int], overlap: int) -> list[int]:
    """The tokens that replace the first ones of every window, which are never scored there."""
    if options.start_token == "first-window":
        return []
    if len(start_tokens) > overlap:
        raise Refusal(
            f"Every window begins with the tokenizer's {len(start_tokens)} start tokens, but "
            f"windows overlap by only {overlap}. Lower --stride, or raise --context."
        )
    return start_tokens


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}.")
    if int(value) < (least := 2 if name == "context" else 1):
        raise Refusal(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
    return int(value)


def _device(given: Any) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise Refusal(
            f"--device is {quoted(given)}. Name one such as cpu, cuda or cuda:1."
        ) from None
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        has_type = present is not None and present.type == device.type
        if not has_type or (device.index or 0) >= torch.accelerator.device_count():
            raise Refusal(
                f"--device is {device}, but torch finds no such device. Try --device cpu."
            )
    return device


def _type(given: Any) -> torch.dtype:
    if (name := str(given).removeprefix("torch.")) not in _TYPES:
        raise Refusal(f"--dtype is {quoted(given)}. Choose one of {', '.join(_TYPES)}.")
    return _TYPES[name]
