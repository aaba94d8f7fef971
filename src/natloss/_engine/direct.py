"""The short way for a small call on contiguous arrays: its kernel, with nothing in between.

Such a call would be one block in any case, so its results have the same bits either way. Whatever
is unusual, a bad row included, gives None and is left to the general way.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from natloss._engine import counting, evaluation, faults
from natloss._kernels import arrays, forks
from natloss._kernels.cpu.interface import MOST_CLASSES, SMALL_ELEMENTS, SMALL_ROWS, TEMPERATURES
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    CLASS_NUMBERS,
    FLOAT64,
    AnyArray,
    Array,
    Operands,
    Options,
    Shape,
    Spec,
)

_UNCHANGED_LOGITS = Options()[:4]
_FEWEST_CLASSES = [2, *(most + 1 for most in MOST_CLASSES.values())]


@dataclass(frozen=True, eq=False, slots=True)
class Library:
    """How to handle NumPy's arrays, or torch's."""

    address: Callable[[AnyArray], int]
    is_contiguous: Callable[[AnyArray], bool]
    empty_like: Callable[[AnyArray], AnyArray]
    #: From one of its types to NumPy's, and back.
    to_numpy: Callable[[Any], np.dtype[Any]]
    from_numpy: Callable[[np.dtype[Any]], Any]
    #: These take an array first and a `dtype` last, as `Tensor.new_empty` and `new_full` do.
    empty: Callable[..., AnyArray]
    scalar: Callable[..., AnyArray]
    #: An array as a contiguous one of a `dtype`.
    converted: Callable[..., AnyArray]


def plan_for(spec: Spec, operands: Operands, library: Library) -> DirectPlan | None:
    """The plan for a call whose arrays are all the library's and on the CPU, if it can have one."""
    batch, classes, options, p, q, p_head, _, q_head, _, weights, class_weight = operands[:11]
    rows, width, ignore = math.prod(batch), classes or 1, options.ignore
    if not (
        (q is not None and p_head is None and q_head is None)
        and (0 < rows <= SMALL_ROWS and rows * width <= SMALL_ELEMENTS and classes != 1)
        and options.columns is None
        and (ignore is None or (type(ignore) is int and -(2**63) <= ignore < 2**63))
    ):
        return None
    tempered = (False, False) if options[:4] == _UNCHANGED_LOGITS else _tempered(options)
    if tempered is None:
        return None
    alike = classes and _FEWEST_CLASSES[bisect_right(_FEWEST_CLASSES, classes) - 1]
    p_type = None if p is None else p.dtype
    plan = _plan(
        spec, library, alike, p_type, q.dtype, weights is None, class_weight is None, tempered
    )
    # An array of fewer bytes is shared by several rows.
    if plan is None or q.nbytes != rows * width * plan.q_size or not library.is_contiguous(q):
        return None
    row_bytes = 8 if plan.has_labels else width * plan.p_size
    if p is not None and (p.nbytes != rows * row_bytes or not library.is_contiguous(p)):
        return None
    if weights is not None and weights.shape != batch:
        return None
    if class_weight is not None:
        faults.check_class_weight(spec, operands)
        return plan if classes or class_weight.shape == batch else None
    return plan


def _tempered(options: Options) -> tuple[bool, bool] | None:
    """Whether each side has a temperature, or None if a kernel cannot apply these options."""
    low, high = TEMPERATURES
    p_temperature, p_softcap, q_temperature, q_softcap = options[:4]
    if p_softcap or q_softcap or not (low < p_temperature < high and low < q_temperature < high):
        return None
    return p_temperature != 1, q_temperature != 1


@cache
@forks.held_off()
def _plan(
    spec: Spec,
    library: Library,
    classes: int | None,
    p_type: Any,
    q_type: Any,
    lacks_sample_weight: bool,
    lacks_class_weight: bool,
    tempered: tuple[bool, bool],
) -> DirectPlan | None:
    """`classes` stands for all that share a kernel, so there are only so many plans."""
    shape, has_labels = (2,) if classes is None else (2, classes), spec.p in CLASS_NUMBERS
    p = None if p_type is None else np.empty(2 if has_labels else shape, library.to_numpy(p_type))
    q = np.empty(shape, library.to_numpy(q_type))
    options = Options(p_temperature=1.0 + tempered[0], q_temperature=1.0 + tempered[1])
    example = Operands((2,), classes, options, p, q)._replace(
        sample_weight=None if lacks_sample_weight else np.empty(2),
        class_weight=None if lacks_class_weight else np.empty(shape[-1]),
    )
    if {spec.p, spec.q} & {"one_hot", "top_k"} or (has_labels and example.p.dtype != np.int64):
        return None
    if counting.weighs_classes(spec, example) and spec.p != "labels":
        return None  # a mean's denominator would be a sum over the classes
    plan = DirectPlan(spec, library, example)
    return plan if plan.values.is_usable else None


