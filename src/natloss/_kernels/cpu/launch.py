"""Calls a pass's kernel on one block, staging whatever the kernel cannot take as it is."""

from __future__ import annotations

from typing import Any

import numpy as np

from natloss._kernels import labels
from natloss._kernels.blocks import Block, evenly_spaced_rows
from natloss._kernels.cpu import kernel, staging
from natloss._kernels.cpu.interface import DONE
from natloss._kernels.cpu.scores import as_stored
from natloss._kernels.cpu.tiling import Tiling
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    CLASS_NUMBERS,
    FLOAT64,
    LABELS,
    Array,
    Operands,
    Shape,
    Spec,
    Upstream,
)

# An empty array stands for one that is left out. The last two are by the size of an element.
_NO_INTEGERS, _NO_FLOATS = np.empty(0, np.int64), np.empty(0)
_NO_VECTOR = {size: np.empty(0, f"f{size}") for size in (4, 8)}
_NO_MATRIX = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}
_ALL = slice(None)


class Launcher:
    """One pass's kernel, and the arrays that receive its results."""

    def __init__(
        self, spec: Spec, operands: Operands, out: Array | None, upstream: Upstream
    ) -> None:
        self._spec, self._operands, self._out, self._upstream = spec, operands, out, upstream
        self.tiling = tiling = Tiling(spec, operands, out, upstream)
        self.classes = operands.classes or 2
        self._kernel = kernel.kernel_for(tiling.variant)
        self._no_matrix = _NO_MATRIX[tiling.arithmetic.itemsize]

        outputs = spec.outputs if spec.reduction == "none" else 0
        self._ranks = spec.facts.gives_top_class and spec.by is None
        self._results = np.empty((outputs, tiling.rows), spec.dtype)
        self._top_class = np.empty(tiling.rows, np.int64) if self._ranks else _NO_INTEGERS
        self._gradient_sum: Array | None = None
        if out is not None and tiling.sums_gradient:
            self._gradient_sum = np.zeros(out.shape)
        self._class_weight = _NO_VECTOR[tiling.arithmetic.itemsize]
        if operands.class_weight is not None and operands.classes is not None:
            self._class_weight = _flattened(operands.class_weight, tiling.arithmetic)

        options = operands.options
        self._has_plain_labels = spec.p in CLASS_NUMBERS and labels.is_plain(operands.p, options)
        is_encoded = spec.p in LABELS and not self._has_plain_labels
        ignore = labels.IGNORED if is_encoded else options.ignore
        self._numbers = (
            *(self.classes, int(ignore is not None), int(ignore or 0), *kernel.limits_of(spec)),
            *(options.p_temperature, options.q_temperature),
            *(options.smoothing, options.z_loss, options.beta),
            *(
                upstream.scale / options.temperature(spec.by or "q"),
                upstream.baseline,
                options.unit,
            ),
        )

    def launch(
        self,
        block: Block,
        by_row: tuple[Array, Array, Array],
        totals: Array,
        columns: slice = _ALL,
        known: Array = _NO_FLOATS,
    ) -> int:
        """Run the kernel on a block, or some columns of a long row, and give its status."""
        operands, by = self._operands, self._spec.by
        rows = slice(block.first_row, block.first_row + block.rows)
        width = self.classes if columns is _ALL else len(range(self.classes)[columns])
        class_weight = self._class_weight
        if operands.classes is None and operands.class_weight is not None:
            class_weight = _flattened(operands.class_weight[block.selector], self.tiling.arithmetic)

        matrix, slopes, destination = self._no_matrix, None, None
        if self._out is not None:
            shape = (1, block.rows) if operands.classes is None else (block.rows, width)
            destination = self._destination(self._out, block, columns)
            matrix_type = self.tiling.types["matrix"]
            if destination is not None and staging.is_ready(
                self._as_taken(destination, "matrix"), matrix_type
            ):
                matrix = destination
            else:
                matrix = self._scratch("matrix", "matrix", shape, matrix_type)
            if by and operands.options.softcap(by) is not None:
                slopes = self._scratch("slopes", by, shape, self.tiling.arithmetic)

        status = self._kernel(
            (
                self._scores("p", block, columns, slopes),
                self._scores("q", block, columns, slopes),
                *by_row,
                class_weight,
                known,
                self._results[:, rows],
                self._top_class[rows],
                as_stored(self._as_taken(matrix, "matrix")),
                totals,
                block.rows,
                width,
                columns.start or 0,
                *self._numbers,
            )
        )
        if status == DONE and matrix.size:
            self._deliver_matrix(matrix, slopes, destination, block, columns)
        return status

    def finish(self) -> tuple[Array, ...]:
        """The results by row, once every block has been launched."""
        if self._out is not None and self._gradient_sum is not None:
            with np.errstate(all="ignore"):
                self._out[...] = self._gradient_sum
        results = tuple(self._results.reshape(len(self._results), *self._operands.batch))
        if self._ranks:
            return (*results, self._top_class.reshape(self._operands.batch)[()])
        return results

    def _scores(self, side: Side, block: Block, columns: slice, slopes: Array | None) -> Array:
        array, kind = self._operands.array(side), self._spec.kind(side)
        if kind is None or kind in LABELS:
            return self._no_matrix
        if (side, kind) == ("q", "values"):  # a table that all rows share
            return np.atleast_2d(array)
        scores = self._as_taken(self._as_matrix(array[block.selector], block, columns), side)
        slopes = (
            self._as_taken(slopes, side) if slopes is not None and side == self._spec.by else None
        )
        options, dtype = self.tiling.staged_options, self.tiling.types[side]
        return as_stored(staging.load(scores, side, options, dtype, slopes))

    def _as_taken(self, rows: Array, name: str) -> Array:
        return rows.T if name in self.tiling.variant.turned else rows

    def _scratch(self, slot: str, like: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        order = -1 if like in self.tiling.variant.turned else 1
        return self._as_taken(staging.scratch(slot, shape[::order], dtype), like)

    def _as_matrix(self, part: Array, block: Block, columns: slice) -> Array:
        rows: Array = part.reshape(block.rows if self._operands.classes else 1, -1)[:, columns]
        return rows

    def by_row(self, block: Block) -> tuple[Array, Array, Array]:
        """The block's labels, weights and upstream gradients."""
        factors = [part[block.selector] for part in self._upstream.rows]
        upstream = np.array(factors, np.float64, order="C").reshape(len(factors), block.rows)
        return *self._labels_and_weights(block), upstream

    def _labels_and_weights(self, block: Block) -> tuple[Array, Array]:
        kind, operands, weights = self._spec.p, self._operands, _NO_FLOATS
        if operands.sample_weight is not None:
            weights = _flattened(operands.sample_weight[block.selector], FLOAT64)
        if kind not in LABELS:
            return _NO_INTEGERS, weights
        given = operands.p[block.selector]
        if self._has_plain_labels:
            return _flattened(given, _NO_INTEGERS.dtype), weights
        if kind != "one_hot":
            return labels.encode(kind, given.reshape(-1), operands.options, self.classes), weights
        encoded = labels.encode(kind, given.reshape(block.rows, -1), operands.options, self.classes)
        # A NaN weight gives a NaN row's value and gradient what they need.
        undefined = encoded == labels.UNDEFINED
        encoded[undefined] = 0
        weights = weights if weights.size else np.ones(block.rows)
        return encoded, np.where(undefined & (weights != 0), np.nan, weights)

    def _destination(self, out: Array, block: Block, columns: slice) -> Array | None:
        """The block's part of the output as rows, if those can be a view of it."""
        if self._gradient_sum is not None:
            return None
        part = out[block.selector]
        if evenly_spaced_rows(part, len(self._operands.batch)) < block.rows:
            return None
        return self._as_matrix(part, block, columns)

    def _deliver_matrix(
        self,
        matrix: Array,
        slopes: Array | None,
        destination: Array | None,
        block: Block,
        columns: slice,
    ) -> None:
        if slopes is not None:
            with np.errstate(all="ignore"):
                matrix *= slopes
        if destination is matrix:
            return
        if destination is not None:
            staging.store(self._as_taken(matrix, "matrix"), self._as_taken(destination, "matrix"))
            return
        assert self._out is not None
        scores = self._operands.array(self._spec.by or "q")
        shaped = matrix.reshape(scores[block.selector][..., columns].shape)
        with np.errstate(all="ignore"):
            if self._gradient_sum is None:
                self._out[block.selector][..., columns] = shaped
                return
            shared = tuple(axis for axis, size in enumerate(self._out.shape[:-1]) if size == 1)
            summed = shaped.sum(axis=shared, keepdims=True, dtype=np.float64)
            self._gradient_sum[block.selector_for(self._out.shape)][..., columns] += summed


def _flattened(array: Array, dtype: np.dtype[Any]) -> Array:
    """The array as adjacent elements of that type, copied only if it must be."""
    if array.dtype == dtype:
        return array.ravel()
    with np.errstate(all="ignore"):
        return array.astype(dtype, order="C").ravel()
