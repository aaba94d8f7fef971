"""Gradients of the measures of rows.

With u a measure's derivative by each probability, and its mean taken under those probabilities,
the gradient is probability · (u - mean) by logits, and (u - mean) / sum by masses.
"""

from __future__ import annotations

import math

from torch import Tensor, where

from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.elementary import log_ratio, row_sum, weighted
from natloss._kernels.portable.measures import cross_entropy_of, js_weights, read_truth
from natloss._kernels.portable.ratios import pair_up
from natloss._kernels.portable.rows import LogitRows, Rows, given_targets, rows_of
from natloss._kernels.protocol import HARD_LABELS, LABELS


@formula("entropy", by="q")
def entropy(batch: Batch) -> Tensor:
    return _of_entropy(rows_of(batch, "q"), batch.scale())


@formula("log_likelihood", by="q")
def log_likelihood(batch: Batch) -> Tensor:
    return _of_label(rows_of(batch, "q"), batch.label, -batch.scale(), batch.constant(0))


@formula("summarize", by="q")
def summarize(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    of_label = _of_label(q, batch.label, -batch.scale(0), batch.scale(2))
    return of_label + _of_entropy(q, batch.scale(1))


@formula("pmf", by="q")
def pmf(batch: Batch) -> Tensor:
    q, label = rows_of(batch, "q"), batch.label
    elsewhere = -q.masses.gather(1, label).expand_as(q.masses)
    slopes = elsewhere.scatter(1, label, q.missed(label)) / q.total
    return _by_scores(q, slopes, batch.scale())


@formula("expectation", by="q")
def expectation(batch: Batch) -> Tensor:
    return _centred(rows_of(batch, "q"), batch.scores("p") * 0.5, batch.scale())


@formula("expectation", by="p")
def expectation_by_values(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return q.masses * (batch.scale() / q.total)


@formula("logsumexp", by="q")
def logsumexp(batch: Batch) -> Tensor:
    """The softmax, which logits of +inf share equally. A wholly masked row has no gradient."""
    q = LogitRows(batch.scores("q"))
    batch.flag(undefined=q.top.isnan())
    infinite = (q.scores == math.inf).to(batch.dtype)
    shares = where(q.top.isfinite(), q.masses / q.total, infinite / row_sum(infinite).clamp(min=1))
    return shares * batch.scale()


@formula("cross_entropy", by="q")
def cross_entropy_by_q(batch: Batch) -> tuple[list[Tensor], Tensor]:
    """The cross-entropy of each row, and its gradient by q."""
    p, q = read_truth(batch), rows_of(batch, "q")
    return [cross_entropy_of(batch, p, q)], _of_cross_entropy(batch, p, q)


def _of_cross_entropy(batch: Batch, p: Rows | None, q: Rows) -> Tensor:
    scale, weight, z_loss = batch.scale(), batch.class_weight, batch.options.z_loss
    share = batch.constant(1) if batch.class_share is None else batch.class_share
    z_slope = 2 * z_loss * q.logsumexp if z_loss else batch.constant(0)
    if p is not None:
        return _of_soft_target(p, q, scale, share + z_slope, weight)
    if batch.spec.p in LABELS:
        return _of_label(q, batch.label, share * scale, z_slope * scale)
    pulls = weighted(given_targets(batch).value, weight)
    share = row_sum(pulls)
    gradient = q.masses * (share / q.total) - pulls
    # As exact for a one-hot row as for its label: the top class's share is 1 less the rest's.
    confident = (share - pulls.gather(1, q.top_class)) - share / q.total * q.rest
    at_top = where(q.rest < 1, confident, gradient.gather(1, q.top_class))
    return gradient.scatter_(1, q.top_class, at_top) * scale


@formula("cross_entropy", by="p")
def cross_entropy_by_p(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    lift = (q.top_surprisal - batch.upstream.baseline) * 0.5
    half_surprisals = lift.to(batch.dtype) - q.half_log
    if batch.spec.p != "values":
        return _centred(rows_of(batch, "p"), half_surprisals, batch.scale(), batch.class_weight)
    slopes = weighted(half_surprisals, batch.class_weight)
    slopes = where(given_targets(batch).possible | slopes.isfinite(), slopes, 0)
    return slopes * (batch.scale() * 2 * (1 - batch.options.smoothing))


@formula("kl_divergence", by="p")
def kl_by_p(batch: Batch) -> Tensor:
    return _of_kl(rows_of(batch, "p"), rows_of(batch, "q"), batch.scale())


@formula("kl_divergence", by="q")
def kl_by_q(batch: Batch) -> Tensor:
    return _of_truth(batch, batch.scale())


@formula("decompose", by="p")
def decompose_by_p(batch: Batch) -> Tensor:
    p, q = rows_of(batch, "p"), rows_of(batch, "q")
    cross, own, kl = (batch.scale(output) for output in range(3))
    # An output that was not used must not bring its infinities.
    gradient = _of_entropy(p, own) + where(cross == 0, 0, _centred(p, -q.half_log, cross))
    return gradient + where(kl == 0, 0, _of_kl(p, q, kl))


@formula("decompose", by="q")
def decompose_by_q(batch: Batch) -> Tensor:
    return _of_truth(batch, batch.scale(0) + batch.scale(2))


@formula("js_divergence", by="p")
@formula("js_divergence", by="q")
def js_divergence(batch: Batch) -> Tensor:
    """Jensen-Shannon's gradient. Its slope is the side's weight times log(side / mixture)."""
    own, other = rows_of(batch, "p"), rows_of(batch, "q")
    own_weight, other_weight = js_weights(batch)
    if batch.spec.by == "q":
        own, other, own_weight, other_weight = other, own, other_weight, own_weight
    half_log = pair_up(own, other).half_log
    is_other_larger, gap = half_log > 0, -2 * half_log.abs()
    larger = where(is_other_larger, other_weight, own_weight)
    smaller = where(is_other_larger, own_weight, other_weight)
    log_mixture = log_ratio(larger + smaller * gap.exp(), 1.0, smaller * gap.expm1())
    return _centred(own, -0.5 * log_mixture - half_log.clamp(min=0), batch.scale() * own_weight)


def _of_truth(batch: Batch, scale: Tensor) -> Tensor:
    """Plain cross-entropy's gradient by q."""
    q = rows_of(batch, "q")
    if batch.spec.p in HARD_LABELS:
        return _of_label(q, batch.label, scale, batch.constant(0))
    return _of_soft_target(rows_of(batch, "p"), q, scale, batch.constant(1))


def _of_label(q: Rows, label: Tensor, scale: Tensor, z_scale: Tensor) -> Tensor:
    """The gradient of z_scale · logsumexp - scale · log q[label]."""
    scale, z_push = scale / q.total, z_scale / q.total
    pull = q.missed(label) * scale
    if isinstance(q, LogitRows):
        at_label = q.masses.gather(1, label) * z_push - pull
        return (q.masses * (scale + z_push)).scatter_(1, label, at_label)
    score = q.scores.gather(1, label)
    at_label = z_push / q.top - where(score > 0, pull / score, 0)
    return ((scale + z_push) / q.top).expand_as(q.scores).scatter(1, label, at_label)


def _of_soft_target(
    p: Rows, q: Rows, scale: Tensor, push: Tensor, weight: Tensor | None = None
) -> Tensor:
    """The gradient of scale · (push · logsumexp - Σ w·p·log(q's mass)). Equal rows give exact 0."""
    if isinstance(q, LogitRows):
        pull = scale / p.total if weight is None else scale / p.total * weight
        return q.masses * (push * scale / q.total) - p.masses * pull
    # Either term of Σ w·p / Σ q - w·p / q may be out of range, but their square roots never are.
    assert p.mass.root is not None and q.mass.root is not None
    roots = weighted(p.mass.root / p.total.sqrt(), None if weight is None else weight.sqrt())
    largest = roots.amax(1, keepdim=True)
    norm = where(largest > 0, row_sum((roots / largest).square()).sqrt() * largest, 0)
    pushed = norm / q.top.sqrt() / q.total.sqrt()
    pulls = p.mass.possible if weight is None else p.mass.possible & (weight != 0)
    pulled = where(pulls, roots / q.scores.sqrt(), 0)
    is_balanced = (p.mass.root == q.mass.root) & (push / q.total == weighted(1 / p.total, weight))
    gradient = (pushed - pulled) * scale * (pushed + pulled)
    return where(pulls & (is_balanced | ~q.mass.possible), 0, gradient)


def _of_entropy(rows: Rows, scale: Tensor) -> Tensor:
    return _centred(rows, -rows.half_log, scale)


def _of_kl(p: Rows, q: Rows, scale: Tensor) -> Tensor:
    return _centred(p, -pair_up(p, q).half_log, scale)


def _centred(rows: Rows, half_slope: Tensor, scale: Tensor, weight: Tensor | None = None) -> Tensor:
    """The gradient by a side's scores, from 2 · weight · half_slope by each probability."""
    mean = rows.mean(half_slope, weight)
    if not isinstance(rows, LogitRows):
        return _by_scores(rows, weighted(half_slope, weight) - mean, 2 * scale)
    # The mass comes first, as a weight could take the logarithm of a finite mask out of range.
    terms = weighted(rows.mass.times(half_slope), weight) - rows.mass.times(mean)
    return terms * (2 * scale / rows.total)


def _by_scores(rows: Rows, centred_slopes: Tensor, scale: Tensor) -> Tensor:
    """The gradient by a side's scores, from slopes by its probabilities less their mean."""
    if isinstance(rows, LogitRows):
        return rows.mass.times(centred_slopes) * (scale / rows.total)
    slopes = where(rows.mass.possible | centred_slopes.isfinite(), centred_slopes, 0)
    return slopes * (scale / rows.total) / rows.top
