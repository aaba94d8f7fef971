"""Matrix products and their company, for tensors. Products are made in the working type."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.portable import devices
from natloss._kernels.protocol import Job, Schedule, Shape

# An accelerator's product runs at full speed only on blocks of a thousand rows or so.
_HOST_BLOCK_BYTES, _DEVICE_BLOCK_BYTES, _FEWEST_ROWS = 2**26, 2**30, 128


def schedule(job: Job, rows: int, *, in_order: bool) -> Schedule:
    width = max(side.array.shape[-1] for side in (job.p, job.q) if side and side.head)
    row_bytes = (job.logits_per_row + 2 * width) * job.dtype.itemsize
    size = _HOST_BLOCK_BYTES if devices.is_host(job.side("q").array.device) else _DEVICE_BLOCK_BYTES
    return Schedule(max(size // row_bytes, _FEWEST_ROWS))


def run_workers(job: Job, plan: Schedule, work: Callable[[int], None]) -> None:
    device_type = job.side("q").array.device.type
    has_autocast = torch.amp.autocast_mode.is_autocast_available(device_type)
    # Autocast would round the logits.
    with torch.autocast(device_type, enabled=False) if has_autocast else nullcontext():
        for worker in range(plan.workers):
            work(worker)


def zeros(shape: Shape, dtype: np.dtype[Any], like: Tensor) -> Tensor:
    return like.new_zeros(shape, dtype=getattr(torch, dtype.name))


def zeros_like(matrix: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return zeros(tuple(matrix.shape), dtype, matrix)


def can_multiply(matrix: Tensor, dtype: np.dtype[Any]) -> bool:
    return matrix.dtype == devices.as_torch_type(dtype) and 1 in matrix.stride()


def converted(array: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return array.to(devices.as_torch_type(dtype)).contiguous()


def multiply(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    out.addmm_(a, b, beta=int(add))


def round_as_product(logits: Tensor, features: Tensor, weight: Tensor) -> None:
    if features.dtype == weight.dtype and weight.dtype in (torch.float16, torch.bfloat16):
        logits.copy_(logits.to(weight.dtype))


def positions(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def true_positions(mask: Tensor) -> Tensor | None:
    return mask.nonzero()[:, 0] if devices.can_wait(mask.device) else None


def zero_rows(block: Tensor, keep: Tensor) -> Tensor:
    return torch.where(keep[:, None], block, 0)


def add_rows(out: Tensor, index: tuple[Tensor, ...], rows: Tensor) -> None:
    out.index_put_(index, rows, accumulate=True)


def column_sums(block: Tensor) -> Tensor:
    return block.sum(0)
