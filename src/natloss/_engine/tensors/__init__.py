"""Jobs that hold tensors: onto one device, through autograd, and to that device's back end."""

from __future__ import annotations

import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine.tensors import eager, operators
from natloss._engine.tensors.adoption import adopt
from natloss._engine.tensors.call import Call, Tensors
from natloss._kernels.protocol import Job


def evaluate(job: Job) -> tuple[Tensor, ...]:
    return _apply(*adopt(job))


def one_hot(job: Job) -> Tensor:
    call, tensors = adopt(job)
    labels = tensors[0]
    assert labels is not None and job.classes is not None
    # The labels' own entropy is 0, or raises for a bad one, or is NaN where it cannot.
    (blank,) = _apply(call, tensors)
    classes = torch.arange(job.classes, device=labels.device)
    return blank[..., None] + (labels[..., None].long() == classes)


def _apply(call: Call, tensors: Tensors) -> tuple[Tensor, ...]:
    if not torch.compiler.is_compiling() and _arrays.is_plain_eager(*tensors):
        return eager.apply(call, tensors)
    return operators.apply(call, tensors)