class DirectPlan:
    """The kernels of one spec, for one combination of types and one layout of rows."""

    def __init__(self, spec: Spec, library: Library, example: Operands) -> None:
        from natloss._kernels.cpu.direct import DirectKernel  # noqa: PLC0415 - it imports Numba

        self.spec, self._library, self._outputs = spec, library, spec.facts.outputs
        self.has_labels, self.q_size = spec.p in CLASS_NUMBERS, example.q.itemsize
        self.p_size = 0 if example.p is None else example.p.itemsize
        self._dtype = library.from_numpy(spec.dtype)
        matrix = None if self._outputs else np.empty(example.q.shape, spec.dtype)
        self.values = DirectKernel(spec, example, matrix)

        #: For each side whose gradient it can make, which takes one upstream number.
        self.gradients: dict[Side, DirectKernel] = {}
        gives_one_number = spec.reduction != "none" and self._outputs == 1
        for side in spec.facts.gradients if gives_one_number else ():
            if side == "q" or not self.has_labels:
                kernel = DirectKernel(spec._replace(by=side), example, example.array(side))
                if kernel.is_usable and kernel.arithmetic == self.values.arithmetic:
                    self.gradients[side] = kernel
        self._is_fused = spec.facts.has_fused_gradient and "q" in self.gradients
        #: Whether the forward pass should make q's gradient too, as in `fused_forward_backward`.
        self.can_fuse = self._is_fused and example.q.dtype == spec.dtype

        counter, labels = counting.of_labels(spec, example)
        counter = Spec("denominator", counter.p, None, spec.in_float64, "mean")
        self._denominator = DirectKernel(counter, labels, None)
        self._has_weights = labels.class_weight is not None or labels.sample_weight is not None

    def run(
        self, operands: Operands, by: Side | None = None, upstream: float = 1.0
    ) -> tuple[list[Any], AnyArray] | None:
        """The values, and with `by` that gradient. Most passes for a gradient give no values."""
        batch, classes, options, p, q = operands[:5]
        library, spec, weights, class_weight = self._library, self.spec, *operands[9:11]
        address, rows = library.address, math.prod(batch)
        addresses = [0 if p is None else address(p), address(q), 0, 0]
        if weights is not None:
            weights = library.converted(weights, library.from_numpy(FLOAT64))
            addresses[2] = address(weights)
        if class_weight is not None:
            class_weight = library.converted(
                class_weight, library.from_numpy(self.values.arithmetic)
            )
            addresses[3] = address(class_weight)
        given, gradient = (rows, classes or 2, options, addresses), None
        if by is not None:
            count: float = rows if spec.reduction == "mean" else 1
            if spec.reduction == "mean" and (self._has_weights or options.ignore is not None):
                if not (totals := self._denominator.run(given)):
                    return None
                count = totals[-1]
            gradient = library.empty_like(q if by == "q" else p)
            scale = upstream * (1 / options.unit) / count if count else 0.0
            totals = self.gradients[by].run(
                given, address(gradient), scale / options.temperature(by)
            )
            if not (self._is_fused and by == "q"):
                return totals and ([], gradient)
        elif spec.reduction == "none":
            return self._by_row(given, batch, q)
        else:
            totals = self.values.run(given)
        if totals is None:
            return None
        count, values = totals[-1] if spec.reduction == "mean" else 1.0, []
        for total in totals[: self._outputs]:
            value = total / options.unit / count if count else math.nan
            if not 1e-30 < abs(value) < 1e30:
                value = float(evaluation.to_working_type(value, spec))
            values.append(library.scalar(q, (), value, dtype=self._dtype))
        return values, gradient

    def _by_row(self, given: Any, batch: Shape, q: AnyArray) -> tuple[list[Any], None] | None:
        library, outputs = self._library, self._outputs
        if not outputs:
            matrix = library.empty(q, q.shape, dtype=self._dtype)
            return self.values.run(given, library.address(matrix)) and ([matrix], None)
        floats = library.empty(q, (outputs, *batch) if outputs > 1 else batch, dtype=self._dtype)
        results = [floats[k, ...] for k in range(outputs)] if outputs > 1 else [floats]
        top_class = 0
        if self.spec.facts.gives_top_class:
            results.append(library.empty(q, batch, dtype=library.from_numpy(np.dtype(np.int64))))
            top_class = library.address(results[-1])
        return self.values.run(given, 0, 1.0, library.address(floats), top_class) and (
            results,
            None,
        )


def _converted(array: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(array, dtype)


NUMPY = Library(
    arrays.address_of,
    attrgetter("flags.c_contiguous"),
    np.empty_like,
    np.dtype,
    np.dtype,
    lambda _, shape, dtype: np.empty(shape, dtype),
    lambda _, shape, value, dtype: dtype.type(value),
    _converted,
)
