"""Element-wise measures of two outcomes, and their derivatives."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor, where

from natloss._kernels.measures import Side
from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.elementary import Mass, log_ratio, weighted
from natloss._kernels.portable.ratios import Pair
from natloss._kernels.protocol import LABELS


class Coin(NamedTuple):
    """A binary distribution: the chances of class 1 and class 0, and their surprisals."""

    one: Mass
    zero: Mass
    one_surprisal: Tensor
    zero_surprisal: Tensor
    logit: Tensor | None = None

    @property
    def log_odds(self) -> Tensor:
        return self.zero_surprisal - self.one_surprisal if self.logit is None else self.logit


@formula("binary_cross_entropy")
def cross_entropy(batch: Batch) -> list[Tensor]:
    p, q = _read(batch, "p"), _read(batch, "q")
    of_one = weighted(p.one.times(q.one_surprisal), batch.class_weight)
    return [of_one + p.zero.times(q.zero_surprisal)]


@formula("binary_entropy")
def entropy(batch: Batch) -> list[Tensor]:
    p = _read(batch, "q" if batch.spec.q else "p")
    return [p.one.times(p.one_surprisal) + p.zero.times(p.zero_surprisal)]


@formula("surprisal")
def surprisal(batch: Batch) -> list[Tensor]:
    return [_read(batch, "q").one_surprisal]


@formula("binary_kl_divergence")
def kl_divergence(batch: Batch) -> list[Tensor]:
    p, q = _read(batch, "p"), _read(batch, "q")
    if p.logit is None and q.logit is None and batch.spec.p not in LABELS:
        gap = q.one.value - p.one.value
        one_log = _log_ratio_of_chances(q.one.value, p.one.value, gap)
        zero_log = _log_ratio_of_chances(q.zero.value, p.zero.value, -gap)
    else:
        one_log, zero_log = _log_ratios_of_log_odds(p.log_odds, q)
    one, zero = Pair(p.one, q.one.value, one_log * 0.5), Pair(p.zero, q.zero.value, zero_log * 0.5)
    return [2 * (one.half_kl_terms + zero.half_kl_terms)]


@formula("binary_cross_entropy", "binary_kl_divergence", by="q")
def cross_entropy_by_q(batch: Batch) -> Tensor:
    p, q, weight = _read(batch, "p"), _read(batch, "q"), batch.class_weight
    if q.logit is not None:  # the chain rule has been applied, so that infinite logits pass
        slope = p.zero.value * q.one.value - weighted(p.one.value * q.zero.value, weight)
        return slope * batch.scale()
    slope = p.zero.over(q.zero.value) - weighted(p.one.over(q.one.value), weight)
    return _by_score(q, slope) * batch.scale()


@formula("binary_cross_entropy", by="p")
def cross_entropy_by_p(batch: Batch) -> Tensor:
    p, q = _read(batch, "p"), _read(batch, "q")
    slope = weighted(q.one_surprisal, batch.class_weight) - q.zero_surprisal
    return _by_score(p, slope) * batch.scale()


@formula("binary_kl_divergence", by="p")
def kl_by_p(batch: Batch) -> Tensor:
    p, q = _read(batch, "p"), _read(batch, "q")
    return _by_score(p, p.log_odds * 0.5 - q.log_odds * 0.5) * 2 * batch.scale()


@formula("binary_entropy", by="q")
def entropy_gradient(batch: Batch) -> Tensor:
    p = _read(batch, "q")
    return _by_score(p, -p.log_odds) * batch.scale()


@formula("surprisal", by="q")
def surprisal_gradient(batch: Batch) -> Tensor:
    q = _read(batch, "q")
    slope = _by_score(q, -1 / q.one.value) if q.logit is None else -q.zero.value
    return slope * batch.scale()


def _by_score(coin: Coin, slope: Tensor) -> Tensor:
    """Turn a derivative by the chance of class 1 into one by the coin's own score."""
    if coin.logit is not None:
        return coin.one.times(coin.zero.times(slope))
    return where((coin.one.possible & coin.zero.possible) | slope.isfinite(), slope, 0)


def _log_ratio_of_chances(q: Tensor, p: Tensor, difference: Tensor) -> Tensor:
    near = log_ratio(q, p, difference)
    return where(near.abs() < 64, near, q.log() - p.log())  # the ratio may be out of range


def _log_ratios_of_log_odds(p_odds: Tensor, q: Coin) -> tuple[Tensor, Tensor]:
    q_odds = q.log_odds
    gap, spread = q_odds - p_odds, _majority_surprisal(p_odds) - _majority_surprisal(q_odds)

    def of_class(sign: float, q_other: Mass) -> Tensor:
        near = (q_other.value * (sign * gap).expm1()).log1p()
        far = (sign * q_odds).clamp(max=0) - (sign * p_odds).clamp(max=0) + spread
        return where(gap.abs() < 1, near, far)

    return of_class(1, q.zero), of_class(-1, q.one)


def _majority_surprisal(logit: Tensor) -> Tensor:
    return (-logit.abs()).exp().log1p()


def _read(batch: Batch, side: Side) -> Coin:
    kind = batch.spec.kind(side)
    if kind in LABELS:
        return _from_label(batch.label == 1, batch.constant(batch.options.smoothing / 2))
    score = batch.scores(side)
    batch.flag(undefined=score.isnan())
    if kind == "probs":
        batch.flag(bad=(score < 0) | (score > 1))
    return _from_logit(score) if kind == "logits" else _from_chance(score)


def _from_chance(chance: Tensor) -> Coin:
    one, zero = Mass(chance, chance != 0), Mass(1 - chance, chance != 1)
    return Coin(one, zero, -chance.log(), -(-chance).log1p())


def _from_label(is_one: Tensor, other: Tensor) -> Coin:
    """The coin of a label. `other` is the chance that smoothing gives the unobserved class."""
    one, zero = where(is_one, 1 - other, other), where(is_one, other, 1 - other)
    of_label, of_other = -(-other).log1p(), -other.log()
    surprisals = where(is_one, of_label, of_other), where(is_one, of_other, of_label)
    return Coin(Mass(one, one > 0), Mass(zero, zero > 0), *surprisals)


def _from_logit(logit: Tensor) -> Coin:
    least = _majority_surprisal(logit)

    def chance(odds: Tensor) -> tuple[Mass, Tensor]:
        against = odds.clamp(max=0)
        root = (against * 0.5).exp() * (least * -0.5).exp()
        return Mass(against.exp() * (-least).exp(), odds > -math.inf, root), least - against

    (one, one_surprisal), (zero, zero_surprisal) = chance(logit), chance(-logit)
    return Coin(one, zero, one_surprisal, zero_surprisal, logit)
