"""Recognises a column of observations that was passed in place of a distribution."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from natloss._distributions import inputs
from natloss._kernels import arrays
from natloss._kernels.protocol import SUM_TOLERANCE, Array


def entropy_error(p: Any, base: Any) -> Exception | None:
    """The error that shows how to count p's observations. None if p does not look like any."""
    if isinstance(p, inputs.Wrapped) or (arrays.is_tensor(p) and not arrays.is_readable(p)):
        return None
    try:
        column = arrays.as_numpy(inputs.as_array(list(p) if isinstance(p, str) else p, "p"))
    except (TypeError, ValueError):
        return None
    if column.size == 0 or column.shape not in ((column.size,), (column.size, 1)):
        return None
    counts = f"np.unique({'list(p)' if isinstance(p, str) else 'p'}, return_counts=True)[1]"
    if arrays.is_tensor(p):
        counts = "p.unique(return_counts=True)[1]"
    call = f"nl.entropy(nl.Counts({counts}){'' if base is None else f', base={base}'})"
    hint = f"If it holds observations, the entropy of their frequencies is {call}."
    if column.dtype.kind == "O":
        types = set(map(type, column.flat))
        if any(issubclass(each, (str, bool)) for each in types) and len(types) > 1:
            hint += " Drop any missing values first."
        if all(issubclass(each, numbers.Real) for each in types):
            column = column.astype(np.float64)
        elif not any(issubclass(each, (str, bool)) for each in types):
            return None
    if column.dtype.kind in "OSUTmM":
        return TypeError(
            f"p must hold probabilities, but starts with {str(column.flat[0])!r:.60}. {hint}"
        )
    if not inputs.is_number(column.dtype) or not (problem := _numbers_problem(column)):
        return None
    if column.min() >= 0 and column.dtype != bool:
        hint += " If it holds a count for each class, wrap it in Counts."
    return ValueError(f"p {problem}: it is not a distribution. {hint} Wrap logits in Logits.")


def _numbers_problem(column: Array) -> str | None:
    """Why these numbers are no distribution, if they are whole or are repeated values above 1."""
    values = column.astype(np.float64)
    is_whole = (values == np.floor(values)).all()
    repeats = values.max() > 1 and len(np.unique(values)) < len(values)
    if not (is_whole or repeats):
        return None
    if values.min() < 0:
        return f"has a negative probability, {values.min():.6g}"
    with np.errstate(over="ignore"):
        total = values.sum()
    return f"sums to {total:.6g}" if abs(total - 1) > SUM_TOLERANCE else None
