"""The quick KL's means for two rows of logits, whose difference is d."""

from __future__ import annotations

import math
from collections.abc import Callable

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.exponentials import exp, expm1_and_excess, quick_exp
from natloss._kernels.cpu.formulas.floats import two_sum
from natloss._kernels.cpu.simd.value import Value, is_finite, is_nan, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# Where d is larger its rounding would show in e^d, but p no longer shows beside q.
_LARGEST_GAP = {32: 32, 64: 40}
# Where it is lower, a mass that has underflowed might count.
_LOWEST_GAP = -(2.0**32)
# Lifts p's masses, so that one which e^d makes count has not underflowed first.
_LIFT = 60

#: From a centre to the means of e^d - 1 and e^d - 1 - d, and whether they can be trusted.
Means = Callable[[Value], tuple[Value, Value, Value]]


def prepare(batch: Batch, tile: Tile) -> list[Means]:
    """The one way to the means. Makes a sweep."""
    p, q = tile.source(batch.p), tile.source(batch.q)
    p_top, q_top = tile.max(lambda at: at.read(p)), tile.max(lambda at: at.read(q))
    tile.sweep()
    tops_apart, tops_low = two_sum(q_top.value, -p_top.value)

    def means_about(centre: Value) -> tuple[Value, Value, Value]:
        origin, origin_low = two_sum(tops_apart, centre)
        origin_low, q_factor = origin_low + tops_low, exp(-centre).value

        def terms(at: Cursor) -> list[Value]:
            p_logit, q_logit = at.read(p), at.read(q)
            high, low = two_sum(q_logit, -p_logit)
            gap = (high - at.row(origin)) + (low - at.row(origin_low))
            # Only a mask or NaN leaves no rounding error.
            gap = where(is_nan(gap), where(p_logit == q_logit, 0, high), gap)
            gap, is_far = where(gap > _LOWEST_GAP, gap, math.nan), gap > _LARGEST_GAP[gap.width]
            log = where(is_far, q_logit - at.row(q_top.value), p_logit - at.row(p_top.value))
            mass, parts = quick_exp(log, _LIFT), expm1_and_excess(gap)
            growth, excess = (mass * where(is_far, at.row(q_factor), part) for part in parts)
            return [where(is_far, 0, mass), growth, abs(growth), excess]

        mass, growth, movement, excess = tile.sums(terms, 4)
        # Each d is off by up to a rounding of the origin's low part, which must not show either.
        doubt = (abs(origin) + abs(tops_apart)) * float(centre.finfo.eps) * movement
        is_resolved = (doubt <= 8 * excess) & is_finite(movement)
        return growth / mass, excess / mass, is_resolved

    return [means_about]
