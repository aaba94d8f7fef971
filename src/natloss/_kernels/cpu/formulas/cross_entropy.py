"""-Σ w·p·log q, and its gradient by q."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.average import Average
from natloss._kernels.cpu.formulas.floats import Mass, frexp, ldexp
from natloss._kernels.cpu.formulas.labelled import LabelledLogits, observe, starts_from_label
from natloss._kernels.cpu.formulas.rows import Entry, Rows
from natloss._kernels.cpu.formulas.scored import LogitRows, MassRows, ScoredRows
from natloss._kernels.cpu.formulas.sides import rows_of_p, rows_of_q, sweep
from natloss._kernels.cpu.formulas.targets import GivenRows
from natloss._kernels.cpu.simd.value import F64, Value, at_least, where
from natloss._kernels.cpu.tiles.base import Cursor, Formula, Tile


@formula("cross_entropy")
@formula("cross_entropy", by="q")
def cross_entropy(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    if batch.variant.p == "labels":
        q, loss = _of_labels(batch, tile)
    elif batch.variant.p == "smoothed" and starts_from_label(batch):
        q, loss = _of_smoothed_labels(batch, tile)
    else:
        q, loss = _of_distributions(batch, tile)
    if isinstance(q, LogitRows):
        loss = loss + batch.option(batch.arguments.z_loss) * q.logsumexp * q.logsumexp
    return [loss]


@formula("denominator")
def denominator(batch: Batch) -> list[Value]:
    """Nothing but each row's share in a mean."""
    if _is_shared_out(batch):
        tile = batch.open_tile()
        p = rows_of_p(batch, tile)
        share = _class_share(batch, tile, p)
        sweep(batch, tile, p)
        batch.class_share = where(batch.undefined, 0, share())
    return []


@formula("counted")
def counted(batch: Batch) -> list[Value]:
    return [batch.rows.constant(1)]


def cross_entropy_of(
    tile: Tile, p: Rows, q: Rows, weight: Formula | None = None
) -> Callable[[Value], Value]:
    """Add the sum to the next sweep. The result then needs only Σ w·p."""
    halved = Average(tile, lambda at: p.at(at).mass.times(q.at(at).half_log), weight)
    return lambda share: share * q.top_surprisal - 2 * halved.over(p.total_mass)


def class_weight_of(batch: Batch) -> Formula | None:
    if not batch.variant.class_weighted:
        return None
    return lambda at: at.read_shared(batch.arguments.class_weight.start)


def _is_shared_out(batch: Batch) -> bool:
    """Whether a row's share in a mean is a sum over its classes."""
    return batch.variant.class_weighted and batch.variant.p not in ("labels", "values")


def _class_share(batch: Batch, tile: Tile, p: Rows) -> Callable[[], Value]:
    weight = class_weight_of(batch)
    if weight is None and not isinstance(p, GivenRows):
        return lambda: batch.rows.constant(1)
    weighted = tile.sum(lambda at: p.at(at).mass.value * (1 if weight is None else weight(at)))
    return lambda: weighted.value / p.total_mass


def _split_class_share(
    batch: Batch, tile: Tile, p: Rows, share: Callable[[], Value]
) -> Callable[[], Mass]:
    """Σ w·p, kept even where it underflows: a tiny total of counts will divide it."""
    weight = class_weight_of(batch)
    if weight is None:
        return lambda: frexp(share())
    info = batch.rows.constant(0).finfo
    lift, least = info.maxexp * 5 // 4, float(info.smallest_normal) * 2**26

    def lifted_term(at: Cursor) -> Value:
        mass = p.at(at).mass.split()
        assert mass.exponent is not None
        return where(mass.possible, ldexp(mass.mantissa * weight(at), mass.exponent + lift), 0)

    lifted = tile.sum(lifted_term)

    def split() -> Mass:
        is_tiny = share() < least
        parts = frexp(where(is_tiny, lifted.value / p.total_mass, share()))
        assert parts.exponent is not None
        return replace(parts, exponent=where(is_tiny, parts.exponent - lift, parts.exponent))

    return split


def _of_labels(batch: Batch, tile: Tile) -> tuple[ScoredRows, Value]:
    q, observed = observe(batch, tile)
    share = batch.rows.constant(1) if batch.class_share is None else batch.class_share
    if batch.variant.by:
        scale = batch.scale()
        z_scale = _z_loss_slope(batch, q) * scale
        batch.write_matrix(label_gradient(batch, tile, q, observed, share * scale, z_scale))
    return q, where(share == 0, 0, share * (q.top_surprisal - observed.log))


def _of_smoothed_labels(batch: Batch, tile: Tile) -> tuple[ScoredRows, Value]:
    q, smoothing = LabelledLogits(batch, tile), batch.arguments.smoothing
    if batch.variant.by:
        scale, spread = batch.scale(), smoothing / batch.arguments.classes.to(F64)
        z_scale = _z_loss_slope(batch, q) * scale
        kept = batch.option(smoothing - spread) - missed_mass(q, q.observed) / q.total_mass
        at_label = kept * scale + q.observed.mass.value / q.total_mass * z_scale
        push, pull = q.probabilities(scale + z_scale), scale * batch.option(spread)
        batch.write_matrix(_with_label(batch, tile, at_label, lambda at: push(at) - at.row(pull)))
    at_label = batch.option(2 * (1 - smoothing)) * q.observed.half_log
    loss = q.top_surprisal - at_label - q.mean_log_times(smoothing)
    return q, where(q.has_masked_class, math.inf, loss)


