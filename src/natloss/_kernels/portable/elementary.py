"""Arithmetic on tensors that keeps the digits and range which plain formulas would lose."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, where

# Terms of the Taylor series of e^x - 1 - x that reach the type's precision for |x| < 1.
_EXCESS_TERMS = {4: 9, 8: 17}
_FRACTION_BITS = {4: 23, 8: 52}
_SUBNORMAL_LIFT = 64


class Mass(NamedTuple):
    """A probability up to a factor.

    Its square root, applied twice, lets a mass too small for the type still weigh a huge logarithm.
    `possible` tells such a mass from a true 0.
    """

    value: Tensor
    possible: Tensor
    root: Tensor | None = None

    def times(self, factor: Tensor) -> Tensor:
        """The mass times a factor, where 0 · inf is 0 and any other mass times inf is infinite."""
        if self.root is None:
            return where(self.possible, self.value * factor, 0)
        return where(
            self.possible, where(factor.isinf(), factor, self.root * factor * self.root), 0
        )

    def over(self, divisor: Tensor) -> Tensor:
        """The mass over a divisor, where 0 / 0 is 0."""
        if self.root is None:
            return where(self.possible, self.value / divisor, 0)
        return where(self.possible, (self.root / divisor.sqrt()).square(), 0)


def weighted(value: Tensor, weight: Tensor | None) -> Tensor:
    """value · weight, which is 0 for a weight of 0 even beside infinity. None counts as 1."""
    return value if weight is None else where(weight == 0, 0, value * weight)


def row_sum(terms: Tensor) -> Tensor:
    return terms.sum(-1, keepdim=True)


def exp_excess(x: Tensor) -> Tensor:
    """e^x - 1 - x, without cancellation."""
    series = torch.zeros_like(x)
    for power in reversed(range(_EXCESS_TERMS[x.itemsize])):
        series.mul_(x).add_(1 / math.factorial(power + 2))
    return where(x.abs() < 1, x * x * series, x.expm1() - x)


def log_ratio(a: Tensor, b: Tensor | float, difference: Tensor) -> Tensor:
    """log(a / b), accurate near 1 too, given the true a - b."""
    step = difference / b
    return where(step.abs() < 0.5, step.log1p(), (a / b).log())


def two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a + b and its rounding error, exactly (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def two_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a · b and its rounding error, exactly, for moderate exponents (Dekker)."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    lifted = x * (2.0 ** (_FRACTION_BITS[x.itemsize] // 2 + 1) + 1)
    high = lifted - (lifted - x)
    return high, x - high


def split(x: Tensor) -> tuple[Tensor, Tensor]:
    """A positive x as a mantissa in [1, 2) and an exponent. Not every device has `frexp`."""
    is_subnormal = x < torch.finfo(x.dtype).smallest_normal
    normal = where(is_subnormal, x * 2.0**_SUBNORMAL_LIFT, x)
    exponent = (_bits(normal) - _bits(x.new_ones(()))) >> _FRACTION_BITS[x.itemsize]
    return shifted(normal, -exponent), where(is_subnormal, exponent - _SUBNORMAL_LIFT, exponent)


def shifted(x: Tensor, exponent: Tensor) -> Tensor:
    """x · 2^exponent. Both x and the result must be normal numbers."""
    return (_bits(x) + exponent * (1 << _FRACTION_BITS[x.itemsize])).view(x.dtype)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32 if x.itemsize == 4 else torch.int64)
