"""All communication between ranks. Throughout, `dims` lists dimensions of the mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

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
    """Sum a tensor over ranks, outside autograd. A contiguous one is overwritten."""
    tensor = tensor.contiguous()
    for dim in dims if tensor.numel() else ():
        dist.all_reduce(tensor, group=mesh.get_group(dim))
    return tensor


def total(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """The sum over ranks, all of which go on to differentiate the same function of it."""
    return _step(tensor, lambda own: add_up(own.clone(), mesh, dims)) if dims else tensor


def with_summed_gradient(tensor: Tensor, mesh: DeviceMesh, dims: Sequence[int]) -> Tensor:
    """A view of a tensor that each rank puts to its own use, so that their gradients are added."""

    def backward(gradient: Tensor) -> Tensor:
        refuse_create_graph()
        return add_up(gradient, mesh, dims)  # natloss has just made it, so nobody else holds it

    is_shared = dims and tensor.requires_grad
    return _step(tensor, lambda own: own.view_as(own), backward) if is_shared else tensor


def awaited(array: Any) -> Any:
    """Wait for a collective's result, if tensor parallelism has handed on one still in flight."""
    is_pending = isinstance(array, AsyncCollectiveTensor)
    return _step(array, lambda pending: pending.wait().detach()) if is_pending else array


def refuse_create_graph() -> None:
    """Raise if the running backward pass records a graph, as it does for a second derivative."""
    if torch.is_grad_enabled():
        refuse_higher_order()


def refuse_higher_order(ctx: Any = None, *grad_inputs: Any) -> Any:
    """Raise. It also serves as the `jvp` of an autograd function."""
    raise NotImplementedError(
        "natloss has no second or forward-mode derivatives for a DTensor. Pass its to_local() if "
        "only rows are sharded, or else its full_tensor()."
    )


class _Step(torch.autograd.Function):
    """Applies one given function to a tensor, and another, if there is one, to its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Any, backward: Any = None) -> Any:
        ctx.change = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.change is None else ctx.change(gradient), None, None


_step: Callable[..., Tensor] = _Step.apply


@contextmanager
def raising_together(mesh: DeviceMesh, shape: Shape) -> Iterator[None]:
    """Raise a `ValueError` on every rank if the body raises on one, or their shapes differ.

    The body must not communicate. On an accelerator this does nothing, as finding out would mean
    waiting on it, and bad data gives NaN.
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
    """Gather every rank's shape and error, and word the first that is wrong."""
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
