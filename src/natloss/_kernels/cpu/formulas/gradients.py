"""Gradients of the measures of rows. Cross-entropy's by q is made beside its value.

With u a measure's derivative by each probability, and its mean taken under those probabilities,
the gradient is probability · (u - mean) by logits, and (u - mean) / sum by masses. So a constant
in u changes nothing, and each u here leaves out whatever would only cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import mul

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.average import Average
from natloss._kernels.cpu.formulas.cross_entropy import (
    class_weight_of,
    label_gradient,
    missed_mass,
    soft_gradient,
)
from natloss._kernels.cpu.formulas.divergence import first_centre
from natloss._kernels.cpu.formulas.exponentials import decay_and_shortfall
from natloss._kernels.cpu.formulas.floats import ldexp
from natloss._kernels.cpu.formulas.labelled import observe
from natloss._kernels.cpu.formulas.logarithms import log_ratio
from natloss._kernels.cpu.formulas.ratios import pair_up
from natloss._kernels.cpu.formulas.rows import Rows, unlifted
from natloss._kernels.cpu.formulas.scored import LogitRows, MassRows, ScoredRows
from natloss._kernels.cpu.formulas.sides import rows_of_p, rows_of_q, sweep
from natloss._kernels.cpu.formulas.single import mean_log
from natloss._kernels.cpu.formulas.targets import GivenRows
from natloss._kernels.cpu.simd.value import (
    Value,
    at_least,
    at_most,
    is_finite,
    is_nan,
    multiply_add,
    where,
)
from natloss._kernels.cpu.tiles.base import Cursor, Formula, Tile

#: Takes a scale, once the tile has been swept.
_Gradient = Callable[[Value], Formula]


@formula("entropy", by="q")
def entropy(batch: Batch) -> None:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    gradient = _of_entropy(tile, q)
    sweep(batch, tile, q)
    batch.write_matrix(gradient(batch.scale()))


@formula("log_likelihood", by="q")
def log_likelihood(batch: Batch) -> None:
    _write_label_gradient(batch, -batch.scale())


@formula("summarize", by="q")
def summarize(batch: Batch) -> None:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    observed, of_entropy = q.pick(batch.label), _of_entropy(tile, q)
    sweep(batch, tile, q)
    of_label = label_gradient(batch, tile, q, observed(), -batch.scale(0), batch.scale(2))
    of_spread = of_entropy(batch.scale(1))
    batch.write_matrix(lambda at: of_label(at) + of_spread(at))


@formula("pmf", by="q")
def pmf(batch: Batch) -> None:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    picked = q.pick(batch.label)
    sweep(batch, tile, q)
    observed, index, total = picked(), tile.index_of(batch.label), q.total_mass
    at_label, elsewhere = missed_mass(q, observed) / total, -observed.mass.value / total
    batch.write_matrix(
        _by_scores(
            q,
            batch.scale(),
            lambda at: where(at.index == at.row(index), at.row(at_label), at.row(elsewhere)),
        )
    )


@formula("expectation", by="q")
def expectation(batch: Batch) -> None:
    tile = batch.open_tile()
    values, q = tile.source(batch.p), rows_of_q(batch, tile, weighs=True)
    gradient = _centred(tile, q, lambda at: at.read(values) * 0.5)
    sweep(batch, tile, q)
    batch.write_matrix(gradient(batch.scale()))


@formula("expectation", by="p")
def expectation_by_values(batch: Batch) -> None:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    sweep(batch, tile, q)
    batch.write_matrix(q.probabilities(batch.scale()))


@formula("logsumexp", by="q")
def logsumexp(batch: Batch) -> None:
    """Logits of +inf share the gradient equally, and a wholly masked row has none."""
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)

    def infinite(at: Cursor) -> Value:
        score = q.read(at)
        return where(is_nan(score), score, where(score == math.inf, score.like(1), 0))

    infinities = tile.sum(infinite, lambda segment: segment[infinities])
    tile.sweep()
    batch.flag(undefined=is_nan(infinities.value))
    is_plain, probabilities = is_finite(q.top), q.probabilities(batch.scale())
    share = batch.scale() / where(q.top > 0, infinities.value, 1)
    batch.write_matrix(
        lambda at: where(at.row(is_plain), probabilities(at), infinite(at) * at.row(share))
    )


@formula("cross_entropy", by="p")
def cross_entropy_by_p(batch: Batch) -> None:
    tile, p, q = _swept_pair(batch)
    weight = class_weight_of(batch)
    constant = (q.top_surprisal - batch.option(batch.arguments.baseline)) * 0.5

    def half_surprisal(at: Cursor) -> Value:
        return at.row(constant) - q.at(at).half_log

    if isinstance(p, GivenRows):
        factor = batch.scale() * p.kept * 2

        def as_given(at: Cursor) -> Value:
            slope = _weighted(at, half_surprisal(at), weight)
            return where(p.at(at).mass.possible | is_finite(slope), slope, 0) * at.row(factor)

        batch.write_matrix(as_given)
        return
    gradient = _centred(tile, p, half_surprisal, weight)
    tile.sweep()
    batch.write_matrix(gradient(batch.scale()))


@formula("kl_divergence", by="p")
def kl_by_p(batch: Batch) -> None:
    tile, p, q = _swept_pair(batch)
    gradient = _of_kl(tile, p, q)
    tile.sweep()
    batch.write_matrix(gradient(batch.scale()))


@formula("kl_divergence", by="q")
def kl_by_q(batch: Batch) -> None:
    _write_soft_gradient(batch, batch.scale())


@formula("decompose", by="p")
def decompose_by_p(batch: Batch) -> None:
    tile, p, q = _swept_pair(batch)
    of_cross = _centred(tile, p, lambda at: -q.at(at).half_log)
    parts = of_cross, _of_entropy(tile, p), _of_kl(tile, p, q)
    tile.sweep()
    scales = [batch.scale(output) for output in range(3)]
    cross, own, kl = (
        _unless_zero(scale, part(scale)) for scale, part in zip(scales, parts, strict=True)
    )
    batch.write_matrix(lambda at: cross(at) + own(at) + kl(at))


@formula("decompose", by="q")
def decompose_by_q(batch: Batch) -> None:
    write = _write_label_gradient if batch.variant.p == "labels" else _write_soft_gradient
    write(batch, batch.scale(0) + batch.scale(2))


@formula("js_divergence", by="p")
@formula("js_divergence", by="q")
def js_divergence(batch: Batch) -> None:
    """u is the side's weight times log(side / mixture)."""
    tile, p, q = _swept_pair(batch)
    beta, rest = batch.option(batch.arguments.beta), batch.option(1 - batch.arguments.beta)
    by_p = batch.variant.by == "p"
    own, other, own_weight, other_weight = (p, q, beta, rest) if by_p else (q, p, rest, beta)
    if isinstance(own, LogitRows):
        _write_js_by_logits(batch, tile, own, other, own_weight, other_weight)
        return
    pairing = pair_up(p, q, first_centre(p, q))

    def half_slope(at: Cursor) -> Value:
        half_log = pairing(at).half_log if by_p else -pairing(at).half_log
        half_log = where(other.at(at).mass.possible, half_log, -math.inf)
        return -_half_log_mixture(half_log, own_weight, other_weight)

    gradient = _centred(tile, own, half_slope)
    tile.sweep()
    batch.write_matrix(gradient(batch.scale() * own_weight))