def _of_distributions(batch: Batch, tile: Tile) -> tuple[ScoredRows, Value]:
    q, p = rows_of_q(batch, tile), rows_of_p(batch, tile)
    loss, share = cross_entropy_of(tile, p, q, class_weight_of(batch)), _class_share(batch, tile, p)
    if batch.variant.by and isinstance(q, MassRows):
        split_share = _split_class_share(batch, tile, p, share)
    sweep(batch, tile, p, q)
    if _is_shared_out(batch):
        batch.class_share = share()
    if batch.variant.by and isinstance(p, GivenRows):
        batch.write_matrix(_given_gradient(batch, p, q, share()))
    elif batch.variant.by and isinstance(q, LogitRows):
        push = share() + _z_loss_slope(batch, q)
        batch.write_matrix(_by_logits(p, q, batch.scale(), push, class_weight_of(batch)))
    elif batch.variant.by:
        batch.write_matrix(_by_masses(p, q, batch.scale(), split_share(), class_weight_of(batch)))
    return q, loss(share())


def _z_loss_slope(batch: Batch, q: ScoredRows) -> Value:
    if not isinstance(q, LogitRows):
        return batch.rows.constant(0)
    return 2 * batch.option(batch.arguments.z_loss) * q.logsumexp


def missed_mass(q: ScoredRows, observed: Entry) -> Value:
    """At the top class, subtracting from the total would lose a confident row's whole gradient."""
    return where(observed.is_top, q.rest_mass, q.total_mass - observed.mass.value)


def label_gradient(
    batch: Batch, tile: Tile, q: ScoredRows, observed: Entry, scale: Value, z_scale: Value
) -> Formula:
    """The gradient of z_scale · logsumexp - scale · log q[label]."""
    missed, total = missed_mass(q, observed), q.total_mass
    if isinstance(q, LogitRows):
        at_label = observed.mass.value / total * z_scale - missed / total * scale
        return _with_label(batch, tile, at_label, q.probabilities(scale + z_scale))
    assert isinstance(q, MassRows)
    scale, z_push, octaves = scale / total, z_scale / total, -q.scale_exponent
    pull = frexp(missed).over(observed.mass, scale, octaves)
    at_label = ldexp(z_push, octaves) - where(observed.mass.possible, pull, 0)
    push = ldexp(scale + z_push, octaves)
    return _with_label(batch, tile, at_label, lambda at: at.row(push))


def _with_label(batch: Batch, tile: Tile, at_label: Value, elsewhere: Formula) -> Formula:
    index = tile.index_of(batch.label)
    return lambda at: where(at.index == at.row(index), at.row(at_label), elsewhere(at))


def _given_gradient(batch: Batch, p: GivenRows, q: ScoredRows, share: Value) -> Formula:
    """As exact for a one-hot row as for its label: a top class's share is 1 less the rest's."""
    weight, scale = class_weight_of(batch), batch.scale()
    push = share / q.total_mass
    is_confident = q.rest_mass < 1
    whole, rest = where(is_confident, share, push), where(is_confident, push * q.rest_mass, 0)
    elsewhere = q.probabilities(share)

    def gradient(at: Cursor) -> Value:
        pull = p.at(at).mass.value * (1 if weight is None else weight(at))
        at_top = (at.row(whole) - pull) - at.row(rest)
        return where(q.at(at).is_top, at_top, elsewhere(at) - pull) * at.row(scale)

    return gradient


def soft_gradient(p: Rows, q: ScoredRows, scale: Value) -> Formula:
    """The gradient of -scale · Σ p·log q. Equal rows give exact 0."""
    if isinstance(q, LogitRows):
        return _by_logits(p, q, scale, scale.like(1), None)
    return _by_masses(p, q, scale, frexp(scale.like(1)), None)


def _by_logits(p: Rows, q: LogitRows, scale: Value, push: Value, weight: Formula | None) -> Formula:
    """The gradient of scale · (push · logsumexp - Σ w·p·logit)."""
    of_q, of_p = q.probabilities(push * scale), p.probabilities(scale)
    return lambda at: of_q(at) - (of_p(at) if weight is None else of_p(at) * weight(at))


def _by_masses(p: Rows, q: ScoredRows, scale: Value, push: Mass, weight: Formula | None) -> Formula:
    """scale · (push / Σ q - w·p / q). Either term may be out of range where the result is not."""
    assert isinstance(q, MassRows) and push.exponent is not None
    pushed, push_exponent = push.mantissa * scale / q.total_mass, push.exponent
    p_scale, octaves = scale / p.total_mass, -q.scale_exponent

    def gradient(at: Cursor) -> Value:
        truth, forecast = p.at(at).mass.split(), q.at(at).mass
        assert truth.exponent is not None and forecast.exponent is not None
        pull = at.row(p_scale) if weight is None else at.row(p_scale) * weight(at)
        pulls = truth.possible & (pull != 0)
        own = at.row(push_exponent)
        larger = where(pulls, at_least(truth.exponent - forecast.exponent, own), own)
        pulled = where(pulls, truth.over(forecast, pull, -larger), 0)
        net = ldexp(ldexp(at.row(pushed), own - larger) - pulled, larger + at.row(octaves))
        return where(pulls & ~forecast.possible, 0, net)

    return gradient
