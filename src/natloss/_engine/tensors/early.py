"""Gradients that are made in the forward pass, for an upstream gradient of 1, and scaled later.

They spare a head one product, and a loss on scores one sweep.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from natloss._engine.tensors.call import Call, Tensors, first_of, has_head
from natloss._engine.tensors.execution import Gradients, in_own_types, working_type


def pays(call: Call, tensors: Tensors, wanted: Sequence[bool], *, reads_upstream: bool) -> bool:
    """`reads_upstream` is whether the backward pass may look at its upstream gradient's value."""
    if not (call.gives_one_number and any(wanted)):
        return False
    if has_head(tensors):
        return True
    # On scores it pays only where an upstream gradient of 1 can be seen, and the scaling skipped.
    # A half-precision gradient could underflow before a loss scale reached it.
    q, is_fused = first_of(tensors), call.measure == "cross_entropy" and not wanted[0]
    return is_fused and reads_upstream and q.is_cpu and q.dtype == working_type(call)


def factor_of(upstream: Tensor | None) -> Tensor | float | None:
    """None if scaling in place will not do: an uncounted row's 0 would not survive it."""
    if upstream is None or not upstream.is_cpu:
        return upstream
    factor: float = upstream.item()
    return factor if math.isfinite(factor) else None


def scaled_in_place(early: Tensors, factor: Tensor | float, tensors: Tensors) -> Gradients:
    """`data` has a version of its own, so a retained graph does not object."""
    gradients = [None if gradient is None else gradient.data for gradient in early]
    if isinstance(factor, Tensor) or factor != 1:
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(factor)
    return in_own_types(gradients, tensors) if has_head(tensors) else gradients


def scaled(
    early: Sequence[Tensor], factor: Tensor, tensors: Tensors, wanted: Sequence[bool]
) -> Gradients:
    """For a trace, which can neither write to what it has saved nor look at the factor."""
    gradients = [
        torch.where(gradient == 0, 0, gradient * factor) if wants else None
        for gradient, wants in zip(early, wanted, strict=True)
    ]
    return in_own_types(gradients, tensors)
