"""Matrix products in the working type, and the reductions that `Linear` needs, for tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.portable import devices
from natloss._kernels.protocol import SIDES, Operands, Schedule, Shape

# An accelerator's product runs at full speed only on blocks of a thousand rows or so.
_HOST_BLOCK_BYTES, _DEVICE_BLOCK_BYTES, _FEWEST_ROWS = 2**26, 2**30, 128


def schedule(operands: Operands, dtype: np.dtype[Any], rows: int, *, in_order: bool) -> Schedule:
    """Size a head's blocks for its device. One worker takes them all."""
    width = max(operands.array(side).shape[-1] for side in SIDES if operands.head(side))
    row_bytes = (operands.logits_per_row + 2 * width) * dtype.itemsize
    size = _HOST_BLOCK_BYTES if devices.is_host(operands.q.device) else _DEVICE_BLOCK_BYTES
    return Schedule(max(size // row_bytes, _FEWEST_ROWS))


def run_workers(operands: Operands, schedule: Schedule, work: Callable[[int], None]) -> None:
    """Run each worker in turn, outside autocast, which would round the logits."""
    with devices.without_autocast(operands.q.device):
        for worker in range(schedule.workers):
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
