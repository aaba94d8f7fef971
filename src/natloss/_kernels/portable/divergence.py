"""KL, its decomposition and Jensen-Shannon, and their gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor, where

from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.cross_entropy import cross_entropy_of, plain_gradient, read_truth
from natloss._kernels.portable.elementary import exp_excess, log_ratio, row_sum
from natloss._kernels.portable.ratios import Pair, pair_up
from natloss._kernels.portable.rows import Rows, rows_of
from natloss._kernels.portable.single import entropy_gradient, entropy_of


@formula("kl_divergence")
def kl_divergence(batch: Batch) -> list[Tensor]:
    return [_kl(rows_of(batch, "p"), rows_of(batch, "q"))]


@formula("kl_divergence", by="p")
def kl_by_p(batch: Batch) -> Tensor:
    return _kl_gradient(rows_of(batch, "p"), rows_of(batch, "q"), batch.scale())


@formula("kl_divergence", by="q")
def kl_by_q(batch: Batch) -> Tensor:
    return plain_gradient(batch, batch.scale())


@formula("decompose")
def decompose(batch: Batch) -> list[Tensor]:
    p, q = read_truth(batch), rows_of(batch, "q")
    loss = cross_entropy_of(batch, p, q)
    return [loss, batch.constant(0), loss] if p is None else [loss, entropy_of(p), _kl(p, q)]


@formula("decompose", by="p")
def decompose_by_p(batch: Batch) -> Tensor:
    p, q = rows_of(batch, "p"), rows_of(batch, "q")
    cross, own, kl = (batch.scale(output) for output in range(3))
    # An output that was not used must not bring its infinities.
    gradient = entropy_gradient(p, own) + where(cross == 0, 0, p.gradient(-q.half_log, cross))
    return gradient + where(kl == 0, 0, _kl_gradient(p, q, kl))


@formula("decompose", by="q")
def decompose_by_q(batch: Batch) -> Tensor:
    return plain_gradient(batch, batch.scale(0) + batch.scale(2))


@formula("js_divergence")
def js_divergence(batch: Batch) -> list[Tensor]:
    p = rows_of(batch, "p")
    terms = _js_terms(pair_up(p, rows_of(batch, "q")), batch)
    return [row_sum(terms) / p.total]


@formula("js_divergence", by="p")
@formula("js_divergence", by="q")
def js_gradient(batch: Batch) -> Tensor:
    """Jensen-Shannon's gradient. Its slope is the side's weight times log(side / mixture)."""
    own, other = rows_of(batch, "p"), rows_of(batch, "q")
    own_weight, other_weight = _js_weights(batch)
    if batch.spec.by == "q":
        own, other, own_weight, other_weight = other, own, other_weight, own_weight
    half_log = pair_up(own, other).half_log
    is_other_larger, gap = half_log > 0, -2 * half_log.abs()
    larger = where(is_other_larger, other_weight, own_weight)
    smaller = where(is_other_larger, own_weight, other_weight)
    log_mixture = log_ratio(larger + smaller * gap.exp(), 1.0, smaller * gap.expm1())
    return own.gradient(-0.5 * log_mixture - half_log.clamp(min=0), batch.scale() * own_weight)


def _kl(p: Rows, q: Rows) -> Tensor:
    return 2 * row_sum(pair_up(p, q).half_kl_terms / p.total)


def _kl_gradient(p: Rows, q: Rows, scale: Tensor) -> Tensor:
    return p.gradient(-pair_up(p, q).half_log, scale)


def _js_weights(batch: Batch) -> tuple[Tensor, Tensor]:
    """The weights of p and of q in Jensen-Shannon's mixture."""
    return batch.constant(batch.options.beta), batch.constant(1 - batch.options.beta)


def _js_terms(pair: Pair, batch: Batch) -> Tensor:
    """The weighted KL terms of p and q from their mixture, in units of the larger of the two."""
    p_weight, q_weight = _js_weights(batch)
    p_is_larger, log_smaller = pair.half_log < 0, -2 * pair.half_log.abs()
    larger = where(p_is_larger, pair.p.value, pair.q)
    larger_weight = where(p_is_larger, p_weight, q_weight)
    smaller_weight = where(p_is_larger, q_weight, p_weight)
    # A floor far below rounding error keeps the ratio of the mixture to it finite.
    smaller = log_smaller.clamp(min=math.log(8 * torch.finfo(batch.dtype).smallest_normal)).exp()
    shortfall, mixture = log_smaller.expm1(), larger_weight + smaller_weight * smaller

    def kl_term(mass: Tensor | float, to_mixture: Tensor) -> Tensor:
        log = log_ratio(mixture, mass, to_mixture)
        return where(log.abs() < 1, mass * exp_excess(log), to_mixture - mass * log)

    of_larger = larger_weight * kl_term(1.0, smaller_weight * shortfall)
    return larger * (of_larger + smaller_weight * kl_term(smaller, -larger_weight * shortfall))
