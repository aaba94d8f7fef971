"""Float32 arithmetic that keeps its accuracy on a GPU.

There `exp2` and division may be 2 units off in the last place, and `exp2` flushes subnormal results
to 0. The kernels are compiled without contraction, so a multiply-add is fused only where it says.
"""

from __future__ import annotations

import math

from natloss._kernels.gpu.kernels.language import Tensor, jit, tl

INF = tl.constexpr(math.inf)
LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)
#: `exp` of this is 0, so it can stand for anything lower.
VANISHING = tl.constexpr(-128.0)
_LN_2, _LOG2_E = tl.constexpr(math.log(2)), tl.constexpr(1 / math.log(2))


@jit
def nan_where(condition: Tensor, x: Tensor) -> Tensor:
    return tl.where(condition, float("nan"), x)


@jit
def is_nan(x: Tensor) -> Tensor:
    return x != x  # noqa: PLR0124


@jit
def is_finite(x: Tensor) -> Tensor:
    return tl.abs(x) < INF


@jit
def any_of(condition: Tensor) -> Tensor:
    """Whether the condition holds anywhere in the tile, as a scalar that an `if` can test."""
    return tl.max(condition.to(tl.int32)) > 0


@jit
def at_least(x: Tensor, floor: Tensor) -> Tensor:
    """The larger of x and the floor. NaN stays NaN."""
    return tl.maximum(x, floor, propagate_nan=tl.PropagateNan.ALL)


@jit
def weighted(value: Tensor, weight: Tensor) -> Tensor:
    """value · weight, which is 0 for a weight of 0 even beside infinity. None counts as 1."""
    if weight is not None:
        value = tl.where(weight == 0, 0.0, value * weight)
    return value


@jit
def times_mass(root: Tensor, possible: Tensor, factor: Tensor) -> Tensor:
    """root² · factor, where 0 · inf is 0 only for a mass that is not `possible`."""
    return tl.where(possible, tl.where(is_finite(factor), root * factor * root, factor), 0.0)


@jit
def row_sum(terms: Tensor) -> Tensor:
    """Each row's sum, made as a tree in float32 and widened so that tiles join in float64."""
    return tl.sum(terms, 1, keep_dims=True).to(tl.float64)


@jit
def exp(x: Tensor) -> Tensor:
    """e^x. It puts back what rounding x·log2(e) loses, which is up to 4e-6 of the result."""
    x = at_least(x, VANISHING)
    octaves = x * _LOG2_E
    power = tl.exp2(octaves)
    return tl.fma(power, tl.fma(octaves, -_LN_2, x), power)


@jit
def small_exp_excess(x: Tensor) -> Tensor:
    """e^x - 1 - x by its Taylor series, for |x| up to 1."""
    series = tl.fma(x, 1 / 3628800, 1 / 362880)
    series = tl.fma(tl.fma(series, x, 1 / 40320), x, 1 / 5040)
    series = tl.fma(tl.fma(series, x, 1 / 720), x, 1 / 120)
    series = tl.fma(tl.fma(series, x, 1 / 24), x, 1 / 6)
    return tl.fma(series, x, 1 / 2) * x * x


@jit
def small_log1p(x: Tensor) -> Tensor:
    """log(1 + x) for x from -1/2 to 1, as 2·artanh(x / (2 + x)), whose series is short."""
    twice = x / tl.fma(x, 0.5, 1.0)
    square = twice * twice * 0.25
    series = tl.fma(tl.fma(square, 1 / 13, 1 / 11), square, 1 / 9)
    series = tl.fma(tl.fma(series, square, 1 / 7), square, 1 / 5)
    return tl.fma(tl.fma(series, square, 1 / 3) * square, twice, twice)


@jit
def log1p(x: Tensor) -> Tensor:
    return tl.where((x > -0.5) & (x < 1), small_log1p(x), tl.log(1 + x))


@jit
def two_sum(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """a + b, and exactly what rounding it lost."""
    rounded = a + b
    b_part = rounded - a
    return rounded, (a - (rounded - b_part)) + (b - b_part)
