"""Floats taken apart and put together: mantissas, exponents and rounding errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.value import (
    I32,
    Number,
    Value,
    at_least,
    at_most,
    call,
    halves,
    held,
    is_finite,
    joined,
    multiply_add,
    where,
)

LN2 = math.log(2)


@dataclass(frozen=True)
class Mass:
    """A probability up to a factor, as mantissa · 2^exponent.

    Kept apart, the two let a mass too small for the type still weigh a huge logarithm. `possible`
    tells such a mass from a true 0.
    """

    mantissa: Value
    exponent: Value | None
    possible: Value
    #: The exponent is known to be at most 32, which makes the value cheaper.
    is_fraction: bool = False
    #: The value, where there is a shorter way to it.
    whole: Value | None = None

    @property
    def value(self) -> Value:
        if self.whole is not None:
            return self.whole
        if self.exponent is None:
            return self.mantissa
        return (_scaled_down if self.is_fraction else ldexp)(self.mantissa, self.exponent)

    def times(self, factor: Value) -> Value:
        """The product, where 0 · inf is 0 and any other mass times inf is inf."""
        if self.exponent is None:
            product = self.mantissa * factor
            factor = where(self.mantissa < 0, -factor, factor)  # a target taken as given
        else:  # halved, since a mantissa above 1 could overflow a product that is in range
            product = ldexp(self.mantissa * 0.5 * factor, self.exponent + 1)
        return where(self.possible, where(is_finite(factor), product, factor), 0)

    def over(self, divisor: Mass, factor: Number = 1.0, octaves: Number = 0.0) -> Value:
        """This / divisor · factor · 2^octaves, without overflow on the way. 0 / 0 is 0."""
        assert self.exponent is not None and divisor.exponent is not None
        quotient = self.mantissa / divisor.mantissa * factor
        return where(self.possible, ldexp(quotient, self.exponent - divisor.exponent + octaves), 0)

    def split(self) -> Mass:
        """The same mass, sure to have an exponent."""
        return frexp(self.mantissa) if self.exponent is None else self


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = held(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, held(coefficient, x))
    return result


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b and its rounding error, exactly (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def integer_shift(x: Value) -> float:
    """Adding this rounds to a whole number, which lands in the low bits."""
    return float(3 << (x.finfo.nmant - 1))


def power_of_two(exponent: Value) -> Value:
    """For a whole exponent whose power is normal."""
    if _fills_avx512(exponent):
        return _avx512("scalef", [exponent.like(1), exponent])
    biased = exponent + (integer_shift(exponent) + exponent.finfo.maxexp - 1)
    return (biased.bits() << exponent.finfo.nmant).view(exponent.element)


def _avx512(name: str, operands: Sequence[Value], *settings: int) -> Value:
    """An AVX-512 instruction on every lane, a register at a time."""
    x = operands[0]
    if x.width * (x.lanes or 1) > 512:
        parts = zip(*map(halves, operands), strict=True)
        return joined(*(_avx512(name, part, *settings) for part in parts))
    full_name = f"llvm.x86.avx512.mask.{name}.{'ps' if x.width == 32 else 'pd'}.512"
    inputs = [*(operand.ir for operand in operands), *map(I32, settings)]
    every_lane, current_rounding = ir.IntType(x.lanes)(-1), I32(4)
    return Value(call(full_name, x.ir.type, *inputs, x.ir, every_lane, current_rounding))


def _fills_avx512(x: Value) -> bool:
    return target.has("avx512f") and x.width * (x.lanes or 1) >= 512


def ldexp(x: Value, exponent: Value) -> Value:
    """x · 2^exponent, for a whole exponent held as a float."""
    if _fills_avx512(x):
        return _avx512("scalef", [x, exponent])
    limit = -2 * x.finfo.minexp
    clamped = at_most(at_least(exponent, -limit), limit)
    half = multiply_add(clamped, 0.5, integer_shift(x)) - integer_shift(x)
    return x * power_of_two(half) * where(exponent < -limit, 0, power_of_two(clamped - half))


def _scaled_down(x: Value, exponent: Value) -> Value:
    """`ldexp` for an exponent of at most 32, and an x below 2^29."""
    if _fills_avx512(x):
        return ldexp(x, exponent)
    # Lifted, the power of two stays normal until the result is 0. At the floor its bits are 0.
    lift = 66
    lifted = at_least(exponent, 1 - x.finfo.maxexp - lift) + lift
    return x * power_of_two(lifted) * 2.0**-lift


def frexp(x: Value) -> Mass:
    """Split x >= 0, subnormals too, with a mantissa in [0.5, 1). 0 and NaN are their own."""
    if _fills_avx512(x):
        positive, from_half_to_one = x > 0, 2
        mantissa = where(positive, _avx512("getmant", [x], from_half_to_one), x)
        return Mass(mantissa, where(positive, _avx512("getexp", [x]) + 1, 0), positive)
    info, lift = x.finfo, 64
    subnormal = x < float(info.smallest_normal)
    bits = (x * where(subnormal, x.like(2.0**lift), 1)).bits()
    mantissa = ((bits & ((1 << info.nmant) - 1)) | x.like(0.5).bits()).view(x.element)
    bias = where(subnormal, x.like(lift - info.minexp), -info.minexp)
    exponent = (bits >> info.nmant).to(I32).to(x.element) - bias
    return Mass(where(x > 0, mantissa, x), exponent, x > 0)
