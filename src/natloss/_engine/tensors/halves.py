"""A weight's float32 gradient as `Halves`: saving it for the backward pass, and casting it there.

Cast whole, it would be held in both types at once. Here the result takes the upper half's memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from natloss._kernels.protocol import Halves

Gradient = Tensor | Halves | None


def flattened(gradients: Sequence[Gradient]) -> list[Tensor | None]:
    """Two entries for each gradient, as autograd saves only tensors."""
    return [part for g in gradients for part in (g if isinstance(g, Halves) else (g, None))]


def unflattened(parts: Sequence[Tensor | None]) -> list[Gradient]:
    """The inverse of `flattened`."""
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [upper if lower is None else Halves(upper, lower) for upper, lower in pairs]


def joined(halves: Halves, dtype: torch.dtype, factor: Tensor | float = 1.0) -> Tensor:
    """The whole matrix times `factor`, rounded once to half precision. It destroys the halves."""
    upper, lower = halves.upper.data, halves.lower.data
    rows, width = upper.shape
    whole: Tensor = upper.view(-1).view(dtype).view(2 * rows, width)[: rows + len(lower)]
    # Rows a to b land on float32 rows a/2 to b/2, which are spent if b <= 2a. The first are copied.
    edges = [-(-rows // 2**halvings) for halvings in range(4, -1, -1)]
    whole[: edges[0]] = upper[: edges[0]] * factor
    for start, stop in pairwise(edges):
        torch.mul(upper[start:stop], factor, out=whole[start:stop])
    torch.mul(lower, factor, out=whole[rows:])
    return whole.data