def _write_js_by_logits(
    batch: Batch, tile: Tile, own: Rows, other: Rows, own_weight: Value, other_weight: Value
) -> None:
    """Each slope is multiplied by its probability, so one that underflows needs no care."""
    own_unit, other_unit = 1 / own.total_mass, 1 / other.total_mass

    def mass_and_slope(at: Cursor) -> tuple[Value, Value]:
        mass, rival = own.at(at).lifted * at.row(own_unit), other.at(at).lifted * at.row(other_unit)
        mixture = where(mass == rival, mass, multiply_add(mass, own_weight, rival * other_weight))
        floor = float(mass.finfo.smallest_normal) * 4
        return mass, log_ratio(at_least(mass, floor), at_least(mixture, floor))

    total = tile.sum(lambda at: mul(*mass_and_slope(at)))
    tile.sweep()
    mean, scale = unlifted(total.value), batch.scale() * own_weight

    def gradient(at: Cursor) -> Value:
        mass, slope = mass_and_slope(at)
        return unlifted(mass * (slope - at.row(mean))) * at.row(scale)

    batch.write_matrix(gradient)


def _half_log_mixture(half_log: Value, own_weight: Value, other_weight: Value) -> Value:
    """Half of log(own_weight + other_weight · e^(2 · half_log)), for weights that sum to 1."""
    is_other_larger, gap = half_log > 0, -2 * abs(half_log)
    larger = where(is_other_larger, other_weight, own_weight)
    smaller = where(is_other_larger, own_weight, other_weight)
    ratio, shortfall = decay_and_shortfall(gap)
    log = log_ratio(multiply_add(smaller, ratio, larger), 1, difference=smaller * shortfall)
    return log * 0.5 - at_most(-half_log, 0)


