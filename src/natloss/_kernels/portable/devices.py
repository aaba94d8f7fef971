"""What each kind of torch device can do: float64, and waiting for a value."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from natloss._kernels import arrays
from natloss._kernels.protocol import AnyArray, Operands


def device_of(operands: Operands) -> torch.device:
    device: torch.device = next(array for array in operands.arrays() if array is not None).device
    return device


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def moved(array: AnyArray, device: torch.device) -> AnyArray:
    """A NumPy array as a tensor on the device. A tensor, or None, stays as it is."""
    if array is None or isinstance(array, torch.Tensor):
        return array
    tensor = torch.as_tensor(array) if arrays.is_in_dynamo() else arrays.from_numpy(array)
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    return tensor.to(device)


def is_host(device: torch.device) -> bool:
    """Whether the device is the CPU, where a value can be read without waiting."""
    return device.type == "cpu"


def can_wait(device: torch.device) -> bool:
    """Whether a value may be read back now. It may not during a CUDA graph's capture."""
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type not in ("meta", "xla", "lazy")


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which products keep their factors' type."""
    is_on = arrays.autocast_type(device) is not None
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def as_torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.float64 if dtype.itemsize == 8 else torch.float32
