"""KL between two rows of logits in one sweep, for the rows where its error can be bounded.

With d the difference of the logits less its mean under p, KL = log1p(mean(e^d - 1 - d)), and q is
never normalised. Each tile moves that mean, and the sum so far moves with it by terms that do not
cancel. What rounding leaves of the mean is measured, and must stay small beside the result.
"""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Work
from natloss._kernels.gpu.kernels.counting import Batch
from natloss._kernels.gpu.kernels.elementary import (
    INF,
    LOWEST,
    any_of,
    exp,
    log1p,
    nan_where,
    row_sum,
    small_exp_excess,
    two_sum,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.tiles import Tile, columns_from, read_logits, sweep_end
from natloss._kernels.gpu.kernels.totals import half_log, rebase_to

# Beyond this, the rounding of d shows in e^d.
_LARGEST_GAP = tl.constexpr(24.0)


class GapSums(NamedTuple):
    """Sums of p's masses, of those times d, and of those times e^d - 1 - d."""

    mass: Tensor
    drift: Tensor
    excess: Tensor


@jit
def centred_kl(work: Work, batch: Batch, tile: Tile, config: constexpr) -> Tensor:
    """Each row's KL, or NaN if the row is undefined or needs `ratios.kl_divergence`."""
    top, centre = (
        tl.full((config.rows, 1), LOWEST, tl.float32),
        tl.zeros((config.rows, 1), tl.float32),
    )
    zero = tl.zeros((config.rows, 1), tl.float64)
    sums = GapSums(zero, zero, zero)
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        p_logits, _p_slope = read_logits(work.p, part, batch.counted)
        q_logits, _q_slope = read_logits(work.q, part, batch.counted)
        top, rebase = rebase_to(top, tl.max(p_logits, 1, keep_dims=True), config)
        root = exp(half_log(p_logits, top))
        is_masked = (p_logits == -INF) & (q_logits == -INF)
        high, low = two_sum(tl.where(is_masked, 0.0, q_logits), tl.where(is_masked, 0.0, -p_logits))

        sums = GapSums(
            sums.mass * rebase.decay, sums.drift * rebase.decay, sums.excess * rebase.decay
        )
        mass = sums.mass + row_sum(root * root)
        drift = sums.drift + row_sum(root * root * (high - centre))
        moved = centre + drift.to(tl.float32) / tl.maximum(mass.to(tl.float32), 1.0)
        if config.loops:
            sums = _shifted(sums, centre.to(tl.float64) - moved.to(tl.float64))
        centre = moved

        gap = (high - centre) + low
        drift = sums.drift + row_sum(root * root * gap)
        excess = sums.excess + row_sum(root * _exp_excess(gap) * root)
        is_centred = 4 * drift * drift <= mass * tl.minimum(excess, mass * 0.25)
        sums = GapSums(mass, drift, nan_where(~is_centred, excess))

    total = sums.mass.to(tl.float32)
    drift, excess = sums.drift.to(tl.float32) / total, sums.excess.to(tl.float32) / total
    log = log1p(drift + excess)
    return nan_where(log == INF, tl.where(log < 1, excess - small_exp_excess(log), log - drift))


@jit
def _exp_excess(gap: Tensor) -> Tensor:
    """e^gap - 1 - gap, or NaN where the gap is too large to trust."""
    far = nan_where(gap > _LARGEST_GAP, (exp(gap) - 1) - gap)
    return tl.where(tl.abs(gap) < 1, small_exp_excess(gap), far)


@jit
def _shifted(sums: GapSums, step: Tensor) -> GapSums:
    """The sums after each d has grown by `step`. Most tiles need no exponential for it."""
    is_large = tl.abs(step) > 2.0**-7
    excess = step * step * (0.5 + step * (1 / 6 + step * (1 / 24)))
    growth = 1 + step + excess
    if any_of(is_large):
        growth = tl.where(is_large, tl.exp(step), growth)
        excess = tl.where(is_large, (growth - 1) - step, excess)
    excess = sums.excess * growth + sums.drift * (excess + step) + sums.mass * excess
    return GapSums(sums.mass, sums.drift + sums.mass * step, excess)
