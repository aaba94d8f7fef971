"""Brings every array of a job to the device of its tensors."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from natloss import _arrays
from natloss._engine import faults, jobs
from natloss._engine.tensors.call import Call, Tensors, call_of
from natloss._kernels import labels
from natloss._kernels.portable import devices
from natloss._kernels.protocol import AnyArray, Array, Job, Operand

_INT64_LIMIT = 2**63


def adopt(job: Job) -> tuple[Call, Tensors]:
    arrays, p = jobs.arrays_of(job), job.p
    device = _common_device(job, arrays)
    if p is not None and p.kind == "labels":
        if p.columns is not None:
            p = numbered(job, p)
            arrays[0] = p.array
        elif isinstance(p.ignore, int) and not -_INT64_LIMIT <= p.ignore < _INT64_LIMIT:
            p = replace(p, ignore=float(p.ignore))
    tensors = [
        array if array is None or isinstance(array, Tensor) else _moved(array, device)
        for array in arrays
    ]
    call = call_of(job, p, job.q)
    if call.in_float64 and not devices.has_float64(device):
        call = call._replace(in_float64=False)
    return call, tensors


def _common_device(job: Job, arrays: list[AnyArray | None]) -> torch.device:
    first, device = 0, None
    for position, array in enumerate(arrays):
        if array is None or not isinstance(array, Tensor):
            continue
        if device is None:
            first, device = position, array.device
        elif array.device != device:
            raise ValueError(
                f"{name_of(job, first)} is on {device}, but {name_of(job, position)} is on "
                f"{array.device}. Move one of them with .to(device)."
            )
    assert device is not None
    return device


def name_of(job: Job, position: int) -> str:
    if position >= jobs.DIFFERENTIABLE:
        by_class = "pos_weight" if job.classes is None else "class_weight"
        return ("sample_weight", by_class)[position - jobs.DIFFERENTIABLE]
    side, part = divmod(position, 3)
    return ("", "the weight of ", "the bias of ")[part] + job.side(jobs.SIDES[side][0]).name


@_arrays.untraced
def numbered(job: Job, named: Operand) -> Operand:
    """Names are matched on the host. An unknown one is refused there, if its row is counted."""
    given = _arrays.as_numpy(named.array)
    columns = labels.encode(named, given.reshape(-1), job.classes or 2).reshape(given.shape)
    unknown = columns == labels.UNKNOWN
    if unknown.any() and job.sample_weight is not None:
        unknown = unknown & (_arrays.as_numpy(job.sample_weight) != 0)
    if unknown.any():
        jobs.broadcast(job)
        raise ValueError(faults.explain(job, int(unknown.argmax())))
    return replace(named, array=columns, columns=None, ignore=labels.IGNORED)


def _moved(array: AnyArray, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array) if _arrays.is_in_dynamo() else from_numpy(array)
    if tensor.dtype == torch.float64 and not devices.has_float64(device):
        tensor = tensor.float()
    return tensor.to(device)


def from_numpy(array: AnyArray) -> Tensor:
    """A view, unless torch has no such strides or byte order."""
    array = np.asarray(array)
    if not (array.dtype.isnative and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.itemsize == 2 and array.dtype.name == "bfloat16":
        return from_numpy(array.view(np.int16)).view(torch.bfloat16).data
    return torch.from_numpy(array if array.flags.writeable else _writable_view(array))


def _writable_view(array: Array) -> Array:
    """torch warns of a read-only array, though natloss never writes to an input."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
