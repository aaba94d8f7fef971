"""Every way to write a distribution, brought to one form: masses measured against the largest.

With s the mass of the other classes over the top one's, log q = log(mass / top) - log1p(s). Both
parts are at most 0, so nothing cancels, and leaving the top class out of s keeps a tiny loss from
rounding to 0.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.floats import Mass
from natloss._kernels.cpu.formulas.logarithms import log1p
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.value import Value, where
from natloss._kernels.cpu.tiles.base import Cursor, Formula

#: Masses are summed 2^LIFT times too large, so that those which can count are not subnormal.
LIFT = 32


class Entry(ABC):
    """One class of a row. Each part is emitted where a formula first asks for it."""

    @property
    @abstractmethod
    def mass(self) -> Mass: ...

    @property
    @abstractmethod
    def is_top(self) -> Value: ...

    @property
    @abstractmethod
    def log(self) -> Value:
        """log(mass / top mass)"""

    @property
    def half_log(self) -> Value:
        """Half of that, which stays finite for any two finite logits."""
        return self.log * 0.5

    @property
    @abstractmethod
    def finite_log(self) -> Value:
        """`log` wherever `lifted` is not 0, and finite elsewhere."""

    @property
    @abstractmethod
    def lifted(self) -> Value:
        """The mass times 2^LIFT, by a shorter way. It may be 0 where the mass is below 2^-149."""

    @property
    def lifted_below(self) -> Value:
        """The same, but 0 at a top class."""
        return where(self.is_top, nothing(), self.lifted)


class Rows(ABC):
    """A tile's rows of one distribution. The properties hold once the tile has been swept."""

    def at(self, cursor: Cursor) -> Entry:
        return cursor.once(self._entry_at)

    @abstractmethod
    def _entry_at(self, cursor: Cursor) -> Entry: ...

    @property
    @abstractmethod
    def top_mass(self) -> Value: ...

    @property
    @abstractmethod
    def rest_mass(self) -> Value:
        """The mass of all classes but one top class."""

    @abstractmethod
    def check(self, batch: Batch) -> None:
        """Flag the rows that are undefined or bad."""

    @property
    def total_mass(self) -> Value:
        return self.top_mass + self.rest_mass

    @property
    def rest_odds(self) -> Value:
        return self.rest_mass / self.top_mass

    @property
    def top_surprisal(self) -> Value:
        return log1p(self.rest_odds)

    def probabilities(self, scale: Value) -> Formula:
        """Each class's, times a scale."""
        factor = scale / self.total_mass
        return lambda at: self.at(at).mass.value * at.row(factor)


def nothing() -> float:
    """Adding -0 changes nothing, so AVX-512 can mask the addition. Elsewhere 0 is the cheaper."""
    return -0.0 if target.has("avx512f") else 0.0


def unlifted(lifted: Value) -> Value:
    return lifted * 2.0**-LIFT
