"""Triton, with the types that it does not declare."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import triton  # type: ignore[import-untyped, import-not-found, unused-ignore]

_Function = TypeVar("_Function", bound=Callable[..., Any])

tl: Any = triton.language
Tensor: TypeAlias = triton.language.tensor
#: Triton tells a compile-time argument by this word in its annotation.
constexpr: TypeAlias = triton.language.constexpr

IS_INTERPRETED = bool(triton.knobs.runtime.interpret)


def jit(function: _Function) -> _Function:
    """`triton.jit`, with the function's signature kept for the type checker."""
    compiled: _Function = triton.jit(function)
    return compiled
