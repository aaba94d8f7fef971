"""Where a program's tile lies, and how scores are read from it and gradients written to it."""

from __future__ import annotations

from typing import NamedTuple

from natloss._kernels.gpu import arguments
from natloss._kernels.gpu.arguments import Extent, Number, Outputs, ScoreArray, Strided, Work
from natloss._kernels.gpu.kernels.elementary import INF, LOWEST, is_finite
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl

_VECTOR = tl.constexpr(arguments.VECTOR)


class Tile(NamedTuple):
    """The positions of a program's whole rows, or of some columns in them. Rows use 64 bits."""

    outer: Tensor
    inner: Tensor
    column: Tensor
    present: Tensor
    #: Where the config aligns tiles: how many elements the row starts past an aligned address, how
    #: far this tile starts from that address, and the number of columns in the row.
    lead: Tensor
    start: Tensor
    length: Tensor


@jit
def open_rows(work: Work, config: constexpr) -> Tile:
    """The tile of this program's whole rows."""
    extent = work.extent
    program = tl.program_id(0) // extent.column_programs
    first = (program % extent.inner_programs).to(tl.int64) * config.rows
    inner = first + tl.arange(0, config.rows)[:, None]
    outer = (program // extent.inner_programs).to(tl.int64)
    zero = tl.full((), 0, tl.int32)
    lead = zero
    if config.aligns:
        lead = ((outer * work.q.array.outer + first * work.q.array.inner) % _VECTOR).to(tl.int32)
    column = tl.full((1, 1), 0, tl.int64)
    return Tile(outer, inner, column, inner < extent.inner, lead, zero, zero)


@jit
def open_elements(work: Work, config: constexpr) -> Tile:
    """The tile of this program's elements, for element-wise work."""
    first = (tl.program_id(0) % work.extent.column_programs).to(tl.int64) * config.columns
    return columns_from(open_rows(work, config), first, work.extent, config)


@jit
def columns_from(tile: Tile, first: Tensor, extent: Extent, config: constexpr) -> Tile:
    """The part of a tile of rows that starts at column `first`: one step of a sweep."""
    column, present = first + tl.arange(0, config.columns)[None, :], tile.present
    if config.aligns:
        column -= tile.lead
        present &= column >= 0
    present &= column < extent.columns
    return Tile(tile.outer, tile.inner, column, present, tile.lead, first, extent.columns)


@jit
def sweep_end(extent: Extent, config: constexpr) -> Tensor:
    """Where a sweep stops: a constant if one tile holds the row, so that there is no loop."""
    return (
        extent.columns + (_VECTOR - 1 if config.aligns else 0) if config.loops else config.columns
    )


@jit
def read(array: Strided, tile: Tile, wanted: Tensor) -> Tensor:
    """Load a tile of an array, with 0 where it is absent or not `wanted`."""
    return tl.load(_address(array, tile, tile.column), tile.present & wanted, 0)


@jit
def write(array: Strided, tile: Tile, values: Tensor) -> None:
    """Store a tile in an array, in that array's type."""
    tl.store(
        _address(array, tile, tile.column), values.to(array.data.dtype.element_ty), tile.present
    )


@jit
def read_scores(scores: ScoreArray, tile: Tile, wanted: Tensor, padding: constexpr) -> Tensor:
    """A tile of scores as they are stored, in float32."""
    if scores.is_aligned is None:
        pointers = _address(scores.array, tile, tile.column)
        values = tl.load(pointers, tile.present & wanted, padding)
    else:
        pointers, in_whole_vector, has_ends = _vectors(scores.array, tile)
        values = tl.load(pointers, in_whole_vector & wanted, padding)
        if has_ends:
            values = tl.load(pointers, tile.present & ~in_whole_vector & wanted, values)
    return values.to(tl.float32)


@jit
def write_matrix(outputs: Outputs, tile: Tile, values: Tensor) -> None:
    """Store a tile of a gradient or a softmax."""
    if outputs.is_matrix_aligned is None:
        write(outputs.matrix, tile, values)
    else:
        values = values.to(outputs.matrix.data.dtype.element_ty)
        pointers, in_whole_vector, has_ends = _vectors(outputs.matrix, tile)
        tl.store(pointers, values, in_whole_vector)
        if has_ends:
            tl.store(pointers, values, tile.present & ~in_whole_vector)


@jit
def read_logits(scores: ScoreArray, tile: Tile, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The tile's logits, and the slope of any cap. Padding is -inf."""
    return _as_logits(read_scores(scores, tile, wanted, -INF), scores)


@jit
def read_logit_at(scores: ScoreArray, tile: Tile, label: Tensor, wanted: Tensor) -> Tensor:
    """The logit of one class in each row."""
    given = tl.load(_address(scores.array, tile, label), tile.present & wanted, -INF)
    return _as_logits(given.to(tl.float32), scores)[0]


@jit
def _address(array: Strided, tile: Tile, column: Tensor) -> Tensor:
    row = array.data + tile.outer * array.outer + tile.inner * array.inner
    return row + column.to(tl.int64) * array.column


@jit
def _vectors(array: Strided, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    """An aligned tile's addresses, a mask of its whole vectors, and whether it has ragged ends.

    Each bound is written as a multiple of the vector, which lets the compiler widen the access.
    """
    width: constexpr = tile.column.shape[1]
    place = tile.start + tl.arange(0, width)[None, :]
    row = (tile.outer * array.outer + tile.inner * array.inner) // _VECTOR * _VECTOR
    low = (tile.lead + _VECTOR - 1) // _VECTOR * _VECTOR
    high = (tile.lead + tile.length) // _VECTOR * _VECTOR
    has_ends = (tile.start < low) | (tile.start + width > high)
    return array.data + row + place, (place >= low) & (place < high), has_ends


@jit
def _as_logits(given: Tensor, scores: ScoreArray) -> tuple[Tensor, Tensor]:
    """Scores after their cap and temperature, rounded once, and the cap's slope."""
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
    """tanh of a float64, and its float32 derivative, which 1 - tanh² would round to 0 far out."""
    decay = tl.exp(-2 * tl.abs(x))
    inverse = 1 / (1 + decay)
    size = (1 - decay) * inverse
    tanh = tl.where(tl.abs(x) < 2.0**-10, x - x * x * x * (1 / 3), tl.where(x < 0, -size, size))
    return tanh, (4 * decay * inverse * inverse).to(tl.float32)
