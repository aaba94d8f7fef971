"""Chooses the kernel and the size of block for a pass, from the types and strides of its arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels import labels
from natloss._kernels.blocks import evenly_spaced_rows
from natloss._kernels.cpu import staging
from natloss._kernels.cpu.interface import (
    MOST_CLASSES,
    SEGMENT_CLASSES,
    SMALL_ELEMENTS,
    SMALL_ROWS,
    TEMPERATURES,
    Form,
    Layout,
    Variant,
)
from natloss._kernels.cpu.scores import type_name
from natloss._kernels.cpu.simd import target
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    CLASS_NUMBERS,
    FLOAT64,
    HARD_LABELS,
    LABELS,
    SIDES,
    Array,
    Kind,
    Operands,
    Spec,
    Upstream,
)

_FORMS: dict[Kind | None, Form | None] = {
    None: None,
    "logits": "logits",
    "probs": "masses",
    "counts": "masses",
    "labels": "labels",
    "smoothed": "smoothed",
    "one_hot": "labels",
    "values": "values",
}

# Sizes in elements. Half of the smallest block takes less time than waking a thread.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**19, 2**22
# The same holds up to here for a kernel that only reads logits, in rows of at least so many.
_LIGHT_CALL, _LIGHT_CLASSES = 3 * 2**19, 512
_BLOCKS_WANTED, _SPANS_WANTED = 32, 16
# Below this it is cheaper to copy scattered rows together than to call the kernel on each run.
_SHORTEST_RUN = 2**15
# A transposed block of fewer rows uses only part of each cache line that it reads.
_TRANSPOSED_ROWS, _TRANSPOSED_BYTES = 16, 2**22


class Tiling:
    """The kernel that suits a pass's arrays, and how they are cut up for it."""

    def __init__(
        self, spec: Spec, operands: Operands, out: Array | None, upstream: Upstream
    ) -> None:
        self._spec, self._operands, self._upstream = spec, operands, upstream
        self.rows = math.prod(operands.batch)
        #: Whether the differentiated side is shared by several rows.
        self.sums_gradient = out is not None and out.shape[: len(operands.batch)] != operands.batch
        #: Those of "p", "q" and "matrix" (the output) that have scores for each row.
        self._arrays: dict[str, Array] = {} if out is None else {"matrix": out}
        for side in SIDES:
            if spec.kind(side) not in (None, *LABELS) and not _is_table(spec):
                self._arrays[side] = operands.array(side)

        tempered = tuple([side for side in SIDES if self._divides_in_kernel(side)])
        #: The options that are left for `staging` to apply.
        self.staged_options = operands.options
        for side in tempered:
            change: dict[str, Any] = {f"{side}_temperature": 1.0}
            self.staged_options = self.staged_options._replace(**change)

        self.arithmetic, layout = _arithmetic_type(spec, operands), self._layout()
        turned = self._turned() if layout == "narrow" else ()
        #: The types in which the kernel reads p and q, and writes its matrix.
        self.types = dict.fromkeys(("p", "q", "matrix"), self.arithmetic)
        # Only AVX-512 can mask 16-bit lanes, as each load of a narrow row must.
        narrowest = 2 if layout != "narrow" or target.has("avx512bw") else 4
        for name, array in self._arrays.items():
            widens = narrowest <= array.itemsize < self.arithmetic.itemsize
            if widens and type_name(array.dtype) and self._needs_no_copy(name, turned):
                self.types[name] = array.dtype
        self.variant = Variant(
            spec.measure,
            _FORMS[spec.p],
            _FORMS[spec.q],
            layout,
            type_name(self.arithmetic),
            type_name(self.types["p"]),
            type_name(self.types["q"]),
            "" if out is None else type_name(self.types["matrix"]),
            type_name(spec.dtype),
            operands.sample_weight is not None or spec.p == "one_hot",
            operands.class_weight is not None,
            spec.by,
            bool(upstream.rows),
            turned,
            spec.outputs,
            operands.classes is not None,
            tempered,
        )

    def rows_per_block(self) -> int:
        if self.variant.layout == "long":
            return 1
        classes, is_one_hot = self._operands.classes, self._spec.p == "one_hot"
        width = 1 if self.variant.layout == "elements" and not is_one_hot else classes or 1
        if self.rows * width <= _SHORTEST_RUN:
            return self.rows

        run, least = self._run(), 1
        if classes and any(map(staging.is_transposed, self._arrays.values())):
            least = min(_TRANSPOSED_ROWS, _TRANSPOSED_BYTES // (width * self.arithmetic.itemsize))
        is_scattered = self._is_scattered(run, width)
        if is_one_hot or is_scattered or self.is_staged():
            limit = SMALL_ELEMENTS // width
        else:
            limit = self.rows if self._is_light(width) else _even_share(self.rows, width)
        limit = max(limit, least)
        if self._converts_rows():
            limit = min(limit, SMALL_ROWS)
        return limit if is_scattered else min(limit, run)

    def columns_per_launch(self) -> int:
        """How much of a long row one call of the kernel takes: whole segments."""
        share = min((self._operands.classes or 0) // _SPANS_WANTED, _LARGEST_BLOCK)
        elements = SMALL_ELEMENTS if self.is_staged() else share
        return max(elements // SEGMENT_CLASSES, 1) * SEGMENT_CLASSES

    def _divides_in_kernel(self, side: Side) -> bool:
        """Whether a side's temperature needs no copy of its logits."""
        options = self._operands.options
        if options.temperature(side) == 1 or options.softcap(side) is not None:
            return False
        is_single = side in self._arrays and not self._spec.in_float64
        low, high = TEMPERATURES
        return is_single and low < options.temperature(side) < high and target.fuses_multiply_add()

    def _layout(self) -> Layout:
        spec, classes = self._spec, self._operands.classes
        if classes is None or _is_table(spec) or (not spec.q and spec.p in (None, *HARD_LABELS)):
            return "elements"
        return next((layout for layout, most in MOST_CLASSES.items() if classes <= most), "long")

    def _turned(self) -> tuple[str, ...]:
        """The arrays that a narrow tile can take as classes × rows."""
        names = tuple([name for name, a in self._arrays.items() if staging.is_transposed(a)])
        return (
            () if names and self._is_scattered(self._run(), self._operands.classes or 1) else names
        )

    def _run(self) -> int:
        """How many consecutive rows are evenly spaced in every array."""
        run = self.rows
        for name, array in self._arrays.items():
            if not (name == "matrix" and self.sums_gradient):
                run = min(run, evenly_spaced_rows(array, len(self._operands.batch)))
        return run

    def _is_scattered(self, run: int, width: int) -> bool:
        return run < self.rows and run * width < _SHORTEST_RUN

    def _needs_no_copy(self, name: str, turned: tuple[str, ...]) -> bool:
        """Whether a kernel could use an array where it lies, but for its type."""
        options, array = self.staged_options, self._arrays[name]
        if name != "matrix":
            is_changed = options.transforms("p" if name == "p" else "q")
        else:
            is_changed = self.sums_gradient or options.softcap(self._spec.by or "q") is not None
        if self._operands.classes is None:
            array = array.squeeze()
        is_in_order = name in turned or array.ndim == 0 or staging.has_adjacent_columns(array)
        return (is_in_order or array.size == 0) and not is_changed

    def is_staged(self) -> bool:
        """Whether any scores, or the output, go through a copy."""
        return not all(
            array.dtype == self.types[name] and self._needs_no_copy(name, self.variant.turned)
            for name, array in self._arrays.items()
        )

    def _is_light(self, width: int) -> bool:
        variant = self.variant
        return (
            self.rows * width <= _LIGHT_CALL
            and width >= _LIGHT_CLASSES
            and (variant.p, variant.q, variant.arithmetic) == ("labels", "logits", "float32")
            and not variant.matrix_type
        )

    def _converts_rows(self) -> bool:
        """Whether each block's labels or weights have to be copied."""
        operands, weights = self._operands, self._operands.sample_weight
        if self._upstream.rows or (operands.classes is None and operands.class_weight is not None):
            return True
        if weights is not None and not (weights.dtype == FLOAT64 and weights.flags.c_contiguous):
            return True
        if self._spec.p not in CLASS_NUMBERS:
            return self._spec.p == "one_hot"
        is_ready = operands.p.dtype == np.int64 and operands.p.flags.c_contiguous
        return not (is_ready and labels.is_plain(operands.p, operands.options))


def _is_table(spec: Spec) -> bool:
    """Whether q is one row of results for all labels to look up."""
    return spec.q == "values"


def _arithmetic_type(spec: Spec, operands: Operands) -> np.dtype[Any]:
    """float64 where float32 could not meet the bound, and otherwise the working type."""
    facts = spec.facts
    if spec.p is None or spec.q is None:
        return spec.dtype
    if facts.cancels and not (spec.by and np.can_cast(operands.p.dtype, spec.dtype)):
        return FLOAT64
    if facts.is_relative_entropy and spec.p in HARD_LABELS:
        return spec.dtype
    subtracts = facts.is_divergence and not (facts.is_relative_entropy and spec.by == "q")
    if subtracts and _FORMS[spec.p] != _FORMS[spec.q]:
        return FLOAT64
    for kind, array in ((spec.p, operands.p), (spec.q, operands.q)):
        # Counts from a list may be out of range, and large integers lose digits.
        is_sensitive = kind == "counts" and (subtracts or array.dtype.kind == "f")
        if is_sensitive and not np.can_cast(array.dtype, spec.dtype):
            return FLOAT64
    return spec.dtype


def _even_share(rows: int, width: int) -> int:
    """The rows in each of a power of two of blocks, which threads can share out evenly."""
    size = min(max(rows * width // _BLOCKS_WANTED, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    blocks = 1 << max((rows * width // size).bit_length() - 1, rows * width > size // 2)
    return -(-rows // blocks)
