"""Which axis of a call each dimension of the mesh splits, and this rank's part of each array."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from natloss._engine.sharded import collectives
from natloss._engine.tensors import conversion, means
from natloss._kernels.protocol import CLASS_NUMBERS, SIDES, AnyArray, Operands, Spec


class Sharding:
    """How a call's rows and classes are split over a mesh. It refuses unsupported placements.

    It reads only what all ranks have in common, so they all refuse alike.
    """

    def __init__(self, spec: Spec, whole: Operands) -> None:
        self._spec, self._whole, self._arrays = spec, whole, conversion.by_name(whole)
        self.shape = whole.batch if whole.classes is None else (*whole.batch, whole.classes)
        tensors = {name: a for name, a in self._arrays.items() if isinstance(a, DTensor)}
        self.mesh = self._common_mesh(tensors)
        #: The axis that each sharded dimension of the mesh splits, and an array that says so.
        self._splits: dict[int, tuple[int, str]] = {}
        for key, tensor in tensors.items():
            if not self._is_kept_whole(key):
                self._read_placements(key, tensor)
        self.class_dims = self._dims_of(len(whole.batch))
        self.row_dims = sorted(self._splits.keys() - self.class_dims)
        for key in tensors:
            self._refuse_partly_split(key)
        #: This rank's range on each axis.
        self.ranges = [self._range_of(axis) for axis in range(len(self.shape))]

    @property
    def class_shard(self) -> int:
        """This rank's place among those that share its rows."""
        place = 0
        for dim in self.class_dims:
            place = place * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return place

    def local_arrays(self) -> dict[str, AnyArray]:
        """Each array as this rank holds it. Sharded class weights are gathered."""
        local = {}
        for key, array in self._arrays.items():
            if isinstance(array, DTensor):
                local[key] = array.full_tensor() if self._is_kept_whole(key) else array.to_local()
        return {key: collectives.awaited(array) for key, array in (self._arrays | local).items()}

    def local_operands(self, arrays: dict[str, AnyArray]) -> Operands:
        """This rank's rows and classes, as tensors, with the number and weights of all classes."""
        operands = self._whole
        if operands.options.columns is not None:
            operands = self._numbered()
            arrays = arrays | {"p": operands.p}
        parts = {key: self._part(key, array) for key, array in arrays.items()}
        batch = tuple(map(len, self.ranges[: len(operands.batch)]))
        return conversion.on_one_device(self._spec, operands._replace(batch=batch, **parts))[1]

    def reduced(self, sums: list[Tensor], denominator: Tensor | None) -> list[Tensor]:
        """Add this rank's sums to the other ranks'. With its part of a denominator, give means."""
        # Apart, as a sum that is not used must get no gradient: 0 would not cancel its infinities.
        totals = [collectives.total(part.double(), self.mesh, self.row_dims) for part in sums]
        if denominator is not None:
            denominator = collectives.total(denominator, self.mesh, self.row_dims)
            totals = [means.divide(total, denominator) for total in totals]
        return [total.to(conversion.working_type(self._spec)) for total in totals]

    def distributed(self, result: Tensor) -> Tensor:
        """Wrap this rank's part of a result as a `DTensor`."""
        placements = list[Any]([Replicate()] * self.mesh.ndim)
        if self._spec.reduction != "none":
            return DTensor.from_local(result, self.mesh, placements)
        for dim in self.row_dims:
            placements[dim] = Shard(self._splits[dim][0])
        shape = torch.Size(self._whole.batch if self._spec.facts.outputs else self.shape)
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(
            result.contiguous(), self.mesh, placements, shape=shape, stride=stride
        )

    def _numbered(self) -> Operands:
        """Match named labels to columns. They are gathered, so every rank refuses a bad one."""
        plain: dict[str, AnyArray] = {
            key: array.full_tensor()
            if key in ("p", "sample_weight")
            else torch.zeros(()).expand(array.shape)  # an error's wording needs only the shape
            for key, array in self._arrays.items()
            if isinstance(array, DTensor)
        }
        operands = conversion.numbered(self._spec, self._whole._replace(**plain))
        if not isinstance(labels := self._whole.p, DTensor):
            return operands
        columns = torch.tensor(operands.p, device=labels.device)
        placed = distribute_tensor(columns, self.mesh, labels.placements, src_data_rank=None)
        return operands._replace(p=placed.to_local())

    def _common_mesh(self, tensors: dict[str, DTensor]) -> Any:
        first, *others = tensors
        mesh = tensors[first].device_mesh
        for key in others:
            if tensors[key].device_mesh != mesh:
                raise ValueError(
                    f"{self._name(first)} is on {mesh}, but {self._name(key)} is on "
                    f"{tensors[key].device_mesh}. Put them on one mesh."
                )
        if mesh.get_coordinate() is None:
            raise ValueError(
                f"this rank is not in {mesh}. Make the call on that mesh's ranks only."
            )
        if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise ValueError(f"the ranks of {mesh} are out of order. List them in rising order.")
        return mesh

    def _read_placements(self, key: str, tensor: DTensor) -> None:
        name, axes = self._name(key), self._axes(key)
        for dim, placement in enumerate(tensor.placements):
            if placement.is_replicate():
                continue
            axis = axes[placement.dim] if type(placement) is Shard else None
            if axis is None:
                raise ValueError(
                    f"{name} is placed as {placement!r} on mesh dimension {dim}, but only a Shard "
                    "of rows or of classes can be measured. Redistribute it to one, or Replicate."
                )
            if self._arrays[key].shape[axes.index(axis)] != self.shape[axis]:
                raise ValueError(f"{name} is sharded on an axis that broadcasts. Replicate it.")
            other_axis, other = self._splits.setdefault(dim, (axis, key))
            if other_axis != axis:
                raise ValueError(
                    f"mesh dimension {dim} splits {self._describe(other_axis)} in "
                    f"{self._name(other)}, but {self._describe(axis)} in {name}. Redistribute one "
                    "of them to Replicate. For a parameter of FSDP2, use the gathered weight."
                )

    def _refuse_partly_split(self, key: str) -> None:
        """Refuse an array that skips a level of nested shards, as it would not line up."""
        for axis in self._axes(key):
            dims = self._dims_of(axis)
            if len({self._is_sharded(key, dim) for dim in dims}) > 1:
                raise ValueError(
                    f"mesh dimensions {dims} split {self._describe(axis)}, but only some of them "
                    f"do in {self._name(key)}. Shard it on all of them, or on none."
                )

    def _part(self, key: str, array: AnyArray) -> AnyArray:
        """Cut a local array down to this rank's range, on each axis that is not yet sharded."""
        whole_shape, axes = self._arrays[key].shape, self._axes(key)
        dims = [dim for dim in sorted(self._splits) if not self._is_sharded(key, dim)]
        if None in axes and key in SIDES:  # features: summed over classes before rounding
            dims = [dim for dim in dims if dim not in self.class_dims]
        if isinstance(array, Tensor):
            array = collectives.with_summed_gradient(array, self.mesh, dims)
        for place, axis in enumerate(axes):
            splitting = self._dims_of(axis)
            if axis is None or not splitting or whole_shape[place] != self.shape[axis]:
                continue
            own = self.ranges[axis]
            if not self._is_sharded(key, splitting[0]):
                array = array[(*[slice(None)] * place, slice(own.start, own.stop))]
            elif array.shape[place] != len(own):
                raise ValueError(
                    f"{self._name(key)} has size {array.shape[place]} on "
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

    def _axes(self, key: str) -> tuple[int | None, ...]:
        """The call's axis that each axis of an array runs along. A head's width has None."""
        end = len(self.shape)
        if self._is_kept_whole(key):
            return ()
        if key.startswith(("p_", "q_")):
            return (end - 1, None) if key.endswith("weight") else (end - 1,)
        if key == "sample_weight" or (key == "p" and self._spec.p in CLASS_NUMBERS):
            end = len(self._whole.batch)
        axes = tuple(range(end - self._arrays[key].ndim, end))
        return (*axes[:-1], None) if f"{key}_weight" in self._arrays else axes

    def _dims_of(self, axis: int | None) -> list[int]:
        return sorted(dim for dim, (split, _) in self._splits.items() if split == axis)

    def _is_sharded(self, key: str, dim: int) -> bool:
        array = self._arrays[key]
        return isinstance(array, DTensor) and not array.placements[dim].is_replicate()

    def _is_kept_whole(self, key: str) -> bool:
        return key == "class_weight" and self._whole.classes is not None

    def _name(self, key: str) -> str:
        return conversion.name_of(self._spec, self._whole, key)

    def _describe(self, axis: int | None) -> str:
        return "the classes" if axis == len(self._whole.batch) else f"axis {axis} of the rows"
