"""Where a program's tile lies, and how scores are read from it and gradients written to it."""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu.arguments import Extent, Number, Scores, Strided
from natloss._kernels.gpu.kernels.elementary import INF, LOWEST, is_finite
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl


class Tile(NamedTuple):
    """Positions are 64-bit. They are of whole rows, or for element-wise work, of elements."""

    outer: Tensor
    inner: Tensor
    column: Tensor
    present: Tensor


@jit
def open_rows(extent: Extent, plan: constexpr) -> Tile:
    program = tl.program_id(0) // extent.column_programs
    first = (program % extent.inner_programs).to(tl.int64) * plan.rows
    inner = first + tl.arange(0, plan.rows)[:, None]
    outer = (program // extent.inner_programs).to(tl.int64)
    return Tile(outer, inner, tl.full((1, 1), 0, tl.int64), inner < extent.inner)


@jit
def open_elements(extent: Extent, plan: constexpr) -> Tile:
    first = (tl.program_id(0) % extent.column_programs).to(tl.int64) * plan.columns
    return columns_from(open_rows(extent, plan), first, extent, plan)


@jit
def columns_from(tile: Tile, first: Tensor, extent: Extent, plan: constexpr) -> Tile:
    column = first + tl.arange(0, plan.columns)[None, :]
    return Tile(tile.outer, tile.inner, column, tile.present & (column < extent.columns))


@jit
def sweep_end(extent: Extent, plan: constexpr) -> Tensor:
    """A constant where one tile holds the row, so that the compiler drops the loop."""
    return extent.columns if plan.loops else plan.columns


@jit
def address(array: Strided, tile: Tile) -> Tensor:
    row = array.data + tile.outer * array.outer + tile.inner * array.inner
    return row + tile.column.to(tl.int64) * array.column


@jit
def read(array: Strided, tile: Tile, wanted: Tensor) -> Tensor:
    return tl.load(address(array, tile), tile.present & wanted, 0)


@jit
def write(array: Strided, tile: Tile, values: Tensor) -> None:
    tl.store(address(array, tile), values.to(array.data.dtype.element_ty), tile.present)


@jit
def read_logits(scores: Scores, tile: Tile, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """After cap and temperature, which round once, and the cap's slope. Padding is masked."""
    given = tl.load(address(scores.array, tile), tile.present & wanted, -INF).to(tl.float32)
    logits, slope = given, tl.full((1, 1), 1, tl.float32)
    if scores.sharpness is not None:
        capped, slope = _tanh(given.to(tl.float64) * _widened(scores.sharpness))
        logits = (capped * _widened(scores.gain)).to(tl.float32)
    elif scores.gain is not None:
        logits = tl.fma(given, scores.gain.high, given * scores.gain.low)
    if scores.gain is not None:
        # A finite mask, such as the lowest float, must not overflow into an impossible class.
        logits = tl.where(is_finite(given), tl.maximum(logits, LOWEST), given)
    return logits, slope


@jit
def _widened(number: Number) -> Tensor:
    return tl.cast(number.high, tl.float64) + tl.cast(number.low, tl.float64)


@jit
def _tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of a float64, and its derivative in float32. 1 - tanh² would round that to 0 far out."""
    decay = tl.exp(-2 * tl.abs(x))
    inverse = 1 / (1 + decay)
    size = (1 - decay) * inverse
    tanh = tl.where(tl.abs(x) < 2.0**-10, x - x * x * x * (1 / 3), tl.where(x < 0, -size, size))
    return tanh, (4 * decay * inverse * inverse).to(tl.float32)
