"""The kernel for one row of logits, with or without a hard label.

It sweeps the row once for the values, and once more to write a gradient or a softmax.
"""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Settings, Work
from natloss._kernels.gpu.kernels.counting import (
    Batch,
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
    """The weights of the three values whose sum has the wanted gradient, over the row's total."""

    loss: Tensor
    entropy: Tensor
    logsumexp: Tensor


@jit
def single_kernel(work: Work, config: constexpr) -> None:
    tile = open_rows(work, config)
    batch = count_hard_labels(work.counting, work.settings, tile, config)
    label_log = tl.zeros((config.rows, 1), tl.float32)
    if work.counting.labels is not None:
        label_log = read_logit_at(work.q, tile, batch.label, batch.counted)
    if work.outputs.row_totals is not None and config.by != "":
        top, rest = saved_total(0, work, tile), saved_total(1, work, tile)
        row = softmax_from(top, rest, saved_total(2, work, tile))
        if any_of(is_nan(rest) & batch.counted):
            row = _sweep(work, batch, tile, config)[0]
    else:
        row, top_class = _sweep(work, batch, tile, config)
        if work.outputs.row_totals is not None:
            save_totals((row.top, row.rest, row.mean_half_log), work, tile)
    label_log = half_log(label_log, row.top)
    # Unlike a distribution, logsumexp is defined with a +inf logit, or with every class masked.
    batch = spoil(batch, is_nan(row.rest) if config.measure == "logsumexp" else row.is_undefined)

    if work.outputs.rows is not None or work.outputs.sums is not None:
        values = _values(row, label_log, batch, work.settings, config)
        store_values(values, work.outputs, batch, tile)
    if config.measure == "summarize" and config.by == "":
        write(work.outputs.rows[3], tile, tl.where(batch.counted & ~batch.spoilt, top_class, -1))
    if work.outputs.matrix is not None:
        factors = _factors(work, row, label_log, batch, tile, config)
        tl.debug_barrier()  # the matrix may be the logits, which other threads must have read
        for first in range(0, sweep_end(work.extent, config), config.columns):
            part = columns_from(tile, first, work.extent, config)
            logits, slope = read_logits(work.q, part, batch.counted)
            is_label = part.column == batch.label.to(tl.int32)
            entries = _entries(logits, is_label, row, factors, config)
            write_matrix(work.outputs, part, finished(entries * slope, batch))


@jit
def _sweep(work: Work, batch: Batch, tile: Tile, config: constexpr) -> tuple[Softmax, Tensor]:
    """Each row's softmax, and for a summary, its first top class."""
    with_entropy: constexpr = config.measure == "entropy" or config.measure == "summarize"
    totals, top_class = no_totals(config), tl.zeros((config.rows, 1), tl.int32)
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part, before = columns_from(tile, first, work.extent, config), totals
        logits, _ = read_logits(work.q, part, batch.counted)
        totals, _rebase = absorb(totals, logits, with_entropy, config)
        if config.measure == "summarize" and config.by == "":
            tops = tl.where(logits == totals.top, part.column, work.extent.columns)
            is_new = (totals.top > before.top) | (before.ties == 0)
            top_class = tl.where(is_new, tl.min(tops, 1, keep_dims=True), top_class)
    return softmax_of(totals), top_class


@jit
def _values(
    row: Softmax, label_log: Tensor, batch: Batch, settings: Settings, config: constexpr
) -> Tensor:
    """The measure's outputs for each row, as a tuple."""
    log_prob, logsumexp = 2 * label_log - row.top_surprisal, row.top + row.top_surprisal
    if config.measure == "entropy":
        values: Tensor = (entropy_of(row),)
    elif config.measure == "logsumexp":
        values = (logsumexp,)
    elif config.measure == "log_likelihood":
        values = (log_prob,)
    elif config.measure == "pmf":
        values = (_probability(label_log, row),)
    elif config.measure == "summarize":
        values = (log_prob, entropy_of(row), logsumexp)
    elif config.measure == "decompose":
        values = (-log_prob, tl.zeros_like(log_prob), -log_prob)
    else:  # a cross-entropy, which for a hard label is the KL too
        loss = tl.where(batch.share == 0, 0.0, -log_prob * batch.share)
        if settings.z_loss is not None:
            loss += settings.z_loss * logsumexp * logsumexp
        values = (loss,)
    return values


@jit
def _factors(
    work: Work, row: Softmax, label_log: Tensor, batch: Batch, tile: Tile, config: constexpr
) -> Factors:
    scale = scale_of(0, work.counting, batch, tile)
    loss = tl.zeros_like(scale)
    entropy, logsumexp = loss, loss
    if config.measure == "entropy":
        entropy = scale
    elif config.measure == "logsumexp":
        logsumexp = scale
    elif config.measure == "log_likelihood":
        loss = -scale
    elif config.measure == "pmf":
        loss = -scale * _probability(label_log, row)
    elif config.measure == "summarize":
        loss, entropy = -scale, scale_of(1, work.counting, batch, tile)
        logsumexp = scale_of(2, work.counting, batch, tile)
    elif config.measure == "decompose":
        loss = scale + scale_of(2, work.counting, batch, tile)
    else:
        loss = scale * batch.share
        if work.settings.z_loss is not None:
            logsumexp = 2 * work.settings.z_loss * (row.top + row.top_surprisal) * scale
    total = tl.maximum(row.total, 1.0)  # a wholly masked row has none
    return Factors(loss / total, entropy / total, logsumexp / total)


@jit
def _entries(
    logits: Tensor, is_label: Tensor, row: Softmax, factors: Factors, config: constexpr
) -> Tensor:
    """A tile of the softmax, of its logarithm, or of the gradient."""
    log = half_log(logits, row.top)
    root = exp(log)
    mass = root * root
    if config.measure == "logsumexp":
        mass = tl.where(logits == INF, 1.0, mass)
    if config.measure == "softmax":
        entries = mass * (1 / row.total)
    elif config.measure == "log_softmax":
        entries = 2 * log - row.top_surprisal
    else:
        push = factors.logsumexp
        if config.measure == "entropy" or config.measure == "summarize":
            push = tl.fma(factors.entropy, entropy_slope(row, log), push)
        entries = mass * push
        if config.truth == "labels":
            # At the top class, mass - 1 is exactly 0, and leaves the other classes' mass whole.
            entries = tl.fma(tl.where(is_label, (mass - 1) - row.rest, mass), factors.loss, entries)
    return entries


@jit
def _probability(log: Tensor, row: Softmax) -> Tensor:
    root = exp(log)
    return root * root / row.total
