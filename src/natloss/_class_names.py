"""Classes are matched by position. Where arguments also name them, the names must agree."""

from __future__ import annotations

import sys
from typing import Any

_SHOWN = 6


def names_on(value: Any, axis: int) -> Any:
    """A pandas object's labels along an axis, or None."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame):
        return value.axes[axis]
    return None


def require_same(a: Any, a_name: str, b: Any, b_name: str) -> None:
    if a is not None and b is not None and not a.equals(b):
        raise ValueError(
            f"{a_name} and {b_name} label their classes differently: {list(a[:_SHOWN])} and "
            f"{list(b[:_SHOWN])}. Put them in one order with pandas' align, as in "
            "a, b = a.align(b, fill_value=0), adding axis=1 for a DataFrame's columns."
        )


def require_order(names: Any, name: str, classes: Any) -> None:
    """Labels name `classes`, or column numbers if that is None. pandas' names must not differ."""
    if names is None:
        return
    given, positions = list(names), list(range(len(names)))
    if given == positions:  # pandas' default, which names nothing
        return
    if classes is None:
        classes, conflicts = positions, set(given) == set(positions)
    else:
        conflicts = any(classes.get(item, place) != place for place, item in enumerate(given))
    if conflicts:
        raise ValueError(
            f"the labels' classes are {list(classes)[:_SHOWN]}, but {name} has them in another "
            f"order, {given[:_SHOWN]}. Align {name} with reindex, or pass its order as "
            "Labels(y, classes=...)."
        )
