"""exp and its relatives on vectors, each within a few units in the last place."""

from __future__ import annotations

import math
from dataclasses import replace

from natloss._kernels.cpu.formulas.floats import LN2, Mass, integer_shift, polynomial, power_of_two
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.value import (
    Number,
    Value,
    at_least,
    exact_product,
    held,
    multiply_add,
    where,
)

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
# Minimax fits of e^x on that range, within 1e-7 and 3e-16.
_REDUCED_EXP = {
    32: [1, 0.9999997, 0.4999915, 0.16667637, 0.041898022, 0.008290296],
    64: [
        *(1, 1.0000000000000056, 0.4999999999999798, 0.1666666666656439, 0.04166666666820276),
        *(0.008333333383026926, 0.0013888888529229022, 0.00019841172982965313),
        *(2.480189998789833e-05, 2.7639229494035104e-06, 2.749212829630873e-07),
    ],
}
# So many terms of the Taylor series bring its remainder under rounding error, for |x| < 1.
_EXCESS_TERMS = {32: 9, 64: 17}


def split_octaves(x: Value) -> tuple[Value, Value]:
    """A whole n, and x - n ln 2 within ±ln(2) / 2."""
    shift = held(integer_shift(x), x)
    octaves = multiply_add(x, held(1 / LN2, x), shift) - shift
    return octaves, _less_octaves(x, octaves)


def _less_octaves(x: Value, octaves: Value) -> Value:
    if target.fuses_multiply_add():  # then only ln 2's own rounding, 3e-9 in float32, scales by n
        return multiply_add(octaves, held(-LN2, x), x)
    high, low = _LN2_PARTS[x.width]
    return multiply_add(octaves, -low, multiply_add(octaves, -high, x))


def exp_floor(x: Value, octaves: Number) -> Value:
    """At or below this, `quick_exp` is 0."""
    return held((octaves + (x.finfo.maxexp - 3)) * -LN2, x)


def quick_exp(x: Value, octaves: Number) -> Value:
    """e^x · 2^octaves, which must not overflow. Exact at 0.

    Below three times the smallest normal number it is 0. So neither it nor half of it is ever
    subnormal, which costs Intel's processors over a hundred cycles.
    """
    x = at_least(x, exp_floor(x, octaves))
    shift = held(octaves + (x.finfo.maxexp - 3) + integer_shift(x), x)
    rounded = multiply_add(x, held(1 / LN2, x), shift)
    power = (rounded.bits() << x.finfo.nmant).view(x.element)
    series = [4 * coefficient for coefficient in _REDUCED_EXP[x.width]]
    mantissa = polynomial(_less_octaves(x, rounded - shift), series)
    return exact_product(mantissa, power)


def exp(x: Value, low: Value | None = None) -> Mass:
    """e^(x + low), where `low` is the rounding error of x. Exact at 0."""
    # Below this, even a product with the largest float underflows.
    floor = -3.0 * x.finfo.maxexp
    octaves, rest = split_octaves(at_least(x, floor))
    if low is not None:
        rest = where(x < floor, rest, rest + low)
    return Mass(polynomial(rest, [1, 1, *_REDUCED_EXCESS[x.width]]), octaves, x > -math.inf)


def decay(x: Value) -> Mass:
    """`exp` of an x that is at most 0."""
    return replace(exp(x), is_fraction=True)


def expm1_and_excess(x: Value) -> tuple[Value, Value]:
    """e^x - 1 and e^x - 1 - x from one short series, for x up to 80."""
    octaves, rest = split_octaves(at_least(x, held(-80, x)))
    rest_excess = rest * rest * polynomial(rest, _REDUCED_EXCESS[x.width])
    power = power_of_two(octaves)
    growth = multiply_add(power, rest + rest_excess, power - 1)
    return growth, where(octaves == 0, rest_excess, growth - x)


def decay_and_shortfall(x: Value) -> tuple[Value, Value]:
    """e^x and e^x - 1 for x <= 0. The first stops at a floor, a little above the subnormals."""
    octaves, rest = split_octaves(at_least(x, (x.finfo.minexp + 4) * LN2))
    power = power_of_two(octaves)
    growth = multiply_add(rest * rest, polynomial(rest, _REDUCED_EXCESS[x.width]), rest)
    return multiply_add(power, growth, power), multiply_add(power, growth, power - 1)


def is_small(x: Value) -> Value:
    """Where `exp_excess` holds. Beyond it, e^x - 1 - x loses under three bits as written."""
    return abs(x) < 1


def exp_excess(x: Value) -> Value:
    """e^x - 1 - x for small x, without cancellation."""
    series = [1 / math.factorial(power + 2) for power in range(_EXCESS_TERMS[x.width])]
    return x * x * polynomial(x, series)


def expm1(x: Value) -> Value:
    """For x up to 80."""
    return expm1_and_excess(x)[0]


def tanh_and_slope(x: Value) -> tuple[Value, Value]:
    """tanh x and its derivative, which as 1 - tanh² x would round to 0 in the tails."""
    twice = -2 * abs(x)
    fall, rest = expm1(twice), decay(twice).value
    size = -fall / (2 + fall)
    return where(x < 0, -size, size), 4 * rest / ((1 + rest) * (1 + rest))
