"""exp, log and their relatives on vectors, each within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    is_finite,
    joined,
    multiply_add,
    where,
)

LN2 = math.log(2)

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_PARTS = {
    32: (2839 / 2**12, 3.1946184945309415e-05),
    64: (2977044471 / 2**32, 1.9082149292705877e-10),
}
# (e^x - 1 - x) / x² for |x| <= ln(2) / 2. float32's is a minimax fit, within 5e-9 of e^x.
_REDUCED_EXCESS = {
    32: [0.49999994, 0.1666652, 0.041668393, 0.008368781, 0.0013814467],
    64: [1 / math.factorial(power + 2) for power in range(12)],
}
# Terms of each Taylor series that bring its remainder under the type's rounding error.
_EXCESS_TERMS = {32: 9, 64: 17}  # |x| < 1
_ATANH_TERMS = {32: 5, 64: 11}  # |x| <= 0.2
_WIDE_ATANH_TERMS = {32: 7, 64: 16}  # |x| <= 1 / 3


@dataclass(frozen=True)
class Mass:
    """A probability up to a factor, as mantissa · 2^exponent.

    Kept apart, the two let a mass too small for the type still weigh a huge logarithm. `possible`
    tells such a mass from a true 0.
    """

    mantissa: Value
    exponent: Value | None
    possible: Value
    #: The exponent is known to be at most 0, which makes the value cheaper.
    is_fraction: bool = False

    @property
    def value(self) -> Value:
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
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b and its rounding error, exactly (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _integer_shift(x: Value) -> float:
    """Adding this rounds to a whole number, which lands in the low bits."""
    return float(3 << (x.finfo.nmant - 1))


def _power_of_two(exponent: Value) -> Value:
    biased = exponent + (_integer_shift(exponent) + exponent.finfo.maxexp - 1)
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
    half = multiply_add(clamped, 0.5, _integer_shift(x)) - _integer_shift(x)
    return x * _power_of_two(half) * where(exponent < -limit, 0, _power_of_two(clamped - half))


def _scaled_down(x: Value, exponent: Value) -> Value:
    """`ldexp` for an exponent of at most 0, and an x below 2^61."""
    if _fills_avx512(x):
        return ldexp(x, exponent)
    # Lifted, the power of two stays normal until the result is 0. At the floor its bits are 0.
    lift = 66
    lifted = at_least(exponent, 1 - x.finfo.maxexp - lift) + lift
    return x * _power_of_two(lifted) * 2.0**-lift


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


def split_octaves(x: Value) -> tuple[Value, Value]:
    """A whole n, and x - n ln 2 within ±ln(2) / 2."""
    octaves = multiply_add(x, 1 / LN2, _integer_shift(x)) - _integer_shift(x)
    if target.fuses_multiply_add():  # then only ln 2's own rounding, 3e-9 in float32, scales by n
        return octaves, multiply_add(octaves, -LN2, x)
    high, low = _LN2_PARTS[x.width]
    return octaves, multiply_add(octaves, -low, multiply_add(octaves, -high, x))


def exp(x: Value, low: Value | None = None, *, factor: float = 1.0) -> Mass:
    """factor · e^(x + low), where `low` is the rounding error of x. Exact at 0."""
    # Below this, even a product with the largest float underflows.
    floor = -3.0 * x.finfo.maxexp
    octaves, rest = split_octaves(at_least(x, floor))
    if low is not None:
        rest = where(x < floor, rest, rest + low)
    series = [factor * coefficient for coefficient in (1, 1, *_REDUCED_EXCESS[x.width])]
    return Mass(polynomial(rest, series), octaves, x > -math.inf)


def decay(x: Value, *, factor: float = 1.0) -> Mass:
    """`exp` of an x that is at most 0."""
    return replace(exp(x, factor=factor), is_fraction=True)


def expm1_and_excess(x: Value) -> tuple[Value, Value]:
    """e^x - 1 and e^x - 1 - x from one short series, for x whose exponential is in range."""
    octaves, rest = split_octaves(x)
    rest_excess = rest * rest * polynomial(rest, _REDUCED_EXCESS[x.width])
    power = _avx512("scalef", [x.like(1), octaves]) if _fills_avx512(x) else _power_of_two(octaves)
    growth = multiply_add(power, rest + rest_excess, power - 1)
    return growth, where(octaves == 0, rest_excess, growth - x)


def is_small(x: Value) -> Value:
    """Where `exp_excess` holds. Beyond it, e^x - 1 - x loses under three bits as written."""
    return abs(x) < 1


def exp_excess(x: Value) -> Value:
    """e^x - 1 - x for small x, without cancellation."""
    series = [1 / math.factorial(power + 2) for power in range(_EXCESS_TERMS[x.width])]
    return x * x * polynomial(x, series)


def expm1(x: Value) -> Value:
    """For x up to 80."""
    return expm1_and_excess(at_least(x, -80))[0]


def octaves_apart(a: Value, b: Value) -> Value:
    """A power of two within a factor 1.5 of a / b, as an offset to a's bits. Both are normal."""
    one_octave = 1 << a.finfo.nmant
    return (a.bits() - b.bits() + one_octave // 2) & -one_octave


def lowered(a: Value, octaves: Value) -> Value:
    return (a.bits() - octaves).view(a.element)


def _atanh_series(terms: int) -> list[float]:
    """Of 2 atanh(s) / s, in s². And 2 atanh(s) is log(a / b), where s = (a - b) / (a + b)."""
    return [2 / (2 * power + 1) for power in range(terms)]


def log_from_parts(difference: Value, total: Value, octaves: Value, exponent: Number) -> Value:
    """log(a / b · 2^exponent), given the difference and total of `lowered(a, octaves)` and b."""
    s = difference / total
    series = _atanh_series(_ATANH_TERMS[s.width])
    doublings = (octaves >> s.finfo.nmant).to(I32).to(s.element)
    if isinstance(exponent, Value):
        doublings = doublings + exponent
    return multiply_add(doublings, LN2, s * polynomial(s * s, series))


def log_ratio(
    a: Value, b: Number, *, exponent: Number = 0, difference: Value | None = None
) -> Value:
    """log(a / b · 2^exponent) for normal a and b, with a small relative error near 1 too.

    If a or b has been rounded, pass their true `difference`.
    """
    b = b if isinstance(b, Value) else a.like(b)
    octaves = octaves_apart(a, b)
    near = lowered(a, octaves)
    gap = near - b if difference is None else where(octaves == 0, difference, near - b)
    return log_from_parts(gap, near + b, octaves, exponent)


def log_mass_ratio(a: Mass, b: Mass) -> Value:
    """log(a / b) for results of `frexp`: -inf where a is 0, and otherwise +inf where b is."""
    assert a.exponent is not None and b.exponent is not None
    ratio = log_ratio(a.mantissa, b.mantissa, exponent=a.exponent - b.exponent)
    return where(a.possible, where(b.possible, ratio, math.inf), -math.inf)


def log(x: Value) -> Value:
    """For finite x >= 0. Like the other logarithms here it does not pass NaN on."""
    parts = frexp(x)
    assert parts.exponent is not None
    return where(parts.possible, log_ratio(parts.mantissa, 1, exponent=parts.exponent), -math.inf)


def log1p(x: Value) -> Value:
    """For finite x > -1."""
    return log_ratio(x + 1, 1, difference=x)


def log1p_of_fraction(x: Value) -> Value:
    """For x from 0 to 1, which needs no reduction of range."""
    s = x / (x + 2)
    return s * polynomial(s * s, _atanh_series(_WIDE_ATANH_TERMS[x.width]))


def tanh_and_slope(x: Value) -> tuple[Value, Value]:
    """tanh x and its derivative, which as 1 - tanh² x would round to 0 in the tails."""
    twice = -2 * abs(x)
    fall, rest = expm1(twice), decay(twice).value
    size = -fall / (2 + fall)
    return where(x < 0, -size, size), 4 * rest / ((1 + rest) * (1 + rest))
