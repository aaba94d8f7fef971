"""KL and Jensen-Shannon, as sums of terms that are never negative.

The terms assume that both rows have the same total. If q's is off by a factor 1 + x, their sum is
off by only about x², which is known and taken away. Where even that is not small beside the
divergence, the row is centred better and swept again.
"""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.cross_entropy import cross_entropy, cross_entropy_of
from natloss._kernels.cpu.formulas.elementary import exp, exp_excess, expm1, is_small, log_ratio
from natloss._kernels.cpu.formulas.quick_kl import quick_kl
from natloss._kernels.cpu.formulas.ratios import Pair, pair_up
from natloss._kernels.cpu.formulas.rows import Average, LogitRows, Rows, rows_of_p, rows_of_q, sweep
from natloss._kernels.cpu.formulas.single import entropy_of
from natloss._kernels.cpu.simd.control import Variable, each, leavable, when
from natloss._kernels.cpu.simd.value import Number, Value, any_lane, at_least, where
from natloss._kernels.cpu.tiles.base import Tile

# Each sweep shrinks x by the type's precision, so ten take it from rounding error to underflow.
_MOST_SWEEPS = 16


def kl_divergence(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    if not (isinstance(p, LogitRows) and isinstance(q, LogitRows)):
        sweep(batch, tile, p, q)
        return [_kl(batch, tile, p, q)]
    with tile.sums_postponed():
        quick, is_sure = quick_kl(tile, p, q)
    result, undefined = Variable(quick), Variable(batch.undefined)
    with when(any_lane(tile.counted & ~is_sure)), tile.only(~is_sure):
        sweep(batch, tile, p, q)
        result.set(where(is_sure, quick, _kl(batch, tile, p, q)))
        undefined.set(batch.undefined & ~is_sure)
    batch.undefined = undefined.get()
    return [result.get()]


def decompose(batch: Batch) -> list[Value]:
    if batch.variant.p == "labels":  # a certain outcome has no entropy
        (loss,) = cross_entropy(batch)
        return [loss, batch.rows.constant(0), loss]
    tile = batch.open_tile()
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    cross, entropy = cross_entropy_of(tile, p, q), entropy_of(tile, p)
    sweep(batch, tile, p, q)
    return [cross(batch.rows.constant(1)), entropy(), _kl(batch, tile, p, q)]


def js_divergence(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    sweep(batch, tile, p, q)
    p_weight, q_weight = batch.option(batch.arguments.beta), batch.option(1 - batch.arguments.beta)

    def half_term(pair: Pair) -> Value:
        return _js_term(pair, p_weight, q_weight) * 0.5

    return [_centred_sum(batch, tile, p, q, half_term, curvature=p_weight * q_weight)]


def _kl(batch: Batch, tile: Tile, p: Rows, q: Rows) -> Value:
    return _centred_sum(batch, tile, p, q, lambda pair: pair.half_kl_term, curvature=1.0)


def _js_term(pair: Pair, p_weight: Value, q_weight: Value) -> Value:
    """The weighted KL terms of p and q from their mixture, in units of the larger of the two."""
    p_is_larger = pair.log < 0
    larger = where(p_is_larger, pair.p.value, pair.q)
    larger_weight = where(p_is_larger, p_weight, q_weight)
    smaller_weight = where(p_is_larger, q_weight, p_weight)
    log_smaller = -abs(pair.log)
    # A floor far below rounding error keeps the ratio of the mixture to it finite.
    smaller = at_least(exp(log_smaller).value, 8 * float(larger.finfo.smallest_normal))
    shortfall = expm1(log_smaller)
    mixture = larger_weight + smaller_weight * smaller

    def kl_term(mass: Number, to_mixture: Value) -> Value:
        log = log_ratio(mixture, mass, difference=to_mixture)
        return where(is_small(log), mass * exp_excess(log), to_mixture - mass * log)

    of_larger = larger_weight * kl_term(1.0, smaller_weight * shortfall)
    of_smaller = smaller_weight * kl_term(smaller, -larger_weight * shortfall)
    return where(larger > 0, larger * (of_larger + of_smaller), 0)


def first_centre(p: Rows, q: Rows) -> Value:
    gap = q.rest_odds - p.rest_odds
    centre = log_ratio(1 + q.rest_odds, 1 + p.rest_odds, difference=gap)
    # A gap within rounding error is most likely none, and then equal rows give exactly 0.
    return where(abs(gap) <= p.rest_odds * (4 * float(gap.finfo.eps)), 0, centre)


def _centred_sum(
    batch: Batch,
    tile: Tile,
    p: Rows,
    q: Rows,
    half_term: Callable[[Pair], Value],
    *,
    curvature: Number,
) -> Value:
    centre, result = Variable(first_centre(p, q)), Variable(batch.rows.constant(0))
    with leavable() as settled, each(0, _MOST_SWEEPS):
        pairing = pair_up(p, q, centre.get())
        halved = Average(tile, lambda at: half_term(at.once(pairing)))
        surplus = tile.sum(lambda at: at.once(pairing).difference)
        tile.sweep()
        x = surplus.value / p.total_mass
        total, bias = 2 * halved.over(p.total_mass), x * x * curvature * 0.5
        result.set(at_least(total - bias, 0))
        # Settled rows keep their centre, so a row's result does not depend on its neighbours.
        unsettled = (4 * bias > total) & tile.counted & ~batch.undefined & ~batch.bad
        settled.take_if(~any_lane(unsettled))
        centre.set(where(unsettled, centre.get() + x, centre.get()))
    return result.get()
