"""Which axis of a job each dimension of the mesh splits, and this rank's part of each array."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from natloss._engine import jobs
from natloss._engine.tensors.adoption import name_of, numbered
from natloss._engine.tensors.sharded import collectives
from natloss._kernels.protocol import NORMALISERS, AnyArray, Job, Operand

#: The job's axis for each of an array's: those of the batch, then the classes. A width has None.
Axes = tuple[int | None, ...]

_CLASS_WEIGHT = jobs.ARRAYS - 1


class Layout:
    """Making one refuses what is not supported. It reads only what all ranks have in common."""

    def __init__(self, job: Job) -> None:
        self._job, self._arrays = job, jobs.arrays_of(job)
        self.shape = job.batch if job.classes is None else (*job.batch, job.classes)
        held = {k: array for k, array in enumerate(self._arrays) if isinstance(array, DTensor)}
        self.mesh = self._common_mesh(held)
        #: The axis that each sharded dimension of the mesh splits, and an array that says so.
        self._splits: dict[int, tuple[int, int]] = {}
        for position, tensor in held.items():
            if not self._is_kept_whole(position):
                self._read_placements(position, tensor)
        dims = sorted(self._splits)
        self.class_dims = self._dims_of(len(job.batch))
        self.row_dims = [dim for dim in dims if dim not in self.class_dims]
        for position in held:
            self._refuse_partly_split(position)
        #: This rank's range on each axis.
        self.ranges = [self._range_of(axis) for axis in range(len(self.shape))]

    @property
    def class_shard(self) -> int:
        """This rank's place among those that share its rows."""
        place = 0
        for dim in self.class_dims:
            place = place * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return place

    def local_arrays(self) -> list[AnyArray | None]:
        """Each array as this rank holds it. Sharded class weights are gathered."""
        return [
            _unwrapped(array, whole=self._is_kept_whole(position))
            for position, array in enumerate(self._arrays)
        ]

    def local_job(self, arrays: list[AnyArray | None]) -> Job:
        """On this rank's rows and classes. It keeps the number and weights of all classes."""
        job = self._job
        if job.p is not None and job.p.columns is not None:
            # Whole, so that every rank refuses an unknown name.
            job = replace(job, p=numbered(job, job.p))
            arrays = [job.side("p").array, *arrays[1:]]
        parts = [
            array if array is None or self._is_kept_whole(position) else self._part(position, array)
            for position, array in enumerate(arrays)
        ]
        return replace(
            job,
            p=_with_parts(job.p, *parts[jobs.P_PARTS]),
            q=_with_parts(job.q, *parts[jobs.Q_PARTS]),
            batch=tuple(map(len, self.ranges[: len(job.batch)])),
            sample_weight=parts[-2],
            class_weight=parts[-1],
        )

    def distributed(self, result: Tensor) -> Tensor:
        job, placements = self._job, list[Any]([Replicate()] * self.mesh.ndim)
        if job.reduction != "none":
            return DTensor.from_local(result, self.mesh, placements)
        for dim in self.row_dims:
            placements[dim] = Shard(self._splits[dim][0])
        shape = torch.Size(self.shape if job.measure in NORMALISERS else job.batch)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(
            result.contiguous(), self.mesh, placements, shape=shape, stride=stride
        )

    def _common_mesh(self, held: dict[int, DTensor]) -> Any:
        first, *others = held
        mesh = held[first].device_mesh
        for position in others:
            if held[position].device_mesh != mesh:
                raise ValueError(
                    f"{self._name(first)} is on {mesh}, but {self._name(position)} is on "
                    f"{held[position].device_mesh}. Put them on one mesh."
                )
        if mesh.get_coordinate() is None:
            raise ValueError(
                f"this rank is not in {mesh}. Make the call on that mesh's ranks only."
            )
        if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise ValueError(f"the ranks of {mesh} are out of order. List them in rising order.")
        return mesh

    def _read_placements(self, position: int, tensor: DTensor) -> None:
        name, axes = self._name(position), self._axes(position)
        for dim, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                continue
            axis = axes[placement.dim] if type(placement) is Shard else None
            if axis is None:
                raise ValueError(
                    f"{name} is placed as {placement!r} on mesh dimension {dim}, but only a Shard "
                    "of rows or of classes can be measured. Redistribute it to one, or Replicate."
                )
            if self._arrays[position].shape[axes.index(axis)] != self.shape[axis]:  # type: ignore[union-attr]
                raise ValueError(f"{name} is sharded on an axis that broadcasts. Replicate it.")
            other_axis, other = self._splits.setdefault(dim, (axis, position))
            if other_axis != axis:
                raise ValueError(
                    f"mesh dimension {dim} splits {self._describe(other_axis)} in "
                    f"{self._name(other)}, but {self._describe(axis)} in {name}. Redistribute one "
                    "of them to Replicate. For a parameter of FSDP2, use the gathered weight."
                )

    def _refuse_partly_split(self, position: int) -> None:
        """Nested shards of an axis do not line up with those that skip a level."""
        for axis in () if self._is_kept_whole(position) else self._axes(position):
            dims = self._dims_of(axis)
            if len({self._is_sharded(position, dim) for dim in dims}) > 1:
                raise ValueError(
                    f"mesh dimensions {dims} split {self._describe(axis)}, but only some of them "
                    f"do in {self._name(position)}. Shard it on all of them, or on none."
                )

    def _part(self, position: int, array: AnyArray) -> AnyArray:
        whole_shape, axes = self._arrays[position].shape, self._axes(position)  # type: ignore[union-attr]
        dims = [dim for dim in sorted(self._splits) if not self._is_sharded(position, dim)]
        if None in axes and position % 3 == 0:  # features: summed over classes before rounding
            dims = [dim for dim in dims if dim not in self.class_dims]
        if isinstance(array, Tensor):
            array = collectives.shared(array, self.mesh, dims)
        for place, axis in enumerate(axes):
            splitting = self._dims_of(axis)
            if axis is None or not splitting or whole_shape[place] != self.shape[axis]:
                continue
            own = self.ranges[axis]
            if not self._is_sharded(position, splitting[0]):
                array = array[(*[slice(None)] * place, slice(own.start, own.stop))]
            elif array.shape[place] != len(own):
                raise ValueError(
                    f"{self._name(position)} has size {array.shape[place]} on "
                    f"{self._describe(axis)}, where a DTensor of shape {tuple(whole_shape)} has "
                    f"{len(own)}. Cut the shards as torch.chunk does."
                )
        return array

    def _range_of(self, axis: int) -> range:
        own = range(self.shape[axis])
        for dim in self._dims_of(axis):
            size, place = -(-len(own) // self.mesh.size(dim)), self.mesh.get_local_rank(dim)
            own = own[size * place : size * (place + 1)]
        return own

    def _axes(self, position: int) -> Axes:
        job, end = self._job, len(self.shape)
        if position < jobs.DIFFERENTIABLE and position % 3:
            return (end - 1, None) if position % 3 == 1 else (end - 1,)
        operand = {0: job.p, 3: job.q}.get(position)
        if position == jobs.DIFFERENTIABLE or (operand is not None and operand.kind == "labels"):
            end = len(job.batch)
        axes = tuple(range(end - self._arrays[position].ndim, end))  # type: ignore[union-attr]
        return (*axes[:-1], None) if operand is not None and operand.head is not None else axes

    def _dims_of(self, axis: int | None) -> list[int]:
        return sorted(dim for dim, (split, _) in self._splits.items() if split == axis)

    def _is_sharded(self, position: int, dim: int) -> bool:
        array = self._arrays[position]
        return isinstance(array, DTensor) and not array.placements[dim].is_replicate()

    def _is_kept_whole(self, position: int) -> bool:
        return position == _CLASS_WEIGHT and self._job.classes is not None

    def _name(self, position: int) -> str:
        return name_of(self._job, position)

    def _describe(self, axis: int | None) -> str:
        return "the classes" if axis == len(self._job.batch) else f"axis {axis} of the rows"


def _unwrapped(array: AnyArray | None, *, whole: bool) -> AnyArray | None:
    if isinstance(array, DTensor):
        array = array.full_tensor() if whole else array.to_local()
    if isinstance(array, AsyncCollectiveTensor):
        array = _Arrived.apply(array)
    return array


class _Arrived(torch.autograd.Function):
    """The plain tensor that a collective in flight will fill, which tensor parallelism hands on."""

    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        arrived: Tensor = pending.wait().detach()
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _with_parts(
    operand: Operand | None, array: AnyArray, weight: AnyArray, bias: AnyArray
) -> Operand | None:
    if operand is None:
        return None
    head = operand.head and operand.head._replace(weight=weight, bias=bias)
    return replace(operand, array=array, head=head)
