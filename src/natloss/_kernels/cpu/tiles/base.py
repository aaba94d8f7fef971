"""What every layout offers a formula."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.control import Variable, either, integer
from natloss._kernels.cpu.simd.memory import Pointer, first_lanes
from natloss._kernels.cpu.simd.value import (
    F64,
    I32,
    Type,
    Value,
    accumulated,
    at_least,
    constant,
    halves,
    where,
)

T = TypeVar("T")

# A lane adds this many terms before it starts afresh, which bounds the rounding error of a sum.
TERMS_PER_CHUNK = 16
# How far ahead to ask for memory: more than arrives in the time that one request takes.
_PREFETCH_BYTES = 4096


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
    #: From each row's label and two constants: the first at the label, and the second elsewhere.
    marked: Callable[[Value, float, float], Value]
    _done: dict[object, Any] = field(default_factory=dict)

    def once(self, work: Callable[[Cursor], T]) -> T:
        """Work that several formulas of one sweep share."""
        if work not in self._done:
            self._done[work] = work(self)
        result: T = self._done[work]
        return result


Formula = Callable[[Cursor], Value]


@dataclass(eq=False)
class Reduction:
    """A maximum or sum over each row's classes. It has a `value` after the next sweep."""

    formula: Formula
    #: The type of its terms, which may be narrower than the tile's. The value has the tile's.
    element: Type
    #: Turns a segment's sum, taken against that segment's own maxima, into its share of the row's.
    #: If every sum has one, a long row need not be read first for its maxima.
    rebased: Callable[[Segment], Value] | None = None
    #: It is minus a class index, which a long row must shift by the start of its segment.
    is_position: bool = False
    value: Value = field(init=False)


#: What each reduction came to on one segment of a long row.
Segment = Mapping[Reduction, Value]


@dataclass(frozen=True)
class Combiner:
    identity: float
    join: Callable[[Value, Value], Value]


MAXIMUM = Combiner(-math.inf, at_least)  # passes over NaN, which the sums then catch
SUM = Combiner(0.0, accumulated)


class Lanes:
    """`count` rows from row `first`, each in a lane."""

    def __init__(self, element: Type, lanes: int, first: Value, count: Value) -> None:
        self.element, self.lanes, self.first, self.count = element, lanes, first, count
        self.present = first_lanes(count, lanes)

    def constant(self, number: float) -> Value:
        return constant(number, self.element, self.lanes)

    def load(self, column: Pointer, ahead: int = _PREFETCH_BYTES) -> Value:
        start = column + self.first
        start.plus_bytes(ahead).prefetch(self.lanes)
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
        self._sources: dict[Scores, Any] = {}
        self._unfetched: list[Scores] = []
        self._is_light = False

    def max(self, formula: Formula, element: Type = None) -> Reduction:
        self._maxima.append(Reduction(formula, element or self.element))
        return self._maxima[-1]

    def sum(
        self,
        formula: Formula,
        rebased: Callable[[Segment], Value] | None = None,
        element: Type = None,
    ) -> Reduction:
        self._sums.append(Reduction(formula, element or self.element, rebased))
        return self._sums[-1]

    def sums(
        self, formulas: Callable[[Cursor], Sequence[Value]], count: int, element: Type = None
    ) -> list[Value]:
        """The sums of several terms that share their work. Makes a sweep."""

        def term(number: int) -> Formula:
            return lambda at: at.once(formulas)[number]

        sums = [self.sum(term(number), element=element) for number in range(count)]
        self.sweep()
        return [total.value for total in sums]

    def sweep(self) -> None:
        """Find the pending maxima in one pass, then the pending sums, which may use them."""
        for reductions, combiner in ((self._maxima, MAXIMUM), (self._sums, SUM)):
            if reductions:
                totals = self._reduce(reductions, combiner)
                for reduction, total in zip(reductions, totals, strict=True):
                    reduction.value = total
                reductions.clear()

    @contextmanager
    def light_work(self) -> Iterator[None]:
        """Sweeps in this block are too short to hide a wait for memory. A later one will."""
        self._is_light = True
        yield
        self._is_light = False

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

    def pick(self, source: Any, label: Value) -> Callable[[], Value]:
        """The score at each row's label, noted in passing by the next sweep."""
        index = self.index_of(label)
        score = self.max(lambda at: where(at.index == at.row(index), at.read(source), -math.inf))
        return lambda: score.value

    def source(self, array: Scores) -> Any:
        """Prepare to read this tile's rows of an array. The first call must be in no branch."""
        if array not in self._sources:
            self._sources[array] = self._open(array)
            self._unfetched.append(array)
        return self._sources[array]

    def _to_prefetch(self, combiner: Combiner) -> list[Scores]:
        """The first long sweep of an array asks for its next rows."""
        if combiner is not SUM or self._is_light:
            return []
        arrays, self._unfetched = self._unfetched, []
        return arrays

    @abstractmethod
    def _open(self, array: Scores) -> Any: ...

    @abstractmethod
    def write(self, array: Scores, formula: Formula, *, keep: Value, fill: Value) -> None:
        """Store the formula in the rows to keep, and each other row's `fill` throughout it."""

    @abstractmethod
    def _reduce(self, reductions: list[Reduction], combiner: Combiner) -> list[Value]: ...


def folded(vector: Value, combiner: Combiner) -> Value:
    """Joined down to one register."""
    while (vector.lanes or 1) > target.register_lanes(vector.element):
        vector = combiner.join(*halves(vector))
    return vector


def across_lanes(vector: Value, combiner: Combiner) -> Value:
    while (vector.lanes or 1) > 1:
        vector = combiner.join(*halves(vector))
    return vector.lane(0)
