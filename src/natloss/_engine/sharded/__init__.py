"""Calls that hold a `DTensor`: each rank measures its own part, and the parts are joined."""

from __future__ import annotations

import torch
from torch import Tensor

from natloss._engine.sharded import split_classes, split_rows
from natloss._engine.sharded.layout import Layout
from natloss._kernels.protocol import Operands, Spec


def evaluate(spec: Spec, operands: Operands) -> tuple[Tensor, ...]:
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "natloss does not take a DTensor under torch.func. Use backward or autograd.grad."
        )
    layout = Layout(spec, operands)
    split = split_classes if layout.class_dims else split_rows
    return tuple(map(layout.distributed, split.evaluate(spec, layout)))
