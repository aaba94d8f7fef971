"""Derivatives of the element-wise measures."""

from __future__ import annotations

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.binary import Coin, coin_of_p, coin_of_q, pos_weighted
from natloss._kernels.cpu.formulas.floats import Mass, frexp
from natloss._kernels.cpu.simd.value import Value, is_finite, where


@formula("binary_cross_entropy", "binary_kl_divergence", by="q")
def cross_entropy_by_q(batch: Batch) -> None:
    p, q = coin_of_p(batch), coin_of_q(batch)
    if q.probability is None:  # the chain rule has been applied, so that infinite logits pass
        slope = p.zero.value * q.one.value - pos_weighted(batch, p.one.value * q.zero.value)
        batch.write_elements(slope * batch.scale())
    else:
        of_one = pos_weighted(batch, p.one.split().over(frexp(q.probability)))
        _write(batch, q, p.zero.split().over(frexp(1 - q.probability)) - of_one)


@formula("binary_cross_entropy", by="p")
def cross_entropy_by_p(batch: Batch) -> None:
    p, q = coin_of_p(batch), coin_of_q(batch)
    _write(batch, p, pos_weighted(batch, q.one_surprisal) - q.zero_surprisal)


@formula("binary_kl_divergence", by="p")
def kl_by_p(batch: Batch) -> None:
    p, q = coin_of_p(batch), coin_of_q(batch)
    _write(batch, p, p.log_odds * 0.5 - q.log_odds * 0.5, times=2)


@formula("binary_entropy", by="q")
def entropy(batch: Batch) -> None:
    p = coin_of_q(batch)
    _write(batch, p, -p.log_odds)


@formula("surprisal", by="q")
def surprisal(batch: Batch) -> None:
    q = coin_of_q(batch)
    if q.probability is None:
        batch.write_elements(-q.zero.value * batch.scale())
    else:
        _write(batch, q, -1 / q.probability)


def _write(batch: Batch, coin: Coin, slope: Value, times: float = 1) -> None:
    """`times` the slope is the derivative by the chance of class 1."""
    one, zero = coin.one, coin.zero
    is_inside = one.possible & zero.possible
    if coin.probability is None:
        assert one.exponent is not None and zero.exponent is not None
        variance = Mass(one.mantissa * zero.mantissa, one.exponent + zero.exponent, is_inside)
        slope = variance.times(slope)
    batch.write_elements(where(is_inside | is_finite(slope), slope, 0) * times * batch.scale())
