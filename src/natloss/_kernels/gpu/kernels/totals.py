"""A row of logits, summed in one sweep against the highest logit so far.

A class's mass is exp(z - top). It is kept as its square root, which does not underflow while the
mass can still matter. Classes that tie for the top are counted apart, so that a tiny loss is never
added to 1.
"""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.kernels.elementary import (
    INF,
    LOWEST,
    VANISHING,
    exp,
    log1p,
    row_sum,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl


class Totals(NamedTuple):
    top: Tensor
    #: The number of classes at the top, and the mass of those below it.
    ties: Tensor
    below: Tensor
    #: The sum of mass · half_log, if it is asked for.
    moment: Tensor


class Rebase(NamedTuple):
    """What a new top does to earlier classes: to their half-logarithms and to their masses."""

    shift: Tensor
    decay: Tensor


class Softmax(NamedTuple):
    top: Tensor
    total: Tensor
    #: The total less 1, and its log1p.
    rest: Tensor
    top_surprisal: Tensor
    mean_half_log: Tensor
    #: The row holds NaN or +inf, or is wholly masked.
    is_undefined: Tensor


@jit
def half_log(logits: Tensor, top: Tensor) -> Tensor:
    """Half of log(mass), which stays finite for any two finite logits."""
    return tl.fma(logits, 0.5, top * -0.5)


@jit
def no_totals(plan: constexpr) -> Totals:
    zero = tl.zeros((plan.rows, 1), tl.float64)
    return Totals(tl.full((plan.rows, 1), LOWEST, tl.float32), zero, zero, zero)


@jit
def rebase_to(top: Tensor, logits: Tensor, plan: constexpr) -> tuple[Tensor, Rebase]:
    """The top after these logits. In float64, or a row that keeps rising would gather errors."""
    new = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
    shift, decay = tl.zeros(top.shape, tl.float64), tl.full(top.shape, 1, tl.float64)
    if plan.loops and tl.max((new > top).to(tl.int32)) > 0:  # most tiles skip this
        shift = tl.where(new > top, (top.to(tl.float64) - new.to(tl.float64)) * 0.5, 0.0)
        decay = tl.exp(2 * shift)
    return new, Rebase(shift, decay)


@jit
def absorb(
    totals: Totals, logits: Tensor, with_entropy: constexpr, plan: constexpr
) -> tuple[Totals, Rebase]:
    top, rebase = rebase_to(totals.top, logits, plan)
    has_moved, before = top > totals.top, totals.ties + totals.below
    log, is_top = half_log(logits, top), logits == top
    root = exp(log)
    mass = tl.where(is_top, 0.0, root * root)
    ties = tl.where(has_moved, 0.0, totals.ties) + row_sum(tl.where(is_top, 1.0, 0.0))
    below = tl.where(has_moved, before * rebase.decay, totals.below) + row_sum(mass)
    moment = totals.moment
    if with_entropy:
        moment = (moment + rebase.shift * before) * rebase.decay
        moment += row_sum(mass * tl.maximum(log, VANISHING))
    return Totals(top, ties, below, moment), rebase


@jit
def softmax_of(totals: Totals) -> Softmax:
    rest = (totals.below + (totals.ties - 1)).to(tl.float32)
    total = 1 + rest
    is_undefined = ~(rest >= 0) | (totals.top == INF)
    mean_half_log = totals.moment.to(tl.float32) / total
    return Softmax(totals.top, total, rest, log1p(rest), mean_half_log, is_undefined)


@jit
def entropy_of(row: Softmax) -> Tensor:
    return row.top_surprisal - 2 * row.mean_half_log


@jit
def entropy_slope(row: Softmax, log: Tensor) -> Tensor:
    """The entropy's derivative by each logit, over its probability."""
    return 2 * (row.mean_half_log - tl.maximum(log, VANISHING))
