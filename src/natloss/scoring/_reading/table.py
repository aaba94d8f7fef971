"""`Table`, which is what every file, frame or array becomes: a stream of batches of rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import polars as pl

from natloss._kernels.protocol import Array
from natloss._reporting.display import printable, quoted
from natloss._reporting.refusal import Refusal

MOST_COLUMNS = 50_000
#: In a table of several files, a place is the part's index times this, plus the line or row.
PLACES_IN_PART = 2**40


class RowBatch(NamedTuple):
    """Some consecutive rows of a table."""

    frame: pl.DataFrame
    #: The line or row at which each of the frame's rows starts.
    places: Array
    #: The cells, if they come from an array and are all wanted as numbers. The frame is then blank.
    matrix: Array | None = None


@dataclass(eq=False)
class Table:
    """Rows in batches. Columns are known by position, for names may be blank or repeated."""

    source: str
    #: Lines are counted from 1, as an editor does, and rows from 0, as Python does.
    unit: Literal["line", "row"]
    #: None if the columns have no names.
    names: list[str] | None
    head: RowBatch
    #: Reads the batches after the head, once. It takes the columns to parse straight to numbers.
    rest: Callable[[Collection[int]], Iterator[RowBatch]]
    notices: list[str] = field(default_factory=list)
    has_decimal_comma: bool = False
    #: The share that has been read, if that can be known.
    progress: Callable[[], float | None] = lambda: None
    #: Keys that the head lacks, and so are not read, with the place where each first occurs.
    late_keys: dict[str, int] = field(default_factory=dict)
    #: The pandas index that the last column holds, if any.
    index: Any = None
    #: The paths of the files, if it is a folder or a pattern of them.
    parts: list[str] | None = None
    #: What parts the cells, if it is delimited text.
    separator: str | None = None

    @property
    def width(self) -> int:
        return self.head.frame.width

    def batches(self, numbers: Collection[int]) -> Iterator[RowBatch]:
        """Every batch, once. The columns in `numbers` may be parsed straight to numbers."""
        yield self.head
        yield from (batch for batch in self.rest(numbers) if len(batch.places))

    def name_of(self, column: int) -> str:
        """A column's name, or without one its number from 1."""
        return (self.names[column] if self.names else "") or str(column + 1)

    def locate(self, place: int | None) -> str:
        """The file, and the line or row in it if a place is given."""
        if place is None:
            return self.source
        part, place = divmod(int(place), PLACES_IN_PART)
        return f"{printable(self.parts[part]) if self.parts else self.source}, {self.unit} {place}"

    def refuse(self, problem: str, place: int | None = None, column: int | None = None) -> Refusal:
        """An error that names the source, and the line or row and the column if given."""
        where = [self.locate(place)]
        if column is not None:
            where.append(f"column {quoted(self.name_of(column))}")
        return Refusal(f"{', '.join(where)}: {problem}")

    def note(self, remark: str) -> None:
        """Add a notice that names the source."""
        self.notices.append(f"{self.source}: {remark}")


def require_width(source: str, width: int) -> None:
    """Refuse a table with too many columns."""
    if width > MOST_COLUMNS:
        raise Refusal(
            f"{source} has {width:,} columns, and the limit is {MOST_COLUMNS:,}. Give each example "
            "a row, and more classes than that as a list column in Parquet."
        )


class NoRowsError(Refusal):
    """A source has no rows."""


def no_rows(source: str) -> Refusal:
    """The error for a source without any row."""
    return NoRowsError(f"{source} is empty: it has no rows to score. Check the step that wrote it.")
