"""Brings a call's arrays to the device of its tensors, and to and from a back end's sort."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from natloss._engine import faults
from natloss._engine.linear import cpu_products
from natloss._engine.plans import BackendName
from natloss._kernels import arrays, labels, thread_count
from natloss._kernels.portable import devices
from natloss._kernels.protocol import SIDES, AnyArray, Operands, Spec

_INT64_LIMIT = 2**63


def working_type(spec: Spec) -> torch.dtype:
    """The type of a call's results, as torch names it."""
    return torch.float64 if spec.in_float64 else torch.float32


def on_one_device(spec: Spec, operands: Operands) -> tuple[Spec, Operands]:
    """Move a call's arrays to the device of its tensors. Refuses tensors on two devices."""
    device, has_others = None, False
    for array in operands.arrays():
        if array is None:
            continue
        if not isinstance(array, Tensor):
            has_others = True
        elif device is None:
            device = array.device
        elif array.device != device:
            raise ValueError(_two_devices(spec, operands))
    assert device is not None
    options = operands.options
    if options.columns is not None:
        operands, has_others = numbered(spec, operands), True
    elif isinstance(options.ignore, int) and not -_INT64_LIMIT <= options.ignore < _INT64_LIMIT:
        operands = operands._replace(options=options._replace(ignore=float(options.ignore)))
    if has_others:
        operands = operands.with_arrays(
            [devices.moved(array, device) for array in operands.arrays()]
        )
    if spec.in_float64 and not devices.has_float64(device):
        spec = spec._replace(in_float64=False)
    return spec, operands


def by_name(operands: Operands) -> dict[str, AnyArray]:
    """The arrays that a call has, in the order in which its caller gave them."""
    order = ("p", "p_weight", "p_bias", "q", "q_weight", "q_bias", "sample_weight", "class_weight")
    return {name: operands.array(name) for name in order if operands.array(name) is not None}


def name_of(spec: Spec, operands: Operands, array: str) -> str:
    """The name by which an error calls one of a call's arrays, given its name in `Operands`."""
    if array in ("sample_weight", "class_weight"):
        return "pos_weight" if array == "class_weight" and operands.classes is None else array
    side, _, part = array.partition("_")
    return (f"the {part} of " if part else "") + (spec.p_name if side == "p" else spec.q_name)


def _two_devices(spec: Spec, operands: Operands) -> str:
    (first, device), *others = [
        (name_of(spec, operands, name), array.device)
        for name, array in by_name(operands).items()
        if isinstance(array, Tensor)
    ]
    name, other = next(pair for pair in others if pair[1] != device)
    return f"{first} is on {device}, but {name} is on {other}. Move one of them with .to(device)."


@arrays.untraced
def numbered(spec: Spec, operands: Operands) -> Operands:
    """Match named labels to their columns, on the host. Refuses an unknown one that is counted."""
    given, options = arrays.as_numpy(operands.p), operands.options
    columns = labels.encode(spec.p, given.reshape(-1), options, operands.classes or 2)
    unknown = (columns == labels.UNKNOWN).reshape(given.shape)
    if unknown.any() and operands.sample_weight is not None:
        unknown = unknown & (arrays.as_numpy(operands.sample_weight) != 0)
    if unknown.any():
        raise ValueError(faults.explain(spec, operands, int(unknown.argmax())))
    options = options._replace(columns=None, ignore=labels.IGNORED)
    return operands._replace(p=columns.reshape(given.shape), options=options)


def for_backend(operands: Operands, backend: BackendName) -> Operands:
    """Convert tensors for a back end: to NumPy views for Numba, and otherwise detached."""
    if backend != "numba":
        plain = [None if t is None else arrays.resolved(t.detach()) for t in operands.arrays()]
        return operands.with_arrays([*plain, operands.row_totals])
    views = [None if t is None else arrays.view_of(t) for t in operands.arrays()]
    operands = operands.with_arrays([*views, None, threads := thread_count.for_tensors(), None])
    heads = [(operands.array(side), head.weight) for side in SIDES if (head := operands.head(side))]
    return (
        operands._replace(product=cpu_products.product_for(threads, heads)) if heads else operands
    )


def as_tensor(array: Any) -> Tensor:
    """Convert a back end's result to a tensor that is no view, and so can be changed in place."""
    return array.data if isinstance(array, Tensor) else arrays.from_numpy(array)
