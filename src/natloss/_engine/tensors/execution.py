"""Runs a call on plain tensors. Those on the CPU reach the Numba kernels as NumPy views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine import backends, evaluation
from natloss._engine.tensors import mkl
from natloss._engine.tensors.adoption import from_numpy
from natloss._engine.tensors.call import Call, Tensors, first_of, has_head, job_of
from natloss._kernels import thread_count
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Job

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
    call: Call, tensors: Tensors, early: Sequence[bool] = ()
) -> tuple[list[Tensor], Gradients]:
    """The results, and the gradients that `early` asks for, for an upstream gradient of 1."""
    job = job_for(call, tensors)
    gradients: list[Any] = []
    if any(early):
        values, gradients = evaluation.gradients(job, early, with_values=True)
    else:
        values = evaluation.values(job)
    if call.reduction == "none":
        return list(map(as_tensor, values)), as_tensors(gradients)
    return [_rounded(value, job, first_of(tensors)) for value in values], as_tensors(gradients)


def backward(
    call: Call, tensors: Tensors, upstream: Sequence[Tensor | None], wanted: Sequence[bool]
) -> Gradients:
    """`upstream` has an entry for each differentiable result, None if that was not used."""
    used = next(part for part in upstream if part is not None)
    filled: list[Any] = [used.new_zeros(()) if part is None else part for part in upstream]
    if not uses_numba(tensors):
        filled = list(map(_arrays.resolved, filled))
    elif call.gives_one_number:
        filled = [part.item() for part in filled]
    else:
        filled = list(map(_arrays.as_numpy, filled))
    _, gradients = evaluation.gradients(job_for(call, tensors), wanted, filled)
    found = as_tensors(gradients)
    return in_own_types(found, tensors) if has_head(tensors) else found


def in_own_types(gradients: Gradients, tensors: Tensors) -> Gradients:
    return [
        None if gradient is None or tensor is None else gradient.to(tensor.dtype)
        for gradient, tensor in zip(gradients, tensors, strict=False)
    ]


def job_for(call: Call, tensors: Tensors) -> Job:
    """With the sort of array that the back end takes."""
    if not uses_numba(tensors):
        return job_of(call, [None if t is None else _arrays.resolved(t.detach()) for t in tensors])
    job = job_of(call, [None if tensor is None else _arrays.as_numpy(tensor) for tensor in tensors])
    job.threads = thread_count.for_tensors()
    if has_head(tensors):
        job.product = mkl.product_for(job.threads)
    return job


def as_tensor(array: Any) -> Tensor:
    """Never a view to autograd, which would forbid changing it in place."""
    return array.data if isinstance(array, Tensor) else from_numpy(array)


def as_tensors(arrays: Sequence[Any]) -> Gradients:
    return [None if array is None else as_tensor(array) for array in arrays]


def _rounded(value: Any, job: Job, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(devices.as_torch_type(job.dtype), copy=True)
    rounded = evaluation.to_working_type(value, job)
    if like.is_cpu:
        return torch.from_numpy(np.array(rounded))
    return like.new_full((), float(rounded), dtype=devices.as_torch_type(job.dtype))
