"""KL and Jensen-Shannon, as sums of terms that are never negative.

The terms assume that both rows have the same total. If q's is off by a factor 1 + x, their sum is
off by only about x², which is known and taken away. Where even that is not small beside the
divergence, the row is centred better and swept again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas import quick_js, quick_kl
from natloss._kernels.cpu.formulas.attempts import Attempt, first_sure
from natloss._kernels.cpu.formulas.average import Average
from natloss._kernels.cpu.formulas.cross_entropy import cross_entropy, cross_entropy_of
from natloss._kernels.cpu.formulas.exponentials import decay_and_shortfall
from natloss._kernels.cpu.formulas.logarithms import log_ratio
from natloss._kernels.cpu.formulas.ratios import Pair, Pairing, kl_term, pair_up
from natloss._kernels.cpu.formulas.rows import Rows
from natloss._kernels.cpu.formulas.sides import rows_of_p, rows_of_q, sweep
from natloss._kernels.cpu.formulas.single import entropy_of
from natloss._kernels.cpu.simd.control import Variable, each, leavable
from natloss._kernels.cpu.simd.value import Number, Value, any_lane, at_least, multiply_add, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# Each sweep shrinks x by the type's precision, so ten take it from rounding error to underflow.
_MOST_SWEEPS = 16

#: The sum of the terms, and x.
_Sums = tuple[Value, Value]


@formula("kl_divergence")
def kl_divergence(batch: Batch) -> list[Value]:
    tile = batch.open_tile()

    def in_general() -> Value:
        p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
        sweep(batch, tile, p, q)
        return _kl(batch, tile, p, q)

    attempts = quick_kl.attempts(batch, tile) if batch.variant.p in ("logits", "masses") else []
    return [first_sure(batch, tile, attempts, in_general)]


@formula("decompose")
def decompose(batch: Batch) -> list[Value]:
    if batch.variant.p == "labels":  # a certain outcome has no entropy
        (loss,) = cross_entropy(batch)
        return [loss, batch.rows.constant(0), loss]
    tile = batch.open_tile()
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    cross, entropy = cross_entropy_of(tile, p, q), entropy_of(tile, p)
    sweep(batch, tile, p, q)
    return [cross(batch.rows.constant(1)), entropy(), _kl(batch, tile, p, q)]


@formula("js_divergence")
def js_divergence(batch: Batch) -> list[Value]:
    tile, are_logits = batch.open_tile(), batch.variant.p == batch.variant.q == "logits"
    attempts: list[Attempt] = [partial(quick_js.attempt, batch, tile)] if are_logits else []
    return [first_sure(batch, tile, attempts, partial(_js, batch, tile))]


def _js(batch: Batch, tile: Tile) -> Value:
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    sweep(batch, tile, p, q)
    p_weight, q_weight = batch.option(batch.arguments.beta), batch.option(1 - batch.arguments.beta)

    def sums(pairing: Pairing) -> _Sums:
        def terms(at: Cursor) -> tuple[Value, Value]:
            return _js_terms(pairing(at), p_weight, q_weight)

        total, surplus = tile.sums(terms, 2)
        return total / p.total_mass, surplus / p.total_mass

    return _centred_sum(batch, tile, p, q, sums, curvature=p_weight * q_weight)


def _kl(batch: Batch, tile: Tile, p: Rows, q: Rows) -> Value:
    def sums(pairing: Pairing) -> _Sums:
        halved = Average(tile, lambda at: at.once(pairing).half_kl_term)
        surplus = tile.sum(lambda at: at.once(pairing).difference)
        tile.sweep()
        return 2 * halved.over(p.total_mass), surplus.value / p.total_mass

    return _centred_sum(batch, tile, p, q, sums, curvature=1.0)


def _js_terms(pair: Pair, p_weight: Value, q_weight: Value) -> tuple[Value, Value]:
    """The weighted KL terms of p and q from their mixture, and q - p."""
    p_is_larger = pair.log < 0
    larger = where(p_is_larger, pair.p.value, pair.q)
    larger_weight = where(p_is_larger, p_weight, q_weight)
    smaller_weight = where(p_is_larger, q_weight, p_weight)
    # These are in units of the larger. A floor keeps the smaller normal, far below rounding error.
    smaller, shortfall = decay_and_shortfall(where(larger > 0, -abs(pair.log), 0))
    mixture = multiply_add(smaller_weight, smaller, larger_weight)
    of_larger = larger_weight * kl_term(mixture.like(1), mixture, smaller_weight * shortfall)
    of_smaller = smaller_weight * kl_term(smaller, mixture, -larger_weight * shortfall)
    return larger * (of_larger + of_smaller), larger * where(p_is_larger, shortfall, -shortfall)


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
    sums: Callable[[Pairing], _Sums],
    *,
    curvature: Number,
) -> Value:
    centre, result = Variable(first_centre(p, q)), Variable(batch.rows.constant(0))
    with leavable() as settled, each(0, _MOST_SWEEPS):
        total, x = sums(pair_up(p, q, centre.get()))
        bias = x * x * curvature * 0.5
        result.set(at_least(total - bias, 0))
        # Settled rows keep their centre, so a row's result does not depend on its neighbours.
        unsettled = (4 * bias > total) & tile.counted & ~batch.undefined & ~batch.bad
        settled.take_if(~any_lane(unsettled))
        centre.set(where(unsettled, centre.get() + x, centre.get()))
    return result.get()
