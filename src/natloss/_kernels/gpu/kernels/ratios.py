"""KL between two rows of logits, from terms that are never negative.

With d = log(q / p), KL is the sum of q - p - p·d. If q's total is off by a factor 1 + x, that sum
is off by about x² / 2, which is measured and taken away. Where it is not small beside the sum, the
row is centred better and swept again.
"""

from __future__ import annotations

from natloss._kernels.gpu.arguments import Work
from natloss._kernels.gpu.kernels.counting import Batch
from natloss._kernels.gpu.kernels.elementary import (
    INF,
    VANISHING,
    any_of,
    exp,
    is_finite,
    log1p,
    row_sum,
    small_exp_excess,
    times_mass,
    two_sum,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.tiles import Tile, columns_from, read_logits, sweep_end
from natloss._kernels.gpu.kernels.totals import Softmax, half_log

# Each sweep shrinks x by float32's precision, so this many take it from 1 to underflow.
_MOST_SWEEPS = tl.constexpr(8)


@jit
def half_log_ratio(
    p_logits: Tensor, p_top: Tensor, q_logits: Tensor, q_top: Tensor, centre: Tensor
) -> Tensor:
    """Half of log(q's mass / p's mass) - centre. No subtraction loses anything before the last.

    It is -inf where q is impossible, and otherwise +inf where p is.
    """
    p_high, p_low = two_sum(p_logits * 0.5, p_top * -0.5)
    q_high, q_low = two_sum(q_logits * 0.5, q_top * -0.5)
    highs, highs_lost = two_sum(q_high, -p_high)
    lows, lows_lost = two_sum(q_low, -p_low)
    high, low = two_sum(highs, lows)
    exact = (high - centre * 0.5) + (low + lows_lost + highs_lost)
    return tl.where(is_finite(exact), exact, tl.where(q_logits == -INF, -INF, highs))


@jit
def kl_terms(root: Tensor, possible: Tensor, half_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Half of q - p - p·d, and q - p, given half of d and the root of the larger of p and q."""
    gap = 2 * tl.minimum(tl.abs(half_ratio), -VANISHING)
    is_near, smaller = gap < 1, exp(-gap)
    excess = small_exp_excess(-gap)
    shortfall = tl.where(is_near, excess - gap, smaller - 1)
    if_p_is_larger = tl.where(is_near, excess * 0.5, shortfall * 0.5 - half_ratio)
    if_q_is_larger = tl.where(is_near, excess + gap * shortfall, shortfall + gap * smaller) * -0.5
    term = times_mass(root, possible, tl.where(half_ratio > 0, if_q_is_larger, if_p_is_larger))
    return term, root * root * tl.where(half_ratio > 0, -shortfall, shortfall)


@jit
def first_centre(p_row: Softmax, q_row: Softmax) -> Tensor:
    """log(q's total / p's total), which makes ratios of masses into those of probabilities."""
    gap = q_row.rest - p_row.rest
    near = log1p(gap / p_row.total)
    centre = tl.where(tl.abs(near) < 1, near, q_row.top_surprisal - p_row.top_surprisal)
    # A gap within rounding error is most likely none, and then equal rows give exactly 0.
    return tl.where(tl.abs(gap) <= p_row.rest * 2.0**-21, 0.0, centre)


@jit
def kl_divergence(
    work: Work, p_row: Softmax, q_row: Softmax, batch: Batch, tile: Tile, config: constexpr
) -> Tensor:
    """Each row's KL, by sweeps that are repeated until its centre has settled."""
    centre = first_centre(p_row, q_row)
    divergence, sweeps_left = tl.zeros_like(centre), _MOST_SWEEPS
    while sweeps_left > 0:
        terms, surplus = _sum_terms(work, p_row, q_row, centre, batch, tile, config)
        bias = surplus * surplus * 0.5
        divergence = (terms - bias).to(tl.float32)  # not negative once it has settled
        # Settled rows keep their centre, so a row's result does not depend on its neighbours.
        unsettled = (4 * bias > terms) & batch.counted & ~batch.spoilt
        centre = tl.where(unsettled, centre + surplus.to(tl.float32), centre)
        sweeps_left = tl.where(any_of(unsettled), sweeps_left - 1, 0)
    return divergence


@jit
def mean_half_log_ratio(
    work: Work, p_row: Softmax, q_row: Softmax, batch: Batch, tile: Tile, config: constexpr
) -> Tensor:
    """The mean of `half_log_ratio` under p, about `first_centre`."""
    mean, centre = tl.zeros((config.rows, 1), tl.float64), first_centre(p_row, q_row)
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        p_logits, _p_slope = read_logits(work.p, part, batch.counted)
        q_logits, _q_slope = read_logits(work.q, part, batch.counted)
        ratio = half_log_ratio(p_logits, p_row.top, q_logits, q_row.top, centre)
        root = exp(half_log(p_logits, p_row.top))
        mean += wide_row_sum(times_mass(root, p_logits > -INF, ratio), config)
    return (mean / p_row.total).to(tl.float32)


@jit
def wide_row_sum(terms: Tensor, config: constexpr) -> Tensor:
    """`row_sum` for terms that may each be near the largest float."""
    return row_sum(terms * (1 / config.columns)) * config.columns


@jit
def _sum_terms(
    work: Work,
    p_row: Softmax,
    q_row: Softmax,
    centre: Tensor,
    batch: Batch,
    tile: Tile,
    config: constexpr,
) -> tuple[Tensor, Tensor]:
    """The sums of q - p - p·d and of q - p, where q's masses are first divided by e^centre."""
    half_terms, surplus = (
        tl.zeros((config.rows, 1), tl.float64),
        tl.zeros((config.rows, 1), tl.float64),
    )
    q_factor = exp(centre * -0.5)
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        p_logits, _p_slope = read_logits(work.p, part, batch.counted)
        q_logits, _q_slope = read_logits(work.q, part, batch.counted)
        ratio = half_log_ratio(p_logits, p_row.top, q_logits, q_row.top, centre)
        log = tl.where(ratio > 0, half_log(q_logits, q_row.top), half_log(p_logits, p_row.top))
        root = exp(log) * tl.where(ratio > 0, q_factor, 1.0)
        term, difference = kl_terms(root, log > -INF, ratio)
        half_terms += wide_row_sum(term, config)
        surplus += row_sum(difference)
    per_total = (1 / p_row.total).to(tl.float64)
    return 2 * half_terms * per_total, surplus * per_total
