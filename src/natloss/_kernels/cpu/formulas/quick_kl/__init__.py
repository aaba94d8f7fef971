"""KL in a third of the general formula's work, where that is safe.

With d = log(q / p) less any centre, and means taken under p,

    KL = mean(e^d - 1 - d) - (x - log1p(x)),  where x = mean(e^d - 1).

Neither side is normalised. The first term cannot cancel, and the second is small once the centre
is good. Rows for which the error cannot be bounded, bad ones too, are left to `divergence`.
"""

from __future__ import annotations

from functools import partial

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.attempts import Attempt
from natloss._kernels.cpu.formulas.exponentials import exp_excess, is_small
from natloss._kernels.cpu.formulas.logarithms import log1p
from natloss._kernels.cpu.formulas.quick_kl import logits, masses
from natloss._kernels.cpu.simd.control import Variable, each, leavable
from natloss._kernels.cpu.simd.value import Value, any_lane, at_least, is_finite, where
from natloss._kernels.cpu.tiles.base import Tile

_SWEEPS = 2


def attempts(batch: Batch, tile: Tile) -> list[Attempt]:
    """The quick ways to the divergence, cheapest first."""
    has_masses = "masses" in (batch.variant.p, batch.variant.q)
    ways = (masses if has_masses else logits).prepare(batch, tile)
    return [partial(_divergence, tile, means_about) for means_about in ways]


def _divergence(tile: Tile, means_about: logits.Means) -> tuple[Value, Value]:
    """The divergence, and the rows in which it meets the bound."""
    centre, result = Variable(tile.rows.constant(0)), Variable(tile.rows.constant(0))
    is_sure, is_pending = Variable(~tile.rows.present), Variable(tile.counted)
    with leavable() as settled, each(0, _SWEEPS):
        pending = is_pending.get()
        with tile.only(pending):
            growth, spread, is_resolved = means_about(centre.get())
        x = at_least(growth, float(growth.finfo.eps) - 1)
        drift = log1p(x)
        bias = where(is_small(drift), exp_excess(drift), x - drift)
        # Subtracting the bias may magnify rounding errors five times, and log1p(x) four times.
        is_centred = (bias <= spread * (2 / 3)) & (x > -0.75)
        result.set(where(pending, spread - bias, result.get()))
        is_sure.set(is_sure.get() | (pending & is_centred & is_resolved & is_finite(spread)))
        is_pending.set(pending & ~is_centred & is_finite(spread - bias))
        settled.take_if(~any_lane(is_pending.get()))
        centre.set(centre.get() + drift)
    return result.get(), is_sure.get()
