"""The values of the measures of rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor, where

from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.elementary import exp_excess, log_ratio, row_sum, weighted
from natloss._kernels.portable.ratios import Pair, pair_up
from natloss._kernels.portable.rows import LogitRows, Rows, given_targets, rows_of
from natloss._kernels.protocol import HARD_LABELS, LABELS


@formula("entropy")
def entropy(batch: Batch) -> list[Tensor]:
    if batch.spec.p in HARD_LABELS:
        return [batch.constant(0)]
    return [_entropy(rows_of(batch, "q" if batch.spec.q else "p"))]


@formula("log_likelihood")
def log_likelihood(batch: Batch) -> list[Tensor]:
    return [rows_of(batch, "q").log_prob(batch.label)]


@formula("pmf")
def pmf(batch: Batch) -> list[Tensor]:
    q = rows_of(batch, "q")
    return [q.masses.gather(1, batch.label) / q.total]


@formula("summarize")
def summarize(batch: Batch) -> list[Tensor]:
    """The label's log-probability, the entropy, the logsumexp and the top class."""
    q = rows_of(batch, "q")
    has_top = batch.counted & ~batch.undefined & ~batch.bad
    return [q.log_prob(batch.label), _entropy(q), q.logsumexp, where(has_top, q.top_class, -1)]


@formula("expectation")
def expectation(batch: Batch) -> list[Tensor]:
    return [rows_of(batch, "q").mean(batch.scores("p"))]


@formula("logsumexp")
def logsumexp(batch: Batch) -> list[Tensor]:
    """log Σ exp(z), which is defined even with a +inf logit, or with every class masked."""
    q = LogitRows(batch.scores("q"))
    return [where(q.top.isfinite(), q.logsumexp, q.top)]


@formula("softmax")
def softmax(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return q.masses / q.total


@formula("log_softmax")
def log_softmax(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return 2 * q.half_log - q.top_surprisal


@formula("cross_entropy")
def cross_entropy(batch: Batch) -> list[Tensor]:
    return [cross_entropy_of(batch, read_truth(batch), rows_of(batch, "q"))]


def read_truth(batch: Batch) -> Rows | None:
    """Read p and set the rows' share in a mean. Hard labels and given targets give None."""
    if batch.spec.p in (*HARD_LABELS, "values"):
        return None
    p = rows_of(batch, "p")
    if batch.class_weight is not None:
        batch.class_share = row_sum(p.masses * batch.class_weight) / p.total
    return p


def cross_entropy_of(batch: Batch, p: Rows | None, q: Rows) -> Tensor:
    """Each row's cross-entropy, with any class weights and z-loss. p is from `read_truth`."""
    weight, share = batch.class_weight, batch.class_share
    if p is not None:
        loss = weighted(q.top_surprisal, share) - 2 * p.mean(q.half_log, weight)
    elif batch.spec.p in LABELS:
        loss = weighted(-q.log_prob(batch.label), share)
    else:
        half_surprisals = q.top_surprisal * 0.5 - q.half_log
        loss = 2 * row_sum(weighted(given_targets(batch).times(half_surprisals), weight))
    return loss + batch.options.z_loss * q.logsumexp * q.logsumexp if batch.options.z_loss else loss


@formula("denominator")
def denominator(batch: Batch) -> list[Tensor]:
    """Set each row's share in a mean, and give no values."""
    if batch.class_weight is not None:
        read_truth(batch)
    return []


@formula("counted")
def counted(batch: Batch) -> list[Tensor]:
    return [batch.constant(1)]


@formula("kl_divergence")
def kl_divergence(batch: Batch) -> list[Tensor]:
    return [_kl(rows_of(batch, "p"), rows_of(batch, "q"))]


@formula("decompose")
def decompose(batch: Batch) -> list[Tensor]:
    p, q = read_truth(batch), rows_of(batch, "q")
    loss = cross_entropy_of(batch, p, q)
    return [loss, batch.constant(0), loss] if p is None else [loss, _entropy(p), _kl(p, q)]


@formula("js_divergence")
def js_divergence(batch: Batch) -> list[Tensor]:
    p = rows_of(batch, "p")
    terms = _js_terms(pair_up(p, rows_of(batch, "q")), batch)
    return [row_sum(terms) / p.total]


def js_weights(batch: Batch) -> tuple[Tensor, Tensor]:
    """The weights of p and of q in Jensen-Shannon's mixture."""
    return batch.constant(batch.options.beta), batch.constant(1 - batch.options.beta)


def _entropy(rows: Rows) -> Tensor:
    return rows.top_surprisal - 2 * rows.mean(rows.half_log)


def _kl(p: Rows, q: Rows) -> Tensor:
    return 2 * row_sum(pair_up(p, q).half_kl_terms / p.total)


def _js_terms(pair: Pair, batch: Batch) -> Tensor:
    """The weighted KL terms of p and q from their mixture, in units of the larger of the two."""
    p_weight, q_weight = js_weights(batch)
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
