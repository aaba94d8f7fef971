"""Autograd for plain eager calls, which skip the cost of torch's dispatcher."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine import jobs
from natloss._engine.tensors import execution, operators
from natloss._engine.tensors.call import Call, Tensors, has_head
from natloss._engine.tensors.execution import Gradients


@_arrays.untraced
def apply(call: Call, tensors: Tensors) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = _Measure.apply(call, torch.is_grad_enabled(), *tensors)
    return results


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, records: bool, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[2 : 2 + jobs.DIFFERENTIABLE]
        ctx.call, ctx.wanted = call, wanted
        ctx.has_early = records and any(wanted) and _starts_early(call, tensors, wanted)
        results, early = execution.forward(call, tensors, wanted if ctx.has_early else ())
        # Saved rather than kept as attributes, so that a checkpoint can drop them.
        ctx.save_for_backward(*tensors, *early)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_arrays.untraced
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, early = saved[: jobs.ARRAYS], saved[jobs.ARRAYS :]
        upstream = upstream[: execution.MOST_UPSTREAM]
        has_early, ctx.has_early = ctx.has_early, False  # they can be handed over only once
        gradients: Gradients | None = None
        if all(part is None for part in upstream):
            gradients = [None] * jobs.DIFFERENTIABLE
        elif torch.is_grad_enabled() or not _arrays.is_plain_eager(*upstream):
            gradients = operators.differentiate(ctx.call, tensors, upstream, ctx.wanted)
        elif has_early:
            gradients = _handed_over(early, upstream[0], tensors)
        if gradients is None:
            gradients = execution.backward(ctx.call, tensors, upstream, ctx.wanted)
        return None, None, *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(execution.FORWARD_MODE)


def _starts_early(call: Call, tensors: Tensors, wanted: tuple[bool, ...]) -> bool:
    """Gradients made in the forward pass spare a head one product, and a loss one sweep."""
    if not execution.can_start_early(call):
        return False
    if has_head(tensors):
        return True
    q = tensors[3]
    # A half-precision gradient could underflow before a loss scale reached it.
    is_in_range = q is not None and q.dtype == execution.working_type(call)
    is_fused = call.measure == "cross_entropy" and not wanted[0]
    return is_fused and is_in_range and execution.uses_numba(tensors)


def _handed_over(early: Tensors, upstream: Any, tensors: Tensors) -> Gradients | None:
    """None if they must be made afresh: an uncounted row's 0 would not survive the scaling."""
    factor = upstream.item() if upstream.is_cpu else None
    if factor is not None and not math.isfinite(factor):
        return None
    # `data` has a version of its own, so a retained graph does not object to the change.
    gradients = [None if gradient is None else gradient.data for gradient in early]
    for gradient in gradients:
        if gradient is not None and factor != 1:
            gradient.mul_(upstream)
    return execution.in_own_types(gradients, tensors)
