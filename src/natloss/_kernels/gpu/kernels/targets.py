"""A soft truth beside a row of logits, summed in one sweep.

The truth is logits, probabilities, smoothed labels or values that are taken as given.
"""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels import protocol
from natloss._kernels.gpu.arguments import Counting, Work
from natloss._kernels.gpu.kernels.counting import Rows
from natloss._kernels.gpu.kernels.elementary import INF, exp, nan_where, row_sum, weigh, weighted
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
    value: Tensor
    #: Of use only if p is logits.
    root: Tensor
    possible: Tensor


@jit
def read_truth(work: Work, rows: Rows, part: Tile, plan: constexpr) -> tuple[Tensor, Tensor]:
    """A tile of p as logits or masses, and the slope of any cap."""
    slope = tl.full((1, 1), 1, tl.float32)
    if plan.truth == "logits":
        scores, slope = read_logits(work.p, part, rows.counted)
    elif plan.truth == "labels":
        scores = tl.where(part.column == rows.label.to(tl.int32), 1.0, 0.0)
    else:
        scores = read_scores(work.p, part, rows.counted, 0)
    if plan.truth == "probs":
        scores = nan_where(scores < 0, scores)
    if work.settings.spread is not None:
        scores = tl.where(
            part.present, tl.fma(scores, work.settings.kept, work.settings.spread), 0.0
        )
    return scores, slope


@jit
def masses_of(scores: Tensor, top: Tensor, plan: constexpr) -> Masses:
    if plan.truth == "logits":
        root = exp(half_log(scores, top))
        masses = Masses(root * root, root, scores > -INF)
    else:
        masses = Masses(scores, scores, scores != 0)
    return masses


@jit
def times(masses: Masses, factor: Tensor, plan: constexpr) -> Tensor:
    if plan.truth == "logits":
        product = weigh(masses.root, masses.possible, factor)
    else:
        product = weighted(factor, masses.value)
    return product


@jit
def by_class(values: Tensor, counting: Counting, part: Tile) -> Tensor:
    if counting.class_weight is not None:
        is_class = (part.column >= 0) & (part.column < counting.classes)
        values = weighted(values, tl.load(counting.class_weight + part.column, is_class, 0.0))
    return values


@jit
def sweep_pair(work: Work, rows: Rows, tile: Tile, plan: constexpr) -> Sums:
    has_q: constexpr = plan.measure != "denominator"
    is_whole: constexpr = plan.measure == "decompose" and plan.by != "q"
    with_cross: constexpr = plan.measure == "cross_entropy" or is_whole or not has_q
    p_totals, q_totals = no_totals(plan), no_totals(plan)
    total, share, cross = p_totals.below, p_totals.below, p_totals.below
    for first in range(0, sweep_end(work.extent, plan), plan.columns):
        part = columns_from(tile, first, work.extent, plan)
        logits = tl.zeros((plan.rows, 1), tl.float32)
        if has_q:
            logits, _q_slope = read_logits(work.q, part, rows.counted)
        scores, _p_slope = read_truth(work, rows, part, plan)
        q_totals, q_rebase = absorb(q_totals, logits, False, plan)
        cross += q_rebase.shift * share
        if plan.truth == "logits":
            p_totals, p_rebase = absorb(p_totals, scores, is_whole, plan)
            cross = tl.where(cross == -INF, cross, cross * p_rebase.decay)
            share *= p_rebase.decay
        if with_cross:
            masses = masses_of(scores, p_totals.top, plan)
            terms = times(masses, half_log(logits, q_totals.top), plan)
            cross += wide_row_sum(by_class(terms, work.counting, part), plan)
            share += row_sum(by_class(masses.value, work.counting, part))
        if plan.truth == "probs":
            total += row_sum(scores)

    p_row, q_row = softmax_of(p_totals), softmax_of(q_totals)
    is_undefined = q_row.is_undefined
    if plan.truth == "logits":
        total, is_undefined = p_row.total.to(tl.float64), is_undefined | p_row.is_undefined
    elif plan.truth == "probs":
        is_undefined |= ~(tl.abs(total - 1) <= _SUM_TOLERANCE)
    else:
        total += 1
    if work.counting.class_weight is None and plan.truth != "values":
        share = total
    share, cross = (share / total).to(tl.float32), (cross / total).to(tl.float32)
    return Sums(p_row, q_row, total.to(tl.float32), share, cross, is_undefined)
