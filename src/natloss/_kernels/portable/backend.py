"""Runs a job a block at a time, which bounds the formulas' many temporary tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, where

from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.portable import binary, devices, gradients, measures
from natloss._kernels.portable.batch import Batch
from natloss._kernels.portable.rows import rows_of
from natloss._kernels.protocol import DIVERGENCES, Job, Measure, Result, Scalar, Side

# In elements. An accelerator needs large blocks to hide the cost of launching each operator.
_HOST_BLOCK, _DEVICE_BLOCK = 2**18, 2**24

_VALUES: dict[Measure, Callable[[Batch], list[Tensor]]] = {
    "entropy": measures.entropy,
    "log_likelihood": measures.log_likelihood,
    "pmf": measures.pmf,
    "summarize": measures.summarize,
    "expectation": measures.expectation,
    "logsumexp": measures.logsumexp,
    "cross_entropy": measures.cross_entropy,
    "denominator": measures.denominator,
    "counted": lambda batch: [batch.constant(1)],
    "kl_divergence": measures.kl_divergence,
    "js_divergence": measures.js_divergence,
    "decompose": measures.decompose,
    "binary_cross_entropy": binary.cross_entropy,
    "binary_entropy": binary.entropy,
    "binary_kl_divergence": binary.kl_divergence,
    "surprisal": binary.surprisal,
}
_MATRICES: dict[tuple[Measure, Side | None], Callable[[Batch], Tensor]] = {
    ("softmax", None): measures.softmax,
    ("log_softmax", None): measures.log_softmax,
    ("entropy", "q"): gradients.entropy,
    ("log_likelihood", "q"): gradients.log_likelihood,
    ("pmf", "q"): gradients.pmf,
    ("summarize", "q"): gradients.summarize,
    ("expectation", "p"): gradients.expectation_by_values,
    ("expectation", "q"): gradients.expectation,
    ("logsumexp", "q"): gradients.logsumexp,
    ("cross_entropy", "p"): gradients.cross_entropy_by_p,
    ("kl_divergence", "p"): gradients.kl_by_p,
    ("kl_divergence", "q"): gradients.kl_by_q,
    ("js_divergence", "p"): gradients.js_divergence,
    ("js_divergence", "q"): gradients.js_divergence,
    ("decompose", "p"): gradients.decompose_by_p,
    ("decompose", "q"): gradients.decompose_by_q,
    ("binary_cross_entropy", "p"): binary.cross_entropy_by_p,
    ("binary_cross_entropy", "q"): binary.cross_entropy_by_q,
    ("binary_kl_divergence", "p"): binary.kl_by_p,
    ("binary_kl_divergence", "q"): binary.cross_entropy_by_q,
    ("binary_entropy", "q"): binary.entropy_gradient,
    ("surprisal", "q"): binary.surprisal_gradient,
}


def run(job: Job) -> Result:
    device = devices.device_of(job)
    rows, dtype = math.prod(job.batch), _arithmetic_type(job, device)
    collector = _Collector(job, rows, device)
    if rows == 0:
        return collector.finish()
    is_host = devices.is_host(device)
    reads_rows = job.q is not None or (job.p and (job.p.kind != "labels" or job.p.smoothing))
    width = (job.classes or 1) if reads_rows else 1
    blocks = Blocks(job.batch, max((_HOST_BLOCK if is_host else _DEVICE_BLOCK) // width, 1))
    for number in range(blocks.count):
        block = blocks[number]
        batch = Batch(job, block, dtype, device)
        values, matrix = _apply_formula(batch)
        if is_host and (bad := batch.bad & batch.counted).any():
            return collector.finish(block.first_row + int(bad.nonzero()[0, 0]))
        collector.add_values(block, batch, values)
        if matrix is not None:
            collector.add_matrix(block, batch, matrix)
    return collector.finish()


def ratio(numerator: Scalar, denominator: Scalar, if_zero: float) -> Scalar:
    if not isinstance(denominator, Tensor):
        return numerator / denominator if denominator else if_zero
    return where(denominator == 0, if_zero, numerator / denominator)


def empty_like(array: Tensor, dtype: np.dtype[Any] | None) -> Tensor:
    return torch.empty_like(array, dtype=None if dtype is None else devices.as_torch_type(dtype))


def _apply_formula(batch: Batch) -> tuple[list[Tensor], Tensor | None]:
    job = batch.job
    if job.out is None:
        return _VALUES[job.measure](batch), None
    if not job.outputs:
        return [], _MATRICES[job.measure, job.by](batch)
    p, q = measures.read_truth(batch), rows_of(batch, "q")
    return [measures.cross_entropy_of(batch, p, q)], gradients.cross_entropy_by_q(batch, p, q)


def _arithmetic_type(job: Job, device: torch.device) -> torch.dtype:
    """The widest type where float32 could not meet the bound, and otherwise the working type."""
    sides = [side for side in (job.p, job.q) if side is not None]
    kinds = {side.kind for side in sides}
    is_sensitive = (
        job.dtype.itemsize == 8
        or (job.measure == "expectation" and (not job.by or job.side("p").array.itemsize > 4))
        or (job.measure in DIVERGENCES and kinds not in ({"logits"}, {"probs"}))
        or any(side.kind == "counts" and side.array.dtype == torch.float64 for side in sides)
    )
    return devices.widest_float(device) if is_sensitive else torch.float32


class _Collector:
    """Weighs each block's results, and stores them by row or adds them up."""

    def __init__(self, job: Job, rows: int, device: torch.device) -> None:
        self._job, wide = job, devices.widest_float(device)
        types = [wide if job.dtype.itemsize == 8 else torch.float32] * job.outputs
        if job.measure == "summarize" and job.by is None:
            types.append(torch.int64)
        by_row = types if job.reduction == "none" else []
        self._rows = [torch.empty(rows, dtype=dtype, device=device) for dtype in by_row]
        #: For each block, the sum of each output and then the denominator.
        self._sums = [torch.zeros(job.outputs + 1, dtype=wide, device=device)]
        self._gradient_sum = None
        if job.out is not None and job.out.shape[: len(job.batch)] != job.batch:
            self._gradient_sum = torch.zeros(job.out.shape, dtype=wide, device=device)

    def add_values(self, block: Block, batch: Batch, values: list[Tensor]) -> None:
        job = self._job
        weight = where(batch.counted, batch.weight, 0)
        weighted = [
            batch.finished(value) * weight / job.unit + 0 if value.is_floating_point() else value
            for value in values
        ]
        if job.reduction == "none":
            for rows, value in zip(self._rows, weighted, strict=True):
                rows[block.first_row : block.first_row + block.rows] = value[:, 0]
            return
        share = weight if batch.class_share is None else weight * batch.class_share
        # A NaN row makes the mean NaN, but must not reach the other rows' gradients through this.
        share = where(share.isnan(), 0, share)
        self._sums.append(torch.stack([column.sum() for column in (*weighted, share)]))

    def add_matrix(self, block: Block, batch: Batch, matrix: Tensor) -> None:
        job = self._job
        assert job.out is not None
        matrix = batch.finished(matrix if batch.slopes is None else matrix * batch.slopes)
        matrix = matrix.reshape(job.side(job.by or "q").array[block.selector].shape)
        if self._gradient_sum is None:
            job.out[block.selector] = matrix
            return
        part = self._gradient_sum[block.selector_for(job.out.shape)]
        part += matrix.to(part.dtype).sum_to_size(part.shape)

    def finish(self, bad_row: int | None = None) -> Result:
        job = self._job
        if job.out is not None and self._gradient_sum is not None:
            job.out.copy_(self._gradient_sum)
        *sums, denominator = torch.stack(self._sums).sum(0)
        rows = tuple(flat.reshape(job.batch) for flat in self._rows)
        return Result(rows, sums, denominator, bad_row)
