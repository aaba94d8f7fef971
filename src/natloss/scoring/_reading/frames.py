"""Tables from sources whose columns already have types: data frames, arrays and parsed JSON."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import polars as pl

from natloss._distributions.inputs import Wrapped
from natloss._kernels import arrays
from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import damaged
from natloss.scoring._reading import cells
from natloss.scoring._reading.pandas_index import RowOrder, index_of, is_default
from natloss.scoring._reading.table import RowBatch, Table, no_rows, require_width

BATCH_CELLS = 2**21
# The column that holds a pandas index without a name.
_INDEX = "__index_level_0__"


def table_of(source: str, unit: Literal["line", "row"], batches: Iterator[RowBatch]) -> Table:
    """A table with the first batch's columns. Those that a later one lacks are empty there."""
    flat = (RowBatch(_flattened(frame), places) for frame, places, _ in batches if len(places))
    if (head := next(flat, None)) is None or not head.frame.width:
        raise no_rows(source)
    names = head.frame.columns
    require_width(source, len(names))
    late: dict[str, int] = {}

    def aligned(batch: RowBatch) -> RowBatch:
        for name in set(batch.frame.columns) - set(names):
            late.setdefault(name, batch.places[batch.frame[name].is_not_null().arg_max() or 0])
        found, empty = batch.frame.to_dict(), pl.Series().clear(batch.frame.height)
        columns = {str(n): found.get(name, empty) for n, name in enumerate(names)}
        return RowBatch(pl.DataFrame(columns), batch.places)

    headers = [name.strip() for name in names]
    return Table(source, unit, headers, aligned(head), lambda _: map(aligned, flat), late_keys=late)


def of_frames(
    source: str, frames: Iterable[pl.DataFrame], rows: int, places: Array | None = None
) -> Table:
    """A table of `rows` rows in all, which messages count from 0, or else name by `places`."""
    done = 0

    def numbered(frame: pl.DataFrame) -> RowBatch:
        nonlocal done
        start, done = done, done + frame.height
        return RowBatch(frame, np.arange(start, done) if places is None else places[start:done])

    table = table_of(source, "row", map(numbered, frames))
    table.progress = lambda: done / max(rows, done)
    return table


def of_object(source: str, data: Any, order: RowOrder) -> Table:
    """A table of a data frame, a dict of columns, an array or a list."""
    if isinstance(data, Wrapped):
        raise TypeError(f"{source} must be unwrapped here. For logits, pass logits=True.")
    if index_of(data) is not None:
        return _of_pandas(source, *order.arrange(source, data))
    if isinstance(data, pl.LazyFrame | pl.Series):
        data = data.collect() if isinstance(data, pl.LazyFrame) else data.to_frame()
    if isinstance(data, pl.DataFrame):
        return _of_columns(source, list(data.to_dict().items()))
    if isinstance(data, Mapping):
        parts = {name: order.arrange(f"{source}[{name!r}]", data[name])[0] for name in data}
        return _of_columns(source, [(name, _series_of(source, parts[name])) for name in parts])
    if isinstance(data, list | tuple) and data and _holds_objects(data[0]):
        return _of_columns(source, [("", _nested_series(source, data))])
    return of_array(source, _as_array(source, data))


def _of_pandas(source: str, data: Any, places: Array | None) -> Table:
    if data.ndim == 1:
        data = data.to_frame("" if data.name is None else data.name)
    columns = [(name, _from_pandas(data.iloc[:, n])) for n, name in enumerate(data.columns)]
    index, has_index = data.index, not is_default(data.index)
    if has_index:
        is_named = index.name is not None and index.name not in data.columns
        labels = _from_pandas(index if index.nlevels == 1 else index.map(str))
        columns.append((index.name if is_named else _INDEX, labels))
    table = _of_columns(source, columns, places)
    table.index = index if has_index else None
    return table


def _holds_objects(row: Any) -> bool:
    """Whether a row is a dict, or a list of dicts or of pairs."""
    first = row[0] if isinstance(row, list | tuple) and row else row
    return isinstance(first, Mapping) or (first is not row and isinstance(first, tuple))


def _nested_series(source: str, items: Iterable[Any]) -> pl.Series:
    """A column of lists or dicts, with the keys and types of every row and not only the first."""
    try:
        rows = [{"": _as_json_types(item)} for item in items]
        return pl.from_dicts(rows, infer_schema_length=None, strict=False).to_series()
    except (pl.exceptions.PolarsError, TypeError, OverflowError):
        raise Refusal(f"{source} mixes kinds of values. Give every row the same.") from None


def _as_json_types(item: Any) -> Any:
    """A value with dicts, lists and Python's scalars in place of other types."""
    if isinstance(item, Mapping):
        return {str(key): _as_json_types(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_as_json_types, item))
    return item.tolist() if hasattr(item, "tolist") else item


