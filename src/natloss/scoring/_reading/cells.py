"""Reads a batch's cells as numbers or as text, and names the first that is neither."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import quoted
from natloss.scoring._reading.table import RowBatch, Table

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


def numbers(table: Table, batch: RowBatch, columns: Sequence[int]) -> Array:
    """The columns' cells as a column-major matrix. Refuses the first that is no number."""
    frame = batch.frame[:, list(columns)]
    if any(dtype != pl.Float64 for dtype in frame.dtypes):
        frame = pl.DataFrame([_as_floats(series, table.has_decimal_comma) for series in frame])
    values = frame.to_numpy(order="fortran")
    if np.isnan(values.min()):
        row, position = map(int, np.argwhere(np.isnan(values))[0])
        problem = _not_a_number(batch.frame[row, columns[position]])
        raise table.refuse(problem, batch.places[row], columns[position])
    return values


def matrix(table: Table, batch: RowBatch, columns: Sequence[int], width: int) -> Array:
    """The numbers of several columns, or of one column whose lists must be `width` long."""
    if len(columns) > 1:
        return numbers(table, batch, columns)
    values, lengths = list_numbers(table, batch, columns[0])
    if (lengths != width).any():
        row = int(np.argmax(lengths != width))
        problem = f"the list has {lengths[row]} numbers, and the first has {width}."
        raise table.refuse(f"{problem} Give one for each class.", batch.places[row], columns[0])
    return values.reshape(-1, width)


def texts(table: Table, batch: RowBatch, column: int, noun: str) -> pl.Series:
    """A column's cells as text. Refuses an empty one; "NA" and "None" are names like any other."""
    series = as_texts(batch.frame.to_series(column))
    if (is_missing := (series == "").fill_null(True)).any():
        problem = f"the {noun} is missing. Fill it in, or remove the {table.unit}."
        raise table.refuse(problem, batch.places[is_missing.arg_true()[0]], column)
    return series


def as_texts(series: pl.Series) -> pl.Series:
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


def list_items(table: Table, batch: RowBatch, column: int) -> tuple[pl.Series, Array]:
    """The items of a column of lists, end to end, and how many each row has."""
    series = batch.frame.to_series(column)
    if (lists := as_lists(series)) is None:
        lists = as_bare_lists(series)
    lengths = np.zeros(1) if lists is None else lists.list.len().fill_null(0).to_numpy()
    if lists is None or not lengths.all():
        problem = f"the list is missing. Fill it in, or remove the {table.unit}."
        raise table.refuse(problem, batch.places[lengths.argmin()], column)
    return items_of(lists), lengths.astype(np.int64)


def list_numbers(table: Table, batch: RowBatch, column: int) -> tuple[Array, Array]:
    """The numbers of a column of lists, end to end, and how many each row has."""
    items, lengths = list_items(table, batch, column)
    values = as_numbers(items)
    if (is_missing := np.isnan(values)).any():
        item = int(is_missing.argmax())
        place = np.repeat(batch.places, lengths)[item]
        raise table.refuse(_not_a_number(items[item]), place, column)
    return values, lengths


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


def _not_a_number(cell: object) -> str:
    if isinstance(cell, pl.Series):
        cell = as_texts(cell.implode())[0]
    if cell is None or cell == "":
        return "the number is missing. Fill it in, or remove the row."
    return (
        f"{quoted(cell)} is not a number. Write one, without a thousands separator, or remove the "
        "row."
    )
