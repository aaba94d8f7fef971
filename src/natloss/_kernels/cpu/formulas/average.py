"""A mean under a distribution that does not overflow on the way."""

from __future__ import annotations

from collections.abc import Callable

from natloss._kernels.cpu.simd.value import Value, is_finite, where
from natloss._kernels.cpu.tiles.base import Cursor, Tile


class Average:
    """A sum of terms that may each be near the largest float, to be divided by a total mass.

    A shrunken copy of the sum stands in where the plain one overflows.
    """

    _SHRINK = 2.0**-48

    def __init__(
        self,
        tile: Tile,
        term: Callable[[Cursor], Value],
        weight: Callable[[Cursor], Value] | None = None,
    ) -> None:
        def weighted(at: Cursor, factor: float) -> Value:
            value = at.once(term) * factor
            return value if weight is None else where(weight(at) == 0, 0, value * weight(at))

        self._plain = tile.sum(lambda at: weighted(at, 1))
        self._shrunken = tile.sum(lambda at: weighted(at, self._SHRINK))

    def over(self, mass: Value) -> Value:
        plain, shrunken = self._plain.value, self._shrunken.value
        return where(is_finite(plain), plain / mass, shrunken / mass * (1 / self._SHRINK))
