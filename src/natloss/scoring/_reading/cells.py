"""Converts a column of cells, of any type, to numbers, text or lists."""

from __future__ import annotations

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array

_IN_A_DAY = {"days": 1, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}
_MOST_DAYS = 90_000_000
# A list in brackets, or as a language prints one: array([...]), c(...).
_LIST = r"(?s)^(\[.*\]|[\w.]*\(.*[,\[].*\)|\{.*,.*\})$"
_OBJECTS = r"(?s)^[\[(].*([\]}],?\s*[\[{]|\),\s*\()|^\[*\{.*:"
_ITEM = r"""'[^']*'|"[^"]*"|[\w.]+\(|\w+=[^,)]*|[^\s,\[\](){}]+"""
_WRAPPER = r"""^([\w.]+\(|\w+=.*)$"""


def as_numbers(series: pl.Series, has_decimal_comma: bool = False) -> Array:
    """The cells as float64, with NaN for any that is no number."""
    return _as_floats(series, has_decimal_comma).to_numpy()


def as_matrix(frame: pl.DataFrame, has_decimal_comma: bool) -> Array:
    """The cells as a column-major matrix of float64, with NaN for any that is no number."""
    if any(dtype != pl.Float64 for dtype in frame.dtypes):
        frame = pl.DataFrame([_as_floats(series, has_decimal_comma) for series in frame])
    return frame.to_numpy(order="fortran")


def as_texts(series: pl.Series) -> pl.Series:
    """The cells as text, with null for a missing one or NaN."""
    if series.dtype.is_float():
        series = series.fill_nan(None)
    if series.dtype.is_nested() or (series.dtype.is_temporal() and not _is_in_calendar(series)):
        series = series.to_physical()
    if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object, pl.Duration):
        return pl.Series([_as_text(item) for item in series.to_list()], dtype=pl.String)
    return series.cast(pl.String)


def as_lists(series: pl.Series) -> pl.Series | None:
    """A column of lists, or of text such as "[0.1, 0.9]" or "(0.1 0.9)", as lists. Else None."""
    if isinstance(series.dtype, pl.List):
        return series
    if not _mostly_match(series, _LIST) or _mostly_match(series, _OBJECTS):
        return None
    item = pl.element()
    items = series.str.extract_all(_ITEM)
    return items.list.eval(item.filter(~item.str.contains(_WRAPPER)).str.strip_chars("'\""))


def _mostly_match(series: pl.Series, pattern: str) -> bool:
    if series.dtype != pl.String:
        return False
    return 2 * series.str.contains(pattern).sum() > (series != "").sum()


def as_bare_lists(series: pl.Series) -> pl.Series | None:
    """A column of text as lists without brackets, such as "b|a" or "2 0 1"."""
    if series.dtype != pl.String:
        return None
    item = r"[^|;,\s]([^|;,]*[^|;,\s])?" if series.str.contains("[|;,]").any() else r"\S+"
    return series.str.extract_all(item)


def items_of(lists: pl.Series) -> pl.Series:
    """The items of all the lists, end to end."""
    return lists.filter(lists.list.len() > 0).explode(empty_as_null=False)


def _is_in_calendar(times: pl.Series) -> bool:
    """Whether Polars can print these times. It panics on a database's date of "infinity"."""
    unit = "days" if times.dtype == pl.Date else getattr(times.dtype, "time_unit", "ns")
    days = times.to_physical().cast(pl.Float64) / _IN_A_DAY[unit]
    least, most = (0, 1) if times.dtype == pl.Time else (-_MOST_DAYS, _MOST_DAYS)
    return days.is_between(least, most, closed="left").all()


def _as_text(item: object) -> str | None:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    return None if item is None else str(item)


def _as_floats(series: pl.Series, has_decimal_comma: bool) -> pl.Series:
    """Parse numbers as people write them: with a decimal comma, a percent sign, or as true."""
    if series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null):
        return series.cast(pl.Float64)
    text = as_texts(series)
    if not has_decimal_comma and not (plain := text.cast(pl.Float64, strict=False)).has_nulls():
        return plain
    text = text.str.strip_chars().str.replace("−", "-", literal=True).str.to_lowercase()
    # With the mark that is not the file's decimal one, 1,234 may be either.
    mark = "." if has_decimal_comma else ","
    is_unclear = text.str.contains(rf"^-?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
    bare = text.str.strip_suffix("%").str.strip_chars().str.replace(",", ".", literal=True)
    values = bare.replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False).to_numpy()
    values = np.where(text.str.ends_with("%").fill_null(False).to_numpy(), values / 100, values)
    return pl.Series(series.name, np.where(is_unclear.fill_null(False).to_numpy(), np.nan, values))
