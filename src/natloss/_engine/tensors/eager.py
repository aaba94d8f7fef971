"""Autograd for plain eager calls, which skip the cost of torch's dispatcher."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from natloss._engine.plans import Plan, backend_for, plan_for
from natloss._engine.tensors import execution, higher_order, operators
from natloss._engine.tensors.fused_forward_backward import to_make_in_forward
from natloss._kernels import arrays
from natloss._kernels.protocol import ARRAYS, DIFFERENTIABLE, Operands, Spec

_TENSORS = len(ARRAYS)


@arrays.untraced
def apply(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Run a call on plain tensors, and record it for autograd if a gradient is needed."""
    plan, tensors = plan_for(spec, backend_for(operands.scores())), operands.arrays()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        results: tuple[Tensor, ...] = _Measure.apply(*tensors, (plan, operands[:3]))
        return results
    # `detach` also unwraps a tensor that has outlived a transform, as autograd would have.
    detached = operands.with_arrays(higher_order.detached(tensors))
    return tuple(execution.forward(plan, detached)[0])


class _Measure(torch.autograd.Function):
    """A call in autograd. It takes the tensors, and then the plan with the sizes and options."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, (plan, numbers) = arguments[:-1], arguments[-1]
        operands = Operands(*numbers, *tensors)
        wanted = tuple(compress(DIFFERENTIABLE, ctx.needs_input_grad))
        early = to_make_in_forward(plan.spec, operands, wanted, plan.backend_name, True)
        results, made = execution.forward(plan, operands, early, in_halves=True)
        ctx.call = plan, numbers, wanted, tuple(made), count()
        # Saved rather than kept as attributes, so that a checkpoint can drop them.
        save(ctx, tensors, *made.values())
        return tuple(results)

    @staticmethod
    @arrays.untraced
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, numbers, wanted, names, uses = ctx.call
        saved = restore(ctx)
        operands = Operands(*numbers, *saved[:_TENSORS])
        made = dict(zip(names, saved[_TENSORS:], strict=True))
        factor = None
        if "row_totals" in made:
            operands = operands._replace(**made)
        elif made and _is_plain(upstream):
            factor = _as_factor(upstream[0])
        if factor is None:
            gradients = differentiate(plan, operands, upstream, wanted)
        else:
            if next(uses):  # an earlier pass has taken them: remake them, for the same bits
                made = execution.forward(plan, operands, wanted, in_halves=True)[1]
            gradients = execution.in_own_types(made, operands, factor)
        return *map(gradients.get, ARRAYS), None


@arrays.untraced
def differentiate(
    plan: Plan, operands: Operands, upstream: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    """Compute a call's gradients from its inputs, through an operator if a transform is active."""
    upstream = upstream[: plan.facts.outputs or 1]
    if all(part is None for part in upstream):
        return {}
    if _is_plain(upstream):
        return execution.backward(plan, operands, upstream, wanted)
    # Autograd will not save a tensor from `inference_mode` for a second derivative.
    copies = [t.clone() if t is not None and t.is_inference() else t for t in operands.arrays()]
    operands = operands.with_arrays([*copies, operands.row_totals])
    return operators.differentiate(plan.spec, operands, upstream, wanted)


def save(ctx: Any, tensors: Sequence[Tensor | None], *others: Tensor) -> None:
    """Save tensors for `restore`. Autograd refuses those from `inference_mode`, which are kept."""
    ctx.kept = kept = {}
    for position, tensor in enumerate(tensors):
        if tensor is not None and tensor.is_inference():
            kept[position] = tensor
    if kept:
        tensors = [None if position in kept else tensor for position, tensor in enumerate(tensors)]
    ctx.save_for_backward(*tensors, *others)
    ctx.set_materialize_grads(False)


def restore(ctx: Any) -> Sequence[Any]:
    """The tensors that `save` was given, in the same order."""
    saved, kept = ctx.saved_tensors, ctx.kept
    return [kept.get(position, tensor) for position, tensor in enumerate(saved)] if kept else saved


def _as_factor(upstream: Tensor | None) -> Tensor | float | None:
    """What scales the forward pass's gradients, or None if it would spoil an uncounted row's 0."""
    if upstream is None or not upstream.is_cpu:
        return upstream
    factor: float = upstream.item()
    return factor if math.isfinite(factor) else None


def _is_plain(upstream: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass runs without `create_graph`, `is_grads_batched` or a transform."""
    is_batched = any(part is not None and is_legacy_batchedtensor(part) for part in upstream)
    is_recorded = torch.is_grad_enabled() or higher_order.may_have_tangent(upstream)
    return not (is_batched or is_recorded) and arrays.is_plain_eager(upstream)
