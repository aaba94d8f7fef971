"""Labels and weights: which rows count, for how much, and how their results are stored."""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Counting, Outputs, Settings, Work
from natloss._kernels.gpu.kernels.elementary import is_nan, nan_where
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.tiles import Tile, open_elements, read, write


class Batch(NamedTuple):
    """The rows of one program: which of them count, for how much, and their labels."""

    counted: Tensor
    #: Rows that break a rule or have no value. If they are counted, they give NaN.
    spoilt: Tensor
    weight: Tensor
    #: A bad or ignored label reads as class 0.
    label: Tensor
    #: What class weights make of the row's share in a mean.
    share: Tensor


@jit
def count(counting: Counting, tile: Tile, config: constexpr) -> Batch:
    """Read the labels and weights of a tile's rows, and find which of the rows count."""
    shape: constexpr = tile.present.shape
    counted, spoilt = tile.present, tl.zeros(shape, tl.int1)
    weight, label = tl.full(shape, 1, tl.float64), tl.zeros(shape, tl.int64)
    if counting.sample_weight is not None:
        weight = _read_wide(counting.sample_weight, tile)
        counted &= weight != 0
        if config.is_mean:
            spoilt = weight < 0
    if counting.upstream is not None:
        is_used = tl.zeros(shape, tl.int1)
        for output in tl.static_range(len(counting.upstream)):
            is_used |= _read_wide(counting.upstream[output], tile) != 0
        counted &= is_used
    if counting.labels is not None:
        given, is_ignored = _read_labels(counting, tile)
        is_class = (given >= 0) & (given < counting.classes)
        counted, spoilt = counted & ~is_ignored, spoilt | ~is_class
        label = tl.where(is_class, given, 0)
    return Batch(counted, spoilt, weight, label, tl.full(shape, 1, tl.float32))


@jit
def count_hard_labels(
    counting: Counting, settings: Settings, tile: Tile, config: constexpr
) -> Batch:
    """`count`, with each label's class weight. A weight of 0 drops a row that has no z-loss."""
    batch = count(counting, tile, config)
    counted, share = batch.counted, batch.share
    if counting.class_weight is not None:
        share = tl.load(counting.class_weight + batch.label)
        if settings.z_loss is None:
            counted &= (share != 0) | batch.spoilt
    return Batch(counted, batch.spoilt | is_nan(share), batch.weight, batch.label, share)


@jit
def spoil(batch: Batch, spoilt: Tensor) -> Batch:
    """The batch with these further rows marked to give NaN."""
    return Batch(batch.counted, batch.spoilt | spoilt, batch.weight, batch.label, batch.share)


@jit
def scale_of(output: constexpr, counting: Counting, batch: Batch, tile: Tile) -> Tensor:
    """The factor on each row's gradient of one of the measure's outputs."""
    scale = batch.weight * counting.host_scale
    if counting.device_scale is not None:
        scale *= tl.load(counting.device_scale).to(tl.float64)
    if counting.upstream is not None:
        scale *= _read_wide(counting.upstream[output], tile)
    return scale.to(tl.float32)


@jit
def finished(values: Tensor, batch: Batch) -> Tensor:
    """The values, with zeros in uncounted rows and NaN in spoilt ones."""
    return tl.where(batch.counted & ~batch.spoilt, values, nan_where(batch.counted, 0.0))


@jit
def store_values(values: Tensor, outputs: Outputs, batch: Batch, tile: Tile) -> None:
    """Weigh each of a tuple of outputs, and store it by row or add it up."""
    weight = tl.where(batch.counted, batch.weight, 0.0)
    for output in tl.static_range(len(values)):
        value = finished(values[output], batch).to(tl.float64) * weight * outputs.per_unit + 0.0
        if outputs.rows is not None:
            write(outputs.rows[output], tile, value)
        else:
            _store_sum(value, output, outputs)
    if outputs.rows is None:
        store_denominator(len(values), outputs, batch)


@jit
def store_denominator(place: constexpr, outputs: Outputs, batch: Batch) -> None:
    """Store this program's part of a mean's denominator."""
    # A NaN row makes the mean NaN, but must not reach the other rows' gradients through this.
    share = batch.weight * batch.share.to(tl.float64)
    _store_sum(tl.where(batch.counted & ~is_nan(share), share, 0.0), place, outputs)


@jit
def counting_kernel(work: Work, config: constexpr) -> None:
    """The kernel that reads no scores: for a mean's denominator, or each counted row's weight."""
    tile = open_elements(work, config)
    batch = count_hard_labels(work.counting, work.settings, tile, config)
    if config.measure == "counted":
        store_values((tl.full((1, 1), 1, tl.float32),), work.outputs, batch, tile)
    else:
        store_denominator(0, work.outputs, batch)


@jit
def _read_labels(counting: Counting, tile: Tile) -> tuple[Tensor, Tensor]:
    """The labels as integers, with -1 for a fractional one, and a mask of the ignored ones."""
    given = read(counting.labels, tile, tile.present)
    is_ignored = tl.zeros(given.shape, tl.int1)
    if given.dtype.is_floating():
        given = given.to(tl.float32)
        if counting.ignore is not None:
            ignore = tl.zeros_like(given) + counting.ignore
            is_ignored = (given == ignore) | (is_nan(given) & is_nan(ignore))
        given = tl.where((given == tl.floor(given)) & (tl.abs(given) < 2.0**62), given, -1.0)
    elif counting.ignore is not None:
        is_ignored = given.to(tl.int64) == counting.ignore
    return given.to(tl.int64), is_ignored


@jit
def _read_wide(array: Tensor, tile: Tile) -> Tensor:
    return read(array, tile, tile.present).to(tl.float64)


@jit
def _store_sum(terms: Tensor, place: constexpr, outputs: Outputs) -> None:
    """Store a sum in this program's own slot. Atomic additions would not repeat their bits."""
    slot = tl.num_programs(0).to(tl.int64) * place + tl.program_id(0)
    tl.store(outputs.sums + slot, tl.sum(tl.sum(terms, 1), 0))
