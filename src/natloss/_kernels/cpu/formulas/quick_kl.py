"""KL between two rows of logits, in a third of the general formula's work where that is safe.

With d the difference of the logits less any centre, and means taken under p,

    KL = mean(e^d - 1 - d) - (x - log1p(x)),  where x = mean(e^d - 1).

q is never normalised. The first term cannot cancel, and the second is small once the centre is
good. Rows for which the error cannot be bounded are left to `divergence`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from natloss._kernels.cpu.formulas.elementary import (
    decay,
    exp_excess,
    expm1_and_excess,
    is_small,
    log1p,
    two_sum,
)
from natloss._kernels.cpu.formulas.rows import LogitRows
from natloss._kernels.cpu.simd.control import Variable, each, leavable
from natloss._kernels.cpu.simd.value import Value, any_lane, at_least, is_finite, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# Beyond this, the rounding of d shows in e^d.
_LARGEST_GAP = 32
# Lifts p's masses, so that one which e^d makes count has not underflowed first.
_LIFT = 2.0**60
_SWEEPS = 2


class _Terms(NamedTuple):
    mass: Value
    growth: Value
    excess: Value


def quick_kl(tile: Tile, p: LogitRows, q: LogitRows) -> tuple[Value, Value]:
    """The divergence, and the rows in which it meets the bound."""
    tile.sweep()
    centre, result = Variable(tile.rows.constant(0)), Variable(tile.rows.constant(0))
    is_sure, is_pending = Variable(~tile.rows.present), Variable(tile.counted)
    with leavable() as settled, each(0, _SWEEPS):
        pending = is_pending.get()
        with tile.only(pending):
            kl, drift, is_centred, is_resolved = _attempt(tile, p, q, centre.get())
        result.set(where(pending, kl, result.get()))
        is_sure.set(is_sure.get() | (pending & is_centred & is_resolved))
        is_pending.set(pending & ~is_centred & is_finite(kl))
        settled.take_if(~any_lane(is_pending.get()))
        centre.set(centre.get() + drift)
    return result.get(), is_sure.get()


def _attempt(
    tile: Tile, p: LogitRows, q: LogitRows, centre: Value
) -> tuple[Value, Value, Value, Value]:
    tops_apart, tops_low = two_sum(q.top, -p.top)
    origin, origin_low = two_sum(tops_apart, centre)
    origin_low = origin_low + tops_low

    def terms(at: Cursor) -> _Terms:
        p_logit, q_logit = p.read(at), q.read(at)
        high, low = two_sum(q_logit, -p_logit)
        gap = (high - at.row(origin)) + (low - at.row(origin_low))
        is_masked = (p_logit == q_logit) & (p_logit == -math.inf)
        gap = where(abs(gap) < _LARGEST_GAP, gap, where(is_masked, gap.like(0), math.nan))
        mass = decay(p_logit - at.row(p.top), factor=_LIFT).value
        growth, excess = expm1_and_excess(gap)
        return _Terms(mass, mass * growth, mass * excess)

    mass = tile.sum(lambda at: at.once(terms).mass)
    growth = tile.sum(lambda at: at.once(terms).growth)
    movement = tile.sum(lambda at: abs(at.once(terms).growth))
    excess = tile.sum(lambda at: at.once(terms).excess)
    tile.sweep()

    epsilon = float(centre.finfo.eps)
    x = at_least(growth.value / mass.value, epsilon - 1)
    drift, spread = log1p(x), excess.value / mass.value
    bias = where(is_small(drift), exp_excess(drift), x - drift)
    # Subtracting the bias may magnify rounding errors five times, and log1p(x) four times.
    is_centred = (bias <= spread * (2 / 3)) & (x > -0.75)
    # Each d is off by up to a rounding of the origin's low part, which must not show either.
    doubt = (abs(origin) + abs(tops_apart)) * epsilon * movement.value
    is_resolved = (doubt <= 8 * excess.value) & is_finite(spread) & is_finite(movement.value)
    return spread - bias, drift, is_centred, is_resolved
