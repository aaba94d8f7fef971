"""The kernel for two distributions, of which q is logits: cross-entropy, KL and `decompose`."""

from __future__ import annotations

from natloss._kernels.gpu.arguments import Settings, Work
from natloss._kernels.gpu.kernels.centred_kl import centred_kl
from natloss._kernels.gpu.kernels.counting import (
    Batch,
    count,
    finished,
    scale_of,
    store_denominator,
    store_values,
)
from natloss._kernels.gpu.kernels.elementary import (
    any_of,
    exp,
    is_finite,
    is_nan,
    nan_where,
    weighted,
)
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.ratios import (
    first_centre,
    half_log_ratio,
    kl_divergence,
    mean_half_log_ratio,
)
from natloss._kernels.gpu.kernels.row_totals import save_totals, saved_total
from natloss._kernels.gpu.kernels.targets import (
    Masses,
    Sums,
    by_class,
    masses_of,
    read_truth,
    sweep_pair,
    times,
)
from natloss._kernels.gpu.kernels.tiles import (
    Tile,
    columns_from,
    open_rows,
    read_logits,
    sweep_end,
    write_matrix,
)
from natloss._kernels.gpu.kernels.totals import entropy_of, entropy_slope, half_log, softmax_from


@jit
def pair_kernel(work: Work, config: constexpr) -> None:
    tile = open_rows(work, config)
    batch = count(work.counting, tile, config)
    if config.measure == "kl_divergence" and config.by == "":
        kl = centred_kl(work, batch, tile, config)
        if any_of(is_nan(kl) & batch.counted):
            sums = sweep_pair(work, batch, tile, config)
            general = kl_divergence(work, sums.p, sums.q, batch, tile, config)
            kl = tl.where(is_nan(kl), nan_where(sums.is_undefined, general), kl)
        store_values((kl,), work.outputs, batch, tile)
    else:
        _from_sums(work, batch, tile, config)


@jit
def _from_sums(work: Work, batch: Batch, tile: Tile, config: constexpr) -> None:
    """Store the values and gradients that follow from `Sums`: all but KL's own value."""
    sums, share = _sums(work, batch, tile, config), batch.share
    # Targets that are taken as given leave the denominator alone.
    if work.counting.class_weight is not None and config.truth != "values":
        share = sums.share
    batch = Batch(batch.counted, batch.spoilt | sums.is_undefined, batch.weight, batch.label, share)

    if config.measure == "denominator":
        store_denominator(0, work.outputs, batch)
    elif config.measure == "cross_entropy" and config.by != "p":
        store_values((_cross_entropy(sums, work.settings),), work.outputs, batch, tile)
    elif config.measure == "decompose" and config.by == "":
        kl = kl_divergence(work, sums.p, sums.q, batch, tile, config)
        parts = (_cross_entropy(sums, work.settings), entropy_of(sums.p), kl)
        store_values(parts, work.outputs, batch, tile)
    if config.by == "q":
        _write_by_q(work, sums, batch, tile, config)
    elif config.by == "p":
        _write_by_p(work, sums, batch, tile, config)


@jit
def _sums(work: Work, batch: Batch, tile: Tile, config: constexpr) -> Sums:
    """Each row's sums: from a sweep, or for the gradient by q, as the values' pass saved them."""
    if work.outputs.row_totals is not None and config.by == "q":
        rest, p_top = saved_total(1, work, tile), saved_total(2, work, tile)
        zero = tl.zeros_like(rest)
        p, q = softmax_from(p_top, zero, zero), softmax_from(saved_total(0, work, tile), rest, zero)
        total, share = saved_total(3, work, tile), saved_total(4, work, tile)
        sums = Sums(p, q, total, share, saved_total(5, work, tile), q.is_undefined)
        if any_of(is_nan(rest) & batch.counted):
            sums = sweep_pair(work, batch, tile, config)
    else:
        sums = sweep_pair(work, batch, tile, config)
        if work.outputs.row_totals is not None and config.by == "":
            rest = nan_where(sums.is_undefined, sums.q.rest)
            totals = (sums.q.top, rest, sums.p.top, sums.total, sums.share, sums.half_cross)
            save_totals(totals, work, tile)
    return sums


