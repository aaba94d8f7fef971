"""Brings a block of any type and strides to contiguous rows of the working type, and back.

The scratch space belongs to the thread and is reused: fresh pages would cost more than the copy.
"""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from natloss._kernels.cpu.copies import converter, transposer
from natloss._kernels.cpu.scores import as_stored, type_name
from natloss._kernels.cpu.simd.memory import CACHE_LINE
from natloss._kernels.measures import Side
from natloss._kernels.protocol import Array, Options, Shape

_local = threading.local()


def scratch(slot: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An array that stays valid until this thread asks for the same slot again."""
    size = math.prod(shape) * dtype.itemsize
    space: Array | None = getattr(_local, slot, None)
    if space is None or space.size < size:
        padded = np.empty(size + CACHE_LINE, np.uint8)
        space = padded[-padded.ctypes.data % CACHE_LINE :]
        setattr(_local, slot, space)
    return space[:size].view(dtype).reshape(shape)


def has_adjacent_columns(array: Array) -> bool:
    return array.strides[-1] == array.itemsize or array.shape[-1] <= 1


def is_ready(array: Array, dtype: np.dtype[Any]) -> bool:
    return array.dtype == dtype and has_adjacent_columns(array)


def load(
    block: Array, side: Side, options: Options, dtype: np.dtype[Any], slopes: Array | None = None
) -> Array:
    """A side's block, after its cap and temperature, in a form that a kernel can read.

    It is copied only if it must be. `slopes` receives the cap's derivative.
    """
    if is_ready(block, dtype) and not options.transforms(side):
        return block
    if block.strides[0] == 0 and len(block) > 1 and slopes is None:
        return np.broadcast_to(load(block[:1], side, options, dtype), block.shape)
    rows = scratch(side, block.shape, dtype)
    if block.size == 0:
        return rows
    if not (type_name(block.dtype) and has_adjacent_columns(block)):
        _copy(block, rows)
        if not options.transforms(side):
            return rows
        block = rows
    _convert(block, rows, options.temperature(side), options.softcap(side), slopes)
    return rows


def widened(block: Array, dtype: np.dtype[Any]) -> Array:
    """A copy of a matrix in a wider type."""
    rows = np.empty(block.shape, dtype)
    if block.size:
        (_convert if has_adjacent_columns(block) else _copy)(block, rows)
    return rows


def store(rows: Array, block: Array) -> None:
    """Write contiguous rows to a block of any type and strides."""
    if type_name(block.dtype) and has_adjacent_columns(block):
        _convert(rows, block)
    elif is_transposed(block) and block.dtype == rows.dtype:
        transposer(type_name(rows.dtype))((rows, block.T))
    elif is_transposed(block):
        turned = scratch("turned", block.T.shape, rows.dtype)
        transposer(type_name(rows.dtype))((rows, turned))
        _convert(turned, block.T)
    else:
        with np.errstate(all="ignore"):
            block[...] = rows


def _copy(block: Array, rows: Array) -> None:
    if not is_transposed(block):
        with np.errstate(all="ignore"):
            rows[...] = block
        return
    turned = block.T
    if block.dtype != rows.dtype:
        turned = scratch("turned", turned.shape, rows.dtype)
        _convert(block.T, turned)
    transposer(type_name(rows.dtype))((turned, rows))


def is_transposed(block: Array) -> bool:
    """Whether rows are adjacent, rather than columns, in a type that a kernel can turn."""
    has_adjacent_rows = (
        block.ndim > 1 and block.shape[-2] > 1 and block.strides[-2] == block.itemsize
    )
    return has_adjacent_rows and bool(type_name(block.dtype))


def _convert(
    source: Array,
    destination: Array,
    temperature: float = 1.0,
    softcap: float | None = None,
    slopes: Array | None = None,
) -> None:
    kernel = converter(
        type_name(source.dtype),
        type_name(destination.dtype),
        scaled=temperature != 1,
        capped=softcap is not None,
    )
    arrays = [source, destination, destination[:0] if slopes is None else slopes]
    if all(array.flags.c_contiguous for array in arrays):  # one long row has no partial vectors
        arrays = [array.reshape(1, -1) if array.size else array for array in arrays]
    kernel((*map(as_stored, arrays), temperature, softcap or 1.0))
