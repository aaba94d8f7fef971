"""All that passes between ranks. `dims` are dimensions of the mesh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from natloss._engine.tensors import execution
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Shape


def gathered(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """Every rank's tensor, along a new first axis, in the order of the mesh."""
    stack = tensor[None].contiguous()
    for dim in reversed(dims):
        own, stack = stack, stack.new_empty((mesh.size(dim) * len(stack), *tensor.shape))
        if tensor.numel():
            dist.all_gather(list(stack.chunk(mesh.size(dim))), own, mesh.get_group(dim))
    return stack


def add_up(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """In place, if the tensor is contiguous."""
    tensor = tensor.contiguous()
    for dim in dims if tensor.numel() else ():
        dist.all_reduce(tensor, group=mesh.get_group(dim))
    return tensor


def total(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """The sum over ranks, all of which go on to differentiate the same function of it."""
    summed: Tensor = _Total.apply(tensor, mesh, dims) if dims else tensor
    return summed


def shared(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """A tensor that each rank puts to a different use, so that its gradient is their sum."""
    marked: Tensor = _Shared.apply(tensor, mesh, dims) if dims and tensor.requires_grad else tensor
    return marked


def refuse_second_derivative() -> None:
    """For a backward pass, which records a graph only under `create_graph`."""
    if torch.is_grad_enabled():
        raise NotImplementedError(execution.SECOND_DERIVATIVE)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
        return add_up(tensor.clone(), mesh, dims)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
        ctx.mesh, ctx.dims = mesh, dims
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative()
        # natloss has just made this gradient, so nobody else holds it.
        return add_up(gradient, ctx.mesh, ctx.dims), None, None


@contextmanager
def raising_together(mesh: DeviceMesh, shape: Shape) -> Iterator[None]:
    """If the body, which must not communicate, raises on one rank, all raise a `ValueError`.

    They also raise if their shapes differ. An accelerator would have to be waited on to find out,
    so there this does nothing, and bad data gives NaN.
    """
    if not devices.is_host(torch.device(mesh.device_type)):
        yield
        return
    fault = cause = None
    try:
        yield
    except Exception as error:  # noqa: BLE001 - or the other ranks would wait for ever
        fault, cause = str(error), error
        fault = fault if isinstance(error, ValueError) else f"{type(error).__name__}: {fault}"
    state = torch.tensor([fault is not None, hash(shape)], device="cpu")
    states = gathered(state, mesh, range(mesh.ndim))
    if states[:, 0].any() or (states != states[0]).any():
        raise ValueError(_explain(mesh, shape, fault)) from cause


def _explain(mesh: DeviceMesh, shape: Shape, fault: str | None) -> str:
    reports = [(mesh.get_rank(), shape, fault)]
    for dim in reversed(range(mesh.ndim)):
        lists: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(lists, reports, mesh.get_group(dim))
        reports = [report for some in lists for report in some]
    first_rank, first_shape, _ = reports[0]
    for rank, own_shape, _ in reports:
        if own_shape != first_shape:
            return (
                f"the whole input has shape {first_shape} on rank {first_rank}, but {own_shape} on "
                f"rank {rank}. For uneven shards, give DTensor.from_local the shape and stride. "
                "A plain tensor beside a DTensor must be the same on every rank."
            )
    return next(f"in the part that rank {rank} holds, {text}" for rank, _, text in reports if text)
