"""The short way for a small eager call on CPU tensors, with autograd of its own."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from natloss._engine import direct, plans
from natloss._engine.tensors import eager
from natloss._kernels import arrays
from natloss._kernels.measures import Side
from natloss._kernels.protocol import SIDES, Operands, Spec

_TORCH = direct.Library(
    Tensor.data_ptr,
    Tensor.is_contiguous,
    torch.empty_like,
    lambda dtype: arrays.view_of(torch.empty(0, dtype=dtype, device="cpu")).dtype,
    lambda dtype: getattr(torch, dtype.name),
    Tensor.new_empty,
    Tensor.new_full,
    lambda tensor, dtype: tensor.to(dtype).contiguous(),
)
_NO_HEADS = (None,) * 4
_PLAIN = (Tensor, torch.nn.Parameter)
_compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


class _BadRowError(RuntimeError):
    """The general way will say what is wrong."""


def apply(spec: Spec, operands: Operands) -> tuple[Tensor, ...] | None:
    """The results, or None for a call that has to go the general way."""
    if is_dynamo_compiling() or _is_watched() or plans.is_backend_chosen():
        return None
    p, q = operands.p, operands.q
    for tensor in (p, q, operands.sample_weight, operands.class_weight):
        if tensor is not None and not (
            type(tensor) in _PLAIN
            and tensor.is_cpu
            and not tensor.is_neg()
            and not tensor._is_zerotensor()
        ):
            return None
    if (plan := direct.plan_for(spec, operands, _TORCH)) is None:
        return None
    try:
        if torch.is_grad_enabled() and (q.requires_grad or (p is not None and p.requires_grad)):
            results: tuple[Tensor, ...] = _record(p, q, (plan, operands))
            return results
        found = plan.run(operands)
    except RuntimeError:  # also from a tensor that has no memory, or cannot be saved
        return None
    return found and _as_results(found[0])


def _is_watched() -> bool:
    """Whether a transform, mode, tracer or compiler of torch's is waiting to see the call."""
    return bool(
        _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _compiler_callback()
        or forward_ad._current_level >= 0
    )


def _as_results(values: list[Tensor]) -> tuple[Tensor, ...]:
    """Several results may be views of one tensor, which could not be changed in place."""
    return (values[0],) if len(values) == 1 else tuple([value.data for value in values])


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Tensor | None, q: Tensor, call: Any) -> tuple[Tensor, ...]:
        plan, operands = call
        is_fused = plan.can_fuse and not ctx.needs_input_grad[0]
        if (found := plan.run(operands, "q" if is_fused else None)) is None:
            raise _BadRowError
        ctx.call = [plan, operands[:3], is_fused]
        ctx.save_for_backward(p, q, operands.sample_weight, operands.class_weight, found[1])
        ctx.set_materialize_grads(False)
        return _as_results(found[0])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (plan, numbers, is_unspent), first = ctx.call, upstream[0]
        p, q, sample_weight, class_weight, made = ctx.saved_tensors
        factor = math.nan
        if plan.gradients and type(first) is Tensor and not is_legacy_batchedtensor(first):
            factor = math.nan if torch.is_grad_enabled() or _is_watched() else first.item()
        if is_unspent and math.isfinite(factor):
            ctx.call[2] = False
            # `data` has a version of its own, so a retained graph does not object.
            return None, made.data if factor == 1 else made.data.mul_(factor), None
        operands = Operands(*numbers).with_arrays((p, q, *_NO_HEADS, sample_weight, class_weight))
        wanted = [side for side, needs in zip(SIDES, ctx.needs_input_grad, strict=False) if needs]
        gradients = _gradients(plan, operands, wanted, factor, made is not None)
        if gradients is None:
            general = plans.plan_for(plan.spec, "numba")
            gradients = eager.differentiate(general, operands, upstream, wanted)
        return gradients.get("p"), gradients.get("q"), None


def _gradients(
    plan: direct.DirectPlan, operands: Operands, wanted: list[Side], factor: float, is_fused: bool
) -> dict[str, Tensor] | None:
    """The backward pass for one upstream number, or None if it has to go the general way."""
    # A hook may have given back the saved tensors in another form.
    if not math.isfinite(factor) or direct.plan_for(plan.spec, operands, _TORCH) is not plan:
        return None
    gradients: dict[str, Tensor] = {}
    for side in wanted:
        # A second backward pass has the same bits as the first.
        found = side in plan.gradients and plan.run(operands, side, 1.0 if is_fused else factor)
        if not found:
            return None
        gradients[side] = found[1].mul_(factor) if is_fused else found[1]
    return gradients


# `Function.apply` would only look again for transforms, which takes a tenth of a small call.
_record = super(torch.autograd.Function, _Measure).apply
