"""log(q / p), class by class, with a small relative error even where p and q nearly agree.

The logarithm is first taken between masses, each against its own row's top class. The centre that
normalises it is then a mean of small differences, and so has a small relative error itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, where

from natloss._kernels.portable.elementary import (
    Mass,
    exp_excess,
    log_ratio,
    row_sum,
    shifted,
    split,
    two_product,
    two_sum,
)
from natloss._kernels.portable.rows import LogitRows, MassRows, Rows

#: From a centre, half of log(q's mass / p's mass) - centre.
_HalfLog = Callable[[Tensor], Tensor]

# No near ratio of masses is further than this from 1, in octaves: it bounds the number of classes.
_NEAR_OCTAVES = 64


class Pair(NamedTuple):
    """The masses of p and q, with q's scaled so that both have the same total."""

    p: Mass
    q: Tensor
    #: Half of log(q / p). It is -inf where q is impossible, and otherwise +inf where p is.
    half_log: Tensor

    @property
    def half_kl_terms(self) -> Tensor:
        """Half of q - p - p·log(q / p): never negative, and it sums to KL."""
        log = 2 * self.half_log
        far = (self.q - self.p.value) * 0.5 - self.p.times(self.half_log)
        return where(log.abs() < 4, self.p.value * exp_excess(log) * 0.5, far)


def pair_up(p: Rows, q: Rows) -> Pair:
    """Scale q's masses to p's total, and take the logarithm of each class's ratio."""
    if isinstance(p, LogitRows) and isinstance(q, LogitRows):
        half_log_from = _between_logits(p, q)
    elif isinstance(p, MassRows) and isinstance(q, MassRows):
        half_log_from = _between_masses(p, q)
    else:
        half_log_from = _between_unlike(p, q)

    def half_log(centre: Tensor) -> Tensor:
        return where(
            q.mass.possible, where(p.mass.possible, half_log_from(centre), math.inf), -math.inf
        )

    log = 2 * half_log(torch.zeros_like(p.top))
    surplus = row_sum(where(log.abs() < 1, p.masses * log.expm1(), q.masses - p.masses))
    centre = log_ratio(q.total, p.total, surplus)
    return Pair(p.mass, q.masses * (-centre).exp(), half_log(centre))


def _between_logits(p: LogitRows, q: LogitRows) -> _HalfLog:
    """The log-ratios of logits. Subtractions keep their errors, so an offset costs nothing."""
    p_high, p_low = two_sum(p.scores * 0.5, p.top * -0.5)
    q_high, q_low = two_sum(q.scores * 0.5, q.top * -0.5)
    highs, highs_error = two_sum(q_high, -p_high)
    lows, lows_error = two_sum(q_low, -p_low)
    high, low = two_sum(highs, lows)
    low = (low + lows_error + highs_error).nan_to_num(0, 0, 0)
    high = where(high.isfinite(), high, highs)
    return lambda centre: (high - centre * 0.5) + low


def _between_masses(p: MassRows, q: MassRows) -> _HalfLog:
    """The log-ratios of masses, from the exact products in q·(p's top)·e^-centre - p·(q's top)."""
    (p_mantissa, p_exponent), (q_mantissa, q_exponent) = split(p.scores), split(q.scores)
    (p_top, p_top_exponent), (q_top, q_top_exponent) = split(p.top), split(q.top)
    octaves = (q_exponent - q_top_exponent) - (p_exponent - p_top_exponent)
    near = shifted(q_mantissa, octaves.clamp(-_NEAR_OCTAVES, _NEAR_OCTAVES))
    p_high, p_low = two_product(p_mantissa, q_top)

    def half_log(centre: Tensor) -> Tensor:
        factor, factor_low = two_sum(p_top, p_top * (-centre).expm1())
        factor = where(centre.abs() < 1, factor, p_top * (-centre).exp())
        q_high, q_low = two_product(near, factor)
        difference = ((q_high - p_high) + q_low) - p_low + near * factor_low * (centre.abs() < 1)
        far = (q_mantissa * factor / p_high).log() + octaves.to(near.dtype) * math.log(2)
        return where(far.abs() < 4, log_ratio(q_high, p_high, difference), far) * 0.5

    return half_log


def _between_unlike(p: Rows, q: Rows) -> _HalfLog:
    """The log-ratios of unlike kinds. They subtract rounded logarithms, so need the widest type."""
    return lambda centre: q.half_log - p.half_log - centre * 0.5
