"""Arrays of floats that are stored in one type and worked on in another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.memory import Array, Pointer
from natloss._kernels.cpu.simd.value import (
    F16,
    F32,
    F64,
    I16,
    I32,
    Type,
    Value,
    at_least,
    at_most,
    fused_multiply_add,
    held,
    is_nan,
    where,
)

#: Numba has no half-precision arrays, so those arrive as their bits.
STORAGE = {"float16": "uint16", "bfloat16": "uint16", "float32": "float32", "float64": "float64"}


@cache
def type_name(dtype: np.dtype[Any]) -> str:
    """Empty for a type that NumPy has to convert."""
    if not dtype.isnative or (dtype.name == "float16" and not target.converts_float16()):
        return ""
    return dtype.name if dtype.name in STORAGE else ""


def as_stored(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.itemsize == 2 else array


@dataclass(frozen=True, eq=False)
class Scores:
    array: Array
    stored_as: str
    element: Type
    #: The array is classes × rows.
    is_turned: bool = False
    #: What divides float32 logits as they are read.
    temperature: Value | None = None

    def address(self, row: Value, column: Value) -> Pointer:
        return self.array.row(row) + column

    def load(
        self, row: Value, column: Value, lanes: int | None = None, mask: Value | None = None
    ) -> Value:
        return self.widened(self.address(row, column).load(lanes, mask))

    def store(self, row: Value, column: Value, value: Value, mask: Value | None) -> None:
        self.address(row, column).store(self.narrowed(value), mask)

    def widened(self, stored: Value) -> Value:
        if self.stored_as == "bfloat16":
            stored = (stored.to(I32) << 16).view(F32)
        elif self.stored_as == "float16":
            stored = stored.view(F16).to(F32)
        if self.temperature is not None:
            stored = _divided(stored.to(F32), self.temperature)
        return stored.to(self.element)

    def narrowed(self, value: Value) -> Value:
        if self.stored_as == "float64":
            return value.to(F64)
        single = value.to(F32)
        if self.stored_as == "bfloat16":
            bits = where(is_nan(single), math.nan, single).bits()
            return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(I16)  # to nearest, ties to even
        return single.to(F16).view(I16) if self.stored_as == "float16" else single


def _divided(logit: Value, temperature: Value) -> Value:
    """The quotient, rounded once. A finite mask does not overflow into an impossible class."""
    reciprocal = 1 / temperature
    high = (reciprocal * (1 - 2.0**-22)).to(F32)  # so the low part is positive, for infinities
    low = (reciprocal - high.to(F64)).to(F32)
    floor = at_most(logit, held(float(logit.finfo.min), logit))
    return at_least(fused_multiply_add(logit, high, logit * low), floor)
