"""Chooses the kernel and the size of block for a job."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from natloss._kernels import labels
from natloss._kernels.blocks import evenly_spaced_rows
from natloss._kernels.cpu import staging
from natloss._kernels.cpu.interface import NARROW_CLASSES, SEGMENT_CLASSES, Form, Layout, Variant
from natloss._kernels.cpu.scores import type_name
from natloss._kernels.cpu.simd import target
from natloss._kernels.protocol import DIVERGENCES, Array, Job, Kind, Operand

_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)
_FORMS: dict[Kind, Form] = {
    "logits": "logits",
    "probs": "masses",
    "counts": "masses",
    "labels": "labels",
    "one_hot": "labels",
    "values": "values",
}

# Sizes in elements. Half of the smallest block takes less time than waking a thread.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**19, 2**22
_STAGED_BLOCK = 2**18
# The same holds up to here for a kernel that only reads logits, in rows of at least so many.
_LIGHT_CALL, _LIGHT_CLASSES = 3 * 2**19, 512
_BLOCKS_WANTED, _SPANS_WANTED = 32, 16
# Below this it is cheaper to copy scattered rows together than to call the kernel on each run.
_SHORTEST_RUN = 2**15
# A transposed block of fewer rows uses only part of each cache line that it reads.
_TRANSPOSED_ROWS, _TRANSPOSED_BYTES = 16, 2**22
# Bounds the copies of labels and weights, in rows.
_CONVERTED_ROWS = 2**16


class Plan(NamedTuple):
    variant: Variant
    arithmetic: np.dtype[Any]
    #: The types in which the kernel reads p and q, and writes its matrix.
    p_type: np.dtype[Any]
    q_type: np.dtype[Any]
    matrix_type: np.dtype[Any]


def plan(job: Job) -> Plan:
    layout, arithmetic = _layout(job), _arithmetic_type(job)
    # Only AVX-512 can mask 16-bit lanes, as each load of a narrow row must.
    narrowest = 2 if layout != "narrow" or target.has("avx512bw") else 4

    turned = _turned(job) if layout == "narrow" else ()

    def type_of(array: Array, name: str) -> np.dtype[Any]:
        """Its own, if the kernel can convert it in passing."""
        widens = narrowest <= array.itemsize < arithmetic.itemsize and type_name(array.dtype)
        is_adjacent = widens and (name in turned or _has_adjacent_scores(array, job))
        return array.dtype if is_adjacent else arithmetic

    p, q = job.p, job.q
    p_type = q_type = matrix_type = arithmetic
    if p and not p.is_labels and not staging.is_transformed(p):
        p_type = type_of(p.array, "p")
    if q and not staging.is_transformed(q):
        q_type = type_of(q.array, "q")
    if job.out is not None and job.side(job.by or "q").softcap is None and not sums_gradient(job):
        matrix_type = type_of(job.out, "matrix")
    variant = Variant(
        job.measure,
        _form(p),
        _form(q),
        layout,
        type_name(arithmetic),
        type_name(p_type),
        type_name(q_type),
        "" if job.out is None else type_name(matrix_type),
        type_name(job.dtype),
        job.sample_weight is not None or (p is not None and p.kind == "one_hot"),
        job.class_weight is not None,
        job.by,
        bool(job.upstream),
        turned,
    )
    return Plan(variant, arithmetic, p_type, q_type, matrix_type)


def _turned(job: Job) -> tuple[str, ...]:
    arrays = _score_arrays(job)
    names = tuple([name for name, array in arrays.items() if staging.is_transposed(array)])
    return () if not names or _is_scattered(job, _run(job, arrays), job.classes or 1) else names


def _run(job: Job, arrays: dict[str, Array]) -> int:
    """How many consecutive rows are evenly spaced in every array."""
    run = math.prod(job.batch)
    for name, array in arrays.items():
        if not (name == "matrix" and sums_gradient(job)):
            run = min(run, evenly_spaced_rows(array, len(job.batch)))
    return run


def _is_scattered(job: Job, run: int, width: int) -> bool:
    return run < math.prod(job.batch) and run * width < _SHORTEST_RUN


def _has_adjacent_scores(array: Array, job: Job) -> bool:
    if job.classes is None:
        return array.size <= 1 or staging.has_adjacent_columns(array.squeeze())
    return staging.has_adjacent_columns(array)


def _arithmetic_type(job: Job) -> np.dtype[Any]:
    """float64 where float32 could not meet the bound, and otherwise the working type."""
    if job.p is None or job.q is None:
        return job.dtype
    if job.measure == "expectation" and not (job.by and np.can_cast(job.p.array.dtype, job.dtype)):
        return _FLOAT64  # its terms cancel
    if job.measure == "decompose" and job.p.is_hard_labels:
        return job.dtype
    # By q, KL has the gradient of cross-entropy.
    is_divergence = job.measure in DIVERGENCES and (job.by != "q" or job.measure == "js_divergence")
    if is_divergence and _form(job.p) != _form(job.q):
        return _FLOAT64
    for side in (job.p, job.q):
        # Counts from a list may be out of range, and large integers lose digits.
        is_sensitive = side.kind == "counts" and (is_divergence or side.array.dtype.kind == "f")
        if is_sensitive and not np.can_cast(side.array.dtype, job.dtype):
            return _FLOAT64
    return job.dtype


def _form(operand: Operand | None) -> Form | None:
    if operand is None:
        return None
    return "smoothed" if operand.smoothing and operand.is_labels else _FORMS[operand.kind]


def _layout(job: Job) -> Layout:
    reads_no_rows = job.q is None and (job.p is None or job.p.is_hard_labels)
    if job.classes is None or reads_no_rows or job.measure == "lookup":
        return "elements"
    if job.classes <= NARROW_CLASSES:
        return "narrow"
    return "wide" if job.classes <= SEGMENT_CLASSES else "long"


def rows_per_block(job: Job, plan: Plan) -> int:
    if plan.variant.layout == "long":
        return 1
    rows = math.prod(job.batch)
    one_hot = job.p is not None and job.p.kind == "one_hot"
    width = 1 if plan.variant.layout == "elements" and not one_hot else job.classes or 1
    if rows * width <= _SHORTEST_RUN:
        return rows

    arrays = _score_arrays(job)
    run, least = _run(job, arrays), 1
    if job.classes and any(map(staging.is_transposed, arrays.values())):
        least = min(_TRANSPOSED_ROWS, _TRANSPOSED_BYTES // (width * plan.arithmetic.itemsize))
    scattered = _is_scattered(job, run, width)
    copies = one_hot or scattered or _is_staged(job, plan, arrays)
    share = rows if _is_light(plan.variant, rows, width) else _even_share(rows, width)
    limit = max(_STAGED_BLOCK // width if copies else share, least)
    if _converts_rows(job):
        limit = min(limit, _CONVERTED_ROWS)
    return limit if scattered else min(limit, run)


def _is_light(variant: Variant, rows: int, width: int) -> bool:
    return (
        rows * width <= _LIGHT_CALL
        and width >= _LIGHT_CLASSES
        and (variant.p, variant.q, variant.arithmetic) == ("labels", "logits", "float32")
        and not variant.matrix_type
    )


def _even_share(rows: int, width: int) -> int:
    """The rows in each of a power of two of blocks, which threads can share out evenly."""
    size = min(max(rows * width // _BLOCKS_WANTED, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    blocks = 1 << max((rows * width // size).bit_length() - 1, rows * width > size // 2)
    return -(-rows // blocks)


def columns_per_launch(job: Job, plan: Plan) -> int:
    """For a long row: whole segments."""
    share = min((job.classes or 0) // _SPANS_WANTED, _LARGEST_BLOCK)
    elements = _STAGED_BLOCK if _is_staged(job, plan, _score_arrays(job)) else share
    return max(elements // SEGMENT_CLASSES, 1) * SEGMENT_CLASSES


def _score_arrays(job: Job) -> dict[str, Array]:
    """Those that have a row for each of the job's."""
    arrays = {} if job.out is None else {"matrix": job.out}
    for name, side in (("p", job.p), ("q", job.q)):
        if side and not side.is_labels and job.measure != "lookup":
            arrays[name] = side.array
    return arrays


def _is_staged(job: Job, plan: Plan, arrays: dict[str, Array]) -> bool:
    for name, array in arrays.items():
        is_in_order = name in plan.variant.turned or _has_adjacent_scores(array, job)
        if not is_in_order or array.dtype != getattr(plan, f"{name}_type"):
            return True
    p, q = job.p, job.q
    is_transformed = (p and staging.is_transformed(p)) or (q and staging.is_transformed(q))
    return is_transformed or sums_gradient(job)


def sums_gradient(job: Job) -> bool:
    """Whether the differentiated side is shared by several rows."""
    return job.out is not None and job.out.shape[: len(job.batch)] != job.batch


def _converts_rows(job: Job) -> bool:
    if job.upstream or (job.classes is None and job.class_weight is not None):
        return True
    weights = job.sample_weight
    if weights is not None and not (weights.dtype == _FLOAT64 and weights.flags.c_contiguous):
        return True
    if job.p is None or not job.p.is_labels:
        return False
    array = job.p.array
    return not (array.dtype == _INT64 and array.flags.c_contiguous and labels.is_plain(job.p))
