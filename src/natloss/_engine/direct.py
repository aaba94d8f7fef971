"""The short way for a small call on contiguous arrays: its kernel, with nothing in between.

Such a call would be one block in any case, so its results have the same bits either way. Whatever
is unusual, a bad row included, gives None and is left to the general way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from natloss._engine import counting, evaluation, faults
from natloss._kernels import arrays, forks
from natloss._kernels.cpu.interface import NARROW_CLASSES, SMALL_ELEMENTS, SMALL_ROWS
from natloss._kernels.measures import Side
from natloss._kernels.protocol import CLASS_NUMBERS, AnyArray, Array, Operands, Options, Spec

_UNCHANGED_LOGITS = Options()[:4]


@dataclass(frozen=True, eq=False, slots=True)
class Library:
    """How to handle NumPy's arrays, or torch's."""

    address: Callable[[AnyArray], int]
    is_contiguous: Callable[[AnyArray], bool]
    #: From one of its types to NumPy's, and back.
    to_numpy: Callable[[Any], np.dtype[Any]]
    from_numpy: Callable[[np.dtype[Any]], Any]
    #: Each takes an array first, and a `dtype` last: for a shape, one number, or a contiguous copy.
    empty: Callable[..., AnyArray]
    scalar: Callable[..., AnyArray]
    converted: Callable[..., AnyArray]


def plan_for(spec: Spec, operands: Operands, library: Library) -> DirectPlan | None:
    """The plan for a call whose arrays are all the library's and on the CPU, if it can have one."""
    batch, classes, options, p, q, p_weight, _, q_weight, _, weights, class_weight, _, _, _ = (
        operands
    )
    if q is None or p_weight is not None or q_weight is not None or classes == 1:
        return None
    rows, width, ignore = math.prod(batch), classes or 1, options.ignore
    if not (0 < rows <= SMALL_ROWS and rows * width <= SMALL_ELEMENTS):
        return None
    if options[:4] != _UNCHANGED_LOGITS or options.columns is not None:
        return None
    if ignore is not None and not (type(ignore) is int and -(2**63) <= ignore < 2**63):
        return None
    plan = _plan(
        spec,
        library,
        classes and (2 if classes <= NARROW_CLASSES else NARROW_CLASSES + 1),
        None if p is None else p.dtype,
        q.dtype,
        weights is not None,
        class_weight is not None,
    )
    if plan is None or q.nbytes != rows * width * plan.q_size or not library.is_contiguous(q):
        return None
    if p is not None:
        p_bytes = 8 if plan.has_labels else width * plan.p_size
        if p.nbytes != rows * p_bytes or not library.is_contiguous(p):
            return None
    if weights is not None and weights.shape != batch:
        return None
    if class_weight is not None:
        faults.check_class_weight(spec, operands)
        if classes is None and class_weight.shape != batch:
            return None
    return plan


