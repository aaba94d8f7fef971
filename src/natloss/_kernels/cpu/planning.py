"""Chooses the kernel and the size of block for a job."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels import labels
from natloss._kernels.cpu import staging
from natloss._kernels.cpu.blocks import evenly_spaced_rows
from natloss._kernels.cpu.interface import NARROW_CLASSES, SEGMENT_CLASSES, Form, Layout, Variant
from natloss._kernels.protocol import Job, Operand

_FLOAT64 = np.dtype(np.float64)
_DIVERGENCES = ("kl_divergence", "js_divergence", "decompose", "binary_kl_divergence")

# Sizes in elements. Less than the smallest block takes less time than waking a thread.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**18, 2**22
_STAGED_BLOCK = 2**18
_BLOCKS_WANTED = 32
# Below this it is cheaper to copy scattered rows together than to call the kernel on each run.
_SHORTEST_RUN = 2**15
# A transposed block of fewer rows uses only part of each cache line that it reads.
_TRANSPOSED_ROWS, _TRANSPOSED_BYTES = 16, 2**22
# Bounds the copies of labels and weights, in rows.
_CONVERTED_ROWS = 2**16


def arithmetic_type(job: Job) -> np.dtype[Any]:
    """float64 where float32 could not meet the bound, and otherwise the working type."""
    if job.measure == "expectation":  # its terms cancel
        return _FLOAT64
    if job.measure in _DIVERGENCES and job.p and job.q:
        if job.measure == "decompose" and job.p.is_hard_labels:
            return job.dtype
        are_unlike = _form(job.p) != _form(job.q)
        if are_unlike or not all(_fits_working_type(side, job) for side in (job.p, job.q)):
            return _FLOAT64
    return job.dtype


def _fits_working_type(operand: Operand, job: Job) -> bool:
    return operand.kind != "counts" or np.can_cast(operand.array.dtype, job.dtype)


def variant_for(job: Job, arithmetic: np.dtype[Any]) -> Variant:
    return Variant(
        job.measure,
        _form(job.p),
        _form(job.q),
        _layout(job),
        "float32" if arithmetic.itemsize == 4 else "float64",
        "float32" if job.dtype.itemsize == 4 else "float64",
        job.sample_weight is not None or (job.p is not None and job.p.kind == "one_hot"),
        job.class_weight is not None,
        job.out is not None,
    )


def _form(operand: Operand | None) -> Form | None:
    if operand is None:
        return None
    if operand.is_labels:
        return "smoothed" if operand.smoothing else "labels"
    return (
        "logits" if operand.kind == "logits" else "values" if operand.kind == "values" else "masses"
    )


def _layout(job: Job) -> Layout:
    reads_no_rows = job.q is None and (job.p is None or job.p.is_hard_labels)
    if job.classes is None or reads_no_rows or job.measure == "lookup":
        return "elements"
    if job.classes <= NARROW_CLASSES:
        return "narrow"
    return "wide" if job.classes <= SEGMENT_CLASSES else "long"


def rows_per_block(job: Job, variant: Variant, arithmetic: np.dtype[Any]) -> int:
    if variant.layout == "long":
        return 1
    rows, axes = math.prod(job.batch), len(job.batch)
    one_hot = job.p is not None and job.p.kind == "one_hot"
    width = 1 if variant.layout == "elements" and not one_hot else job.classes or 1
    if rows * width <= _SHORTEST_RUN:
        return rows

    scored = [side for side in (job.p, job.q) if side and not side.is_labels]
    if job.measure == "lookup":
        scored = []
    arrays = [side.array for side in scored] + ([] if job.out is None else [job.out])
    run = min((evenly_spaced_rows(array, axes) for array in arrays), default=rows)
    scattered = run < rows and run * width < _SHORTEST_RUN
    staged = (
        scattered
        or one_hot
        or any(map(staging.is_transformed, scored))
        or not all(staging.is_ready(array, arithmetic) for array in arrays)
        or sums_gradient(job)
    )
    even_share = min(max(rows * width // _BLOCKS_WANTED, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    limit = max((_STAGED_BLOCK if staged else even_share) // width, 1)
    if job.classes and any(staging.is_transposed(array) for array in arrays):
        limit = max(
            limit, min(_TRANSPOSED_ROWS, _TRANSPOSED_BYTES // (width * arithmetic.itemsize))
        )
    if _converts_rows(job):
        limit = min(limit, _CONVERTED_ROWS)
    return limit if scattered else min(limit, run)


def sums_gradient(job: Job) -> bool:
    """Whether q is shared by several rows."""
    return job.out is not None and job.out.shape[:-1] != job.batch


def _converts_rows(job: Job) -> bool:
    if job.classes is None and job.class_weight is not None:
        return True
    weights = job.sample_weight
    if weights is not None and not (weights.dtype == np.float64 and weights.flags.c_contiguous):
        return True
    if job.p is None or not job.p.is_labels:
        return False
    array = job.p.array
    return not (labels.is_plain(job.p) and array.dtype == np.int64 and array.flags.c_contiguous)
