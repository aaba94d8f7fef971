"""Reads whatever a user passes as a NumPy array, without copying one."""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array

_PYTHON_VALUES = (list, tuple, range, int, float)


def is_untyped(value: Any) -> bool:
    """Python's numbers and lists have no precision of their own."""
    return isinstance(value, _PYTHON_VALUES) and not isinstance(value, np.generic)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_number(dtype: np.dtype[Any]) -> bool:
    return (dtype.kind in "fiub" and dtype.itemsize <= 8) or dtype.name == "bfloat16"


def as_array(value: Any, name: str, dtype: Any = None) -> Array:
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name} is a torch tensor, which natloss does not take yet. "
            f"Pass {name}.detach().cpu().numpy()."
        )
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


def as_numbers(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if is_number(array.dtype):
        return array
    if array.dtype.kind == "O":
        for position, item in enumerate(array.flat):
            if not isinstance(item, numbers.Real | np.bool_):
                where = f" at position {position}" if array.ndim else ""
                raise TypeError(
                    f"{name} must be an array of real numbers, but holds {item!r:.60}{where}."
                )
        return array.astype(np.float64)
    fix = (
        "Wrap class names in Labels(y, classes=[...])."
        if array.dtype.kind in "SUT"
        else "Convert it to float32 or float64."
    )
    raise TypeError(f"{name} must hold real numbers of at most 64 bits, not {array.dtype}. {fix}")


def class_names(value: Any, axis: int) -> Any:
    """A pandas object's labels along an axis, or None."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame):
        return value.axes[axis]
    return None


def real_option(value: Any, name: str) -> float:
    if type(value) is float:
        number = value
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
    elif getattr(value, "shape", None) == () and not isinstance(value, np.bool_):
        number = float(as_numbers(value, name))
    else:
        raise TypeError(f"{name} must be one real number, not {value!r:.60}.")
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}.")
    return number


def positive_option(value: Any, name: str) -> float:
    number = real_option(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
    return number
