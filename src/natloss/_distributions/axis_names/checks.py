"""Compares the names of two arguments, and raises or warns where position would pair them wrongly.

Each check takes `warn`, which turns its errors into warnings, for a drop-in whose original pairs
by position.
"""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Collection, Hashable
from itertools import combinations
from typing import Any, Literal

import numpy as np

from natloss._distributions.axis_names import advice
from natloss._distributions.axis_names.axes import (
    Axes,
    Axis,
    are_indexes,
    as_names,
    keys_of,
    names_of,
)
from natloss._engine import listed
from natloss._kernels import arrays

Role = Literal["rows", "classes", "columns"]

_SHOWN, _SAMPLED = 6, 32


@arrays.untraced
def check(
    a: Axes,
    a_name: str,
    b: Axes,
    b_name: str,
    *,
    last: Role = "rows",
    fills: tuple[str, str] | None = None,
    warn: bool = False,
) -> None:
    """Check the axes that pair when `a` and `b` are lined up from the end, as in broadcasting.

    Args:
        last: What the last axis holds. The others hold rows.
        fills: For two distributions, the code for the entry of a class that each one lacks.
    """
    pairs = [
        (*_both_called(x, a_name, y, b_name), "rows" if from_end else last)
        for from_end, (x, y) in enumerate(zip(reversed(a), reversed(b), strict=False))
        if x is not None and y is not None
    ][::-1]
    if _check_dims([(x, y) for x, y, _ in pairs if x.dims and y.dims], warn):
        return
    for x, y, role in pairs:
        if x.names is None or y.names is None or (are_indexes(x, y) and x.names.equals(y.names)):
            continue
        is_strict = role != "rows" and x.is_strict and y.is_strict
        is_long = role == "rows" and are_indexes(x, y)
        if (_is_reordered_index if is_long else _is_reordered)(x.names, y.names):
            is_doubtful = (x.is_default or y.is_default) and not is_strict
            _report(f"{_difference(x, y, role)} {advice.for_reordered(x, y)}", warn or is_doubtful)
        elif role != "rows" and _differ_in_content(x, y, is_strict):
            fix = advice.for_other_names(x, y, fills)
            if fix:  # or else the lengths differ, which the check of shapes will report
                _report(f"{_difference(x, y, role)} {fix}", warn)


def check_elements(a: Axes, a_name: str, b: Axes, b_name: str) -> None:
    """Check the arguments of an element-wise measure, where a table has a column for each class."""
    is_table = max(len(a), len(b)) == 2 and not any(axis and axis.dims for axis in (*a, *b))
    check(a, a_name, b, b_name, last="classes" if is_table else "rows")


def check_rows(batch_axes: int = 1, *, warn: bool = False, **arguments: Any) -> None:
    """Check the leading axes of every two arguments, which may be containers or wrappers."""
    named = [(names_of(value)[:batch_axes], name) for name, value in arguments.items()]
    for a, b in combinations(named, 2):
        check(*a, *b, warn=warn)


@arrays.untraced
def check_classes(
    classes: Collection[Hashable] | None,
    axis: Axis | None,
    name: str,
    *,
    source: str = "classes",
    noun: str = "classes",
    warn: bool = False,
) -> None:
    """Check an axis of classes against the list that labels refer to.

    Args:
        classes: None if the labels are column numbers.
        source: The code that gives that list.
        noun: What the message calls its entries.
    """
    if axis is None or axis.names is None or axis.is_default:
        return
    axis, count = _called(axis, name), len(axis.names)
    source = f"range({count})" if classes is None else source
    known = Axis("list", 0, as_names(range(count) if classes is None else classes), variable=source)
    if _is_reordered(known.names, axis.names):
        fix = advice.for_reordered(known, axis)
    elif classes is not None and _differ_in_content(known, axis, is_strict=False):
        fix = advice.for_other_names(known, axis, None)
    else:
        return
    expected, found, where = _excerpts(known.names, axis.names)
    _report(
        f"the {noun} are {expected}{where}, but {axis.variable} has them in another order, "
        f"{found}. {fix}",
        warn,
    )


