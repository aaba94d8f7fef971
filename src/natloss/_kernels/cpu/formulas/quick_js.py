"""Jensen-Shannon of two rows of logits, in about half of the general formula's work.

Take a class whose smaller probability is s = e^-a times its larger, and has weight w in the mixture
m = 1 + w(s - 1). In units of the larger, its term is w(1 - s - sa) - (1 - m + m log m). Neither
part cancels within itself, and the second is at most w times the first.
"""

from __future__ import annotations

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.exponentials import (
    decay_and_shortfall,
    exp_excess,
    is_small,
    quick_exp,
)
from natloss._kernels.cpu.formulas.floats import two_sum
from natloss._kernels.cpu.formulas.logarithms import log_ratio
from natloss._kernels.cpu.formulas.ratios import kl_term
from natloss._kernels.cpu.formulas.rows import LIFT, unlifted
from natloss._kernels.cpu.simd.value import Value, at_most, is_nan, multiply_add, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# With a larger weight, the difference of the two parts would magnify their rounding over 7 times.
_MOST_WEIGHT = 0.75
# Beyond this gap, s shows in no term.
_LARGEST_GAP = 50.0


def attempt(batch: Batch, tile: Tile) -> tuple[Value, Value]:
    """The divergence, and the rows in which it meets the bound."""
    beta, rest = batch.option(batch.arguments.beta), batch.option(1 - batch.arguments.beta)
    p, q = tile.source(batch.p), tile.source(batch.q)
    p_top, q_top = tile.max(lambda at: at.read(p)), tile.max(lambda at: at.read(q))
    p_total = tile.sum(lambda at: quick_exp(at.read(p) - at.row(p_top.value), 0))
    q_total = tile.sum(lambda at: quick_exp(at.read(q) - at.row(q_top.value), 0))
    with tile.light_work():
        tile.sweep()
    tops_apart, tops_low = two_sum(q_top.value, -p_top.value)
    origin, origin_low = two_sum(tops_apart, log_ratio(q_total.value, p_total.value))
    origin_low, p_unit, q_unit = origin_low + tops_low, 1 / p_total.value, 1 / q_total.value

    def terms(at: Cursor) -> list[Value]:
        p_logit, q_logit = at.read(p), at.read(q)
        high, low = two_sum(q_logit, -p_logit)
        gap = (high - at.row(origin)) + (low - at.row(origin_low))
        gap = where(is_nan(gap), where(p_logit == q_logit, 0, high), gap)  # of masks
        is_q, a = gap > 0, at_most(abs(gap), _LARGEST_GAP)
        log = where(is_q, q_logit - at.row(q_top.value), p_logit - at.row(p_top.value))
        larger = quick_exp(log, LIFT) * where(is_q, at.row(q_unit), at.row(p_unit))
        (s, shortfall), weight = decay_and_shortfall(-a), where(is_q, beta, rest)
        first = where(is_small(a), s * exp_excess(a), multiply_add(-s, a, -shortfall))
        drop = weight * -shortfall
        term = multiply_add(weight, first, -kl_term(1 - drop, drop.like(1), drop))
        moved = larger * -shortfall
        return [larger * term, where(is_q, moved, -moved), moved]

    total, surplus, movement = tile.sums(terms, 3)
    # As in the general formula, a surplus x of q's mass adds about x² to the sum.
    bias = surplus * unlifted(surplus) * (beta * rest * 0.5)
    # Each gap is off by up to a rounding of the origin's low part, which must not show either.
    doubt = (abs(origin) + abs(tops_apart)) * float(total.finfo.eps) * movement
    is_even = abs(beta - 0.5) <= _MOST_WEIGHT - 0.5
    is_sure = (4 * bias <= total) & (doubt <= 32 * total) & is_even.splat(total.lanes)
    return unlifted(total - bias), is_sure & ~is_nan(p_unit + q_unit)
