"""One row of logits, with or without a hard label: a sweep for values, another for a gradient."""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Settings, Work
from natloss._kernels.gpu.kernels.counting import (
    Rows,
    count_hard_labels,
    finished,
    scale_of,
    spoil,
    store_values,
)
from natloss._kernels.gpu.kernels.elementary import INF, any_of, exp, is_nan
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.row_totals import save_totals, saved_total
from natloss._kernels.gpu.kernels.tiles import (
    Tile,
    columns_from,
    open_rows,
    read_logit_at,
    read_logits,
    sweep_end,
    write,
    write_matrix,
)
from natloss._kernels.gpu.kernels.totals import (
    Softmax,
    absorb,
    entropy_of,
    entropy_slope,
    half_log,
    no_totals,
    softmax_from,
    softmax_of,
)


class Factors(NamedTuple):
    """Every gradient here is that of a sum of three values, each times its factor."""

    loss: Tensor
    entropy: Tensor
    logsumexp: Tensor


@jit
def single_kernel(work: Work, plan: constexpr) -> None:
    tile = open_rows(work, plan)
    rows = count_hard_labels(work.counting, work.settings, tile, plan)
    label_log = tl.zeros((plan.rows, 1), tl.float32)
    if work.counting.labels is not None:
        label_log = read_logit_at(work.q, tile, rows.label, rows.counted)
    if work.outputs.row_totals is not None and plan.by != "":
        top, rest = saved_total(0, work, tile), saved_total(1, work, tile)
        row = softmax_from(top, rest, saved_total(2, work, tile))
        if any_of(is_nan(rest) & rows.counted):
            row = _sweep(work, rows, tile, plan)[0]
    else:
        row, top_class = _sweep(work, rows, tile, plan)
        if work.outputs.row_totals is not None:
            save_totals((row.top, row.rest, row.mean_half_log), work, tile)
    label_log = half_log(label_log, row.top)
    # Unlike a distribution, logsumexp is defined with a +inf logit, or with every class masked.
    rows = spoil(rows, is_nan(row.rest) if plan.measure == "logsumexp" else row.is_undefined)

    if work.outputs.rows is not None or work.outputs.sums is not None:
        store_values(_values(row, label_log, rows, work.settings, plan), work.outputs, rows, tile)
    if plan.measure == "summarize" and plan.by == "":
        write(work.outputs.rows[3], tile, tl.where(rows.counted & ~rows.spoilt, top_class, -1))
    if work.outputs.matrix is not None:
        factors = _factors(work, row, label_log, rows, tile, plan)
        tl.debug_barrier()  # the matrix may be the logits, which other threads must have read
        for first in range(0, sweep_end(work.extent, plan), plan.columns):
            part = columns_from(tile, first, work.extent, plan)
            logits, slope = read_logits(work.q, part, rows.counted)
            entries = _entries(logits, part.column == rows.label.to(tl.int32), row, factors, plan)
            write_matrix(work.outputs, part, finished(entries * slope, rows))


@jit
def _sweep(work: Work, rows: Rows, tile: Tile, plan: constexpr) -> tuple[Softmax, Tensor]:
    """Each row's softmax, and for a summary, its first top class."""
    with_entropy: constexpr = plan.measure == "entropy" or plan.measure == "summarize"
    totals, top_class = no_totals(plan), tl.zeros((plan.rows, 1), tl.int32)
    for first in range(0, sweep_end(work.extent, plan), plan.columns):
        part, before = columns_from(tile, first, work.extent, plan), totals
        logits, _ = read_logits(work.q, part, rows.counted)
        totals, _rebase = absorb(totals, logits, with_entropy, plan)
        if plan.measure == "summarize" and plan.by == "":
            tops = tl.where(logits == totals.top, part.column, work.extent.columns)
            is_new = (totals.top > before.top) | (before.ties == 0)
            top_class = tl.where(is_new, tl.min(tops, 1, keep_dims=True), top_class)
    return softmax_of(totals), top_class


@jit
def _values(
    row: Softmax, label_log: Tensor, rows: Rows, settings: Settings, plan: constexpr
) -> Tensor:
    """A tuple of the measure's outputs."""
    log_prob, logsumexp = 2 * label_log - row.top_surprisal, row.top + row.top_surprisal
    if plan.measure == "entropy":
        values: Tensor = (entropy_of(row),)
    elif plan.measure == "logsumexp":
        values = (logsumexp,)
    elif plan.measure == "log_likelihood":
        values = (log_prob,)
    elif plan.measure == "pmf":
        values = (_probability(label_log, row),)
    elif plan.measure == "summarize":
        values = (log_prob, entropy_of(row), logsumexp)
    elif plan.measure == "decompose":
        values = (-log_prob, tl.zeros_like(log_prob), -log_prob)
    else:  # a cross-entropy, which for a hard label is the KL too
        loss = tl.where(rows.share == 0, 0.0, -log_prob * rows.share)
        if settings.z_loss is not None:
            loss += settings.z_loss * logsumexp * logsumexp
        values = (loss,)
    return values


@jit
def _factors(
    work: Work, row: Softmax, label_log: Tensor, rows: Rows, tile: Tile, plan: constexpr
) -> Factors:
    scale = scale_of(0, work.counting, rows, tile)
    loss = tl.zeros_like(scale)
    entropy, logsumexp = loss, loss
    if plan.measure == "entropy":
        entropy = scale
    elif plan.measure == "logsumexp":
        logsumexp = scale
    elif plan.measure == "log_likelihood":
        loss = -scale
    elif plan.measure == "pmf":
        loss = -scale * _probability(label_log, row)
    elif plan.measure == "summarize":
        loss, entropy = -scale, scale_of(1, work.counting, rows, tile)
        logsumexp = scale_of(2, work.counting, rows, tile)
    elif plan.measure == "decompose":
        loss = scale + scale_of(2, work.counting, rows, tile)
    else:
        loss = scale * rows.share
        if work.settings.z_loss is not None:
            logsumexp = 2 * work.settings.z_loss * (row.top + row.top_surprisal) * scale
    total = tl.maximum(row.total, 1.0)  # a wholly masked row has none
    return Factors(loss / total, entropy / total, logsumexp / total)


@jit
def _entries(
    logits: Tensor, is_label: Tensor, row: Softmax, factors: Factors, plan: constexpr
) -> Tensor:
    """A tile of the softmax, of its logarithm, or of the gradient."""
    log = half_log(logits, row.top)
    root = exp(log)
    mass = root * root
    if plan.measure == "logsumexp":
        mass = tl.where(logits == INF, 1.0, mass)
    if plan.measure == "softmax":
        entries = mass * (1 / row.total)
    elif plan.measure == "log_softmax":
        entries = 2 * log - row.top_surprisal
    else:
        push = factors.logsumexp
        if plan.measure == "entropy" or plan.measure == "summarize":
            push = tl.fma(factors.entropy, entropy_slope(row, log), push)
        entries = mass * push
        if plan.truth == "labels":
            # At the top class, mass - 1 is exactly 0, and leaves the other classes' mass whole.
            entries = tl.fma(tl.where(is_label, (mass - 1) - row.rest, mass), factors.loss, entries)
    return entries


@jit
def _probability(log: Tensor, row: Softmax) -> Tensor:
    root = exp(log)
    return root * root / row.total