def _swept_pair(batch: Batch) -> tuple[Tile, Rows, ScoredRows]:
    tile = batch.open_tile()
    p, q = rows_of_p(batch, tile), rows_of_q(batch, tile)
    sweep(batch, tile, p, q)
    return tile, p, q


def _write_label_gradient(batch: Batch, scale: Value) -> None:
    tile = batch.open_tile()
    q, observed = observe(batch, tile)
    batch.write_matrix(label_gradient(batch, tile, q, observed, scale, scale.like(0)))


def _write_soft_gradient(batch: Batch, scale: Value) -> None:
    _, p, q = _swept_pair(batch)
    batch.write_matrix(soft_gradient(p, q, scale))


def _of_entropy(tile: Tile, rows: Rows) -> _Gradient:
    if not isinstance(rows, LogitRows):
        return _centred(tile, rows, lambda at: -rows.at(at).half_log)
    find_mean = mean_log(tile, rows)

    def gradient(scale: Value) -> Formula:
        probabilities, mean = rows.probabilities(scale), find_mean()
        return lambda at: probabilities(at) * (at.row(mean) - rows.at(at).finite_log)

    return gradient


def _of_kl(tile: Tile, p: Rows, q: Rows) -> _Gradient:
    pairing = pair_up(p, q, first_centre(p, q))  # or unlike top classes would add to every slope

    def half_slope(at: Cursor) -> Value:
        return where(p.at(at).mass.possible, -pairing(at).half_log, -math.inf)

    return _centred(tile, p, half_slope)


def _centred(
    tile: Tile, rows: Rows, half_slope: Formula, weight: Formula | None = None
) -> _Gradient:
    """For u = 2 · weight · half_slope. It adds the mean to the next sweep."""

    def term(at: Cursor) -> Value:
        return rows.at(at).mass.times(half_slope(at))

    average = Average(tile, term, weight)

    def gradient(scale: Value) -> Formula:
        mean = average.over(rows.total_mass)
        if isinstance(rows, MassRows):
            return _by_scores(
                rows, 2 * scale, lambda at: _weighted(at, half_slope(at), weight) - at.row(mean)
            )
        factor = 2 * scale / rows.total_mass
        # The mass comes first, as a weight could take the logarithm of a finite mask out of range.
        return lambda at: (
            (_weighted(at, term(at), weight) - rows.at(at).mass.times(at.row(mean)))
            * at.row(factor)
        )

    return gradient


def _by_scores(rows: Rows, scale: Value, centred_slope: Formula) -> Formula:
    factor = scale / rows.total_mass
    if not isinstance(rows, MassRows):
        return lambda at: rows.at(at).mass.times(centred_slope(at)) * at.row(factor)
    # A total mass may be as low as a half, which must not take a large slope out of range.
    factor, octaves = factor * 0.25, 2 - rows.scale_exponent

    def by_mass(at: Cursor) -> Value:
        slope = centred_slope(at)
        slope = where(rows.at(at).mass.possible | is_finite(slope), slope, 0)
        return ldexp(slope * at.row(factor), at.row(octaves))

    return by_mass


def _weighted(at: Cursor, value: Value, weight: Formula | None) -> Value:
    return value if weight is None else where(weight(at) == 0, 0, value * weight(at))


def _unless_zero(scale: Value, gradient: Formula) -> Formula:
    """An output that was not used must not bring its infinities."""
    return lambda at: where(at.row(scale) == 0, 0, gradient(at))