@jit
def _cross_entropy(sums: Sums, settings: Settings) -> Tensor:
    loss = sums.share * sums.q.top_surprisal - 2 * sums.half_cross
    if settings.z_loss is not None:
        logsumexp = sums.q.top + sums.q.top_surprisal
        loss += settings.z_loss * logsumexp * logsumexp
    return loss


@jit
def _write_by_q(work: Work, sums: Sums, batch: Batch, tile: Tile, config: constexpr) -> None:
    """Write the gradient by q, share · q - class_weight · p. Equal rows give exactly 0."""
    scale, share = scale_of(0, work.counting, batch, tile), sums.share
    if config.measure == "decompose":
        scale += scale_of(2, work.counting, batch, tile)
    if work.settings.z_loss is not None:
        share += 2 * work.settings.z_loss * (sums.q.top + sums.q.top_surprisal)
    push, pull = share * scale / sums.q.total, scale / sums.total
    tl.debug_barrier()  # the gradient may overwrite logits, which other threads must have read
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        logits, slope = read_logits(work.q, part, batch.counted)
        scores, _p_slope = read_truth(work, batch, part, config)
        targets = by_class(masses_of(scores, sums.p.top, config).value, work.counting, part)
        root = exp(half_log(logits, sums.q.top))
        gradient = root * root * push - targets * pull
        if config.truth == "values":
            # As exact for a one-hot row as for its label: the top's share is 1 less the rest's.
            confident = (share - targets) * scale - push * sums.q.rest
            gradient = tl.where((logits == sums.q.top) & (sums.q.rest < 1), confident, gradient)
        write_matrix(work.outputs, part, finished(gradient * slope, batch))


@jit
def _write_by_p(work: Work, sums: Sums, batch: Batch, tile: Tile, config: constexpr) -> None:
    """Write the gradient by p's scores."""
    scale = scale_of(0, work.counting, batch, tile) / sums.total
    kl_scale = scale
    if config.measure == "decompose":
        entropy_scale = scale_of(1, work.counting, batch, tile) / sums.total
        kl_scale = scale_of(2, work.counting, batch, tile) / sums.total
    if config.measure != "cross_entropy":
        centre = first_centre(sums.p, sums.q)
        mean_ratio = mean_half_log_ratio(work, sums.p, sums.q, batch, tile, config)
    tl.debug_barrier()  # the gradient may overwrite scores, which other threads must have read
    for first in range(0, sweep_end(work.extent, config), config.columns):
        part = columns_from(tile, first, work.extent, config)
        logits, _q_slope = read_logits(work.q, part, batch.counted)
        scores, slope = read_truth(work, batch, part, config)
        masses = masses_of(scores, sums.p.top, config)
        gradient = tl.zeros((config.rows, config.columns), tl.float32)
        # An output that was not used must not bring its infinities.
        if config.measure != "kl_divergence":
            half = _half_cross_slope(work, masses, logits, sums, part, config)
            gradient += weighted(half, 2 * scale)
        if config.measure != "cross_entropy":
            ratio = half_log_ratio(scores, sums.p.top, logits, sums.q.top, centre)
            half = times(masses, mean_ratio, config) - times(masses, ratio, config)
            gradient += weighted(half, 2 * kl_scale)
        if config.measure == "decompose":
            own_slope = entropy_slope(sums.p, half_log(scores, sums.p.top))
            gradient += masses.value * own_slope * entropy_scale
        write_matrix(work.outputs, part, finished(gradient * slope, batch))


@jit
def _half_cross_slope(
    work: Work, masses: Masses, logits: Tensor, sums: Sums, part: Tile, config: constexpr
) -> Tensor:
    """Half of the cross-entropy's derivative by p's scores, times p's total."""
    lift = sums.q.top_surprisal * 0.5
    if work.settings.baseline is not None:
        lift -= tl.load(work.settings.baseline).to(tl.float32) * 0.5
    surprisal, mean = lift - half_log(logits, sums.q.top), lift * sums.share - sums.half_cross
    if config.truth == "logits":
        # The mass comes first, as a weight could take the logarithm of a finite mask out of range.
        slope = by_class(times(masses, surprisal, config), work.counting, part)
        slope -= times(masses, mean, config)
    else:
        slope = by_class(surprisal, work.counting, part)
        if config.truth == "probs":
            slope -= mean
        if work.settings.kept is not None:
            slope *= work.settings.kept
        slope = tl.where(masses.possible | is_finite(slope), slope, 0.0)
    return slope
