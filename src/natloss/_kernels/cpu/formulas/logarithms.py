"""log and its relatives on vectors, each within a few units in the last place."""

from __future__ import annotations

import math

from natloss._kernels.cpu.formulas.floats import LN2, Mass, frexp, polynomial
from natloss._kernels.cpu.simd.value import I32, Number, Value, multiply_add, where

# So many terms of the Taylor series bring its remainder under rounding error.
_ATANH_TERMS = {32: 5, 64: 11}  # |x| <= 0.2
_WIDE_ATANH_TERMS = {32: 7, 64: 16}  # |x| <= 1 / 3


def octaves_apart(a: Value, b: Value) -> Value:
    """A power of two within a factor 1.5 of a / b, as an offset to a's bits. Both are normal."""
    one_octave = 1 << a.finfo.nmant
    return (a.bits() - b.bits() + one_octave // 2) & -one_octave


def lowered(a: Value, octaves: Value) -> Value:
    return (a.bits() - octaves).view(a.element)


def _atanh_series(terms: int) -> list[float]:
    """Of 2 atanh(s) / s, in s². And 2 atanh(s) is log(a / b), where s = (a - b) / (a + b)."""
    return [2 / (2 * power + 1) for power in range(terms)]


def _square(x: Value) -> Value:
    """For a series. The addition shows in no result, and keeps the square from being subnormal."""
    return multiply_add(x, x, float(x.finfo.eps) ** 2)


def atanh_tail(s: Value) -> Value:
    """(2 atanh(s) - 2s) / s³, for |s| <= 0.2."""
    return polynomial(_square(s), _atanh_series(_ATANH_TERMS[s.width])[1:])


def doublings(octaves: Value, like: Value) -> Value:
    """A result of `octaves_apart`, as a float."""
    return (octaves >> like.finfo.nmant).to(I32).to(like.element)


def log_from_parts(difference: Value, total: Value, octaves: Value, exponent: Number) -> Value:
    """log(a / b · 2^exponent), given the difference and total of `lowered(a, octaves)` and b."""
    s = difference / total
    series = _atanh_series(_ATANH_TERMS[s.width])
    whole = doublings(octaves, s)
    if isinstance(exponent, Value):
        whole = whole + exponent
    return multiply_add(whole, LN2, s * polynomial(_square(s), series))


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
    return s * polynomial(_square(s), _atanh_series(_WIDE_ATANH_TERMS[x.width]))
