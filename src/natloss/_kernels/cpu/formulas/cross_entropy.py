"""-Σ w·p·log q, and its gradient by q."""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.elementary import frexp, ldexp
from natloss._kernels.cpu.formulas.rows import (
    Average,
    Entry,
    GivenRows,
    LogitRows,
    MassRows,
    Rows,
    ScoredRows,
    rows_of_p,
    rows_of_q,
    sweep,
)
from natloss._kernels.cpu.simd.value import Value, where
from natloss._kernels.cpu.tiles.base import Cursor, Formula, Tile


def cross_entropy(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    loss = (_of_labels if batch.variant.p == "labels" else _of_distributions)(batch, tile, q)
    if isinstance(q, LogitRows):
        loss = loss + batch.option(batch.arguments.z_loss) * q.logsumexp * q.logsumexp
    return [loss]


def denominator(batch: Batch) -> list[Value]:
    """Nothing but each row's share in a mean."""
    if _is_shared_out(batch):
        tile = batch.open_tile()
        p = rows_of_p(batch, tile)
        share = _class_share(batch, tile, p)
        sweep(batch, tile, p)
        batch.class_share = where(batch.undefined, 0, share())
    return []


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


def _of_labels(batch: Batch, tile: Tile, q: ScoredRows) -> Value:
    picked = q.pick(batch.label)
    sweep(batch, tile, q)
    observed = picked()
    share = batch.rows.constant(1) if batch.class_share is None else batch.class_share
    if batch.variant.by:
        scale = batch.scale()
        z_scale = _z_loss_slope(batch, q) * scale
        batch.write_matrix(label_gradient(batch, tile, q, observed, share * scale, z_scale))
    return where(share == 0, 0, share * (q.top_surprisal - observed.log))


def _of_distributions(batch: Batch, tile: Tile, q: ScoredRows) -> Value:
    p = rows_of_p(batch, tile)
    loss, share = cross_entropy_of(tile, p, q, class_weight_of(batch)), _class_share(batch, tile, p)
    sweep(batch, tile, p, q)
    if _is_shared_out(batch):
        batch.class_share = share()
    if batch.variant.by and isinstance(p, GivenRows):
        batch.write_matrix(_given_gradient(batch, p, q, share()))
    elif batch.variant.by:
        push = share() + _z_loss_slope(batch, q)
        batch.write_matrix(soft_gradient(p, q, batch.scale(), push, class_weight_of(batch)))
    return loss(share())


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
    scale, z_push = scale / q.total_mass, z_scale / q.total_mass
    missed, push, index = missed_mass(q, observed), scale + z_push, tile.index_of(batch.label)

    if isinstance(q, LogitRows):
        at_label = observed.mass.value * z_push - missed * scale

        def elsewhere(at: Cursor) -> Value:
            return q.at(at).mass.value * at.row(push)
    else:
        assert isinstance(q, MassRows)
        octaves = -q.scale_exponent
        pull = frexp(missed).over(observed.mass, scale, octaves)
        at_label = ldexp(z_push, octaves) - where(observed.mass.possible, pull, 0)
        push = ldexp(push, octaves)

        def elsewhere(at: Cursor) -> Value:
            return at.row(push)

    return lambda at: where(at.index == at.row(index), at.row(at_label), elsewhere(at))


def _given_gradient(batch: Batch, p: GivenRows, q: ScoredRows, share: Value) -> Formula:
    """As exact for a one-hot row as for its label: a top class's share is 1 less the rest's."""
    weight, scale = class_weight_of(batch), batch.scale()
    push = share / q.total_mass
    is_confident = q.rest_mass < 1
    whole, rest = where(is_confident, share, push), where(is_confident, push * q.rest_mass, 0)

    def gradient(at: Cursor) -> Value:
        pull, entry = p.at(at).mass.value * (1 if weight is None else weight(at)), q.at(at)
        at_top, elsewhere = (at.row(whole) - pull) - at.row(rest), entry.mass.value * at.row(push)
        return where(entry.is_top, at_top, elsewhere - pull) * at.row(scale)

    return gradient


def soft_gradient(
    p: Rows, q: ScoredRows, scale: Value, push: Value, weight: Formula | None = None
) -> Formula:
    """The gradient of scale · (push · logsumexp - Σ w·p·log(q's mass)). Equal rows give exact 0."""
    p_scale, push = scale / p.total_mass, push * scale / q.total_mass

    def pull(at: Cursor) -> Value:
        return at.row(p_scale) if weight is None else at.row(p_scale) * weight(at)

    if isinstance(q, LogitRows):
        return lambda at: q.at(at).mass.value * at.row(push) - p.at(at).mass.value * pull(at)
    assert isinstance(q, MassRows)
    octaves = -q.scale_exponent
    lifted_push = ldexp(push, octaves)

    def gradient(at: Cursor) -> Value:
        truth, forecast = p.at(at).mass, q.at(at).mass
        pulls = truth.possible & (pull(at) != 0)
        pulled = where(pulls, truth.split().over(forecast, pull(at), at.row(octaves)), 0)
        # Both parts may overflow, if the scores are subnormal.
        is_balanced = truth.split().over(forecast, pull(at)) == at.row(push)
        return where(pulls & (is_balanced | ~forecast.possible), 0, at.row(lifted_push) - pulled)

    return gradient
