"""Splits rows into the groups of `--by`: by value, or by range for dates and many numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting import dates
from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal

_MOST_GROUPS = 1000
# More numbers or dates than this are binned. The hours of a day are not.
_MOST_POINTS, _BINS = 24, 10
# What stands for no value among numbers or dates.
_MISSING = ["na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "-", "?"]
# So many other texts, such as "unknown" or "90+", may stand among values that are binned.
_MOST_STRAYS = 5


class Groups(NamedTuple):
    """The groups in order: numbers and dates rising, text sorted, and missing values last."""

    #: Each one's value or range. None is for the rows that have no value.
    names: list[str | None]
    #: Each one's rows, as rising indices.
    rows: list[Array]
    #: Whether they are numbers or dates, and so can be drawn as a curve.
    are_ordered: bool


def split(
    values: pl.Series | Sequence[str | None], column: str, *, has_decimal_comma: bool = False
) -> Groups:
    """Group rows by their texts in a column. Refuses too many groups, and ambiguous dates.

    A report marks a group as `small` if it has fewer than `intervals.ENOUGH_UNITS` units.
    """
    texts = pl.Series(values, dtype=pl.String).str.strip_chars().replace("", None)
    distinct = texts.drop_nulls().unique()
    known = distinct.filter(~distinct.str.to_lowercase().is_in(_MISSING))
    known, strays = _without_strays(known, has_decimal_comma)
    if (moments := dates.parse(known, column)) is not None:
        binned = dates.periods(moments, _MOST_POINTS)
    elif (numbers := _as_numbers(known, has_decimal_comma)) is not None:
        binned = _ranges(known, numbers, _look_up(texts, known, numbers).drop_nulls().to_numpy())
    else:
        known, strays, binned = distinct, distinct.clear(), None
    keys, labels = binned or (known, known)
    keys = pl.concat([keys.rank("dense"), strays.rank("dense") + len(keys)])
    known, labels = pl.concat([known, strays]), pl.concat([labels, strays])
    names = pl.DataFrame({"key": keys, "label": labels}).sort("key", "label")
    names = names.unique("key", keep="first", maintain_order=True)
    if len(names) > _MOST_GROUPS:
        raise Refusal(
            f"{quoted(column)} has {len(names):,} different values, and --by takes up to "
            f"{_MOST_GROUPS:,}. Choose a column with fewer, or one of numbers or dates."
        )
    codes = (keys.rank("dense") - 1).cast(pl.UInt16)
    members = _look_up(texts, known, codes).fill_null(len(names)).to_numpy()
    rows = np.split(np.argsort(members, kind="stable"), np.bincount(members).cumsum()[:-1])
    return Groups([*names["label"], None][: len(rows)], rows, binned is not None)


def _without_strays(texts: pl.Series, has_decimal_comma: bool) -> tuple[pl.Series, pl.Series]:
    """Many numbers or dates, and the few other texts among them. Otherwise all, and none."""
    if len(texts) > _MOST_POINTS + _MOST_STRAYS:
        if dates.looks_like_date(texts.head(_MOST_STRAYS + 1)).any():
            is_usual = dates.looks_like_date(texts)
        else:
            is_usual = _as_floats(texts, has_decimal_comma).is_not_null()
        if (~is_usual).sum() <= _MOST_STRAYS:
            return texts.filter(is_usual), texts.filter(~is_usual)
    return texts, texts.clear()


def _look_up(texts: pl.Series, known: pl.Series, values: pl.Series) -> pl.Series:
    """The value that goes with each text, or null if it is not among the `known`."""
    if known.is_empty():
        return values.clear(len(texts))
    return texts.replace_strict(known, values, default=None, return_dtype=values.dtype)


def _as_numbers(texts: pl.Series, has_decimal_comma: bool) -> pl.Series | None:
    """The texts as numbers. None if any is no number, or is a code with a leading 0."""
    if texts.is_empty() or texts.str.contains(r"^0\d\d").any():
        return None
    numbers = _as_floats(texts, has_decimal_comma)
    # Past this size, they are ids that a float cannot tell apart.
    is_id = (numbers.abs() > 2**53) & texts.str.contains(r"^\d+$")
    return None if numbers.has_nulls() or is_id.any() else numbers


def _as_floats(texts: pl.Series, has_decimal_comma: bool) -> pl.Series:
    """Each text's number, or null. It may have thousands separators, and a sign such as % or $."""
    plain = texts.str.replace_all(r"\s?[%$€£¥]\s?|['’\s](\d{3})\b", "${1}").str.replace("−", "-")
    for mark in ".," if has_decimal_comma else ",.":
        is_grouped = plain.str.contains(rf"^-?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^{mark}\d]\d+)?$")
        is_decimal = plain.str.contains(rf"\d[{mark}]\d") & ~is_grouped
        # A point is a decimal one, unless commas are.
        may_group = mark == "," or has_decimal_comma or plain.str.contains(r"\d,\d").any()
        if may_group and not is_decimal.any():
            plain = plain.str.replace_all(mark, "", literal=True)
            break
    return plain.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _ranges(texts: pl.Series, numbers: pl.Series, rows: Array) -> tuple[pl.Series, pl.Series]:
    """A sort key and a label for the bin of each distinct number. `rows` has every row's number."""
    finite = rows[np.isfinite(rows)]
    if numbers.filter(numbers.is_finite()).n_unique() <= _MOST_POINTS:
        return numbers, texts
    edges = _edges(finite)
    if (finite == np.round(finite)).all() and np.abs(finite).max() < 2**53:
        starts = np.unique(np.ceil(edges)).tolist()
        ends = [*(start - 1 for start in starts[1:]), finite.max()]
        starts[0] = finite.min()
        pairs = zip(starts, ends, strict=True)
        labels = [f"{a:.0f}" if a >= b else f"{a:.0f} to {b:.0f}" for a, b in pairs]
    else:
        starts = edges.tolist()
        shown = [f"{edge + 0:.12g}" for edge in starts]
        labels = [f"{a} to under {b}" for a, b in itertools.pairwise(shown)]
        labels = [f"under {shown[1]}", *labels[1:], f"{shown[-1]} and over"]
    bins = np.searchsorted(starts[1:], numbers.to_numpy(), side="right")
    return pl.Series(bins), pl.Series(labels).gather(bins)


def _edges(values: Array) -> Array:
    """Where each of about ten bins starts: at even steps, or at deciles if the values bunch."""
    low, high = float(values.min()), float(values.max())
    width = high / _BINS - low / _BINS
    digits = -math.floor(math.log10(width))
    step = min((s / 10.0**digits for s in (1, 2, 5, 10)), key=lambda s: abs(math.log(s / width)))
    edges: Array = np.round(np.arange(low // step, high // step + 1) * step, digits)
    edges = edges[edges < high]
    if np.histogram(values, [*edges, high])[0].max() <= len(values) / 3:
        return edges
    deciles = np.unique([*np.quantile(values, np.arange(_BINS) / _BINS, method="lower")])
    if len(deciles) < 2:  # nearly all are the lowest value
        deciles = np.array([low, values[values > low].min()])
    # Each is rounded down, by less than the gap to the one before.
    scales = 10.0 ** -np.floor(np.log10(np.diff(deciles) / 2))
    return np.array([low, *(float(f"{e:.12g}") for e in np.floor(deciles[1:] * scales) / scales)])
