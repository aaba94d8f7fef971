"""Runs a pass a block at a time, which bounds the memory of the formulas' temporary tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, where

from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.portable import (  # noqa: F401 - the formulas list themselves
    binary,
    cross_entropy,
    devices,
    divergence,
    single,
)
from natloss._kernels.portable.batch import FORMULAS, Batch
from natloss._kernels.protocol import (
    NO_UPSTREAM,
    SIDES,
    Operands,
    Pass,
    Result,
    Scalar,
    Shape,
    Spec,
    Upstream,
)

# In elements. An accelerator needs large blocks to hide the cost of launching each operator.
_HOST_BLOCK, _DEVICE_BLOCK = 2**18, 2**24


def plan(spec: Spec) -> Pass:
    return partial(run, spec)


def run(
    spec: Spec, operands: Operands, out: Tensor | None = None, upstream: Upstream = NO_UPSTREAM
) -> Result:
    """Run the spec's formula over the rows. Only on the CPU does it stop at a bad row."""
    device, formula = devices.device_of(operands), FORMULAS[spec.measure, spec.by]
    rows, dtype = math.prod(operands.batch), _arithmetic_type(spec, operands, device)
    collector = _Collector(spec, operands, out, device)
    if rows == 0:
        return collector.finish()
    is_host = devices.is_host(device)
    width = (operands.classes or 1) if spec.q or spec.p not in (None, "labels") else 1
    blocks = Blocks(operands.batch, max((_HOST_BLOCK if is_host else _DEVICE_BLOCK) // width, 1))
    for number in range(blocks.count):
        block = blocks[number]
        batch = Batch(spec, operands, block, dtype, device, upstream)
        found = formula(batch)
        values, matrix = (found, None) if out is None else found if spec.outputs else ([], found)
        if is_host and (bad := batch.bad & batch.counted).any():
            return collector.finish(block.first_row + int(bad.nonzero()[0, 0]))
        collector.add_values(block, batch, values)
        if matrix is not None:
            collector.add_matrix(block, batch, matrix)
    return collector.finish()


def ratio(numerator: Scalar, denominator: Scalar, if_zero: float) -> Scalar:
    """numerator / denominator, or `if_zero` for a denominator of 0, without waiting on a device."""
    if not isinstance(denominator, Tensor):
        return numerator / denominator if denominator else if_zero
    return where(denominator == 0, if_zero, numerator / denominator)


def empty_like(array: Tensor, dtype: np.dtype[Any] | None) -> Tensor:
    if dtype is None:
        return torch.empty_like(array)
    is_wide = dtype.itemsize == 8
    return torch.empty_like(
        array, dtype=devices.widest_float(array.device) if is_wide else torch.float32
    )


def unlisted_kernels(
    matrices: Sequence[Tensor], temperature: float, thread_count: int | None
) -> None:
    """There are none: the engine's own way is in plain operators."""


def empty_rows(spec: Spec, batch: Shape, device: torch.device) -> tuple[Tensor, ...]:
    """Room for each of a pass's results by row. Under a reduction there are none."""
    if spec.reduction != "none":
        return ()
    types = [devices.widest_float(device) if spec.in_float64 else torch.float32] * spec.outputs
    if spec.facts.gives_top_class and spec.by is None:
        types.append(torch.int64)
    return tuple(torch.empty(batch, dtype=dtype, device=device) for dtype in types)


def _arithmetic_type(spec: Spec, operands: Operands, device: torch.device) -> torch.dtype:
    """The type to compute in: the widest where float32 could not meet the bound."""
    kinds = {spec.p, spec.q} - {None}
    is_sensitive = (
        spec.in_float64
        or (spec.facts.cancels and (not spec.by or operands.p.itemsize > 4))
        or (spec.facts.is_divergence and kinds not in ({"logits"}, {"probs"}))
        or any(spec.kind(s) == "counts" and operands.array(s).dtype == torch.float64 for s in SIDES)
    )
    return devices.widest_float(device) if is_sensitive else torch.float32


class _Collector:
    """Weighs each block's results, and stores them by row or adds them up."""

    def __init__(
        self, spec: Spec, operands: Operands, out: Tensor | None, device: torch.device
    ) -> None:
        self._spec, self._operands, self._out = spec, operands, out
        self._rows, wide = empty_rows(spec, operands.batch, device), devices.widest_float(device)
        #: For each block, the sum of each output and then the denominator.
        self._sums = [torch.zeros(spec.outputs + 1, dtype=wide, device=device)]
        self._gradient_sum = None
        if out is not None and out.shape[: len(operands.batch)] != operands.batch:
            self._gradient_sum = torch.zeros(out.shape, dtype=wide, device=device)

    def add_values(self, block: Block, batch: Batch, values: list[Tensor]) -> None:
        weight, unit = where(batch.counted, batch.weight, 0), batch.options.unit
        weighted = [
            batch.finished(value) * weight / unit + 0 if value.is_floating_point() else value
            for value in values
        ]
        if self._spec.reduction == "none":
            for rows, value in zip(self._rows, weighted, strict=True):
                rows.view(-1)[block.first_row : block.first_row + block.rows] = value[:, 0]
            return
        share = weight if batch.class_share is None else weight * batch.class_share
        # A NaN row makes the mean NaN, but must not reach the other rows' gradients through this.
        share = where(share.isnan(), 0, share)
        self._sums.append(torch.stack([column.sum() for column in (*weighted, share)]))

    def add_matrix(self, block: Block, batch: Batch, matrix: Tensor) -> None:
        assert self._out is not None
        matrix = batch.finished(matrix if batch.slopes is None else matrix * batch.slopes)
        matrix = matrix.reshape(self._operands.array(self._spec.by or "q")[block.selector].shape)
        if self._gradient_sum is None:
            self._out[block.selector] = matrix
            return
        part = self._gradient_sum[block.selector_for(self._out.shape)]
        part += matrix.to(part.dtype).sum_to_size(part.shape)

    def finish(self, bad_row: int | None = None) -> Result:
        if self._out is not None and self._gradient_sum is not None:
            self._out.copy_(self._gradient_sum)
        *sums, denominator = torch.stack(self._sums).sum(0)
        return Result(self._rows, sums, denominator, bad_row)
