"""Measures of one distribution, perhaps at a label."""

from __future__ import annotations

import math
from collections.abc import Callable

from natloss._kernels.cpu.batch import Batch, formula
from natloss._kernels.cpu.formulas.labelled import observe
from natloss._kernels.cpu.formulas.rows import LIFT, Rows, unlifted
from natloss._kernels.cpu.formulas.scored import ScoredRows
from natloss._kernels.cpu.formulas.sides import rows_of_p, rows_of_q, sweep
from natloss._kernels.cpu.simd.value import Value, is_finite, is_nan, where
from natloss._kernels.cpu.tiles.base import Reduction, Segment, Tile


def mean_log(tile: Tile, rows: Rows) -> Callable[[], Value]:
    """The mean of `Entry.log`, to be had after the next sweep."""

    def rebased(segment: Segment) -> Value:
        assert isinstance(rows, ScoredRows)
        part = rows.part(segment)
        shift = where(part.mass > 0, part.mass * part.top.log, 0)
        return part.factor * segment[weighted_logs] + shift * 2.0**LIFT

    weighted_logs: Reduction = tile.sum(
        lambda at: rows.at(at).lifted * rows.at(at).finite_log,
        rebased if isinstance(rows, ScoredRows) else None,
    )
    return lambda: unlifted(weighted_logs.value / rows.total_mass)


def entropy_of(tile: Tile, rows: Rows) -> Callable[[], Value]:
    """Add the entropy's sum to the next sweep, after which the result can be had."""
    mean = mean_log(tile, rows)
    return lambda: rows.top_surprisal - mean()


@formula("entropy")
def entropy(batch: Batch) -> list[Value]:
    if batch.variant.p == "labels":
        return [batch.rows.constant(0)]
    tile = batch.open_tile()
    rows = rows_of_q(batch, tile) if batch.variant.q else rows_of_p(batch, tile)
    result = entropy_of(tile, rows)
    sweep(batch, tile, rows)
    return [result()]


@formula("log_likelihood")
def log_likelihood(batch: Batch) -> list[Value]:
    q, observed = observe(batch, batch.open_tile())
    return [observed.log - q.top_surprisal]


@formula("pmf")
def pmf(batch: Batch) -> list[Value]:
    q, observed = observe(batch, batch.open_tile())
    return [observed.mass.value / q.total_mass]


@formula("lookup")
def lookup(batch: Batch) -> list[Value]:
    entry = batch.arguments.q.start.gather(batch.label, batch.counted)
    return [entry if batch.class_share is None else entry * batch.class_share]


@formula("summarize")
def summarize(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    observed, q_entropy = q.pick(batch.label), entropy_of(tile, q)
    sweep(batch, tile, q)
    top_class = tile.first_class(lambda at: q.read(at) == at.row(q.top))
    has_top = batch.counted & ~batch.undefined & ~is_nan(batch.weight)
    batch.rows.store(batch.arguments.top_class.start, where(has_top, top_class, -1))
    return [observed().log - q.top_surprisal, q_entropy(), q.logsumexp]


@formula("logsumexp")
def logsumexp(batch: Batch) -> list[Value]:
    """Unlike a distribution, this is defined with a +inf logit, or with every class masked."""
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    nan_found = tile.max(lambda at: where(is_nan(q.read(at)), at.index.like(1), -math.inf))
    tile.sweep()
    batch.flag(undefined=nan_found.value > 0)
    return [where(is_finite(q.top), q.logsumexp, q.top)]


@formula("softmax")
def softmax(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    sweep(batch, tile, q)
    total = q.total_mass
    batch.write_matrix(lambda at: q.at(at).mass.value / at.row(total))
    return []


@formula("log_softmax")
def log_softmax(batch: Batch) -> list[Value]:
    tile = batch.open_tile()
    q = rows_of_q(batch, tile)
    sweep(batch, tile, q)
    top_surprisal = q.top_surprisal
    batch.write_matrix(lambda at: q.at(at).log - at.row(top_surprisal))
    return []
