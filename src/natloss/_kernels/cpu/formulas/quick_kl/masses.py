"""The quick KL's means where a side holds masses, from p, q and their exact difference.

Logits beside them become masses in float64, as the job's arithmetic is then. All that follows the
difference needs only the type of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.exponentials import exp, quick_exp
from natloss._kernels.cpu.formulas.ratios import kl_term
from natloss._kernels.cpu.simd.value import (
    F32,
    F64,
    Type,
    Value,
    at_least,
    at_most,
    constant,
    fused_multiply_add,
    is_finite,
    where,
)
from natloss._kernels.cpu.tiles.base import Cursor, Formula, Tile

# A sum of probabilities nearer than this to its limit is left for the general formula to judge.
_MARGIN = 1e-4
# Counts that total less would bring their smallest too near to the floor.
_LEAST_TOTAL = 2.0**-10


class _Terms(NamedTuple):
    mass: Value
    difference: Value
    excess: Value
    #: Negative where a mass is, or where q is lost below the floor and p is not 0.
    trouble: Value


class _Side(NamedTuple):
    source: Any
    is_logits: bool
    #: Times `unit`, the masses sum to about 1, unless they are counts.
    mass: Formula
    unit: Value
    tolerance: Value

    def is_allowed(self, total: Value) -> Value:
        return (total > _LEAST_TOTAL) & (abs(total - 1) < self.tolerance - _MARGIN)


def prepare(batch: Batch, tile: Tile) -> Callable[[Value], tuple[Value, Value, Value]]:
    """From a centre to the means of e^d - 1 and e^d - 1 - d, and whether they can be trusted."""
    narrow = F32 if batch.variant.result_type == "float32" else F64
    info = constant(0, narrow).finfo
    # Lifted, the least subnormal mass is far above the floor, and that is far above subnormals.
    octaves, floor = info.nmant + 45, 2.0 ** (info.minexp + 26)
    p, q = (_side(batch, tile, side, narrow, octaves) for side in "pq")

    def means_about(centre: Value) -> tuple[Value, Value, Value]:
        factor = exp(-centre).value
        q_unit = q.unit * factor

        def terms(at: Cursor) -> _Terms:
            p_mass, q_given = p.mass(at) * at.row(p.unit), q.mass(at)
            q_mass = q_given * at.row(q_unit)
            p_floored, q_floored = at_least(p_mass, floor), at_least(q_mass, floor)
            if p.is_logits or q.is_logits:
                difference = q_floored - p_floored
            else:
                difference = fused_multiply_add(q_given, at.row(q_unit), -p_mass)
            excess = kl_term(*(value.to(narrow) for value in (p_floored, q_floored, difference)))
            is_possible = at.read(p.source) > (-math.inf if p.is_logits else 0)
            scores = [at.read(side.source) for side in (p, q) if not side.is_logits]
            lowest = at_most(scores[0], scores[-1])
            trouble = where((q_mass <= floor) & is_possible, -1, at_most(lowest, 0))
            return _Terms(p_mass, difference, excess.to(tile.element), trouble)

        total = _Terms(*tile.sums(terms, len(_Terms._fields)))
        is_resolved = (
            (total.trouble == 0)
            & is_finite(total.difference)
            & p.is_allowed(total.mass * 2.0**-octaves)
            & q.is_allowed((total.mass + total.difference) * 2.0**-octaves / factor)
        )
        return total.difference / total.mass, total.excess / total.mass, is_resolved

    return means_about


def _side(batch: Batch, tile: Tile, side: str, narrow: Type, octaves: int) -> _Side:
    source, lift = tile.source(getattr(batch, side)), tile.rows.constant(2.0**octaves)
    tolerance = batch.option(getattr(batch.arguments, f"{side}_tolerance"))
    if getattr(batch.variant, side) == "masses":
        return _Side(source, False, lambda at: at.read(source), lift, tolerance)

    def log(at: Cursor) -> Value:
        return at.read(source) - at.row(top.value)

    top = tile.max(lambda at: at.read(source))
    total = tile.sum(lambda at: quick_exp(log(at).to(narrow), 0).to(tile.element))
    with tile.light_work():
        tile.sweep()
    return _Side(source, True, lambda at: quick_exp(log(at), octaves), 1 / total.value, tolerance)
