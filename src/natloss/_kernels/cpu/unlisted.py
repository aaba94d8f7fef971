"""Kernels for the logits beside a `TopK`: see `protocol.Unlisted`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types

from natloss._kernels import threads
from natloss._kernels.cpu import staging
from natloss._kernels.cpu.formulas.exponentials import quick_exp
from natloss._kernels.cpu.scores import STORAGE, Scores, as_stored, type_name
from natloss._kernels.cpu.simd import target
from natloss._kernels.cpu.simd.compiler import Kernel, array_type, compile_kernel
from natloss._kernels.cpu.simd.control import each, integer, when
from natloss._kernels.cpu.simd.memory import Array
from natloss._kernels.cpu.simd.value import F32, F64, Type, Value, at_most, constant, where
from natloss._kernels.cpu.tiles.base import Cursor, Lanes
from natloss._kernels.cpu.tiles.wide import WideTile
from natloss._kernels.protocol import FLOAT32, FLOAT64, AnyArray

# Threads share the rows in parts of about so many logits.
_PART = 2**20


class Kernels(NamedTuple):
    """The two kernels, on so many threads."""

    threads: int | None

    def gather(
        self,
        logits: AnyArray,
        classes: AnyArray,
        table: AnyArray,
        temperature: float,
        rows: AnyArray,
        in_float64: bool,
    ) -> None:
        dtype = FLOAT64 if in_float64 else FLOAT32
        kernel = _gatherer(type_name(logits.dtype), dtype.name)

        def run(*arrays: AnyArray) -> None:
            ceilings = staging.scratch("ceilings", logits.shape[1:], dtype)
            ceilings.fill(math.inf)
            kernel((*arrays, ceilings, 1 / temperature))

        self._share(run, as_stored(logits), classes, table, rows.view(np.int8))

    def scatter(
        self,
        logits: AnyArray,
        classes: AnyArray,
        table: AnyArray,
        temperature: float,
        out: AnyArray,
    ) -> None:
        kernel = _scatterer(type_name(logits.dtype), type_name(out.dtype))
        arrays = as_stored(logits), classes, table, as_stored(out)
        self._share(lambda *parts: kernel((*parts, 1 / temperature)), *arrays)

    def _share(self, run: Callable[..., object], *arrays: AnyArray) -> None:
        step = max(_PART // arrays[0].shape[1], 1)

        def run_part(number: int) -> None:
            run(*(array[number * step : (number + 1) * step] for array in arrays))

        threads.for_each(run_part, -(-len(arrays[0]) // step), self.threads)


@cache
def _gatherer(stored_as: str, arithmetic: str) -> Kernel:
    """`ceilings` is a row of +inf, in which -inf hides each listed class for a while."""
    element = F64 if arithmetic == "float64" else F32

    def emit(
        logits: Array, classes: Array, table: Array, rows: Array, ceilings: Array, gain: Value
    ) -> Value:
        scores, k = Scores(logits, stored_as, element), classes.shape[1]

        def unlisted(at: Cursor) -> Value:
            return at_most(at.read(scores), at.read_shared(ceilings.start))

        with each(0, logits.shape[0]) as row, when((rows.start + row).load() != 0):
            with _each_listed(classes, row) as (_, column):
                (ceilings.start + column).store(constant(-math.inf, element))
            tile = _tile_of(scores, row, element)
            top = tile.max(unlisted)
            tile.sweep()
            origin = where(top.value == -math.inf, 0, top.value)
            total = tile.sum(
                lambda at: quick_exp((unlisted(at) - at.row(origin)) * gain.to(element), 0)
            )
            tile.sweep()
            (table.row(row) + k).store(origin.lane(0).to(F64))
            (table.row(row) + k + 1).store(total.value.lane(0).to(F64))
            with each(0, k) as slot:
                (table.row(row) + slot).store(constant(-math.inf, F64))
            with _each_listed(classes, row) as (slot, column):
                (table.row(row) + slot).store(scores.load(row, column).to(F64))
                (ceilings.start + column).store(constant(math.inf, element))
        return integer(0)

    arguments = [array_type(STORAGE[stored_as], 2), array_type("int64", 2)]
    arguments += [array_type("float64", 2, written=True), array_type("int8", 1)]
    arguments += [array_type(arithmetic, 1, written=True), types.float64]
    return compile_kernel(f"gather {stored_as} {arithmetic}", emit, arguments)


@cache
def _scatterer(stored_as: str, written_as: str) -> Kernel:
    element = F64 if stored_as == "float64" else F32

    def emit(logits: Array, classes: Array, table: Array, out: Array, gain: Value) -> Value:
        scores, gradient = Scores(logits, stored_as, element), Scores(out, written_as, element)
        with each(0, logits.shape[0]) as row:
            tile, ends = _tile_of(scores, row, element), table.row(row) + classes.shape[1]
            top, factor = ((ends + slot).load().to(element).splat(tile.lanes) for slot in (0, 1))

            def unlisted(at: Cursor) -> Value:
                log = (at.read(scores) - at.row(top)) * gain.to(element)
                return quick_exp(at_most(log, 0), 0) * at.row(factor)

            tile.write(gradient, unlisted, keep=factor != 0, fill=tile.rows.constant(0))
            with _each_listed(classes, row) as (slot, column):
                gradient.store(row, column, (table.row(row) + slot).load().to(element), None)
        return integer(0)

    arguments = [array_type(STORAGE[stored_as], 2), array_type("int64", 2)]
    arguments += [array_type("float64", 2), array_type(STORAGE[written_as], 2, written=True)]
    return compile_kernel(f"scatter {stored_as} {written_as}", emit, [*arguments, types.float64])


def _tile_of(scores: Scores, row: Value, element: Type) -> WideTile:
    """A tile of that one row."""
    rows = Lanes(element, target.register_lanes(element), row, integer(1))
    tile = WideTile(rows, scores.array.shape[1], rows.present)
    tile.source(scores)
    return tile


@contextmanager
def _each_listed(classes: Array, row: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over a row's slots that are not empty, with the class in each."""
    with each(0, classes.shape[1]) as slot:
        column = (classes.row(row) + slot).load()
        with when(column >= 0):
            yield slot, column
