"""Ways to walk a few rows at once. Formulas say what to sum; a tile knows how.

Whatever belongs to a row (its maximum, its loss) is a vector with one lane for each row of the
tile, so the logarithm that ends a row costs a fraction of an instruction.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from natloss._kernels.cpu.interface import NARROW_CLASSES
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.control import Variable, each, either, integer, when
from natloss._kernels.cpu.simd.memory import Array, Pointer, first_lanes, stack_vectors
from natloss._kernels.cpu.simd.value import (
    F64,
    I32,
    Type,
    Value,
    at_least,
    at_most,
    constant,
    halves,
    lane_numbers,
    transpose,
    where,
    width_of,
)

T = TypeVar("T")

# A lane adds this many terms before it starts afresh, which bounds the rounding error of a sum.
_TERMS_PER_CHUNK = 16
# Independent chains of instructions in flight, to hide each one's latency.
_REGISTERS_OF_CLASSES = 2
_MAXIMA_UNROLL = 2
# How far ahead to ask for memory: more than arrives in the time that one request takes.
PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Cursor:
    """One step of a sweep over the classes."""

    #: The class in each lane, as a float.
    index: Value
    #: The scores here, from what `Tile.source` returned.
    read: Callable[[Any], Value]
    #: The entries here of an array that all rows share.
    read_shared: Callable[[Pointer], Value]
    #: A value of the row, lined up with those scores.
    row: Callable[[Value], Value]
    _done: dict[object, Any] = field(default_factory=dict)

    def once(self, work: Callable[[Cursor], T]) -> T:
        """Work that several formulas of one sweep share."""
        if work not in self._done:
            self._done[work] = work(self)
        result: T = self._done[work]
        return result


Formula = Callable[[Cursor], Value]


@dataclass
class Reduction:
    """A maximum or sum over each row's classes. It has a `value` after the next sweep."""

    formula: Formula
    #: It is minus a class index, which a long row must shift by the start of its segment.
    is_position: bool = False
    value: Value = field(init=False)


@dataclass(frozen=True)
class Combiner:
    identity: float
    join: Callable[[Value, Value], Value]


MAXIMUM = Combiner(-math.inf, at_least)  # passes over NaN, which the sums then catch
SUM = Combiner(0.0, Value.__add__)


class Lanes:
    """`count` rows from row `first`, each in a lane."""

    def __init__(self, element: Type, lanes: int, first: Value, count: Value) -> None:
        self.element, self.lanes, self.first, self.count = element, lanes, first, count
        self.present = first_lanes(count, lanes)

    def constant(self, number: float) -> Value:
        return constant(number, self.element, self.lanes)

    def load(self, column: Pointer) -> Value:
        start = column + self.first
        start.plus_bytes(PREFETCH_BYTES).prefetch(self.lanes)
        value = Variable(constant(0, start.element, self.lanes))
        either(
            self.count == self.lanes,
            lambda: value.set(start.load(self.lanes)),
            lambda: value.set(start.load(self.lanes, self.present)),
        )
        return value.get()

    def store(self, column: Pointer, value: Value) -> None:
        start = column + self.first
        either(
            self.count == self.lanes,
            lambda: start.store(value),  # AVX2's masked store is slow on AMD
            lambda: start.store(value, self.present),
        )


class Tile(ABC):
    def __init__(self, rows: Lanes, classes: Value, counted: Value) -> None:
        self.rows, self.classes, self.counted = rows, classes, counted
        self.element, self.lanes = rows.element, rows.lanes
        #: The class of the first column.
        self.offset = integer(0)
        self._maxima: list[Reduction] = []
        self._sums: list[Reduction] = []

    def max(self, formula: Formula) -> Reduction:
        self._maxima.append(Reduction(formula))
        return self._maxima[-1]

    def sum(self, formula: Formula) -> Reduction:
        self._sums.append(Reduction(formula))
        return self._sums[-1]

    def sweep(self) -> None:
        """Find the pending maxima in one pass, then the pending sums, which may use them."""
        for reductions, combiner in ((self._maxima, MAXIMUM), (self._sums, SUM)):
            if reductions:
                totals = self._reduce(reductions, combiner)
                for reduction, total in zip(reductions, totals, strict=True):
                    reduction.value = total if reduction.is_position else total.to(self.element)
                reductions.clear()

    @contextmanager
    def sums_postponed(self) -> Iterator[None]:
        """Sweeps in this block leave the sums that are pending now for later."""
        pending, self._sums = self._sums, []
        yield
        self._sums = pending

    @contextmanager
    def only(self, rows: Value) -> Iterator[None]:
        """Sweeps in this block may skip the other rows, whose totals are then meaningless."""
        counted, self.counted = self.counted, self.counted & rows
        yield
        self.counted = counted

    def first_class(self, condition: Formula) -> Value:
        """The first class that meets the condition, as an integer. Makes a sweep."""
        negated = self.max(lambda at: where(condition(at), -at.index, -math.inf))
        negated.is_position = True
        self.sweep()
        shift = constant(1.5 * 2**52, F64)  # leaves a whole number in the low bits
        return (shift - negated.value.to(F64)).bits() - shift.bits()

    def index_of(self, label: Value) -> Value:
        """What `Cursor.index` is at each row's label."""
        column = label - self.offset
        return where((column >= 0) & (column < self.classes), column, -1).to(I32).to(self.element)

    @abstractmethod
    def source(self, array: Array) -> Any:
        """Prepare to read this tile's rows of an array."""

    @abstractmethod
    def write(self, array: Array, formula: Formula, *, keep: Value, fill: Value) -> None:
        """Store the formula in the rows to keep, and each other row's `fill` throughout it."""

    @abstractmethod
    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]: ...


