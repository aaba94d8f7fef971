"""Makes one call on whole tensors, here, or on DTensors, in several ranks."""

import math
import os
from dataclasses import is_dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import oracle
import ranks
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import natloss as nl
import natloss.torch

torch.set_num_threads(1)


class Outcome(NamedTuple):
    results: list[torch.Tensor]
    #: Of the sum of the results, each times fixed factors, by name.
    gradients: dict[str, torch.Tensor]
    placements: Any = None


def placed(tensor, mesh, axes):
    """Sharded on the axis given for each dimension of the mesh, or replicated for None."""
    placements = [Replicate() if axis is None else Shard(axis % tensor.ndim) for axis in axes]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def make(call, tensors, wrt, axes=None, shape=(), backend="", factors=None):
    """`call` is an expression in the tensors' names, as a lambda would not pickle."""
    given = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, own_axes in (axes or {}).items():
        given[name] = placed(given[name], ranks.mesh(*shape), own_axes)
    leaves = {name: given[name].requires_grad_() for name in wrt}
    with mock.patch.dict(os.environ, NATLOSS_BACKEND=backend):
        found = eval(call, {"nl": nl, "drop_ins": natloss.torch, "torch": torch, **given})
        found = list(vars(found).values()) if is_dataclass(found) else found
        found = [found] if isinstance(found, torch.Tensor) else list(found)
        placements = [result.placements for result in found] if axes else None
        results = [result.full_tensor() if axes else result for result in found]
        if leaves:
            _differentiate([result for result in results if result.requires_grad], factors)
    gradients = {name: _whole_gradient(leaf) for name, leaf in leaves.items()}
    return Outcome([result.detach() for result in results], gradients, placements)


def _differentiate(results, factors):
    generator = torch.Generator().manual_seed(0)
    upstream = [
        torch.rand(result.shape, generator=generator, dtype=torch.float64) + 0.5
        if factors is None
        else torch.as_tensor(factors[k]).expand(result.shape)
        for k, result in enumerate(results)
    ]
    torch.autograd.backward(
        results, [u.to(r.dtype) for u, r in zip(upstream, results, strict=True)]
    )


def _whole_gradient(leaf):
    assert type(leaf.grad) is type(leaf) and leaf.grad.dtype == leaf.dtype
    if not isinstance(leaf, DTensor):
        return leaf.grad
    # Before 2.13, torch itself replicates the gradient of uneven shards.
    cuts = zip(leaf.placements, leaf.device_mesh.shape, strict=True)
    sizes = list(leaf.shape)
    for placement, count in cuts:
        if placement.is_shard():
            sizes[placement.dim] /= count
    if torch.__version__ >= (2, 13) or not any(size % 1 for size in sizes):
        assert leaf.grad.placements == leaf.placements
    return leaf.grad.full_tensor()


def on_ranks(shape, axes, call, tensors, wrt=(), **options):
    """The outcome, which must be the same on every rank."""
    first, *others = ranks.run(math.prod(shape), make, call, tensors, wrt, axes, shape, **options)
    for other in others:
        torch.testing.assert_close(other[:2], first[:2], rtol=0, atol=0, equal_nan=True)
    return first


def assert_as_one_process(shape, axes, call, tensors, wrt=(), backend="portable", **options):
    """Results by relative error, and gradients relative to the largest entry of each."""
    found = on_ranks(shape, axes, call, tensors, wrt, backend=backend, **options)
    expected = make(call, tensors, wrt, backend="portable", **options)
    for result, true in zip(found.results, expected.results, strict=True):
        np.testing.assert_allclose(result, true, rtol=_bound(true), atol=0, strict=True)
    for name in wrt:
        gradient, true = found.gradients[name].double(), expected.gradients[name].double()
        largest = true.nan_to_num(0, 0, 0).abs().max().item() if true.numel() else 0
        bound = _bound(expected.gradients[name]) * largest
        np.testing.assert_allclose(gradient, true, rtol=0, atol=bound, err_msg=name, strict=True)
    return found


def _bound(tensor):
    """Half precision may round either way."""
    return oracle.BOUND.get(tensor.itemsize) or torch.finfo(tensor.dtype).eps
