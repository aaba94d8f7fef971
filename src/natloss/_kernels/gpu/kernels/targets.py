"""Sums a soft target p beside a row of logits q, in one sweep.

The target is logits, probabilities, smoothed labels or values that are taken as given.
"""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels import protocol
from natloss._kernels.gpu.arguments import Counting, Work
from natloss._kernels.gpu.kernels.counting import Batch
from natloss._kernels.gpu.kernels.elementary import (
    INF,
    exp,
    nan_where,
    row_sum,
    times_mass,
    weighted,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.ratios import wide_row_sum
from natloss._kernels.gpu.kernels.tiles import (
    Tile,
    columns_from,
    read_logits,
    read_scores,
    sweep_end,
)
from natloss._kernels.gpu.kernels.totals import Softmax, absorb, half_log, no_totals, softmax_of

_SUM_TOLERANCE = tl.constexpr(protocol.SUM_TOLERANCE)


class Sums(NamedTuple):
    """What a sweep of p and q finds for each row."""

    #: Of use only if p is logits.
    p: Softmax
    q: Softmax
    #: What p's masses are divided by.
    total: Tensor
    #: The sums of class_weight · p, and of that times half of log(q's mass).
    share: Tensor
    half_cross: Tensor
    is_undefined: Tensor


class Masses(NamedTuple):
    """A tile of p's probabilities, before they are divided by their total."""

    value: Tensor
    #: Of use only if p is logits.
    root: Tensor
    possible: Tensor


@jit
def read_truth(work: Work, batch: Batch, part: Tile, config: constexpr) -> tuple[Tensor, Tensor]:
    """A tile of p as logits or masses, and the slope of any cap."""
    slope = tl.full((1, 1), 1, tl.float32)
    if config.truth == "logits":
        scores, slope = read_logits(work.p, part, batch.counted)
    elif config.truth == "labels":
        scores = tl.where(part.column == batch.label.to(tl.int32), 1.0, 0.0)
    else:
        scores = read_scores(work.p, part, batch.counted, 0)
    if config.truth == "probs":
        scores = nan_where(scores < 0, scores)
    if work.settings.spread is not None:
        scores = tl.where(
            part.present, tl.fma(scores, work.settings.kept, work.settings.spread), 0.0
        )
    return scores, slope


@jit
def masses_of(scores: Tensor, top: Tensor, config: constexpr) -> Masses:
    if config.truth == "logits":
        root = exp(half_log(scores, top))
        masses = Masses(root * root, root, scores > -INF)
    else:
        masses = Masses(scores, scores, scores != 0)
    return masses


@jit
def times(masses: Masses, factor: Tensor, config: constexpr) -> Tensor:
    """Each mass times a factor, where 0 · inf is 0."""
    if config.truth == "logits":
        product = times_mass(masses.root, masses.possible, factor)
    else:
        product = weighted(factor, masses.value)
    return product


@jit
def by_class(values: Tensor, counting: Counting, part: Tile) -> Tensor:
    """Each value times its class's weight, if there are class weights."""
    if counting.class_weight is not None:
        is_class = (part.column >= 0) & (part.column < counting.classes)
        values = weighted(values, tl.load(counting.class_weight + part.column, is_class, 0.0))
    return values


@jit
def sweep_pair(work: Work, batch: Batch, tile: Tile, config: constexpr) -> Sums:
    """Sweep p and q together, for the sums that the measure needs."""
    has_q: constexpr = config.measure != "denominator"
    is_whole: constexpr = config.measure == "decompose" and config.by != "q"
    with_cross: constexpr = config.measure == "cross_entropy" or is_whole or not has_q
    p_totals, q_totals = no_totals(config), no_totals(config)
    total, share, cross = p_totals.below, p_totals.below, p_totals.below
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        logits = tl.zeros((config.rows, 1), tl.float32)
        if has_q:
            logits, _q_slope = read_logits(work.q, part, batch.counted)
        scores, _p_slope = read_truth(work, batch, part, config)
        q_totals, q_rebase = absorb(q_totals, logits, False, config)
        cross += q_rebase.shift * share
        if config.truth == "logits":
            p_totals, p_rebase = absorb(p_totals, scores, is_whole, config)
            cross = tl.where(cross == -INF, cross, cross * p_rebase.decay)
            share *= p_rebase.decay
        if with_cross:
            masses = masses_of(scores, p_totals.top, config)
            terms = times(masses, half_log(logits, q_totals.top), config)
            cross += wide_row_sum(by_class(terms, work.counting, part), config)
            share += row_sum(by_class(masses.value, work.counting, part))
        if config.truth == "probs":
            total += row_sum(scores)

    p_row, q_row = softmax_of(p_totals), softmax_of(q_totals)
    is_undefined = q_row.is_undefined
    if config.truth == "logits":
        total, is_undefined = p_row.total.to(tl.float64), is_undefined | p_row.is_undefined
    elif config.truth == "probs":
        is_undefined |= ~(tl.abs(total - 1) <= _SUM_TOLERANCE)
    else:
        total += 1
    if work.counting.class_weight is None and config.truth != "values":
        share = total
    share, cross = (share / total).to(tl.float32), (cross / total).to(tl.float32)
    return Sums(p_row, q_row, total.to(tl.float32), share, cross, is_undefined)
