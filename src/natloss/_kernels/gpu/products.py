"""Matrix products of half-precision factors, summed in float32 by the vendor's library."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu import self_check
from natloss._kernels.gpu.trust import Trust

# The vendor's fastest kernels need rows that start at multiples of this many elements.
_ALIGNMENT = 64
# A float16 block is scaled so that its largest entry is between 2^14 and 2^15.
_FLOAT16_OCTAVES, _MOST_OCTAVES = 15, 120

trust = Trust("float32 products, which are slower")


def suit(features: Tensor, weight: Tensor) -> bool:
    """Whether both have one half-precision type, and the device multiplies it as it should."""
    dtype, device = weight.dtype, weight.device
    if features.dtype != dtype or dtype not in (torch.float16, torch.bfloat16):
        return False
    check = partial(_check, dtype, device)
    return 1 in weight.stride() and trust.holds(device, f"products of {dtype}", check)


def aligned(count: int) -> int:
    """A count of elements, rounded up to where a row of a factor may start."""
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def empty_block(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix whose rows are padded so that each starts aligned."""
    return torch.empty(rows, aligned(columns), dtype=dtype, device=device)[:, :columns]


def multiply(a: Tensor, b: Tensor, out: Tensor, *, add: bool) -> None:
    """Set `out` to a @ b, or add that to it. It may be float32, or of the factors' type."""
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(add))
    elif out.is_cpu:  # beside Triton's interpreter: torch has no such product there
        out.addmm_(a.float(), b.float(), beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


def narrow(gradient: Tensor, out: Tensor) -> Tensor:
    """Write a float32 block to float16, and return the power of two that it is in units of.

    If `out` has twice its rows, the further ones receive what rounding the first has lost.
    """
    rounded, lost = out[: len(gradient)], out[len(gradient) :]
    by_row = torch.linalg.vector_norm(gradient, np.inf, 1)
    largest = by_row.nan_to_num(0, 0).amax()  # a NaN row must not spoil the others
    unit: Tensor = (largest.log2().ceil() - _FLOAT16_OCTAVES).clamp(min=-_MOST_OCTAVES).exp2()
    torch.div(gradient, unit, out=rounded)
    if len(lost):
        lost.copy_((gradient / unit - rounded).nan_to_num_(0, 0, 0))
    return unit


def _check(dtype: torch.dtype, device: torch.device) -> None:
    """Raise if the device rounds a product's sums, on integers that only float32 keeps exact."""
    left, right = map(torch.from_numpy, np.random.default_rng(0).integers(16, size=(2, 33, 67)))
    a, b = left.to(device, dtype), right.to(device, dtype)
    for x, y, true in ((a, b.T, left @ right.T), (a.T, b, left.T @ right)):
        out = empty_block(len(x), len(x), torch.float32, device).fill_(np.nan)
        multiply(x, y, out, add=False)
        multiply(x, y, out, add=True)
        self_check.require_close(out, 2 * true, true, "a matrix product")
