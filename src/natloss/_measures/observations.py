"""Recognises a column of observations that was passed in place of a distribution."""

from __future__ import annotations

import numbers
import re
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
    types = set(map(type, column.flat)) if column.dtype == object else {column.dtype.type}
    counts, remark = _counting(p, is_mixed=len(types) > 1)
    call = f"nl.entropy(nl.Counts({counts}){'' if base is None else f', base={base}'})"
    hint = f"If it holds observations, the entropy of their frequencies is {call}{remark}."
    if column.dtype.kind in "STMm" or any(issubclass(each, (str, bool)) for each in types):
        first = str(column.flat[0])
        hint += " If it holds numbers as text, convert them." * bool(
            re.fullmatch(r"0?\.\d+", first)
        )
        return TypeError(f"p must hold real numbers, but starts with {first!r:.60}. {hint}")
    is_numeric = inputs.is_number(column.dtype) or all(issubclass(t, numbers.Real) for t in types)
    if not is_numeric or not (problem := _numbers_problem(column)):
        return None
    if column.min() >= 0 and column.dtype != bool:
        hint += " If it holds a count for each class, wrap it in Counts."
    return ValueError(f"p {problem}: it is not a distribution. {hint} Wrap logits in Logits.")


def _counting(p: Any, is_mixed: bool) -> tuple[str, str]:
    """Code that counts each value of p, and what it does with missing ones."""
    library = type(p).__module__.partition(".")[0]
    if arrays.is_tensor(p):
        return "p.unique(return_counts=True)[1]", ""
    remark = ", which leaves out missing values" * is_mixed
    if library == "pandas":
        return "p.value_counts()", remark
    values = "list(p)" if isinstance(p, str) else "p"
    if is_mixed and library == "polars":
        values = "p.drop_nulls()"
    elif is_mixed:  # values of unlike types cannot be sorted
        values, remark = "np.asarray(p, str)", ", which counts missing values too"
    return f"np.unique({values}, return_counts=True)[1]", remark


def _numbers_problem(column: Array) -> str | None:
    """Why these numbers are no distribution, if they are whole, or are repeated values above 1."""
    try:
        values = column.astype(np.float64)
    except OverflowError:
        return None
    is_whole = (values == np.floor(values)).all()
    repeats = values.max() > 1 and len(np.unique(values)) < len(values)
    if not (is_whole or repeats):
        return None
    if values.min() < 0:
        return f"has a negative probability, {values.min():.6g}"
    with np.errstate(over="ignore"):
        total = values.sum()
    return f"sums to {total:.6g}" if abs(total - 1) > SUM_TOLERANCE else None