class DirectPlan:
    """The kernels of one spec, for one combination of types and for narrow rows or wide ones."""

    def __init__(self, spec: Spec, library: Library, example: Operands) -> None:
        from natloss._kernels.cpu.direct import DirectKernel  # noqa: PLC0415 - it imports Numba

        self.spec, self.facts, self._library = spec, spec.facts, library
        self.has_labels, self.q_size = spec.p in CLASS_NUMBERS, example.q.itemsize
        self.p_size = 0 if example.p is None else example.p.itemsize
        self._dtype, self._float64, self._int64 = (
            library.from_numpy(np.dtype(dtype)) for dtype in (spec.dtype, np.float64, np.int64)
        )
        matrix = None if self.facts.outputs else np.empty(example.q.shape, spec.dtype)
        self.kernel = DirectKernel(spec, example, matrix)
        self._arithmetic = library.from_numpy(self.kernel.arithmetic)

        #: The sides whose gradient it can make, given one upstream number.
        self.gradients: dict[Side, DirectKernel] = {}
        #: Whether the forward pass should make q's too, as in `fused_forward_backward`.
        self.can_fuse = False
        if spec.reduction == "none" or self.facts.outputs > 1:
            return
        for side in self.facts.gradients:
            if side == "q" or not self.has_labels:
                kernel = DirectKernel(spec._replace(by=side), example, example.array(side))
                if kernel.is_usable and kernel.arithmetic == self.kernel.arithmetic:
                    self.gradients[side] = kernel
        is_fused = self.facts.has_fused_gradient and example.q.dtype == spec.dtype
        self.can_fuse = is_fused and "q" in self.gradients
        counter, labels = counting.of_labels(spec, example)
        self._has_weights = labels.class_weight is not None or labels.sample_weight is not None
        counter = counter._replace(
            measure="denominator", in_float64=spec.in_float64, reduction="mean"
        )
        self._denominator = DirectKernel(counter, labels, None)

    def run(
        self, operands: Operands, by: Side | None = None, upstream: float = 1.0
    ) -> tuple[list[Any], AnyArray] | None:
        """The values, and with `by` that gradient. Most passes for a gradient give no values."""
        batch, classes, options, p, q, _, _, _, _, weights, class_weight, _, _, _ = operands
        library, spec, dtype, outputs = self._library, self.spec, self._dtype, self.facts.outputs
        address, rows, classes = library.address, math.prod(batch), classes or 2
        if weights is not None:
            weights = library.converted(weights, dtype=self._float64)
        if class_weight is not None:
            class_weight = library.converted(class_weight, dtype=self._arithmetic)
        addresses = (
            0 if p is None else address(p),
            address(q),
            0 if weights is None else address(weights),
            0 if class_weight is None else address(class_weight),
        )
        gradient = None
        if by is not None:
            scale = upstream * (1 / options.unit)
            if spec.reduction == "mean":
                count: float = rows
                if self._has_weights or options.ignore is not None:
                    if (totals := self._denominator(rows, classes, options, addresses)) is None:
                        return None
                    count = totals[-1]
                scale = scale / count if count else 0.0
            scores = q if by == "q" else p
            gradient = library.empty(q, scores.shape, dtype=scores.dtype)
            totals = self.gradients[by](
                rows, classes, options, addresses, 0, 0, address(gradient), scale
            )
            if totals is None or not (by == "q" and self.facts.has_fused_gradient):
                return totals and ([], gradient)
        elif not outputs:
            matrix = library.empty(q, q.shape, dtype=dtype)
            totals = self.kernel(rows, classes, options, addresses, 0, 0, address(matrix))
            return totals and ([matrix], None)
        elif spec.reduction == "none":
            return self._by_row(operands, rows, addresses)
        elif (totals := self.kernel(rows, classes, options, addresses)) is None:
            return None
        count, values = totals[-1] if spec.reduction == "mean" else 1.0, []
        for output in range(outputs):
            value = totals[output] / options.unit / count if count else math.nan
            if not (spec.in_float64 or 1e-30 < abs(value) < 1e30):
                value = float(evaluation.to_working_type(value, spec))
            values.append(library.scalar(q, (), value, dtype=dtype))
        return values, gradient

    def _by_row(
        self, operands: Operands, rows: int, addresses: tuple[int, int, int, int]
    ) -> tuple[list[Any], None] | None:
        library, batch, outputs = self._library, operands.batch, self.facts.outputs
        floats = library.empty(
            operands.q, (outputs, *batch) if outputs > 1 else batch, dtype=self._dtype
        )
        results, top_class = (
            [floats[k, ...] for k in range(outputs)] if outputs > 1 else [floats],
            0,
        )
        if self.facts.gives_top_class:
            results.append(library.empty(operands.q, batch, dtype=self._int64))
            top_class = library.address(results[-1])
        totals = self.kernel(
            rows,
            operands.classes or 2,
            operands.options,
            addresses,
            library.address(floats),
            top_class,
        )
        return totals and (results, None)


@cache
@forks.held_off()
def _plan(
    spec: Spec,
    library: Library,
    classes: int | None,
    p_type: Any,
    q_type: Any,
    has_sample_weight: bool,
    has_class_weight: bool,
) -> DirectPlan | None:
    """`classes` stands for all that share a kernel, so there are only so many plans."""
    shape = (2,) if classes is None else (2, classes)
    p = (
        None
        if p_type is None
        else np.empty(2 if spec.p in CLASS_NUMBERS else shape, library.to_numpy(p_type))
    )
    if spec.p == "one_hot" or (p is not None and spec.p in CLASS_NUMBERS and p.dtype != np.int64):
        return None
    example = Operands(
        (2,),
        classes,
        Options(),
        p,
        np.empty(shape, library.to_numpy(q_type)),
        sample_weight=np.empty(2) if has_sample_weight else None,
        class_weight=np.empty(shape[-1]) if has_class_weight else None,
    )
    if counting.weighs_classes(spec, example) and spec.p != "labels":
        return None  # a mean's denominator would be a sum over the classes
    plan = DirectPlan(spec, library, example)
    return plan if plan.kernel.is_usable else None


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, dtype)


NUMPY = Library(
    arrays.address_of,
    attrgetter("flags.c_contiguous"),
    np.dtype,
    np.dtype,
    lambda _, shape, dtype: np.empty(shape, dtype),
    lambda _, shape, value, dtype: dtype.type(value),
    _converted,
)
