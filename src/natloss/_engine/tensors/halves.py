"""Casts a weight's float32 gradient that has been made in two halves.

Cast whole, it would be held in both types at once. Here the result takes the upper half's memory.
"""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


def joined(
    upper: Tensor, lower: Tensor, dtype: torch.dtype, factor: Tensor | float = 1.0
) -> Tensor:
    """Stack two float32 halves, times `factor`, in half precision. It overwrites them."""
    upper, lower = upper.data, lower.data
    rows, width = upper.shape
    whole: Tensor = upper.view(-1).view(dtype).view(2 * rows, width)[: rows + len(lower)]
    # Rows a to b land on float32 rows a/2 to b/2, which are spent if b <= 2a. The first are copied.
    edges = [-(-rows // 2**halvings) for halvings in range(4, -1, -1)]
    whole[: edges[0]] = upper[: edges[0]] * factor
    for start, stop in pairwise(edges):
        torch.mul(upper[start:stop], factor, out=whole[start:stop])
    torch.mul(lower, factor, out=whole[rows:])
    return whole.data
