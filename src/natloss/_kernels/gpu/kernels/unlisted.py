"""Kernels for the logits beside a `TopK`: see `protocol.Unlisted`. A program takes one row.

The loops use `while`, since up to Triton 3.6 the interpreter cannot read the bound of a `range`.
"""

from __future__ import annotations

from natloss._kernels.gpu.kernels.elementary import INF, exp
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl

_TILE, _SLOTS = tl.constexpr(2048), tl.constexpr(128)


@jit
def gather_kernel(
    logits: Tensor,
    stride: Tensor,
    width: Tensor,
    classes: Tensor,
    k: Tensor,
    table: Tensor,
    gain: Tensor,
    rows: Tensor,
    in_float64: constexpr,
) -> None:
    """Fill the marked rows of the table in one sweep. Each row's classes must be rising."""
    row = tl.program_id(0).to(tl.int64)
    logits, classes, table = logits + row * stride, classes + row * k, table + row * (k + 2)
    if tl.load(rows + row):
        wide_gain, start, slot = tl.load(gain), row * 0, row * 0
        top, total = tl.full((), -INF, tl.float32), tl.full((), 0, tl.float64)
        listed = tl.load(classes)
        while start < width:
            column = tl.multiple_of(start, _TILE) + tl.arange(0, _TILE)
            z = tl.load(logits + column, column < width, -INF).to(tl.float32)
            while listed < tl.minimum(start + _TILE, width):
                z, slot = tl.where(column == listed, -INF, z), slot + 1
                listed = tl.load(classes + slot, slot < k, width)
            higher = tl.maximum(top, tl.max(tl.where(z < INF, z, -INF)))
            origin = tl.where(higher == -INF, 0.0, higher)
            if in_float64:
                masses = tl.exp((z.to(tl.float64) - origin.to(tl.float64)) * wide_gain)
            else:
                masses = exp((z - origin) * wide_gain.to(tl.float32))
            total *= tl.exp((top.to(tl.float64) - origin.to(tl.float64)) * wide_gain)
            total += tl.sum(tl.where(z == INF, float("nan"), masses)).to(tl.float64)
            top, start = higher, start + _TILE
        tl.store(table + k, tl.where(top == -INF, 0.0, top).to(tl.float64))
        tl.store(table + k + 1, total)
        first = row * 0
        while first < k:
            slots = first + tl.arange(0, _SLOTS)
            columns = tl.load(classes + slots, slots < k, -1)
            found = tl.load(logits + columns, columns >= 0, -INF).to(tl.float32)
            tl.store(table + slots, found.to(tl.float64), slots < k)
            first += _SLOTS


@jit
def scatter_kernel(
    logits: Tensor,
    stride: Tensor,
    width: Tensor,
    classes: Tensor,
    k: Tensor,
    table: Tensor,
    gain: Tensor,
    out: Tensor,
    out_stride: Tensor,
) -> None:
    """Write each row's gradient, which may take the place of its logits."""
    row = tl.program_id(0).to(tl.int64)
    logits, classes, table = logits + row * stride, classes + row * k, table + row * (k + 2)
    out, start, first = out + row * out_stride, row * 0, row * 0
    top, factor = tl.load(table + k).to(tl.float32), tl.load(table + k + 1).to(tl.float32)
    narrow_gain = tl.load(gain).to(tl.float32)
    read_width = tl.where(factor == 0, 0, width)  # an uncounted row may hold anything
    while start < width:
        column = tl.multiple_of(start, _TILE) + tl.arange(0, _TILE)
        z = tl.load(logits + column, column < read_width, -INF).to(tl.float32)
        gradient = exp(tl.minimum((z - top) * narrow_gain, 0.0)) * factor
        tl.store(out + column, gradient.to(out.dtype.element_ty), column < width)
        start += _TILE
    tl.debug_barrier()  # another thread may have written to a listed class
    while first < k:
        slots = first + tl.arange(0, _SLOTS)
        columns = tl.load(classes + slots, slots < k, -1)
        listed = tl.load(table + slots, slots < k, 0).to(tl.float32)
        tl.store(out + columns, listed.to(out.dtype.element_ty), columns >= 0)
        first += _SLOTS