class NarrowTile(Tile):
    """Few classes: the rows are transposed onto the stack, so that a lane is a row throughout."""

    def source(self, array: Array) -> Pointer:
        columns = self._columns()
        with self._squares(array) as (starts, mask, square):
            for start in starts:  # the processor does not prefetch for masked loads by itself
                start.plus_bytes(array.row_bytes * (4 * self.lanes)).prefetch()
            vectors = transpose([start.load(self._side, mask) for start in starts])
            for step, vector in enumerate(vectors):
                (columns + square + step * self.lanes).store(vector)
        return columns

    def write(self, array: Array, formula: Formula, *, keep: Value, fill: Value) -> None:
        columns = self._columns()
        with each(0, self.classes) as column:
            (columns + column * self.lanes).store(where(keep, formula(self._cursor(column)), fill))
        with self._squares(array) as (starts, mask, square):
            steps = range(self._side)
            vectors = transpose(
                [(columns + square + k * self.lanes).load(self._side) for k in steps]
            )
            # Backwards, so that the last row overwrites the spare lanes that share its address.
            for step in reversed(steps):
                starts[step].store(vectors[step], mask)

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        identity = self.rows.constant(combiner.identity)
        totals = [Variable(identity) for _ in reductions]
        with each(0, self.classes, _TERMS_PER_CHUNK) as start:
            chunks = [Variable(identity) for _ in reductions]
            with each(start, at_most(start + _TERMS_PER_CHUNK, self.classes)) as column:
                at = self._cursor(column)
                for chunk, reduction in zip(chunks, reductions, strict=True):
                    chunk.set(combiner.join(chunk.get(), reduction.formula(at)))
            for total, chunk in zip(totals, chunks, strict=True):
                total.set(combiner.join(total.get(), chunk.get()))
        return [total.get() for total in totals]

    @property
    def _side(self) -> int:
        return target.register_lanes(self.element)

    def _columns(self) -> Pointer:
        return stack_vectors(self.element, self.lanes, NARROW_CLASSES + self._side)

    @contextmanager
    def _squares(self, array: Array) -> Iterator[tuple[list[Pointer], Value, Value]]:
        """Each square's rows in the array, its classes as a mask, and its place on the stack."""
        with (
            each(0, self.rows.count, self._side) as lane,
            each(0, self.classes, self._side) as column,
        ):
            last = self.rows.count - 1 - lane
            start = array.row(self.rows.first + lane) + column
            starts = [
                start.plus_bytes(at_most(last, step) * array.row_bytes)
                for step in range(self._side)
            ]
            yield starts, first_lanes(self.classes - column, self._side), column * self.lanes + lane

    def _cursor(self, column: Value) -> Cursor:
        return Cursor(
            index=column.to(I32).splat(self.lanes).to(self.element),
            read=lambda columns: (columns + column * self.lanes).load(self.lanes),
            read_shared=lambda start: (start + column).load().splat(self.lanes),
            row=lambda value: value,
        )


