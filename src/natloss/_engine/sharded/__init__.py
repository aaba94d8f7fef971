"""Calls that hold a `DTensor`: each rank measures its own part, and the parts are joined."""

from __future__ import annotations

import torch
from torch import Tensor

from natloss._engine.sharded import split_classes, split_rows
from natloss._engine.sharded.sharding import Sharding
from natloss._kernels.arrays import untraced
from natloss._kernels.protocol import Operands, Spec


@untraced
def evaluate(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    """Each output of the measure as a `DTensor`, which is sharded as the call's rows are."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "natloss does not take a DTensor under torch.func. Use backward or autograd.grad."
        )
    sharding = Sharding(spec, operands)
    split = split_classes if sharding.class_dims else split_rows
    return tuple(map(sharding.distributed, split.evaluate(spec, sharding)))
