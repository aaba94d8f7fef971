"""Cross-entropy, its gradients, and the weights that its mean divides by."""

from __future__ import annotations

from torch import Tensor, where

from natloss._kernels.portable.batch import Batch, formula
from natloss._kernels.portable.elementary import row_sum, weighted
from natloss._kernels.portable.rows import LogitRows, Rows, given_targets, rows_of
from natloss._kernels.portable.single import label_gradient
from natloss._kernels.protocol import HARD_LABELS, LABELS


@formula("cross_entropy")
def cross_entropy(batch: Batch) -> list[Tensor]:
    return [cross_entropy_of(batch, read_truth(batch), rows_of(batch, "q"))]


@formula("cross_entropy", by="q")
def cross_entropy_by_q(batch: Batch) -> tuple[list[Tensor], Tensor]:
    """The cross-entropy of each row, and its gradient by q."""
    p, q = read_truth(batch), rows_of(batch, "q")
    return [cross_entropy_of(batch, p, q)], _gradient_by_q(batch, p, q)


@formula("cross_entropy", by="p")
def cross_entropy_by_p(batch: Batch) -> Tensor:
    q = rows_of(batch, "q")
    lift = (q.top_surprisal - batch.upstream.baseline) * 0.5
    half_surprisals = lift.to(batch.dtype) - q.half_log
    if batch.spec.p != "values":
        return rows_of(batch, "p").gradient(half_surprisals, batch.scale(), batch.class_weight)
    slopes = weighted(half_surprisals, batch.class_weight)
    slopes = where(given_targets(batch).possible | slopes.isfinite(), slopes, 0)
    return slopes * (batch.scale() * 2 * (1 - batch.options.smoothing))


@formula("denominator")
def denominator(batch: Batch) -> list[Tensor]:
    """Set each row's share in a mean, and give no values."""
    if batch.class_weight is not None:
        read_truth(batch)
    return []


@formula("counted")
def counted(batch: Batch) -> list[Tensor]:
    return [batch.constant(1)]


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


def plain_gradient(batch: Batch, scale: Tensor) -> Tensor:
    """The gradient by q of cross-entropy without weights or z-loss, which is KL's too."""
    q = rows_of(batch, "q")
    if batch.spec.p in HARD_LABELS:
        return label_gradient(q, batch.label, scale, batch.constant(0))
    return _soft_target_gradient(rows_of(batch, "p"), q, scale, batch.constant(1))


def _gradient_by_q(batch: Batch, p: Rows | None, q: Rows) -> Tensor:
    scale, weight, z_loss = batch.scale(), batch.class_weight, batch.options.z_loss
    share = batch.constant(1) if batch.class_share is None else batch.class_share
    z_slope = 2 * z_loss * q.logsumexp if z_loss else batch.constant(0)
    if p is not None:
        return _soft_target_gradient(p, q, scale, share + z_slope, weight)
    if batch.spec.p in LABELS:
        return label_gradient(q, batch.label, share * scale, z_slope * scale)
    pulls = weighted(given_targets(batch).value, weight)
    share = row_sum(pulls)
    gradient = q.masses * (share / q.total) - pulls
    # As exact for a one-hot row as for its label: the top class's share is 1 less the rest's.
    confident = (share - pulls.gather(1, q.top_class)) - share / q.total * q.rest
    at_top = where(q.rest < 1, confident, gradient.gather(1, q.top_class))
    return gradient.scatter_(1, q.top_class, at_top) * scale


def _soft_target_gradient(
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
