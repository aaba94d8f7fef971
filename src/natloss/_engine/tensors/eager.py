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
        ctx.call, ctx.wanted, ctx.has_handed_over = call, wanted, False
        ctx.has_early = records and any(wanted) and _starts_early(call, tensors, wanted)
        results, early = execution.forward(call, tensors, wanted if ctx.has_early else ())
        # Saved rather than kept as attributes, so that a checkpoint can drop them.
        ctx.save_for_backward(*savable(ctx, tensors), *early)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_arrays.untraced
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, early = saved[: jobs.ARRAYS], saved[jobs.ARRAYS :]
        if ctx.unsaved:
            tensors = [ctx.unsaved.get(position, tensor) for position, tensor in enumerate(tensors)]
        upstream = upstream[: execution.MOST_UPSTREAM]
        if all(part is None for part in upstream):
            gradients: Gradients = [None] * jobs.DIFFERENTIABLE
        elif torch.is_grad_enabled() or not _is_plain(upstream):
            gradients = operators.differentiate(ctx.call, tensors, upstream, ctx.wanted)
        elif ctx.has_early and (factor := _early_factor(upstream[0])) is not None:
            if ctx.has_handed_over:  # made the same way again, so that the bits are the same
                early = execution.forward(ctx.call, tensors, ctx.wanted)[1]
            ctx.has_handed_over = True
            gradients = _scaled(early, factor)
            if has_head(tensors):
                gradients = execution.in_own_types(gradients, tensors)
        else:
            gradients = execution.backward(ctx.call, tensors, upstream, ctx.wanted)
        return None, None, *gradients, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(execution.FORWARD_MODE)


def savable(ctx: Any, tensors: Tensors) -> Tensors:
    """Autograd refuses to save a teacher's output from `inference_mode`, so that is just kept."""
    ctx.unsaved = {k: t for k, t in enumerate(tensors) if t is not None and t.is_inference()}
    if not ctx.unsaved:
        return tensors
    return [None if position in ctx.unsaved else tensor for position, tensor in enumerate(tensors)]


def _is_plain(upstream: Tensors) -> bool:
    """`is_grads_batched` has a `vmap` of its own, which only shows in its tensors."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return _arrays.is_plain_eager(*upstream) and not any(
        is_batched(part) for part in upstream if part is not None
    )


def _starts_early(call: Call, tensors: Tensors, wanted: tuple[bool, ...]) -> bool:
    """Gradients made in the forward pass spare a head one product, and a loss one sweep."""
    if not execution.can_start_early(call):
        return False
    if has_head(tensors):
        return True
    q = tensors[3]
    # A half-precision gradient could underflow before a loss scale reached it. And only the CPU can
    # see that the upstream gradient is 1, and skip the sweep that would scale it.
    is_in_range = q is not None and q.is_cpu and q.dtype == execution.working_type(call)
    is_fused = call.measure == "cross_entropy" and not wanted[0]
    return is_fused and is_in_range


def _early_factor(upstream: Tensor | None) -> Tensor | float | None:
    """None if early gradients will not do: an uncounted row's 0 would not survive the scaling."""
    if upstream is None or not upstream.is_cpu:
        return upstream
    factor: float = upstream.item()
    return factor if math.isfinite(factor) else None


def _scaled(early: Tensors, factor: Tensor | float) -> Gradients:
    """In place. `data` has a version of its own, so a retained graph does not object."""
    gradients = [None if gradient is None else gradient.data for gradient in early]
    if isinstance(factor, Tensor) or factor != 1:
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(factor)
    return gradients
