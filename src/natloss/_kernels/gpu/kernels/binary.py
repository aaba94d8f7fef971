"""The kernel for element-wise measures of log-odds q, and for their derivatives."""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Work
from natloss._kernels.gpu.kernels.counting import (
    Batch,
    count,
    finished,
    scale_of,
    spoil,
    store_values,
)
from natloss._kernels.gpu.kernels.elementary import (
    INF,
    exp,
    is_finite,
    is_nan,
    log1p,
    small_exp_excess,
    small_log1p,
    times_mass,
    weighted,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.ratios import kl_terms
from natloss._kernels.gpu.kernels.tiles import Tile, open_elements, read, read_logits, write


class Outcome(NamedTuple):
    """One class of a binary distribution. Unless it comes from log-odds, only `chance` is set."""

    chance: Tensor
    #: The chance is root² / total, so that one too small for float32 can weigh a huge logarithm.
    root: Tensor
    per_total: Tensor
    surprisal: Tensor
    odds: Tensor


class Coin(NamedTuple):
    """A binary distribution: class 1 and class 0."""

    one: Outcome
    zero: Outcome
    #: The surprisal of the likelier outcome.
    least: Tensor


@jit
def binary_kernel(work: Work, config: constexpr) -> None:
    tile = open_elements(work, config)
    batch = count(work.counting, tile, config)
    odds, slope = read_logits(work.q, tile, batch.counted)
    forecast, batch = _from_odds(odds), spoil(batch, is_nan(odds))
    if config.truth == "":
        result = _of_one(forecast, config)
    else:
        truth, truth_slope, batch = _read_truth(work, batch, tile, config)
        weight = tl.full((1, 1), 1, tl.float32)
        if work.counting.class_weight is not None:
            weight = read(work.counting.class_weight, tile, batch.counted).to(tl.float32)
            if not config.allows_any_weight:
                batch = spoil(batch, (weight < 0) | ~is_finite(weight))
        result = _of_two(truth, forecast, weight, config)
        if config.by == "p":
            slope = truth_slope
    if config.by == "":
        store_values((result,), work.outputs, batch, tile)
    else:
        gradient = result * scale_of(0, work.counting, batch, tile) * slope
        write(work.outputs.matrix, tile, finished(gradient, batch))


@jit
def _of_one(q: Coin, config: constexpr) -> Tensor:
    """The value or the derivative of a measure of q alone."""
    if config.measure == "surprisal":
        result = q.one.surprisal if config.by == "" else -q.zero.chance
    elif config.by == "":
        result = _times(q.one, q.one.surprisal, True) + _times(q.zero, q.zero.surprisal, True)
    else:
        result = _by_score(q, -q.one.odds, True)
    return result


@jit
def _of_two(p: Coin, q: Coin, weight: Tensor, config: constexpr) -> Tensor:
    """The value or a derivative of a measure of p and q."""
    has_odds: constexpr = config.truth == "logits"
    if config.by == "q":
        result = p.zero.chance * q.one.chance - weighted(p.one.chance * q.zero.chance, weight)
    elif config.measure == "binary_kl_divergence" and has_odds:
        if config.by == "p":
            result = 2 * _by_score(p, p.one.odds * 0.5 - q.one.odds * 0.5, True)
        else:
            shift = p.least - q.least
            of_one = _half_kl_term(p.one, q.one, q.zero, shift)
            result = 2 * (of_one + _half_kl_term(p.zero, q.zero, q.one, shift))
    elif config.by == "p":
        result = _by_score(p, weighted(q.one.surprisal, weight) - q.zero.surprisal, has_odds)
    else:  # a cross-entropy, which for a hard label is the KL too
        of_one = weighted(_times(p.one, q.one.surprisal, has_odds), weight)
        result = of_one + _times(p.zero, q.zero.surprisal, has_odds)
    return result


@jit
def _half_kl_term(p: Outcome, q: Outcome, q_other: Outcome, shift: Tensor) -> Tensor:
    """Half of one class's term of KL.

    `shift` is how much more likely q's likelier outcome is than p's, as a logarithm.
    """
    gap = q.odds - p.odds
    near = log1p(q_other.chance * (gap + small_exp_excess(gap)))
    far = tl.minimum(q.odds, 0.0) - tl.minimum(p.odds, 0.0) + shift
    ratio = tl.where(q.odds == -INF, -INF, tl.where(tl.abs(gap) < 1, near, far))
    root = tl.where(ratio > 0, q.root, p.root)
    term, _difference = kl_terms(root, (ratio > 0) | (p.odds > -INF), ratio * 0.5)
    return term * tl.where(ratio > 0, q.per_total, p.per_total)


@jit
def _times(outcome: Outcome, factor: Tensor, has_odds: constexpr) -> Tensor:
    if has_odds:
        product = times_mass(outcome.root, outcome.odds > -INF, factor) * outcome.per_total
    else:
        product = weighted(factor, outcome.chance)
    return product


@jit
def _by_score(coin: Coin, slope: Tensor, has_odds: constexpr) -> Tensor:
    """Turn a derivative by the chance of class 1 into one by the coin's own score."""
    if has_odds:
        slope = _times(coin.one, _times(coin.zero, slope, True), True)
    else:
        is_inside = (coin.one.chance != 0) & (coin.zero.chance != 0)
        slope = tl.where(is_inside | is_finite(slope), slope, 0.0)
    return slope


@jit
def _read_truth(
    work: Work, batch: Batch, tile: Tile, config: constexpr
) -> tuple[Coin, Tensor, Batch]:
    """p as a coin, the slope of any cap, and the batch with p's bad elements spoilt."""
    slope = tl.full((1, 1), 1, tl.float32)
    if config.truth == "logits":
        odds, slope = read_logits(work.p, tile, batch.counted)
        coin, batch = _from_odds(odds), spoil(batch, is_nan(odds))
    elif config.truth == "labels":
        one, zero = tl.where(batch.label == 1, 1.0, 0.0), tl.where(batch.label == 1, 0.0, 1.0)
        if work.settings.spread is not None:
            one = tl.fma(one, work.settings.kept, work.settings.spread)
            zero = tl.fma(zero, work.settings.kept, work.settings.spread)
        coin = _from_chances(one, zero)
    else:
        one = read(work.p.array, tile, batch.counted).to(tl.float32)
        is_bad = ~((one >= 0) & (one <= 1)) if config.truth == "probs" else is_nan(one)
        coin, batch = _from_chances(one, 1 - one), spoil(batch, is_bad)
    return coin, slope, batch


@jit
def _from_chances(one: Tensor, zero: Tensor) -> Coin:
    return Coin(Outcome(one, one, one, one, one), Outcome(zero, zero, zero, zero, zero), one)


@jit
def _from_odds(odds: Tensor) -> Coin:
    lesser_root = exp(tl.abs(odds) * -0.5)
    lesser = lesser_root * lesser_root
    least, per_total = small_log1p(lesser), 1 / (1 + lesser)
    one = _outcome(odds, lesser_root, per_total, least)
    return Coin(one, _outcome(-odds, lesser_root, per_total, least), least)


@jit
def _outcome(odds: Tensor, lesser_root: Tensor, per_total: Tensor, least: Tensor) -> Outcome:
    root = tl.where(odds < 0, lesser_root, 1.0)
    return Outcome(root * root * per_total, root, per_total, least - tl.minimum(odds, 0.0), odds)
