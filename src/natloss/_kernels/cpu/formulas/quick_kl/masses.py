"""The quick KL's means where a side holds masses, from p, q and their difference.

Logits beside them become masses. That rounds them, so rows that nearly agree need float64, which
the tile then has. All that follows the difference needs only the type of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.attempts import Exponentials, result_type
from natloss._kernels.cpu.formulas.exponentials import exp
from natloss._kernels.cpu.formulas.quick_kl.logits import Means
from natloss._kernels.cpu.formulas.ratios import kl_term
from natloss._kernels.cpu.simd.value import (
    F32,
    Type,
    Value,
    at_least,
    constant,
    fused_multiply_add,
    is_finite,
    where,
)
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# A sum of probabilities nearer than this to its limit is left for the general formula to judge.
_MARGIN = 1e-4
# Counts that total less would bring their smallest too near to the floor.
_LEAST_TOTAL = 2.0**-10
# How far float32 may move a mass that is made from a logit, and how much of the bound that may use.
_MASS_ERROR, _ALLOWED_ERROR = 4e-7, 5e-6


class _Terms(NamedTuple):
    mass: Value
    difference: Value
    excess: Value
    #: Negative where a mass is, or where q is lost below the floor and p is not 0.
    trouble: Value
    #: The size of the difference, by which an error in a mass moves the excess.
    movement: Value


class _Side(NamedTuple):
    source: Any
    is_logits: bool
    #: In a given type. Times `unit`, the masses sum to about 1, unless they are counts.
    mass: Callable[[Cursor, Type], Value]
    unit: Value
    tolerance: Value

    def is_allowed(self, total: Value) -> Value:
        return (total > _LEAST_TOTAL) & (abs(total - 1) < self.tolerance - _MARGIN)


def prepare(batch: Batch, tile: Tile) -> list[Means]:
    """The ways to the means: for unlike kinds in float32, first one that stays in that type."""
    narrow = result_type(batch)
    info = constant(0, narrow).finfo
    # Lifted, the least subnormal mass is far above the floor, and that is far above subnormals.
    octaves, floor = info.nmant + 45, 2.0 ** (info.minexp + 26)
    p, q = (_side(batch, tile, side, octaves) for side in "pq")
    has_logits = p.is_logits or q.is_logits

    def means_about(element: Type, centre: Value) -> tuple[Value, Value, Value]:
        factor, is_rough = exp(-centre).value, element != tile.element
        p_unit, q_unit = p.unit.to(element), (q.unit * factor).to(element)

        def terms(at: Cursor) -> _Terms:
            p_mass, q_given = p.mass(at, element) * at.row(p_unit), q.mass(at, element)
            q_mass = q_given * at.row(q_unit)
            p_floored, q_floored = at_least(p_mass, floor), at_least(q_mass, floor)
            if has_logits:
                difference = q_floored - p_floored
            else:
                difference = fused_multiply_add(q_given, at.row(q_unit), -p_mass)
            excess = kl_term(*(value.to(narrow) for value in (p_floored, q_floored, difference)))
            is_possible = at.read(p.source) > (-math.inf if p.is_logits else 0)
            trouble = where((q_mass <= floor) & is_possible, q_mass.like(-1), 0)
            for side in (p, q):
                if not side.is_logits:
                    trouble = where(at.read(side.source) < 0, -1, trouble)
            return _Terms(p_mass, difference, excess.to(element), trouble, abs(difference))

        total = _Terms(*tile.sums(terms, len(_Terms._fields), element))
        growth, spread = total.difference / total.mass, total.excess / total.mass
        is_resolved = (
            (total.trouble == 0)
            & is_finite(total.difference)
            & p.is_allowed(total.mass * 2.0**-octaves)
            & q.is_allowed((total.mass + total.difference) * 2.0**-octaves / factor)
        )
        if is_rough:
            doubt = _MASS_ERROR * (total.movement / total.mass + _MASS_ERROR)
            is_resolved = is_resolved & (doubt <= _ALLOWED_ERROR * (spread - growth * growth))
        return growth, spread, is_resolved

    types = [F32, tile.element] if has_logits and narrow == F32 else [tile.element]
    return [partial(means_about, element) for element in types]


def _side(batch: Batch, tile: Tile, side: str, octaves: int) -> _Side:
    source, lift = tile.source(getattr(batch, side)), tile.rows.constant(2.0**octaves)
    tolerance = batch.option(getattr(batch.arguments, f"{side}_tolerance"))
    if getattr(batch.variant, side) == "masses":
        return _Side(source, False, lambda at, wanted: at.read(source).to(wanted), lift, tolerance)
    narrow = result_type(batch)
    masses = Exponentials(tile, source, narrow)
    total = tile.sum(lambda at: masses.at(at, narrow, 0), element=narrow)
    with tile.light_work():
        tile.sweep()
    unit = where(masses.is_in_range, 1 / total.value, math.nan)
    return _Side(source, True, partial(masses.at, lift=octaves), unit, tolerance)
