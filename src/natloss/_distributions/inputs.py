"""Reads whatever a user passes as a NumPy array or a tensor, without copying one."""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any, NoReturn

import numpy as np

from natloss._kernels import arrays
from natloss._kernels.protocol import AnyArray

_PYTHON_VALUES = (list, tuple, range, int, float)
_NOT_A_DISTRIBUTION = "only distributions are differentiable"


class Wrapped:
    """A distribution, which must not be read as the bare array that it holds."""

    def _refuse_unwrapping(self) -> NoReturn:
        raise TypeError(
            f"a plain array is needed here, not {type(self).__name__}: pass it unwrapped."
        )


def is_untyped(value: Any) -> bool:
    """Whether a value is a Python number or sequence, which has no precision of its own."""
    return isinstance(value, _PYTHON_VALUES) and not isinstance(value, np.generic)


def is_number(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "fiub" and dtype.itemsize <= 8) or dtype.name == "bfloat16"


def as_array(value: Any, name: str, dtype: Any = None) -> AnyArray:
    if type(value) is np.ndarray:
        return value
    if arrays.is_tensor(value):
        return checked_tensor(value, name)
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    if isinstance(first, Wrapped):
        first._refuse_unwrapping()
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. Mask a class with probability 0 "
            "or logit -inf, and a row with sample_weight 0."
        )
    try:
        return np.asarray(value, dtype)
    except ValueError as error:
        raise ValueError(
            f"{name} is not a rectangular array: give every row the same length. ({error})"
        ) from None


def as_numbers(value: Any, name: str) -> AnyArray:
    if type(value) is np.ndarray:
        array = value
    elif arrays.is_tensor(value):
        return checked_tensor(value, name)
    else:
        array = as_array(_without_nullable_columns(value), name)
    if arrays.is_in_dynamo() or is_number(array.dtype):
        return array
    if array.dtype.kind == "O":
        for position, item in enumerate(array.flat):
            if not isinstance(item, (numbers.Real, np.bool_)):
                where = f" at position {position}" if array.ndim else ""
                raise TypeError(
                    f"{name} must be an array of real numbers, but holds {item!r:.60}{where}."
                    + _names_hint(name, isinstance(item, str))
                )
        try:
            return array.astype(np.float64)
        except OverflowError:
            raise ValueError(f"{name} holds a number beyond float64: scale it down.") from None
    is_text = array.dtype.kind in "SUT"
    raise TypeError(
        f"{name} must hold real numbers of at most 64 bits, not {array.dtype}."
        + (_names_hint(name, is_text) or " Convert it to float32 or float64.")
    )


def as_constants(value: Any, name: str, reason: str = _NOT_A_DISTRIBUTION) -> AnyArray:
    """Read an array of numbers, and refuse one that requires a gradient."""
    return refuse_gradient(as_numbers(value, name), name, reason)


def refuse_gradient(array: AnyArray, name: str, reason: str = _NOT_A_DISTRIBUTION) -> AnyArray:
    if not arrays.is_tensor(array):
        return array
    array = outside_graph_if_no_grad(array)
    if array.requires_grad or arrays.has_tangent(array):
        raise ValueError(
            f"{name} requires a gradient, but {reason}. "
            f"Pass {name}.detach(), or apply it with torch's own operators."
        )
    return array


def outside_graph_if_no_grad(array: AnyArray) -> AnyArray:
    """Detach a tensor that is wrapped under `no_grad`, so that it stays out of any later graph.

    `no_grad` does not stop forward mode, so there a copy keeps any tangent.
    """
    if not arrays.is_tensor(array) or sys.modules["torch"].is_grad_enabled():
        return array
    if arrays.any_distributed([array]) and sys.modules["torch"].is_inference_mode_enabled():
        return array.data  # there, torch cannot make a view of a sharded parameter
    return array.clone() if arrays.is_forward_mode() else array.detach()


def checked_tensor(tensor: Any, name: str) -> AnyArray:
    """Refuse a tensor that is not dense, or does not hold real numbers."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor. Pass a dense one.")
    dtype = tensor.dtype
    if dtype is torch.float32 or dtype is torch.int64:
        return tensor
    if dtype.is_complex or tensor.is_quantized or (dtype.is_floating_point and dtype.itemsize < 2):
        raise TypeError(
            f"{name} must hold real numbers of at least half precision, not "
            f"{arrays.type_of(tensor)}. Convert it to float32 or float64."
        )
    return tensor


def _names_hint(name: str, is_text: bool) -> str:
    could_be_names = is_text and name in ("p", "y")
    return " Wrap class names in Labels(y, classes=[...])." if could_be_names else ""


def _without_nullable_columns(value: Any) -> Any:
    """Convert a frame of pandas' nullable numbers, which NumPy would read as objects, to floats."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        return value
    dtypes = {getattr(dtype, "numpy_dtype", dtype) for dtype in value.dtypes}
    if dtypes == set(value.dtypes) or not all(
        isinstance(t, np.dtype) and is_number(t) for t in dtypes
    ):
        return value
    dtype = np.result_type(*dtypes)
    return value.to_numpy(dtype if dtype.kind == "f" else np.float64, na_value=np.nan)


def real_option(value: Any, name: str) -> float:
    if type(value) is float:
        number = value
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = math.inf if isinstance(value, int) and abs(value) >= 2**1023 else float(value)
    elif getattr(value, "shape", None) == () and not isinstance(value, (np.bool_, str)):
        number = float(as_constants(value, name))
    else:
        raise TypeError(f"{name} must be one real number, not {value!r:.60}.")
    if not -math.inf < number < math.inf:  # it may be symbolic, under `torch.compile`
        raise ValueError(f"{name} must be finite, not {number}.")
    return number


def positive_option(value: Any, name: str) -> float:
    number = real_option(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
    return number
