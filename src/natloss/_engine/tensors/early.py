"""What the forward pass makes early for the backward pass.

Gradients, for an upstream gradient of 1, spare a head one product and a loss on the CPU one sweep.
On a GPU, a loss on logits saves a few totals of each row instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from natloss._engine.backends import uses_triton
from natloss._engine.jobs import Q_PARTS
from natloss._engine.tensors.call import Call, Tensors, first_of, has_head
from natloss._engine.tensors.execution import Gradients, working_type
from natloss._kernels.protocol import NORMALISERS, ROW_TOTALS

# A row of at most this many classes is still in cache for a second sweep.
_SHORT_ROW = 1024


def should_compute_gradient_in_forward(
    call: Call, tensors: Tensors, wanted: Sequence[bool], *, reads_upstream: bool
) -> bool:
    """Whether early gradients save work.

    `reads_upstream` is whether the backward pass may look at its upstream gradient's value.
    """
    if not (call.gives_one_number and any(wanted)):
        return False
    if has_head(tensors):
        return True
    # On scores it pays only where an upstream gradient of 1 can be seen, and the scaling skipped.
    # A half-precision gradient could underflow before a loss scale reached it.
    q, is_fused = first_of(tensors), call.measure == "cross_entropy" and not wanted[0]
    is_on_cpu = reads_upstream and q.is_cpu and not uses_triton(q)
    return is_fused and is_on_cpu and q.dtype == working_type(call)


def should_save_row_totals(call: Call, tensors: Tensors, wanted: Sequence[bool]) -> bool:
    """Whether a Triton kernel could make the gradient by q from the forward pass's totals."""
    if not wanted[Q_PARTS.start] or not uses_triton(first_of(tensors)):
        return False
    has_soft_p = tensors[0] is not None and call.p_kind != "labels"
    if has_head(tensors) or call.measure in NORMALISERS or call.in_float64:
        return False
    if call.q_kind != "logits" or (has_soft_p and call.measure != "cross_entropy"):
        return False
    return call.classes is not None and call.classes > _SHORT_ROW


def new_row_totals(call: Call, tensors: Tensors) -> Tensor:
    """Room for `Job.row_totals`."""
    return first_of(tensors).new_full((*call.batch, ROW_TOTALS), math.nan, dtype=torch.float32)


def factor_of(upstream: Tensor | None) -> Tensor | float | None:
    """What to scale early gradients by, or None if an uncounted row's 0 would not survive it."""
    if upstream is None or not upstream.is_cpu:
        return upstream
    factor: float = upstream.item()
    return factor if math.isfinite(factor) else None


def scaled(
    early: Sequence[Tensor], factor: Tensor, tensors: Tensors, wanted: Sequence[bool]
) -> Gradients:
    """Scaled copies of early gradients, for a trace: it cannot write to what it has saved."""
    return [
        torch.where(gradient == 0, 0, gradient * factor).to(tensor.dtype)
        if wants and tensor is not None
        else None
        for gradient, tensor, wants in zip(early, tensors, wanted, strict=False)
    ]
