"""Runs a plan's passes on a back end's own arrays, finishes means, and raises for bad rows.

A reduced value is left in the widest type, for the caller to round.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from natloss._engine import counting, faults, linear, rows
from natloss._engine.plans import Plan, plan_for
from natloss._kernels import arrays
from natloss._kernels.measures import Side
from natloss._kernels.protocol import NO_UPSTREAM, SIDES, AnyArray, Operands, Result, Spec, Upstream


def values(plan: Plan, given: Operands) -> tuple[Any, ...]:
    """Each output of the measure, reduced as the spec asks."""
    faults.check_class_weight(plan.spec, given)
    if not plan.facts.outputs:
        out = plan.backend.empty_like(given.q, plan.spec.dtype)
        plan.values(given, out)
        return (out,)
    return _finished(plan, given, _forward_pass(plan, given))


def gradients(
    plan: Plan,
    given: Operands,
    wanted: Collection[str],
    factors: Sequence[Any] = (),
    *,
    with_values: bool = False,
    in_halves: bool = False,
) -> tuple[tuple[Any, ...], dict[str, AnyArray]]:
    """Run a backward pass. It gives the values if asked, and each wanted gradient by name.

    `factors` is each output's upstream gradient, or empty for those of the one output's sum. With a
    head, gradients have the working type, and otherwise that of each array. `in_halves` lets a
    weight's come in two: see `half_layers`.
    """
    spec, scale = plan.spec, 1 / given.options.unit
    faults.check_class_weight(spec, given)
    if plan.facts.backward:
        measure, scale = plan.facts.backward
        spec = spec._replace(measure=measure, p="values", reduction="sum")
        plan, given, factors = plan_for(spec, plan.backend_name), given._replace(p=factors[0]), ()
    elif spec.reduction != "none" and len(factors) == 1:
        scale, factors = factors[0] * scale, ()
    operands, baseline = rows.broadcast(spec, given), 0.0
    if spec.reduction == "mean":
        if _p_moves_denominator(spec, operands, wanted):
            result = _forward_pass(plan, given)
            faults.raise_if_bad(spec, given, result)
            denominator = result.denominator
            baseline = plan.backend.ratio(result.sums[0] * given.options.unit, denominator, 0.0)
        else:
            denominator = counting.denominator(plan, operands)
        # So that a gradient is written once, at its final scale.
        scale = plan.backend.ratio(scale, denominator, 0.0)
    by_row = tuple([arrays.broadcast_to(part, given.batch) for part in factors]) if factors else ()
    upstream = Upstream(scale, by_row, baseline)

    if given.has_head():
        result, found = linear.run(plan, given, wanted, upstream, with_values, in_halves)
    else:
        found, outs = {}, dict[Side, AnyArray]()
        for side in SIDES:
            if side in wanted:
                array = given.array(side)
                out = plan.backend.empty_like(array, None if arrays.is_float(array) else spec.dtype)
                missing_axes = operands.array(side).ndim - out.ndim
                found[side], outs[side] = out, out[(None,) * missing_axes] if missing_axes else out
        result = plan.run(operands, outs, upstream, with_values)
    if with_values:
        return _finished(plan, given, result), found
    faults.raise_if_bad(spec, given, result)
    return (), found


def to_working_type(number: float, spec: Spec) -> Any:
    """Round a reduced value to a NumPy scalar of the working type, without a warning."""
    if spec.in_float64:
        return np.float64(number)
    if 1e-30 < abs(number) < 1e30:  # spares the usual case the cost of `errstate`
        return np.float32(number)
    with np.errstate(all="ignore"):
        return np.float32(number)


def _forward_pass(plan: Plan, given: Operands) -> Result:
    if given.has_head():
        return linear.run(plan, given, (), NO_UPSTREAM, with_values=True)[0]
    return plan.values(rows.broadcast(plan.spec, given))


def _finished(plan: Plan, given: Operands, result: Result) -> tuple[Any, ...]:
    by_row, sums, denominator, _ = result
    faults.raise_if_bad(plan.spec, given, result)
    if plan.spec.reduction == "none":
        return by_row
    if plan.spec.reduction == "sum":
        return tuple(sums)
    return tuple([plan.backend.ratio(total, denominator, math.nan) for total in sums])


def _p_moves_denominator(spec: Spec, operands: Operands, wanted: Collection[str]) -> bool:
    """Whether a mean's denominator depends on a p that is differentiated, or is a head."""
    is_moving = operands.p_weight is not None or "p" in wanted
    return is_moving and counting.weighs_classes(spec, operands)
