"""The few operations that are needed on NumPy's arrays and torch's tensors alike.

torch is never imported here: a tensor can only exist once someone else has.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from natloss._kernels.protocol import AnyArray, Array, Shape

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def is_tensor(value: Any) -> bool:
    if type(value) is np.ndarray:  # the usual answer, without torch's slow metaclass
        return False
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def any_tensor(values: Iterable[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and _any_is(values, torch.Tensor)


def any_distributed(values: Iterable[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and _any_is(values, module.DTensor)


def _any_is(values: Iterable[Any], kind: type) -> bool:
    for value in values:  # a generator takes twice as long, in every call
        if value is not None and type(value) is not np.ndarray and isinstance(value, kind):
            return True
    return False


def is_in_dynamo() -> bool:
    """Whether Dynamo is tracing this code, and so imitating NumPy.

    `torch.compiler.is_compiling` will not do: it is true in every thread while one compiles.
    """
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Keeps `torch.compile` out of a function, where it would swap NumPy for an imitation."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Returned:
        if "torch._dynamo" in sys.modules:
            torch = sys.modules["torch"]
            # Dynamo also traces the callees of a frame that it skips.
            if is_in_dynamo() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
                found: Returned = torch.compiler.disable(function)(*arguments, **options)
                return found
        return function(*arguments, **options)

    return call


def float_type(array: AnyArray) -> Any:
    """The type of an array of numbers, or None if they are integers or booleans."""
    if type(array) is np.ndarray or not is_tensor(array):
        if not is_in_dynamo():
            return array.dtype if array.dtype.kind not in "iub" else None
        array = sys.modules["torch"].as_tensor(array)  # a traced NumPy array hides its type
    return array.dtype if array.is_floating_point() else None


def is_float(array: AnyArray) -> bool:
    return float_type(array) is not None


def namespace(array: AnyArray) -> Any:
    """NumPy or torch, whichever the array is of, for the functions that both have."""
    return sys.modules["torch"] if is_tensor(array) else np


def is_on_host(array: AnyArray) -> bool:
    """Whether it is on the CPU, where a value can be read without waiting."""
    return bool(getattr(array, "is_cpu", True))


def address_of(array: Array) -> int:
    """What `PyArray_DATA` gives in C. `array.ctypes.data` takes six times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def shape_of(array: AnyArray) -> Shape:
    return tuple(array.shape)


def type_of(array: AnyArray) -> str:
    return str(array.dtype).removeprefix("torch.")


def move_axis(array: AnyArray, source: int, destination: int) -> AnyArray:
    if source == destination:
        return array
    if is_tensor(array):
        return array.movedim(source, destination)
    return np.moveaxis(array, source, destination)


def broadcast_to(array: AnyArray, shape: Shape) -> AnyArray:
    if array.shape == shape:
        return array
    return array.expand(shape) if is_tensor(array) else np.broadcast_to(array, shape)


def broadcast_shapes(a: Shape, b: Shape) -> Shape | None:
    """None if they do not broadcast. Sizes may be symbolic, under `torch.compile`."""
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(x != y and x != 1 and y != 1 for x, y in zip(a, b, strict=True)):
        return None
    return tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))


def is_readable(array: AnyArray) -> bool:
    """Whether its values can be looked at now, without waiting on a device or breaking a trace."""
    return not is_in_dynamo() and (
        not is_tensor(array) or (array.is_cpu and is_plain_eager([array]))
    )


def is_plain_eager(tensors: Iterable[AnyArray]) -> bool:
    """Whether no transform, tracer or subclass of torch's is waiting to see their operators."""
    torch = sys.modules["torch"]
    # torch has no public way to ask the first two questions.
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:
        if tensor is not None and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return False
    return not torch._C._is_tracing()


def is_forward_mode() -> bool:
    """Whether a level of forward-mode differentiation is open, as it is under `torch.func.jvp`."""
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


def has_tangent(tensor: AnyArray) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def autocast_type(device: Any) -> Any:
    """The type that autocast now gives a product on this device, or None if it is off."""
    torch = sys.modules["torch"]
    # Dynamo cannot trace that question in every release.
    has_it = (
        device.type != "meta" if is_in_dynamo() else torch.amp.is_autocast_available(device.type)
    )
    is_on = has_it and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def resolved(tensor: AnyArray) -> AnyArray:
    """The tensor with its values in its memory. torch may negate lazily, or give zeros none."""
    # The second has no public test. The backward pass of `sgn` makes such tensors.
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def as_numpy(array: AnyArray) -> Array:
    """An array or a tensor as a NumPy array, which is a view if it was on the CPU."""
    return (
        view_of(array if array.is_cpu else array.cpu()) if is_tensor(array) else np.asarray(array)
    )


def view_of(tensor: AnyArray) -> Array:
    """A NumPy view of a tensor on the CPU."""
    torch, tensor = sys.modules["torch"], resolved(tensor)
    if tensor.dtype is not torch.bfloat16:
        return np.from_dlpack(_Exported(tensor))
    import ml_dtypes  # noqa: PLC0415 - only this type needs it

    bits: Array = np.from_dlpack(_Exported(tensor.detach().view(torch.int16)))
    return np.asarray(bits.view(ml_dtypes.bfloat16))


class _Exported:
    """`Tensor.numpy` would forbid resizing the tensor for good, and `Tensor.__dlpack__` is slow."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return sys.modules["torch"].utils.dlpack.to_dlpack(self._tensor)


def from_numpy(array: AnyArray) -> AnyArray:
    """An array as a tensor: a view, unless torch has no such strides or byte order."""
    torch, array = sys.modules["torch"], np.asarray(array)
    if not (array.dtype.isnative and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.itemsize == 2 and array.dtype.name == "bfloat16":
        return from_numpy(array.view(np.int16)).view(torch.bfloat16).data
    return torch.from_numpy(writable(array))  # or torch would warn, though it is only read


def writable(array: Array) -> Array:
    """A view of an array that NumPy will write to, even if it has marked the array read-only."""
    if array.flags.writeable:
        return array
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)
