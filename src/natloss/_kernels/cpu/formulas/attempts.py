"""What quick formulas share. Each gives a result, and the rows in which that meets the bound."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.exponentials import quick_exp, split_octaves
from natloss._kernels.cpu.simd.control import Variable, when
from natloss._kernels.cpu.simd.value import F32, F64, Type, Value, any_lane, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile

Attempt = Callable[[], tuple[Value, Value]]

# Beyond this, a logit's multiple of ln 2 cannot be taken away exactly.
_FURTHEST_TOP = 2048


def first_sure(
    batch: Batch, tile: Tile, attempts: list[Attempt], general: Callable[[], Value]
) -> Value:
    """Each row's result from the first attempt that is sure of it, or from the general formula.

    Only the general formula flags rows, so no attempt may be sure of a bad or undefined one.
    """
    if not attempts:
        return general()
    quick, is_sure = attempts[0]()
    result, undefined, bad = map(Variable, (quick, batch.undefined, batch.bad))
    with when(any_lane(tile.counted & ~is_sure)), tile.only(~is_sure):
        result.set(where(is_sure, quick, first_sure(batch, tile, attempts[1:], general)))
        undefined.set(batch.undefined & ~is_sure)
        bad.set(batch.bad & ~is_sure)
    batch.undefined, batch.bad = undefined.get(), bad.get()
    return result.get()


def result_type(batch: Batch) -> Type:
    """The working type, which may be narrower than the tile's."""
    return F32 if batch.variant.result_type == "float32" else F64


class Exponentials:
    """The masses of a tile's logits, scaled by a power of two that brings the largest near 1.

    Subtracting the largest logit would round each of the others. This does not.
    """

    def __init__(self, tile: Tile, source: Any, element: Type) -> None:
        """Makes a sweep. `element` must hold the logits exactly."""
        self._source = source
        top = tile.max(lambda at: at.read(source).to(element), element)
        tile.sweep()
        #: The rows whose masses are right.
        self.is_in_range = abs(top.value) < _FURTHEST_TOP
        self._octaves = split_octaves(where(self.is_in_range, top.value, 0))[0]

    def at(self, cursor: Cursor, element: Type, lift: int) -> Value:
        """The masses at one step of a sweep, in that type and times 2^lift."""
        octaves = cursor.row((lift - self._octaves).to(element))
        return quick_exp(cursor.read(self._source).to(element), octaves)
