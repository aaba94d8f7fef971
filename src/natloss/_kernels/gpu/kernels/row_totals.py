"""Saves each row's totals in the pass for the values, so that its gradient needs one sweep.

A row whose `rest` is NaN was not saved, or is undefined. The gradient's kernel then sums it again.
"""

from __future__ import annotations

from natloss._kernels import protocol
from natloss._kernels.gpu.arguments import Work
from natloss._kernels.gpu.kernels.language import Tensor, constexpr, jit, tl
from natloss._kernels.gpu.kernels.tiles import Tile

_ROW_TOTALS = tl.constexpr(protocol.ROW_TOTALS)


@jit
def save_totals(values: Tensor, work: Work, tile: Tile) -> None:
    """Store a tuple of numbers for each row."""
    for place in tl.static_range(len(values)):
        tl.store(_address(work, tile) + place, values[place], tile.present)


@jit
def saved_total(place: constexpr, work: Work, tile: Tile) -> Tensor:
    """One number of the tuple that `save_totals` stored for each row."""
    return tl.load(_address(work, tile) + place, tile.present, 0.0)


@jit
def _address(work: Work, tile: Tile) -> Tensor:
    return work.outputs.row_totals + (tile.outer * work.extent.inner + tile.inner) * _ROW_TOTALS
