"""The loop around every formula: rows in, then weights, results, sums and faults out."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from numba import types

from natloss._kernels.cpu.batch import FORMULAS, Arguments, Batch
from natloss._kernels.cpu.formulas import (  # noqa: F401 - they list themselves
    binary,
    binary_gradients,
    cross_entropy,
    divergence,
    expectation,
    gradients,
    single,
)
from natloss._kernels.cpu.interface import DONE, TOTALS, Variant
from natloss._kernels.cpu.scores import STORAGE
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import Variable, each, either, integer, leavable, when
from natloss._kernels.cpu.simd.value import (
    F32,
    F64,
    Value,
    any_lane,
    at_most,
    constant,
    first_lane,
    is_nan,
    where,
)
from natloss._kernels.cpu.tiles.base import SUM, Lanes, across_lanes, folded
from natloss._kernels.cpu.tiles.wide import rows_per_tile
from natloss._kernels.protocol import SUM_TOLERANCE, Spec

# What ends a row is one long chain of dependent instructions. Several chains side by side keep
# the processor busy.
_REGISTERS_OF_ROWS = {"elements": 4, "narrow": 2}


@cache
def kernel_for(variant: Variant) -> Kernel:
    def emit(*arguments: Any) -> Value:
        return _emit(variant, Arguments(*arguments))

    return compile_kernel(repr(variant), emit, _argument_types(variant))


def limits_of(spec: Spec) -> tuple[float, ...]:
    """The arguments `lowest_weight`, `p_tolerance` and `q_tolerance`."""
    tolerances = (SUM_TOLERANCE if kind == "probs" else math.inf for kind in (spec.p, spec.q))
    return 0.0 if spec.reduction == "mean" else -math.inf, *tolerances


def _argument_types(variant: Variant) -> list[Any]:
    by_name = {
        "p": array_type(STORAGE[variant.p_type], 2),
        "q": array_type(STORAGE[variant.q_type], 2),
        "labels": array_type("int64", 1),
        "sample_weight": array_type("float64", 1),
        "upstream": array_type("float64", 2),
        "class_weight": array_type(variant.arithmetic, 1),
        "known": array_type("float64", 1),
        "results": array_type(variant.result_type, 2, written=True),
        "top_class": array_type("int64", 1, written=True),
        "matrix": array_type(STORAGE[variant.matrix_type or variant.arithmetic], 2, written=True),
        "totals": array_type("float64", 1, written=True),
    }
    by_name |= dict.fromkeys(("rows", "columns", "offset", "classes"), types.int64)
    by_name |= dict.fromkeys(("ignoring", "ignore"), types.int64)
    return [by_name.get(name, types.float64) for name in Arguments._fields]


def _emit(variant: Variant, arguments: Arguments) -> Value:
    element = F32 if variant.arithmetic == "float32" else F64
    lanes = target.register_lanes(element) * _REGISTERS_OF_ROWS.get(variant.layout, 1)
    step = rows_per_tile(arguments.columns, element, lanes) if variant.layout == "wide" else lanes
    slots = [*range(variant.outputs), TOTALS - 1]
    formula = FORMULAS[variant.measure, variant.by]
    sums = [Variable(constant(0, F64, target.register_lanes(F64))) for _ in slots]
    status = Variable(integer(DONE))

    with leavable() as end:

        def return_if(condition: Value, code: Value) -> None:
            status.set(where(condition, code, DONE))
            end.take_if(condition)

        with each(0, arguments.rows, step) as first:
            rows = Lanes(element, lanes, first, at_most(arguments.rows - first, step))
            batch = Batch(variant, arguments, rows, return_if)
            values = formula(batch) or []
            return_if(any_lane(batch.bad), first + first_lane(batch.bad))
            _deliver(batch, values, sums)
        for slot, total in zip(slots, sums, strict=True):
            (arguments.totals.start + slot).store(across_lanes(total.get(), SUM))
    return status.get()


def _deliver(batch: Batch, values: list[Value], sums: list[Variable]) -> None:
    """Weigh the values, and store them by row or add them up."""
    results, unit, counted = batch.arguments.results, batch.arguments.unit, batch.counted
    is_weighted = batch.variant.sample_weighted
    values = [where(counted, where(batch.undefined, math.nan, value), 0) for value in values]

    def weighted(value: Value) -> Value:
        # The weight of an uncounted row may be anything, and NaN · 0 would not be 0.
        return value.to(F64) * where(counted, batch.weight, 0) if is_weighted else value

    def store() -> None:
        for output, value in enumerate(map(weighted, values)):
            result = Variable(value.to(results.start.element))
            with when(unit != 1):
                result.set((value.to(F64) / unit).to(results.start.element))
            batch.rows.store(results.row(output), result.get() + 0)  # -0 + 0 is 0

    def add() -> None:
        for total, value in zip(sums, map(weighted, values), strict=False):
            total.set(total.get() + folded(value.to(F64), SUM))
        share = batch.rows.constant(1) if batch.class_share is None else batch.class_share
        share = weighted(where(counted, share, 0))
        # A NaN row makes the mean NaN, but must not reach the other rows' gradients through this.
        share = where(is_nan(share), 0, share)
        if not is_weighted and batch.class_share is None:
            share = folded(share, SUM)  # a count, exact in any type
        sums[-1].set(sums[-1].get() + folded(share.to(F64), SUM))

    either(results.given, store, add)
