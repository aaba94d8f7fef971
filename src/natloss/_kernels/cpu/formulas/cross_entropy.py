"""-Σ w·p·log q, and its gradient by q."""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.elementary import Mass, ldexp
from natloss._kernels.cpu.formulas.rows import (
    Average,
    Entry,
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
    if batch.variant.class_weighted and batch.variant.p != "labels":
        tile = batch.open_tile()
        p = rows_of_p(batch, tile)
        share = _class_share(batch, tile, p)
        sweep(batch, tile, p)
        batch.class_share = share()
    return []


def cross_entropy_of(
    tile: Tile, p: Rows, q: Rows, weight: Formula | None = None
) -> Callable[[Value], Value]:
    """Add the sum to the next sweep. The result then needs only Σ w·p."""
    halved = Average(tile, lambda at: p.at(at).mass.times(q.at(at).half_log), weight)
    return lambda share: share * q.top_surprisal - 2 * halved.over(p.total_mass)


def _class_weight(batch: Batch) -> Formula | None:
    if not batch.variant.class_weighted:
        return None
    return lambda at: at.read_shared(batch.arguments.class_weight.start)


def _class_share(batch: Batch, tile: Tile, p: Rows) -> Callable[[], Value]:
    weight = _class_weight(batch)
    if weight is None:
        return lambda: batch.rows.constant(1)
    weighted = tile.sum(lambda at: p.at(at).mass.value * weight(at))
    return lambda: weighted.value / p.total_mass


def _of_labels(batch: Batch, tile: Tile, q: ScoredRows) -> Value:
    picked = q.pick(batch.label)
    sweep(batch, tile, q)
    observed = picked()
    share = batch.rows.constant(1) if batch.class_share is None else batch.class_share
    if batch.variant.matrix_type:
        _write_label_gradient(batch, tile, q, observed, share)
    return where(share == 0, 0, share * (q.top_surprisal - observed.log))


def _of_distributions(batch: Batch, tile: Tile, q: ScoredRows) -> Value:
    p = rows_of_p(batch, tile)
    loss, share = cross_entropy_of(tile, p, q, _class_weight(batch)), _class_share(batch, tile, p)
    sweep(batch, tile, p, q)
    if batch.variant.class_weighted:
        batch.class_share = share()
    if batch.variant.matrix_type:
        _write_soft_gradient(batch, p, q, share())
    return loss(share())


def _gradient_scale(batch: Batch) -> Value:
    return (batch.weight * batch.arguments.gradient_scale).to(batch.rows.element)


def _z_loss_slope(batch: Batch, q: LogitRows) -> Value:
    return 2 * batch.option(batch.arguments.z_loss) * q.logsumexp


def _over_score(mass: Mass, q: MassRows, entry: Entry, of_row: Callable[[Value], Value]) -> Value:
    """mass / score, without overflow on the way."""
    assert entry.mass.exponent is not None
    exponent = -(entry.mass.exponent + of_row(q.scale_exponent))
    exponent = exponent if mass.exponent is None else exponent + mass.exponent
    return where(mass.possible, ldexp(mass.mantissa / entry.mass.mantissa, exponent), 0)


def _write_label_gradient(
    batch: Batch, tile: Tile, q: ScoredRows, observed: Entry, share: Value
) -> None:
    scale = _gradient_scale(batch) / q.total_mass
    # At the top class, subtracting from the total would lose a confident row's whole gradient.
    missed = where(observed.is_top, q.rest_mass, q.total_mass - observed.mass.value)
    pull = missed * share * scale
    index = tile.index_of(batch.label)

    if isinstance(q, LogitRows):
        z_push = _z_loss_slope(batch, q) * scale
        at_label, push = observed.mass.value * z_push - pull, share * scale + z_push

        def elsewhere(at: Cursor) -> Value:
            return q.at(at).mass.value * at.row(push)
    else:
        assert isinstance(q, MassRows)
        pulled = _over_score(Mass(pull, None, batch.counted), q, observed, lambda value: value)
        at_label = where(observed.mass.possible, -pulled, 0)
        push = ldexp(share * scale, -q.scale_exponent)

        def elsewhere(at: Cursor) -> Value:
            return at.row(push)

    batch.write_matrix(lambda at: where(at.index == at.row(index), at.row(at_label), elsewhere(at)))


def _write_soft_gradient(batch: Batch, p: Rows, q: ScoredRows, share: Value) -> None:
    scale, weight = _gradient_scale(batch), _class_weight(batch)
    p_scale = scale / p.total_mass

    def pull(at: Cursor) -> Value:
        return at.row(p_scale) if weight is None else at.row(p_scale) * weight(at)

    if isinstance(q, LogitRows):
        push = (share + _z_loss_slope(batch, q)) * scale / q.total_mass

        def gradient(at: Cursor) -> Value:
            return q.at(at).mass.value * at.row(push) - p.at(at).mass.value * pull(at)
    else:
        assert isinstance(q, MassRows)
        push = ldexp(share * scale / q.total_mass, -q.scale_exponent)

        def gradient(at: Cursor) -> Value:
            truth, entry = p.at(at).mass, q.at(at)
            pulling = Mass(
                truth.mantissa * pull(at), truth.exponent, truth.possible & (pull(at) != 0)
            )
            is_infinite = pulling.possible & ~entry.mass.possible
            return where(is_infinite, 0, at.row(push) - _over_score(pulling, q, entry, at.row))

    batch.write_matrix(gradient)
