"""The forward and backward pass of a call on plain tensors, outside autograd."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss._engine import evaluation
from natloss._engine.plans import Plan
from natloss._engine.tensors import halves
from natloss._engine.tensors.conversion import as_tensor, for_backend, working_type
from natloss._engine.tensors.fused_forward_backward import new_row_totals
from natloss._kernels import arrays
from natloss._kernels.protocol import DIFFERENTIABLE, Operands, Spec


def forward(
    plan: Plan, operands: Operands, early: Collection[str] = (), *, in_halves: bool = False
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """A call's results, and by name what `early` asks to be made for the backward pass."""
    made: dict[str, Tensor] = {}
    if "row_totals" in early:
        made, early = {"row_totals": new_row_totals(operands)}, ()
        operands = operands._replace(row_totals=made["row_totals"])
    native = for_backend(operands, plan.backend_name)
    if early:
        values, found = evaluation.gradients(
            plan, native, early, with_values=True, in_halves=in_halves
        )
        made = dict(zip(found, map(as_tensor, found.values()), strict=True))
    else:
        values = evaluation.values(plan, native)
    if plan.spec.reduction == "none":
        return list(map(as_tensor, values)), made
    return [_rounded(value, plan.spec, operands.scores()) for value in values], made


def backward(
    plan: Plan, operands: Operands, upstream: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    """A call's gradients by name. `upstream` has None for each output that was not used."""
    used = next(part for part in upstream if part is not None)
    factors: list[Any] = [used.new_zeros(()) if part is None else part for part in upstream]
    if plan.backend_name != "numba":
        factors = list(map(arrays.resolved, factors))
    elif plan.spec.reduction != "none" and len(factors) == 1:
        factors = [used.item()]
    else:
        factors = list(map(arrays.view_of, factors))
    native = for_backend(operands, plan.backend_name)
    _, gradients = evaluation.gradients(plan, native, wanted, factors, in_halves=True)
    found = {name: as_tensor(gradient) for name, gradient in gradients.items()}
    return in_own_types(found, operands) if operands.has_head() else found


def in_own_types(
    gradients: Mapping[str, Tensor], operands: Operands, factor: Tensor | float = 1.0
) -> dict[str, Tensor]:
    """Scale each gradient by `factor`, in place, and cast it to the type of its tensor."""
    found = {}
    for name, gradient in gradients.items():
        if name not in DIFFERENTIABLE:
            continue
        dtype = operands.array(name).dtype
        if (lower := gradients.get(name + "_lower")) is not None:
            found[name] = halves.joined(gradient, lower, dtype, factor)
            continue
        scaled = gradient.data  # has a version of its own, so a retained graph does not object
        if isinstance(factor, Tensor) or factor != 1:
            scaled.mul_(factor)
        found[name] = scaled if scaled.dtype is dtype else scaled.to(dtype)
    return found


def _rounded(value: Any, spec: Spec, like: Tensor) -> Tensor:
    """A reduced value as a tensor of the working type."""
    if isinstance(value, Tensor):
        return value.to(working_type(spec), copy=True)
    rounded = evaluation.to_working_type(value, spec)
    if like.is_cpu:
        return torch.from_numpy(np.array(rounded))
    return like.new_full((), float(rounded), dtype=working_type(spec))