def _check_dims(pairs: list[tuple[Axis, Axis]], warn: bool) -> bool:
    """Report an xarray dimension that pairs with another, though its namesake is there."""
    if not pairs:
        return False
    a, b = pairs[0]
    is_default = any(x.dims == tuple(f"dim_{k}" for k in range(len(x.dims))) for x in (a, b))
    if is_default and set(a.dims) != set(b.dims):
        return False
    for x, y in pairs:
        first, second = x.dims[x.position], y.dims[y.position]
        if first != second and (first in y.dims or second in x.dims):
            _report(
                f"{x.variable} has dimensions {x.dims} and {y.variable} has {y.dims}, which would "
                f"pair {first!r} with {second!r}. {advice.for_transposed(pairs)}",
                warn or is_default,
            )
            return True
    return False


def _is_reordered(a: Any, b: Any) -> bool:
    """Whether these are the same names in another order."""
    first, second = keys_of(a), keys_of(b)
    return len(a) == len(b) and first != second and set(first) == set(second)


def _is_reordered_index(a: Any, b: Any) -> bool:
    """Whether two unequal pandas indexes, of perhaps millions of rows, hold the same names."""
    if len(a) != len(b) or a.nlevels != b.nlevels or not len(a):
        return False
    # A sample settles the usual case, of unrelated names.
    a, b = (b, a) if hasattr(a, "step") else (a, b)  # a RangeIndex is quick to search
    sample = a[np.linspace(0, len(a) - 1, _SAMPLED, dtype=int)]
    return all(name in b for name in sample) and bool(a.isin(b).all() and b.isin(a).all())


def _differ_in_content(a: Axis, b: Axis, is_strict: bool) -> bool:
    """Whether two different sets of classes cannot be paired by position."""
    first, second = keys_of(a.names), keys_of(b.names)
    if is_strict:
        return first != second
    numbers = list(range(len(first)))
    if len(first) != len(second) or any(
        axis.is_default or (axis.library != "list" and keys == numbers)
        for axis, keys in ((a, first), (b, second))
    ):
        return False
    shared = set(first) & set(second)
    return any(x != y and (x in shared or y in shared) for x, y in zip(first, second, strict=True))


def _called(axis: Axis, name: str) -> Axis:
    """The axis with the name of its argument, unless it has a more exact one."""
    return axis._replace(variable=axis.variable or name)


def _both_called(a: Axis, a_name: str, b: Axis, b_name: str) -> tuple[Axis, Axis]:
    if a.variable and a.variable == b.variable:  # the same part of two `Linear`s
        a, b = (
            x._replace(variable=f"{name}_{x.variable}") for x, name in ((a, a_name), (b, b_name))
        )
    return _called(a, a_name), _called(b, b_name)


def _difference(a: Axis, b: Axis, role: str) -> str:
    first, second, where = _excerpts(a.names, b.names)
    both = f"{a.variable} and {b.variable}"
    return f"{both} label their {role} differently: {first} and {second}{where}."


def _excerpts(a: Any, b: Any) -> tuple[str, str, str]:
    """A few names of each, among them the first that differ, and words that say where they are."""
    starts = range(0, max(len(a), len(b)), _SHOWN)
    start = next((k for k in starts if keys_of(a[k : k + _SHOWN]) != keys_of(b[k : k + _SHOWN])), 0)
    first, second = (listed(list(names[start : start + _SHOWN + 1])) for names in (a, b))
    return first, second, f" from position {start}" if start else ""


def _report(message: str, warn: bool) -> None:
    if not warn:
        raise ValueError(message)
    # The warning points at the code that called natloss, however deep in it this is.
    stack = traceback.walk_stack(inspect.currentframe())
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack]
    outermost = max(level for level, name in enumerate(packages, 1) if name == "natloss")
    warnings.warn(f"Pairing by position, though {message}", stacklevel=outermost + 1)
