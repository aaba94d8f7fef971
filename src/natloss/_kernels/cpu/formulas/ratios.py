"""log(q / p), class by class, with a small relative error even where p and q nearly agree.

q's masses are first multiplied by e^-centre, which should make them sum to the same as p's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from natloss._kernels.cpu.formulas.exponentials import exp, exp_excess, expm1, is_small
from natloss._kernels.cpu.formulas.floats import LN2, Mass, two_sum
from natloss._kernels.cpu.formulas.logarithms import (
    atanh_tail,
    doublings,
    log_from_parts,
    lowered,
    octaves_apart,
)
from natloss._kernels.cpu.formulas.rows import Rows
from natloss._kernels.cpu.formulas.scored import LogitRows, MassRows
from natloss._kernels.cpu.simd.value import (
    Value,
    fused_multiply_add,
    is_finite,
    multiply_add,
    where,
)
from natloss._kernels.cpu.tiles.base import Cursor


@dataclass(frozen=True)
class Pair:
    """One class of two rows."""

    p: Mass
    q: Value
    #: Half of log(q / p), which stays finite for any finite logits. Anything, if both are 0.
    half_log: Value

    @property
    def log(self) -> Value:
        return 2 * self.half_log

    @property
    def difference(self) -> Value:
        """q - p"""
        near = self.p.value * (self.log + exp_excess(self.log))
        return where(is_small(self.log), near, self.q - self.p.value)

    @property
    def half_kl_term(self) -> Value:
        """Half of q - p - p·log(q / p): never negative, and it sums to KL where q - p sums to 0."""
        near = self.p.value * exp_excess(self.log) * 0.5
        far = (self.q - self.p.value) * 0.5 - self.p.times(self.half_log)
        return where(is_small(self.log), near, far)


Pairing = Callable[[Cursor], Pair]


def kl_term(p: Value, q: Value, difference: Value) -> Value:
    """q - p - p·log(q / p) for normal p and q.

    The logarithm is 2s + O(s³), where s = (q - p) / (q + p), and q - p - 2ps is s·(q - p).
    """
    octaves = octaves_apart(q, p)
    near, is_near = lowered(q, octaves), octaves == 0
    s = where(is_near, difference, near - p) / (near + p)
    far = multiply_add(-p, multiply_add(doublings(octaves, s), LN2, s + s), difference)
    return multiply_add(-p * s * (s * s), atanh_tail(s), where(is_near, s * difference, far))


def pair_up(p: Rows, q: Rows, centre: Value) -> Pairing:
    if isinstance(p, LogitRows) and isinstance(q, LogitRows):
        return _pair_logits(p, q, centre)
    if isinstance(p, MassRows) and isinstance(q, MassRows):
        return _pair_masses(p, q, centre)
    return _pair_unlike(p, q, centre)


def _pair_logits(p: LogitRows, q: LogitRows, centre: Value) -> Pairing:
    """Every subtraction keeps its rounding error, so an offset between the rows costs nothing."""
    p_origin = p.top * -0.5
    q_origin, q_origin_low = two_sum(q.top * -0.5, centre * -0.5)
    q_factor = exp(2 * q_origin_low).value

    def pair(at: Cursor) -> Pair:
        p_logit = p.read(at)
        p_high, p_low = two_sum(p_logit * 0.5, at.row(p_origin))
        q_high, q_low = two_sum(q.read(at) * 0.5, at.row(q_origin))
        high = q_high - p_high
        low, lowest = two_sum(q_low, -p_low)
        half_log = where(is_finite(high), high + low + at.row(q_origin_low) + lowest, high)
        p_mass = exp(2 * p_high, 2 * p_low)
        return Pair(
            Mass(p_mass.mantissa, p_mass.exponent, p_logit > -math.inf),
            exp(2 * q_high, 2 * q_low).value * at.row(q_factor),
            half_log,
        )

    return pair


def _pair_masses(p: MassRows, q: MassRows, centre: Value) -> Pairing:
    """q·factor - p·(q's top) is a difference of products, which fused multiply-adds make exact."""
    near_high, near_low = two_sum(p.top_mass, p.top_mass * expm1(-centre))
    factor = where(is_small(centre), near_high, p.top_mass * exp(-centre).value)
    factor_low = where(is_small(centre), near_low, 0)
    q_top = q.top_mass
    q_factor = factor / q_top

    def pair(at: Cursor) -> Pair:
        p_mass, q_mass = p.at(at).mass, q.at(at).mass
        assert p_mass.exponent is not None and q_mass.exponent is not None
        p_high = p_mass.mantissa * at.row(q_top)
        p_low = fused_multiply_add(p_mass.mantissa, at.row(q_top), -p_high)
        octaves = octaves_apart(q_mass.mantissa * at.row(factor), p_high)
        near = lowered(q_mass.mantissa, octaves)
        difference = fused_multiply_add(near, at.row(factor), -p_high) - p_low
        log = log_from_parts(
            multiply_add(near, at.row(factor_low), difference),
            multiply_add(near, at.row(factor), p_high),
            octaves,
            q_mass.exponent - p_mass.exponent,
        )
        half_log = where(q_mass.possible, where(p_mass.possible, log * 0.5, math.inf), -math.inf)
        return Pair(p_mass, q_mass.value * at.row(q_factor), half_log)

    return pair


def _pair_unlike(p: Rows, q: Rows, centre: Value) -> Pairing:
    """The two kinds meet as rounded logarithms, so the back end runs this in float64."""
    q_factor = p.top_mass / q.top_mass * exp(-centre).value

    def pair(at: Cursor) -> Pair:
        half_log = q.at(at).half_log - p.at(at).half_log - at.row(centre * 0.5)
        return Pair(p.at(at).mass, q.at(at).mass.value * at.row(q_factor), half_log)

    return pair