class WideTile(Tile):
    """Many classes: a lane is a class, and the rows take turns.

    The tile fits in cache. While its sums keep the arithmetic units busy the next tile is
    prefetched, so memory is read once and never stands idle.
    """

    def __init__(self, rows: Lanes, classes: Value, counted: Value) -> None:
        super().__init__(rows, classes, counted)
        self._to_prefetch: list[Array] = []
        self._span = self.lanes * _REGISTERS_OF_CLASSES

    def source(self, array: Array) -> Array:
        self._to_prefetch.append(array)
        return array

    def write(self, array: Array, formula: Formula, *, keep: Value, fill: Value) -> None:
        with each(0, self.rows.count) as lane:
            start = array.row(self.rows.first + lane)

            def store(make: Formula) -> None:
                def step(at: Cursor, column: Value, mask: Value | None, _: int) -> None:
                    (start + column).store(make(at), mask)

                whole = self.classes & -self._span
                self._walk(lane, integer(0), whole, step)
                self._walk(lane, whole, self.classes, step, partial=True)

            either(keep.lane(lane), lambda: store(formula), lambda: store(lambda at: at.row(fill)))

    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]:
        results = [Variable(self.rows.constant(combiner.identity)) for _ in reductions]
        with each(0, self.rows.count) as lane, when(self.counted.lane(lane)):
            is_this_row = lane_numbers(I32, self.lanes) == lane.to(I32)
            totals = self._reduce_row(lane, reductions, combiner)
            for result, total in zip(results, totals, strict=True):
                result.set(where(is_this_row, total.to(self.element), result.get()))
        return [result.get() for result in results]

    def _reduce_row(
        self, lane: Value, reductions: list[Reduction], combiner: Combiner
    ) -> list[Value]:
        unroll = 1 if combiner is SUM else _MAXIMA_UNROLL
        identity = constant(combiner.identity, self.element, self._span)
        running = [[Variable(identity) for _ in reductions] for _ in range(unroll)]
        prefetched = self._to_prefetch if combiner is SUM else []

        def step(at: Cursor, column: Value, mask: Value | None, turn: int) -> None:
            for array in prefetched:
                (array.row(self.rows.first + self.rows.count + lane) + column).prefetch(self._span)
            for total, reduction in zip(running[turn], reductions, strict=True):
                term = reduction.formula(at)
                term = term if mask is None else where(mask, term, identity)
                total.set(combiner.join(total.get(), term))

        whole = self.classes & -(self._span * unroll)
        self._walk(lane, whole, self.classes, step, partial=True)
        if combiner is SUM:
            totals = self._sum_in_chunks(lane, whole, step, running[0])
            self._to_prefetch = []
        else:
            self._walk(lane, integer(0), whole, step, unroll=unroll)
            totals = [total.get() for total in running[0]]
            for others in running[1:]:
                totals = [combiner.join(a, b.get()) for a, b in zip(totals, others, strict=True)]
        return [across_lanes(total, combiner) for total in totals]

    def _sum_in_chunks(
        self, lane: Value, stop: Value, step: _Step, running: list[Variable]
    ) -> list[Value]:
        totals = [Variable(folded(chunk.get().to(F64), SUM)) for chunk in running]
        length = _TERMS_PER_CHUNK * self._span
        with each(0, stop, length) as start:
            for chunk in running:
                chunk.set(chunk.get().like(0))
            self._walk(lane, start, at_most(start + length, stop), step)
            for total, chunk in zip(totals, running, strict=True):
                total.set(total.get() + folded(chunk.get().to(F64), SUM))
        return [total.get() for total in totals]

    def _walk(
        self,
        lane: Value,
        start: Value,
        stop: Value,
        step: _Step,
        *,
        unroll: int = 1,
        partial: bool = False,
    ) -> None:
        index = Variable(lane_numbers(self.element, self._span) + start.to(self.element))
        with each(start, stop, self._span * unroll) as first:
            mask = first_lanes(stop - first, self._span) if partial else None
            for turn in range(unroll):
                column = first + turn * self._span
                step(self._cursor(lane, column, index.get(), mask), column, mask, turn)
                index.set(index.get() + self._span)

    def _cursor(self, lane: Value, column: Value, index: Value, mask: Value | None) -> Cursor:
        row = self.rows.first + lane
        return Cursor(
            index=index,
            read=lambda array: (array.row(row) + column).load(self._span, mask),
            read_shared=lambda start: (start + (self.offset + column)).load(self._span, mask),
            row=lambda value: value.lane(lane).splat(self._span),
        )


_Step = Callable[[Cursor, Value, Value | None, int], None]


def folded(vector: Value, combiner: Combiner) -> Value:
    """Joined down to one register."""
    while (vector.lanes or 1) > target.register_lanes(vector.element):
        vector = combiner.join(*halves(vector))
    return vector


def across_lanes(vector: Value, combiner: Combiner) -> Value:
    while (vector.lanes or 1) > 1:
        vector = combiner.join(*halves(vector))
    return vector.lane(0)


def wide_tile_rows(classes: Value, element: Type, lanes: int) -> Value:
    """As many rows as stay in the first-level cache, and at least one."""
    fitting = (16384 * 8 // width_of(element)) / classes.to(F64)
    count = integer(1)
    for rows in (2, 4, 8, 16):
        if rows <= lanes:
            count = where(fitting >= rows, integer(rows), count)
    return count
