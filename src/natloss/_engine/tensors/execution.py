"""Runs a call on plain tensors. Those on the CPU reach the Numba kernels as NumPy views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine import backends, evaluation
from natloss._engine.tensors import halves, mkl
from natloss._engine.tensors.adoption import from_numpy
from natloss._engine.tensors.call import Call, Tensors, first_of, has_head, job_of
from natloss._kernels import thread_count
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Halves, Job

Gradients = list[Tensor | None]

#: The most results that a measure has, and of those, the most that are differentiable.
MOST_RESULTS, MOST_UPSTREAM = 4, 3

FORWARD_MODE = "natloss has no forward-mode derivatives. Use backward, grad, vjp or jacrev."
SECOND_DERIVATIVE = (
    "natloss has no second derivatives. For a gradient penalty or a Hessian, write that term "
    "with torch's own operators."
)


def working_type(call: Call) -> torch.dtype:
    return torch.float64 if call.in_float64 else torch.float32


def uses_numba(tensors: Tensors) -> bool:
    return not backends.chosen_name() and first_of(tensors).is_cpu


def forward(
    call: Call,
    tensors: Tensors,
    early: Sequence[bool] = (),
    row_totals: Tensor | None = None,
    in_halves: bool = False,
) -> tuple[list[Tensor], list[Any]]:
    """The results, and the gradients that `early` asks for, for an upstream gradient of 1.

    `row_totals` is filled for `backward`. `in_halves` allows a weight's gradient to be `Halves`.
    """
    job = job_for(call, tensors)
    job.row_totals, job.splits_weight_gradient = row_totals, in_halves
    gradients: list[Any] = []
    if any(early):
        values, gradients = evaluation.gradients(job, early, with_values=True)
    else:
        values = evaluation.values(job)
    if call.reduction == "none":
        return list(map(as_tensor, values)), as_tensors(gradients)
    return [_rounded(value, job, first_of(tensors)) for value in values], as_tensors(gradients)


def backward(
    call: Call,
    tensors: Tensors,
    upstream: Sequence[Tensor | None],
    wanted: Sequence[bool],
    row_totals: Tensor | None = None,
) -> Gradients:
    """The wanted gradients. `upstream` has an entry for each result, None if that was not used."""
    used = next(part for part in upstream if part is not None)
    filled: list[Any] = [used.new_zeros(()) if part is None else part for part in upstream]
    if not uses_numba(tensors):
        filled = list(map(_arrays.resolved, filled))
    elif call.gives_one_number:
        filled = [part.item() for part in filled]
    else:
        filled = list(map(_arrays.as_numpy, filled))
    job = job_for(call, tensors)
    job.row_totals, job.splits_weight_gradient = row_totals, True
    found = as_tensors(evaluation.gradients(job, wanted, filled)[1])
    return in_own_types(found, tensors) if has_head(tensors) else found


def in_own_types(
    gradients: Sequence[halves.Gradient], tensors: Tensors, factor: Tensor | float = 1.0
) -> Gradients:
    """Each gradient times `factor`, which is applied in place, and in the type of its tensor."""

    def finished(gradient: Tensor | Halves, dtype: torch.dtype) -> Tensor:
        if isinstance(gradient, Halves):
            return halves.joined(gradient, dtype, factor)
        scaled = gradient.data  # has a version of its own, so a retained graph does not object
        if isinstance(factor, Tensor) or factor != 1:
            scaled.mul_(factor)
        return scaled.to(dtype)

    return [
        None if gradient is None or tensor is None else finished(gradient, tensor.dtype)
        for gradient, tensor in zip(gradients, tensors, strict=False)
    ]


def job_for(call: Call, tensors: Tensors) -> Job:
    """The call as a job, on the sort of array that its back end takes."""
    if not uses_numba(tensors):
        return job_of(call, [None if t is None else _arrays.resolved(t.detach()) for t in tensors])
    job = job_of(call, [None if tensor is None else _arrays.as_numpy(tensor) for tensor in tensors])
    job.threads = thread_count.for_tensors()
    if has_head(tensors):
        job.product = mkl.product_for(job.threads)
    return job


def as_tensor(array: Any) -> Tensor:
    """A tensor that is no view to autograd, which would forbid changing it in place."""
    return array.data if isinstance(array, Tensor) else from_numpy(array)


def as_tensors(arrays: Sequence[Any]) -> list[Any]:
    return [a if a is None or isinstance(a, Halves) else as_tensor(a) for a in arrays]


def _rounded(value: Any, job: Job, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(devices.as_torch_type(job.dtype), copy=True)
    rounded = evaluation.to_working_type(value, job)
    if like.is_cpu:
        return torch.from_numpy(np.array(rounded))
    return like.new_full((), float(rounded), dtype=devices.as_torch_type(job.dtype))