def of_array(source: str, array: Any) -> Table:
    """A table of a NumPy array, whose columns have names only if it is structured."""
    if array.dtype.names and array.ndim == 1:
        return _of_columns(source, [(n, _series_of(source, array[n])) for n in array.dtype.names])
    if array.ndim not in (1, 2):
        raise Refusal(
            f"{source} has shape {array.shape}. Reshape it to a row for each example, and a column "
            "for each class."
        )
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], Mapping):
        return _of_columns(source, [("", _nested_series(source, array))])
    matrix = array[:, np.newaxis] if array.ndim == 1 else array
    require_width(source, matrix.shape[1])
    step = _rows_at_once(matrix.shape[1])
    blocks = (np.asfortranarray(matrix[n : n + step]).T for n in range(0, len(matrix), step))
    parts = ({str(n): _series_of(source, c) for n, c in enumerate(block)} for block in blocks)
    table = of_frames(source, map(pl.DataFrame, parts), len(matrix))
    table.names, in_frames = None, table.rest

    def rest(numbers: Collection[int]) -> Iterator[RowBatch]:
        if len(numbers) < table.width or matrix.dtype not in (np.float32, np.float64):
            yield from in_frames(numbers)
            return
        # Turning many columns into a frame and back would take most of the time.
        blank = table.head.frame.clear(1)
        for start in range(step, len(matrix), step):
            block = np.asarray(matrix[start : start + step])
            yield RowBatch(blank, np.arange(start, start + len(block)), block)

    table.rest = rest
    return table


def _series_of(source: str, values: Any) -> pl.Series:
    """Convert an array or a list to a Polars column of numbers, text or lists."""
    has_lists = isinstance(values, list) and values and isinstance(values[0], list)
    if has_lists and len({len(row) for row in values if isinstance(row, list)}) > 1:
        return _nested_series(source, values)
    array = _as_array(source, values)
    if array.ndim not in (1, 2) or array.dtype.kind == "c" or array.dtype.type is np.void:
        raise Refusal(
            f"{source} holds {array.dtype} of shape {array.shape}. Give it real numbers or "
            "labels, one a row."
        )
    if array.dtype.kind == "O":
        items = [None if isinstance(item, float) and np.isnan(item) else item for item in array]
        if any(isinstance(item, list | tuple | np.ndarray | Mapping) for item in items):
            return _nested_series(source, items)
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
        return arrays.as_numpy(data)
    except ValueError:
        raise Refusal(f"{source} is not rectangular. Give every row the same length.") from None


def _from_pandas(column: Any) -> pl.Series:
    """Convert a pandas column through NumPy, since Polars would need PyArrow for some types."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
    return _series_of(
        "", np.asarray(column) if is_plain else column.to_numpy(object, na_value=None)
    )


def _of_columns(
    source: str, columns: list[tuple[Any, pl.Series]], places: Array | None = None
) -> Table:
    flat = [part for name, series in columns for part in _flat_columns(str(name), series)]
    if len(dict(flat)) < len(flat) or len({len(series) for _, series in flat}) > 1:
        raise Refusal(f"{source} needs columns of one length, each with a name of its own.")
    frame = pl.DataFrame(dict(flat))
    return of_frames(source, frame.iter_slices(_rows_at_once(frame.width)), frame.height, places)


def _rows_at_once(width: int) -> int:
    return max(BATCH_CELLS // max(width, 8), 16)


def _flattened(frame: pl.DataFrame) -> pl.DataFrame:
    if not any(dtype.is_nested() for dtype in frame.dtypes):
        return frame
    return pl.DataFrame(dict(part for each in frame for part in _flat_columns(each.name, each)))


def _flat_columns(name: str, series: pl.Series) -> Iterator[tuple[str, pl.Series]]:
    """Unnest a column: objects into a column a key, lists of objects into parallel lists."""
    series, item = series.alias(""), pl.element()
    series = series.arr.to_list() if isinstance(series.dtype, pl.Array) else series
    dtype, inner = series.dtype, getattr(series.dtype, "inner", None)
    if isinstance(dtype, pl.Struct):
        parts = {part.name: part for part in (series.struct.unnest() if dtype.fields else ())}
    elif isinstance(inner, pl.Struct):
        # By number, since Polars would read a name such as "*" or "^a$" as a pattern.
        keys = {str(n): field.name for n, field in enumerate(inner.fields)}
        lists = series.list.eval(item.struct.rename_fields(list(keys)))
        parts = {key: lists.list.eval(item.struct[n]) for n, key in keys.items()}
    elif isinstance(inner, pl.List) and _holds_pairs(series):
        first, second = (series.list.eval(item.list.get(n)) for n in range(2))
        parts = {"first": first, "second": second}
    else:
        yield name, series
        return
    for key, part in parts.items():
        yield from _flat_columns(f"{name}.{key}" if name else key, part)


def _holds_pairs(lists: pl.Series) -> bool:
    lengths = cells.items_of(lists).list.len()
    return lengths.min() == lengths.max() == 2 and (lists.list.len() > 1).any()
