"""A kernel's arguments, and the rows of them that a formula sees at one time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from natloss._kernels.cpu.interface import Variant
from natloss._kernels.cpu.scores import Scores
from natloss._kernels.cpu.simd.memory import Array
from natloss._kernels.cpu.simd.value import BOOL, F64, Value, constant, where
from natloss._kernels.cpu.tiles.base import Formula, Lanes, Tile
from natloss._kernels.cpu.tiles.long import LongTile
from natloss._kernels.cpu.tiles.narrow import NarrowTile
from natloss._kernels.cpu.tiles.short import ShortTile
from natloss._kernels.cpu.tiles.wide import WideTile
from natloss._kernels.measures import MEASURES, Formulas, Side

FORMULAS = Formulas()
formula = FORMULAS.register

_TILES: dict[str, Callable[..., Tile]] = {
    "narrow": NarrowTile,
    "short": ShortTile,
    "wide": WideTile,
}


class Arguments(NamedTuple):
    """In the order that `launch` passes them. An array that a call does not use is empty."""

    p: Array
    q: Array
    labels: Array
    sample_weight: Array
    upstream: Array
    class_weight: Array
    known: Array
    results: Array
    top_class: Array
    matrix: Array
    totals: Array
    rows: Value
    columns: Value
    offset: Value
    classes: Value
    ignoring: Value
    ignore: Value
    lowest_weight: Value
    p_tolerance: Value
    q_tolerance: Value
    p_temperature: Value
    q_temperature: Value
    smoothing: Value
    z_loss: Value
    beta: Value
    gradient_scale: Value
    baseline: Value
    unit: Value


class Batch:
    """One vector's worth of rows: their labels and weights, and what is wrong with them."""

    def __init__(
        self,
        variant: Variant,
        arguments: Arguments,
        rows: Lanes,
        return_if: Callable[[Value, Value], None],
    ) -> None:
        self.variant, self.arguments, self.rows = variant, arguments, rows
        self.p = self._scores("p", arguments.p, variant.p_type, arguments.p_temperature)
        self.q = self._scores("q", arguments.q, variant.q_type, arguments.q_temperature)
        self.weight, self.counted = constant(1, F64, rows.lanes), rows.present
        bad = nowhere = constant(False, BOOL, rows.lanes)
        #: Rows whose value is NaN.
        self.undefined = nowhere
        if variant.sample_weighted:
            self.weight = rows.load(arguments.sample_weight.start)
            self.counted = self.counted & (self.weight != 0)
            bad = self.weight < arguments.lowest_weight
        self._upstream = [constant(1, F64, rows.lanes)]
        if variant.has_upstream:
            outputs = range(MEASURES[variant.measure].outputs)
            self._upstream = [rows.load(arguments.upstream.row(output)) for output in outputs]
            self.counted = self.counted & reduce(or_, (factor != 0 for factor in self._upstream))
        if variant.p in ("labels", "smoothed"):
            self.label = rows.load(arguments.labels.start)
            ignored = (self.label == arguments.ignore) & (arguments.ignoring != 0)
            self.counted = self.counted & ~ignored
            bad = bad | (self.label < 0) | (self.label >= arguments.classes)
        #: Rows that break a rule.
        self.bad = bad & self.counted
        self.counted = self.counted & ~bad
        #: What the class weights make of each row's share in a mean.
        self.class_share: Value | None = None
        if variant.p == "labels" and variant.class_weighted and variant.has_classes:
            self.class_share = arguments.class_weight.start.gather(self.label, self.counted)
            self.counted = self.counted & ((self.class_share != 0) | (arguments.z_loss != 0))
        self._return_if = return_if

    def _scores(self, side: Side, array: Array, stored_as: str, temperature: Value) -> Scores:
        divisor = temperature if side in self.variant.tempered else None
        return Scores(array, stored_as, self.rows.element, side in self.variant.turned, divisor)

    def open_tile(self) -> Tile:
        arguments = self.arguments
        if self.variant.layout == "long":
            self._tile: Tile = LongTile(
                self.rows,
                arguments.columns,
                self.counted,
                offset=arguments.offset,
                row_classes=arguments.classes,
                known=arguments.known,
                totals=arguments.totals,
                return_if=self._return_if,
            )
        else:
            self._tile = _TILES[self.variant.layout](self.rows, arguments.columns, self.counted)
        return self._tile

    def option(self, scalar: Value) -> Value:
        return scalar.to(self.rows.element)

    def scale(self, output: int = 0) -> Value:
        """What multiplies the gradient of one of the measure's outputs."""
        return self.option(self.weight * self._upstream[output] * self.arguments.gradient_scale)

    def flag(self, *, undefined: Value | None = None, bad: Value | None = None) -> None:
        if undefined is not None:
            self.undefined = self.undefined | undefined
        if bad is not None:
            self.bad = self.bad | (bad & self.counted)

    def write_matrix(self, entry: Formula) -> None:
        """Store a number for each class. Uncounted rows get zeros, and undefined rows NaN."""
        self._tile.write(self._matrix, entry, keep=self._is_kept, fill=self._fill)

    def write_elements(self, value: Value) -> None:
        """Store a number for each element, with zeros and NaN as in `write_matrix`."""
        stored = self._matrix.narrowed(where(self._is_kept, value, self._fill))
        self.rows.store(self.arguments.matrix.start, stored)

    @property
    def _matrix(self) -> Scores:
        stored_as, is_turned = self.variant.matrix_type, "matrix" in self.variant.turned
        return Scores(self.arguments.matrix, stored_as, self.rows.element, is_turned)

    @property
    def _is_kept(self) -> Value:
        return self.counted & ~self.undefined

    @property
    def _fill(self) -> Value:
        return where(self.counted, self.rows.constant(math.nan), 0)
