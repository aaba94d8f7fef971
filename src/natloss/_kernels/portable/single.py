"""The measures of one distribution, with or without a label, and their gradients."""

from __future__ import annotations

import math

from torch import Tensor, where

from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.elementary import row_sum
from natloss._kernels.portable.rows import LogitRows, Rows, rows_of
from natloss._kernels.protocol import HARD_LABELS


@formula("entropy")
def entropy(batch: Batch) -> list[Tensor]:
    if batch.spec.p in HARD_LABELS:
        return [batch.constant(0)]
    return [entropy_of(rows_of(batch, "q" if batch.spec.q else "p"))]


@formula("entropy", by="q")
def entropy_by_q(batch: Batch) -> Tensor:
    return entropy_gradient(rows_of(batch, "q"), batch.scale())


@formula("log_likelihood")
def log_likelihood(batch: Batch) -> list[Tensor]:
    return [rows_of(batch, "q").log_prob(batch.label)]


@formula("log_likelihood", by="q")
def log_likelihood_by_q(batch: Batch) -> Tensor:
    return label_gradient(rows_of(batch, "q"), batch.label, -batch.scale(), batch.constant(0))


@formula("pmf")
def pmf(batch: Batch) -> list[Tensor]:
    q = rows_of(batch, "q")
    return [q.masses.gather(1, batch.label) / q.total]


@formula("pmf", by="q")
def pmf_by_q(batch: Batch) -> Tensor:
    q, label = rows_of(batch, "q"), batch.label
    elsewhere = -q.masses.gather(1, label).expand_as(q.masses)
    slopes = elsewhere.scatter(1, label, q.missed(label)) / q.total
    return q.by_scores(slopes, batch.scale())


@formula("summarize")
def summarize(batch: Batch) -> list[Tensor]:
    """The label's log-probability, the entropy, the logsumexp and the top class."""
    q = rows_of(batch, "q")
    has_top = batch.counted & ~batch.undefined & ~batch.bad
    return [q.log_prob(batch.label), entropy_of(q), q.logsumexp, where(has_top, q.top_class, -1)]


@formula("summarize", by="q")
def summarize_by_q(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    of_label = label_gradient(q, batch.label, -batch.scale(0), batch.scale(2))
    return of_label + entropy_gradient(q, batch.scale(1))


@formula("expectation")
def expectation(batch: Batch) -> list[Tensor]:
    return [rows_of(batch, "q").mean(batch.scores("p"))]


@formula("expectation", by="q")
def expectation_by_q(batch: Batch) -> Tensor:
    return rows_of(batch, "q").gradient(batch.scores("p") * 0.5, batch.scale())


@formula("expectation", by="p")
def expectation_by_values(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return q.masses * (batch.scale() / q.total)


@formula("logsumexp")
def logsumexp(batch: Batch) -> list[Tensor]:
    """log Σ exp(z), which is defined even with a +inf logit, or with every class masked."""
    q = LogitRows(batch.scores("q"))
    return [where(q.top.isfinite(), q.logsumexp, q.top)]


@formula("logsumexp", by="q")
def logsumexp_by_q(batch: Batch) -> Tensor:
    """The softmax, which logits of +inf share equally. A wholly masked row has no gradient."""
    q = LogitRows(batch.scores("q"))
    batch.flag(undefined=q.top.isnan())
    infinite = (q.scores == math.inf).to(batch.dtype)
    shares = where(q.top.isfinite(), q.masses / q.total, infinite / row_sum(infinite).clamp(min=1))
    return shares * batch.scale()


@formula("softmax")
def softmax(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return q.masses / q.total


@formula("log_softmax")
def log_softmax(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    return 2 * q.half_log - q.top_surprisal


def entropy_of(rows: Rows) -> Tensor:
    """Each row's entropy."""
    return rows.top_surprisal - 2 * rows.mean(rows.half_log)


def entropy_gradient(rows: Rows, scale: Tensor) -> Tensor:
    """The gradient of scale · entropy by the rows' scores."""
    return rows.gradient(-rows.half_log, scale)


def label_gradient(q: Rows, label: Tensor, scale: Tensor, z_scale: Tensor) -> Tensor:
    """The gradient of z_scale · logsumexp - scale · log q[label]."""
    scale, z_push = scale / q.total, z_scale / q.total
    pull = q.missed(label) * scale
    if isinstance(q, LogitRows):
        at_label = q.masses.gather(1, label) * z_push - pull
        return (q.masses * (scale + z_push)).scatter_(1, label, at_label)
    score = q.scores.gather(1, label)
    at_label = z_push / q.top - where(score > 0, pull / score, 0)
    return ((scale + z_push) / q.top).expand_as(q.scores).scatter(1, label, at_label)
