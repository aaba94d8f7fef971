"""Sums a row of logits in one sweep, against the highest logit so far.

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
    any_of,
    exp,
    log1p,
    row_sum,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl


class Totals(NamedTuple):
    """The running sums of each row, over the tiles that a sweep has seen."""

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
    """What a finished sweep knows of each row: all that normalises its logits."""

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
def no_totals(config: constexpr) -> Totals:
    """The totals before the first tile."""
    zero = tl.zeros((config.rows, 1), tl.float64)
    return Totals(tl.full((config.rows, 1), LOWEST, tl.float32), zero, zero, zero)


@jit
def rebase_to(top: Tensor, highest: Tensor, config: constexpr) -> tuple[Tensor, Rebase]:
    """The top after a tile with this highest logit, and what that does to the earlier tiles.

    It works in float64, or a row that keeps rising would gather errors.
    """
    new = tl.maximum(top, highest)
    shift, decay = tl.zeros(top.shape, tl.float64), tl.full(top.shape, 1, tl.float64)
    if config.loops and any_of(new > top):  # most tiles skip this
        shift = tl.where(new > top, (top.to(tl.float64) - new.to(tl.float64)) * 0.5, 0.0)
        decay = tl.exp(2 * shift)
    return new, Rebase(shift, decay)


@jit
def absorb(
    totals: Totals, logits: Tensor, with_entropy: constexpr, config: constexpr
) -> tuple[Totals, Rebase]:
    """The totals with one more tile of logits, and how that tile rebased the earlier ones."""
    highest = tl.max(logits, 1, keep_dims=True)
    top, rebase = rebase_to(totals.top, highest, config)
    has_moved, before = top > totals.top, totals.ties + totals.below
    ties = tl.where(has_moved, 0.0, totals.ties)
    if not config.loops or any_of(highest == top):  # most tiles skip this
        ties += row_sum(tl.where(logits == top, 1.0, 0.0))
        logits = tl.where(logits == top, -INF, logits)
    log = half_log(logits, top)
    root = exp(log)
    mass = root * root
    below = tl.where(has_moved, before * rebase.decay, totals.below) + row_sum(mass)
    moment = totals.moment
    if with_entropy:
        moment = (moment + rebase.shift * before) * rebase.decay
        moment += row_sum(mass * tl.maximum(log, VANISHING))
    return Totals(top, ties, below, moment), rebase


@jit
def softmax_of(totals: Totals) -> Softmax:
    rest = (totals.below + (totals.ties - 1)).to(tl.float32)
    return softmax_from(totals.top, rest, totals.moment.to(tl.float32) / (1 + rest))


@jit
def softmax_from(top: Tensor, rest: Tensor, mean_half_log: Tensor) -> Softmax:
    is_undefined = ~(rest >= 0) | (top == INF)
    return Softmax(top, 1 + rest, rest, log1p(rest), mean_half_log, is_undefined)


@jit
def entropy_of(row: Softmax) -> Tensor:
    return row.top_surprisal - 2 * row.mean_half_log


@jit
def entropy_slope(row: Softmax, log: Tensor) -> Tensor:
    """The entropy's derivative by each logit, over its probability."""
    return 2 * (row.mean_half_log - tl.maximum(log, VANISHING))
