"""One class of a row, in each form."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from natloss._kernels.cpu.formulas.exponentials import decay, exp_floor, quick_exp
from natloss._kernels.cpu.formulas.floats import Mass, frexp, ldexp
from natloss._kernels.cpu.formulas.logarithms import log, log_mass_ratio, log_ratio
from natloss._kernels.cpu.formulas.rows import LIFT, Entry
from natloss._kernels.cpu.simd.value import Value, at_least, multiply_add, where


@dataclass
class ScoredEntry(Entry):
    score: Value
    top: Value


class LogitEntry(ScoredEntry):
    @cached_property
    def mass(self) -> Mass:
        return replace(decay(self.log), possible=self.score > -math.inf)

    @property
    def is_top(self) -> Value:
        return self.log == 0

    @cached_property
    def log(self) -> Value:
        return self.score - self.top

    @property
    def half_log(self) -> Value:
        return multiply_add(self.score, 0.5, self.top * -0.5)

    @property
    def finite_log(self) -> Value:
        return at_least(self.log, exp_floor(self.log, LIFT))

    @cached_property
    def lifted(self) -> Value:
        return quick_exp(self.log, LIFT)


class WeighingLogitEntry(LogitEntry):
    """For a sweep that needs the whole mass anyway, and so can spare a second exponential."""

    @cached_property
    def lifted(self) -> Value:
        assert self.mass.exponent is not None
        return replace(self.mass, exponent=self.mass.exponent + LIFT).value


class MassEntry(ScoredEntry):
    """Scaled by a power of two, so that no sum can overflow."""

    @cached_property
    def mass(self) -> Mass:
        assert self._parts.exponent is not None
        exponent, whole = self._parts.exponent + self._octaves, ldexp(self.score, self._octaves)
        return replace(self._parts, exponent=exponent, whole=whole)

    @property
    def is_top(self) -> Value:
        return self.score == self.top

    @cached_property
    def log(self) -> Value:
        return log_mass_ratio(self._parts, self._top_parts)

    @property
    def finite_log(self) -> Value:
        normal = at_least(self.lifted, float(self.score.finfo.smallest_normal))
        top = at_least(self._top_parts.mantissa, 0.5)  # a long row's segment may be all zeros
        return log_ratio(normal, top * 2.0**LIFT)

    @cached_property
    def lifted(self) -> Value:
        return ldexp(self.score, self._octaves + LIFT)

    @cached_property
    def _parts(self) -> Mass:
        return frexp(self.score)

    @cached_property
    def _top_parts(self) -> Mass:
        return frexp(self.top)

    @property
    def _octaves(self) -> Value:
        assert self._top_parts.exponent is not None
        return -self._top_parts.exponent


@dataclass
class PlainEntry(Entry):
    """Of a row whose top mass counts as 1."""

    value: Value
    possible: Value
    #: Its logarithm, where there is a shorter way to that.
    known_log: Value | None = None

    @property
    def mass(self) -> Mass:
        return Mass(self.value, None, self.possible)

    @property
    def is_top(self) -> Value:
        return self.value == 1

    @cached_property
    def log(self) -> Value:
        return log(self.value) if self.known_log is None else self.known_log

    @property
    def finite_log(self) -> Value:
        return where(self.value > 0, self.log, 0)

    @property
    def lifted(self) -> Value:
        return self.value * 2.0**LIFT
