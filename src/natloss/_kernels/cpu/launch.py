"""Calls a job's kernel on one block, staging whatever the kernel cannot take as it is."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._kernels import labels
from natloss._kernels.blocks import Block, evenly_spaced_rows
from natloss._kernels.cpu import planning, staging
from natloss._kernels.cpu.interface import DONE
from natloss._kernels.cpu.kernel import kernel_for
from natloss._kernels.cpu.scores import as_stored
from natloss._kernels.protocol import SUM_TOLERANCE, Array, Job, Operand, Shape, Side

_NO_INTEGERS, _NO_FLOATS = np.empty(0, np.int64), np.empty(0)
_NO_VECTOR = {size: np.empty(0, f"f{size}") for size in (4, 8)}
_NO_MATRIX = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}
_ALL = slice(None)


class Launcher:
    def __init__(self, job: Job, rows: int) -> None:
        self._job = job
        self.plan = planning.plan(job)
        self.classes = job.classes or 2
        self._kernel = kernel_for(self.plan.variant)
        self._no_matrix = _NO_MATRIX[self.plan.arithmetic.itemsize]

        outputs = job.outputs if job.reduction == "none" else 0
        self._ranks = job.measure == "summarize" and job.by is None
        self._results = np.empty((outputs, rows), job.dtype)
        self._top_class = np.empty(rows, np.int64) if self._ranks else _NO_INTEGERS
        self._gradient_sum: Array | None = None
        if job.out is not None and planning.sums_gradient(job):
            self._gradient_sum = np.zeros(job.out.shape)
        self._class_weight = _NO_VECTOR[self.plan.arithmetic.itemsize]
        if job.class_weight is not None and job.classes is not None:
            self._class_weight = _adjacent(job.class_weight, self.plan.arithmetic)

        self._has_plain_labels = job.p is not None and labels.is_plain(job.p)
        ignore = None
        if job.p is not None and job.p.is_labels:
            ignore = job.p.ignore if self._has_plain_labels else labels.IGNORED
        self._options = (
            self.classes,
            int(ignore is not None),
            int(ignore or 0),
            0.0 if job.reduction == "mean" else -math.inf,
            _tolerance(job.p),
            _tolerance(job.q),
            job.p.smoothing if job.p else 0.0,
            job.z_loss,
            job.beta,
            job.gradient_scale / job.side(job.by).temperature if job.by else 1.0,
            job.baseline,
            job.unit,
        )

    def launch(
        self,
        block: Block,
        by_row: tuple[Array, Array, Array],
        totals: Array,
        columns: slice = _ALL,
        known: Array = _NO_FLOATS,
    ) -> int:
        job, rows = self._job, slice(block.first_row, block.first_row + block.rows)
        width = self.classes if columns is _ALL else len(range(self.classes)[columns])
        class_weight = self._class_weight
        if job.classes is None and job.class_weight is not None:
            class_weight = _adjacent(job.class_weight[block.selector], self.plan.arithmetic)

        matrix, slopes, destination = self._no_matrix, None, None
        if job.out is not None:
            shape = (1, block.rows) if job.classes is None else (block.rows, width)
            destination = self._destination(job.out, block, columns)
            matrix_type = self.plan.matrix_type
            if destination is not None and staging.is_ready(
                self._as_taken(destination, "matrix"), matrix_type
            ):
                matrix = destination
            else:
                matrix = self._scratch("matrix", "matrix", shape, matrix_type)
            if job.by and job.side(job.by).softcap is not None:
                slopes = self._scratch("slopes", job.by, shape, self.plan.arithmetic)

        status = self._kernel(
            (
                self._scores(job.p, block, columns, "p", self.plan.p_type, slopes),
                self._scores(job.q, block, columns, "q", self.plan.q_type, slopes),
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
                *self._options,
            )
        )
        if status == DONE and matrix.size:
            self._deliver_matrix(matrix, slopes, destination, block, columns)
        return status

    def finish(self) -> tuple[Array, ...]:
        """The results by row, once every block has been launched."""
        job = self._job
        if job.out is not None and self._gradient_sum is not None:
            with np.errstate(all="ignore"):
                job.out[...] = self._gradient_sum
        results = tuple(self._results.reshape(len(self._results), *job.batch))
        if self._ranks:
            return (*results, self._top_class.reshape(job.batch)[()])
        return results

    def _scores(
        self,
        operand: Operand | None,
        block: Block,
        columns: slice,
        side: Side,
        dtype: np.dtype[Any],
        slopes: Array | None,
    ) -> Array:
        if operand is None or operand.is_labels:
            return self._no_matrix
        if self._job.measure == "lookup":
            return np.atleast_2d(operand.array)
        scores = self._as_matrix(operand.array[block.selector], block, columns)
        own_slopes = (
            None if slopes is None or side != self._job.by else self._as_taken(slopes, side)
        )
        return as_stored(
            staging.load(self._as_taken(scores, side), operand, dtype, side, own_slopes)
        )

    def _as_taken(self, rows: Array, name: str) -> Array:
        return rows.T if name in self.plan.variant.turned else rows

    def _scratch(self, slot: str, like: str, shape: Shape, dtype: np.dtype[Any]) -> Array:
        order = -1 if like in self.plan.variant.turned else 1
        return self._as_taken(staging.scratch(slot, shape[::order], dtype), like)

    def _as_matrix(self, part: Array, block: Block, columns: slice) -> Array:
        rows: Array = part.reshape(block.rows if self._job.classes else 1, -1)[:, columns]
        return rows

    def by_row(self, block: Block) -> tuple[Array, Array, Array]:
        """The block's labels, weights and upstream gradients."""
        upstream = _NO_MATRIX[8]
        if given := self._job.upstream:
            upstream = np.array([part[block.selector] for part in given], np.float64, order="C")
            upstream = upstream.reshape(len(given), -1)
        return *self._labels_and_weights(block), upstream

    def _labels_and_weights(self, block: Block) -> tuple[Array, Array]:
        p, weights = self._job.p, _NO_FLOATS
        if self._job.sample_weight is not None:
            weights = _adjacent(self._job.sample_weight[block.selector], _NO_FLOATS.dtype)
        if p is None or not p.is_labels:
            return _NO_INTEGERS, weights
        given = p.array[block.selector]
        if self._has_plain_labels:
            return _adjacent(given, _NO_INTEGERS.dtype), weights
        if p.kind == "labels":
            return labels.encode(p, given.reshape(-1), self.classes), weights
        encoded = labels.encode(p, given.reshape(block.rows, -1), self.classes)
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
        if evenly_spaced_rows(part, len(self._job.batch)) < block.rows:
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
        job = self._job
        assert job.out is not None
        shaped = matrix.reshape(job.side(job.by or "q").array[block.selector][..., columns].shape)
        with np.errstate(all="ignore"):
            if self._gradient_sum is None:
                job.out[block.selector][..., columns] = shaped
                return
            shared = tuple(axis for axis, size in enumerate(job.out.shape[:-1]) if size == 1)
            summed = shaped.sum(axis=shared, keepdims=True, dtype=np.float64)
            self._gradient_sum[block.selector_for(job.out.shape)][..., columns] += summed


def _tolerance(operand: Operand | None) -> float:
    return SUM_TOLERANCE if operand is not None and operand.kind == "probs" else math.inf


def _adjacent(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype:
        return array.ravel()
    with np.errstate(all="ignore"):
        return array.astype(dtype, order="C").ravel()
