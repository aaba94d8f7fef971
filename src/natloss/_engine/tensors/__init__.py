"""Calls that hold tensors: onto one device, through autograd, and to that device's back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss._engine import linear
from natloss._engine.plans import backend_for
from natloss._engine.tensors import (
    conversion,
    direct,
    eager,
    higher_order,
    means,
    operators,
    schema,
)
from natloss._kernels import arrays
from natloss._kernels.protocol import LABELS, Array, Operands, Spec

__all__ = ["direct", "evaluate", "one_hot", "select", "visit_logits"]


def evaluate(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Each output of the measure as a tensor, recorded for autograd."""
    spec, operands = conversion.on_one_device(spec, operands)
    if spec.weighs_mean_by_label and spec.reduction == "mean":
        (total,) = _apply(spec.summed(), operands)
        return (means.divide(total, _label_weights(operands, total.dtype).sum()),)
    return _apply(spec, operands)


def one_hot(spec: Spec, operands: Operands) -> Tensor:
    spec, operands = conversion.on_one_device(spec, operands)
    # The labels' own entropy is 0, or raises for a bad one, or is NaN where it cannot.
    (blank,) = _apply(spec, operands)
    classes = torch.arange(operands.classes or 0, device=blank.device)
    rows: Tensor = blank[..., None] + (operands.p[..., None].long() == classes)
    return rows


def select(spec: Spec, operands: Operands, k: int) -> tuple[Tensor, ...]:
    spec, operands = conversion.on_one_device(spec, operands)
    operands = operands.with_arrays(higher_order.detached(operands.arrays()))
    return tuple(torch.ops.natloss.top_k.default(k, *schema.packed(spec, operands, ())))


def visit_logits(
    operands: Operands, dtype: np.dtype[Any], visit: Callable[[Array, list[Tensor]], None]
) -> None:
    def visit_rows(positions: Any, block: Operands) -> None:
        logits = [conversion.as_tensor(side) for side in (block.p, block.q) if side is not None]
        visit(arrays.as_numpy(positions), logits)

    if not operands.has_head():
        visit_rows(np.arange(len(operands.q)), operands)
        return
    loop = linear.Loop(conversion.for_backend(operands, backend_for(operands.q)), dtype, ())
    loop.run(lambda block: visit_rows(block.positions, block.operands))


def _apply(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Run a call, and let autograd differentiate it in any mode."""
    is_constant = spec.q in (None, "top_k") and spec.p in (None, "top_k", *LABELS)
    if is_constant or not higher_order.may_have_tangent(operands.arrays()):
        return _run(spec, operands)
    exact = _run(spec, operands.with_arrays(higher_order.detached(operands.arrays())))
    return higher_order.attach_to_results(spec, operands, exact)


def _run(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Run a call eagerly, or through an operator if a compiler or transform has to see it."""
    if not torch.compiler.is_compiling():
        if arrays.is_plain_eager(operands.arrays()):
            return eager.apply(spec, operands)
        return operators.apply(spec, operands, operators.through_function)
    if torch._C._are_functorch_transforms_active():
        from natloss._engine.tensors import compiled  # noqa: PLC0415 - it imports the compiler

        return operators.apply(spec, operands, compiled.through_function)
    return operators.apply(spec, operands, torch.ops.natloss.measure.default)


def _label_weights(operands: Operands, dtype: torch.dtype) -> Tensor:
    """The class weight of each label, or 0 where it is ignored."""
    labels, weight = operands.p.long(), operands.class_weight
    of_rows = weight[labels.clamp(0, len(weight) - 1)].to(dtype)
    return torch.where(labels == operands.options.ignore, 0, of_rows)
