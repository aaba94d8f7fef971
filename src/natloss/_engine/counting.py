"""What labels and weights alone say of the rows: which of them count, and a mean's denominator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from natloss._engine import rows
from natloss._engine.plans import Plan, algebra_for, plan_for
from natloss._kernels.protocol import CLASS_NUMBERS, AnyArray, Kind, Operands, Scalar, Spec

_AT_ONCE = 2**18


class Counted(NamedTuple):
    """The rows of a head that need a product."""

    positions: AnyArray
    #: Where the device cannot be waited on, the positions are all of them, and this tells which.
    mask: AnyArray | None = None
    bad_row: int | None = None


def weighs_classes(spec: Spec, operands: Operands) -> bool:
    """Whether class weights enter a mean's denominator, as they do if p is a distribution."""
    has_classes = operands.classes is not None and spec.p not in (None, "values")
    return operands.class_weight is not None and has_classes


def denominator(plan: Plan, operands: Operands) -> Scalar:
    """The denominator of a mean, without reading q. A bad row is left for the main pass."""
    spec, kind = plan.spec, plan.spec.p
    class_weight = operands.class_weight
    if class_weight is None or not weighs_classes(spec, operands):
        ignores = kind in CLASS_NUMBERS and operands.options.ignore is not None
        kind, class_weight = "labels" if ignores else None, None
        if not ignores and operands.sample_weight is None:
            return math.prod(operands.batch)
    return plan.denominator[kind](_without_q(operands, kind, class_weight)).denominator


def of_labels(spec: Spec, operands: Operands) -> tuple[Spec, Operands]:
    """Strip a call down to the one that gives each counted row's weight, and 0 for the others."""
    kind: Kind | None = "labels" if spec.p in CLASS_NUMBERS else None
    class_weight = operands.class_weight if operands.classes and spec.p == "labels" else None
    # No weight rounds to 0 in float64.
    counting = spec._replace(measure="counted", p=kind, q=None, in_float64=True, reduction="none")
    return counting, _without_q(operands, kind, class_weight)


def counted_rows(plan: Plan, operands: Operands, upstream: Sequence[AnyArray]) -> Counted:
    """The rows of broadcast operands that count, and whose upstream gradients are not all 0."""
    algebra, like = algebra_for(operands.q), operands.q
    batch, elements = rows.split_batch(operands)
    count, width = math.prod(batch), math.prod(elements)
    positions = algebra.positions(count, like)
    spec, operands = of_labels(plan.spec, operands)
    has_weights = operands.sample_weight is not None or operands.class_weight is not None
    is_counting = has_weights or operands.options.ignore is not None
    if not (is_counting or upstream):
        return Counted(positions)
    weigh = plan_for(spec, plan.backend_name).values
    mask, step = algebra.zeros((count,), np.dtype(bool), like), max(_AT_ONCE // max(width, 1), 1)
    for start in range(0, count, step):
        some = positions[start : start + step]
        index = rows.index_of(operands, some)
        counts: AnyArray = (
            sum(part[None][index] != 0 for part in upstream) != 0 if upstream else True
        )
        if is_counting:
            result = weigh(rows.take(operands, index, len(some)))
            if result.bad_row is not None:
                return Counted(positions, None, rows.in_whole_batch(operands, some, result.bad_row))
            counts = (result.rows[0] != 0) & counts
        mask[start : start + step] = counts.reshape(len(some), width).any(1)
    return of_mask(mask)


def of_mask(mask: AnyArray) -> Counted:
    """The rows at which a flat mask is true."""
    algebra = algebra_for(mask)
    positions = algebra.true_positions(mask)
    if positions is None:
        return Counted(algebra.positions(len(mask), mask), mask)
    return Counted(positions)


def _without_q(operands: Operands, kind: Kind | None, class_weight: AnyArray) -> Operands:
    return Operands(
        operands.batch,
        operands.classes,
        operands.options,
        None if kind is None else operands.p,
        sample_weight=operands.sample_weight,
        class_weight=class_weight,
        threads=operands.threads,
    )
