"""Element-wise measures of two outcomes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.exponentials import decay, expm1, is_small
from natloss._kernels.cpu.formulas.floats import Mass, frexp
from natloss._kernels.cpu.formulas.logarithms import (
    log,
    log1p,
    log1p_of_fraction,
    log_mass_ratio,
    log_ratio,
)
from natloss._kernels.cpu.formulas.ratios import Pair
from natloss._kernels.cpu.interface import Form
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.value import Value, at_least, at_most, is_nan, where


@dataclass(frozen=True)
class Coin:
    """The chances of class 1 and class 0, and their surprisals."""

    one: Mass
    zero: Mass
    one_surprisal: Value
    zero_surprisal: Value
    probability: Value | None = None
    logit: Value | None = None

    @property
    def log_odds(self) -> Value:
        return self.zero_surprisal - self.one_surprisal if self.logit is None else self.logit


@formula("binary_cross_entropy")
def cross_entropy(batch: Batch) -> list[Value]:
    p, q = coin_of_p(batch), coin_of_q(batch)
    return [pos_weighted(batch, p.one.times(q.one_surprisal)) + p.zero.times(q.zero_surprisal)]


def pos_weighted(batch: Batch, of_one: Value) -> Value:
    if not batch.variant.class_weighted:
        return of_one
    weight = batch.rows.load(batch.arguments.class_weight.start)
    return where(weight == 0, 0, weight * of_one)


@formula("binary_entropy")
def entropy(batch: Batch) -> list[Value]:
    p = coin_of_q(batch) if batch.variant.q else coin_of_p(batch)
    return [p.one.times(p.one_surprisal) + p.zero.times(p.zero_surprisal)]


@formula("surprisal")
def surprisal(batch: Batch) -> list[Value]:
    return [coin_of_q(batch).one_surprisal]


@formula("binary_kl_divergence")
def kl_divergence(batch: Batch) -> list[Value]:
    p, q = coin_of_p(batch), coin_of_q(batch)
    if p.probability is not None and q.probability is not None:
        one_log, zero_log = _log_ratios_of_probabilities(p.probability, q.probability)
    else:
        one_log, zero_log = _log_ratios_of_log_odds(p.log_odds, q)
    one, zero = Pair(p.one, q.one.value, one_log * 0.5), Pair(p.zero, q.zero.value, zero_log * 0.5)
    return [2 * (one.half_kl_term + zero.half_kl_term)]


def _log_ratios_of_probabilities(p: Value, q: Value) -> tuple[Value, Value]:
    of_zero = log_ratio(1 - q, 1 - p, difference=p - q)
    of_zero = where(q < 1, where(p < 1, of_zero, math.inf), -math.inf)
    return log_mass_ratio(frexp(q), frexp(p)), of_zero


def _log_ratios_of_log_odds(p_odds: Value, q: Coin) -> tuple[Value, Value]:
    q_odds = q.log_odds
    gap, spread = q_odds - p_odds, _majority_surprisal(p_odds) - _majority_surprisal(q_odds)

    def of_class(sign: float, q_other: Mass) -> Value:
        near = log1p(q_other.value * expm1(sign * gap))
        far = at_most(sign * q_odds, 0) - at_most(sign * p_odds, 0) + spread
        return where(is_small(gap), near, far)

    return of_class(1, q.zero), of_class(-1, q.one)


def _majority_surprisal(logit: Value) -> Value:
    return log1p_of_fraction(decay(-abs(logit)).value)


def coin_of_p(batch: Batch) -> Coin:
    if batch.variant.p in ("labels", "smoothed"):
        return _from_label(batch)
    return _read(batch, batch.variant.p, batch.p)


def coin_of_q(batch: Batch) -> Coin:
    return _read(batch, batch.variant.q, batch.q)


def _read(batch: Batch, form: Form | None, array: Scores) -> Coin:
    score = array.widened(batch.rows.load(array.array.start))
    batch.flag(undefined=is_nan(score))
    if form == "logits":
        return _from_logit(score)
    if form != "values":
        batch.flag(bad=(score < 0) | (score > 1))
    return Coin(
        Mass(score, None, score != 0),
        Mass(1 - score, None, score != 1),
        0 - log(score),
        where(score < 1, 0 - log1p(-score), math.inf),
        probability=score,
    )


def _from_logit(logit: Value) -> Coin:
    odds = decay(-abs(logit))
    majority, least = 1 / (1 + odds.value), _majority_surprisal(logit)

    def chance(is_minority: Value, possible: Value) -> Mass:
        assert odds.exponent is not None
        mantissa = where(is_minority, odds.mantissa * majority, majority)
        return Mass(mantissa, where(is_minority, odds.exponent, 0), possible)

    return Coin(
        chance(logit < 0, logit > -math.inf),
        chance(logit > 0, logit < math.inf),
        at_least(-logit, 0) + least,
        at_least(logit, 0) + least,
        logit=logit,
    )


def _from_label(batch: Batch) -> Coin:
    is_one, other = batch.label == 1, batch.option(batch.arguments.smoothing * 0.5)
    smoothed = batch.arguments.smoothing > 0
    of_label, of_other = 0 - log1p(-other), 0 - log(other)
    return Coin(
        Mass(where(is_one, 1 - other, other), None, is_one | smoothed),
        Mass(where(is_one, other, 1 - other), None, ~is_one | smoothed),
        where(is_one, of_label, of_other),
        where(is_one, of_other, of_label),
    )
