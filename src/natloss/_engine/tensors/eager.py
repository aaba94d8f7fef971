"""Autograd for plain eager calls, which skip the cost of torch's dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine import jobs
from natloss._engine.tensors import early, execution, halves, operators
from natloss._engine.tensors.call import Call, Tensors
from natloss._engine.tensors.execution import Gradients


@_arrays.untraced
def apply(call: Call, tensors: Tensors) -> tuple[Tensor, ...]:
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            (records and tensor.requires_grad) or _arrays.has_tangent(tensor)
        ):
            results: tuple[Tensor, ...] = _Measure.apply(call, *tensors)
            return results
    # `detach` also unwraps a tensor that has outlived a transform, as autograd would have.
    return tuple(execution.forward(call, [None if t is None else t.detach() for t in tensors])[0])


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        wanted = ctx.needs_input_grad[1 : 1 + jobs.DIFFERENTIABLE]
        ctx.call, ctx.wanted, ctx.has_handed_over = call, wanted, False
        ctx.has_early = early.should_compute_gradient_in_forward(
            call, tensors, wanted, reads_upstream=True
        )
        saves_totals = early.should_save_row_totals(call, tensors, wanted)
        totals = early.new_row_totals(call, tensors) if saves_totals else None
        made_now = wanted if ctx.has_early else ()
        results, made = execution.forward(call, tensors, made_now, totals, True)
        # Saved rather than kept as attributes, so that a checkpoint can drop them.
        ctx.save_for_backward(*savable(ctx, tensors), totals, *halves.flattened(made))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @_arrays.untraced
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, (totals, *parts) = saved[: jobs.ARRAYS], saved[jobs.ARRAYS :]
        if ctx.unsaved:
            tensors = [ctx.unsaved.get(position, tensor) for position, tensor in enumerate(tensors)]
        upstream = upstream[: execution.MOST_UPSTREAM]
        if all(part is None for part in upstream):
            gradients: Gradients = [None] * jobs.DIFFERENTIABLE
        elif torch.is_grad_enabled() or not _is_plain(upstream):
            gradients = operators.differentiate(ctx.call, tensors, upstream, ctx.wanted)
        elif ctx.has_early and (factor := early.factor_of(upstream[0])) is not None:
            made = halves.unflattened(parts)
            if ctx.has_handed_over:  # made the same way again, so that the bits are the same
                made = execution.forward(ctx.call, tensors, ctx.wanted, None, True)[1]
            ctx.has_handed_over = True
            gradients = execution.in_own_types(made, tensors, factor)
        else:
            gradients = execution.backward(ctx.call, tensors, upstream, ctx.wanted, totals)
        return None, *gradients, None, None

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
