"""Sources whose columns already have types: data frames and arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
import polars as pl

from natloss import _arrays
from natloss._inputs import Wrapped
from natloss._refusal import Refusal
from natloss.scoring._reading.table import Batch, Table, damaged, no_rows, require_width

BATCH_CELLS = 2**21


def table_of(source: str, unit: Literal["line", "row"], batches: Iterator[Batch]) -> Table:
    """The first batch settles the columns. Those that a later one lacks are empty there."""
    flat = (Batch(_flattened(batch.frame), batch.places) for batch in batches if len(batch.places))
    if (head := next(flat, None)) is None or not head.frame.width:
        raise no_rows(source)
    names = head.frame.columns
    require_width(source, len(names))

    def aligned(batch: Batch) -> Batch:
        absent = [pl.lit(None).alias(name) for name in set(names) - set(batch.frame.columns)]
        frame = batch.frame.with_columns(absent) if absent else batch.frame
        columns = [frame.get_column(name).alias(str(n)) for n, name in enumerate(names)]
        return Batch(pl.DataFrame(columns), batch.places)

    stripped = [name.strip() for name in names]
    return Table(source, unit, stripped, aligned(head), lambda numbers: map(aligned, flat))


def of_object(source: str, data: Any) -> Table:
    pandas = sys.modules.get("pandas")
    if isinstance(data, Wrapped):
        raise TypeError(f"{source} must be unwrapped here. For logits, pass logits=True.")
    if pandas is not None and isinstance(data, pandas.Series):
        data = data.to_frame("" if data.name is None else data.name)
    if pandas is not None and isinstance(data, pandas.DataFrame):
        columns = [(name, _from_pandas(data.iloc[:, n])) for n, name in enumerate(data.columns)]
        index, counting = data.index, pandas.RangeIndex(len(data))
        if index.name or (index.nlevels == 1 and not index.equals(counting)):
            columns.append((index.name or "__index_level_0__", _from_pandas(index)))
        return _of_columns(source, columns)
    if isinstance(data, pl.LazyFrame | pl.Series):
        data = data.collect() if isinstance(data, pl.LazyFrame) else data.to_frame()
    if isinstance(data, pl.DataFrame):
        return _of_columns(source, list(data.to_dict().items()))
    if isinstance(data, Mapping):
        return _of_columns(source, [(name, series_of(source, part)) for name, part in data.items()])
    return of_array(source, _as_array(source, data))


def of_array(source: str, array: Any) -> Table:
    if array.dtype.names and array.ndim == 1:
        return _of_columns(source, [(n, series_of(source, array[n])) for n in array.dtype.names])
    if array.ndim not in (1, 2):
        raise Refusal(
            f"{source} has shape {array.shape}. Reshape it to a row for each example, and a column "
            "for each class."
        )
    matrix = array[:, np.newaxis] if array.ndim == 1 else array
    require_width(source, matrix.shape[1])
    step, done = _rows_at_once(matrix.shape[1]), 0

    def batches() -> Iterator[Batch]:
        nonlocal done
        for start in range(0, len(matrix), step):
            block = np.asfortranarray(matrix[start : start + step]).T
            columns = [series_of(source, column).alias(str(n)) for n, column in enumerate(block)]
            yield Batch(pl.DataFrame(columns), np.arange(start, done := start + block.shape[1]))

    table = table_of(source, "row", batches())
    table.names, table.progress = None, lambda: done / len(matrix)
    return table


def series_of(source: str, values: Any) -> pl.Series:
    array = _as_array(source, values)
    if array.ndim not in (1, 2) or array.dtype.kind == "c" or array.dtype.type is np.void:
        raise Refusal(
            f"{source} holds {array.dtype} of shape {array.shape}. Give it real numbers or "
            "labels, one a row."
        )
    if array.dtype.kind == "O":
        items = [None if isinstance(item, float) and np.isnan(item) else item for item in array]
        if any(isinstance(item, list | np.ndarray | dict) for item in items):
            return pl.Series(
                [item.tolist() if isinstance(item, np.ndarray) else item for item in items],
                strict=False,
            )
        return pl.Series([None if item is None else str(item) for item in items], dtype=pl.String)
    if array.dtype.kind in "fV":
        with np.errstate(all="ignore"):  # a signalling NaN is refused later, like any other
            return pl.Series(array.astype(np.float64, copy=False))
    if array.dtype.kind in "iub":
        return pl.Series(array.astype(array.dtype.newbyteorder("="), copy=False))
    texts = np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    if texts.dtype.kind == "T":
        return pl.Series(texts.tolist(), dtype=pl.String)
    texts = texts.astype(str)
    texts = np.ascontiguousarray(texts, texts.dtype.newbyteorder("<"))
    try:
        texts.tobytes().decode("utf-32-le")  # NumPy lets any number be a character
    except UnicodeError as error:
        raise damaged(source, "array of text", error) from None
    return pl.Series(texts.tolist())


def _as_array(source: str, data: Any) -> Any:
    try:
        return _arrays.as_numpy(data)
    except ValueError:
        raise Refusal(f"{source} is not rectangular. Give every row the same length.") from None


def _from_pandas(column: Any) -> pl.Series:
    """Polars would need PyArrow for some of pandas' types."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
    return series_of("", np.asarray(column) if is_plain else column.to_numpy(object, na_value=None))


def _of_columns(source: str, columns: list[tuple[Any, pl.Series]]) -> Table:
    names = [str(name) for name, _ in columns]
    if len(set(names)) < len(names) or len({len(series) for _, series in columns}) > 1:
        raise Refusal(f"{source} needs columns of one length, each with a name of its own.")
    frame = pl.DataFrame(
        [series.alias(name) for name, (_, series) in zip(names, columns, strict=True)]
    )
    step = _rows_at_once(frame.width)
    batches = (
        Batch(frame.slice(start, step), np.arange(start, min(start + step, frame.height)))
        for start in range(0, frame.height, step)
    )
    return table_of(source, "row", batches)


def _rows_at_once(cells: int) -> int:
    return max(BATCH_CELLS // max(cells, 8), 16)


def _flattened(frame: pl.DataFrame) -> pl.DataFrame:
    """An object's keys become columns, and a list of objects becomes parallel lists."""
    if not any(dtype.is_nested() for dtype in frame.dtypes):
        return frame
    columns: dict[str, pl.Series] = {}
    for series in frame:
        dtype, name = series.dtype, series.name
        if isinstance(dtype, pl.Struct):
            parts = list(series.struct.unnest()) if dtype.fields else []
        elif isinstance(dtype, pl.List) and isinstance(dtype.inner, pl.Struct):
            # By number, since Polars would read a name such as "*" or "^a$" as a pattern.
            keys = {str(n): field.name for n, field in enumerate(dtype.inner.fields)}
            lists = series.alias("").list.eval(pl.element().struct.rename_fields(list(keys)))
            parts = [lists.list.eval(pl.element().struct[n]).alias(key) for n, key in keys.items()]
        else:
            is_array = isinstance(dtype, pl.Array)
            columns[name] = series.alias("").arr.to_list() if is_array else series
            continue
        columns |= {f"{name}.{part.name}": part for part in parts}
    return pl.DataFrame(columns)
