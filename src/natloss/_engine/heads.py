"""One side of a job in the block loop: its scores for a block of rows, and its gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from natloss._engine.rows import Index
from natloss._kernels.protocol import Algebra, AnyArray, Head, Job, Operand

# A weight that has to be converted goes through the product this many elements at a time.
_CONVERTED_AT_ONCE = 2**21


class RowGradient:
    """Gathers blocks into the gradient of an array with one row for each, or for several."""

    def __init__(self, algebra: Algebra, operand: Operand, dtype: np.dtype[Any]) -> None:
        *batch, width = operand.array.shape
        self._algebra, self._is_shared = algebra, operand.given_batch is not None
        given_batch = batch if operand.given_batch is None else operand.given_batch
        self.total = algebra.zeros((*given_batch, width), dtype, operand.array)
        self._padded = self.total[(None,) * (1 + len(batch) - len(given_batch))]

    def add(self, index: Index, rows: AnyArray) -> None:
        if not self._is_shared:
            self._padded[index] = rows
            return
        sizes = zip(index, self._padded.shape, strict=False)
        self._algebra.add_rows(self._padded, tuple(part % size for part, size in sizes), rows)


class Layer:
    """A last linear layer. `wanted` asks for gradients by its weight and bias."""

    def __init__(
        self,
        algebra: Algebra,
        job: Job,
        operand: Operand,
        most_rows: int,
        features_gradient: RowGradient | None,
        wanted: Sequence[bool],
    ) -> None:
        assert operand.head is not None
        self._algebra, self._dtype, self._head = algebra, job.dtype, operand.head
        weight, bias, dtype = operand.head.weight, operand.head.bias, job.dtype
        self._bias = None if bias is None else algebra.converted(bias, dtype)
        self._logits = self._new_block(most_rows)
        self._features_gradient = features_gradient
        self._weight_gradient = self._new_weight_gradient(job) if wanted[0] else None
        self._bias_gradient = algebra.zeros((len(weight),), dtype, weight) if wanted[1] else None

    @staticmethod
    def block_rows(head: Head, most_rows: int) -> int:
        """The rows in a block whose gradient is wanted, of the most that the schedule allows."""
        return most_rows

    def reserve_gradient(self, *, may_overwrite: bool) -> None:
        """Make room for the gradient by the logits."""
        self._gradient = self._logits if may_overwrite else self._new_block(len(self._logits))

    def room_for_gradient(self, rows: int) -> AnyArray:
        """Where a kernel is to write the gradient by the current block's logits."""
        return self._gradient[:rows]

    def forward(self, features: AnyArray) -> AnyArray:
        """A block's logits, which stay valid until the next call."""
        self._features = features
        if not self._algebra.can_multiply(features, self._dtype):
            self._features = self._algebra.converted(features, self._dtype)
        logits = self._logits[: len(features)]
        if self._bias is not None:
            logits[...] = self._bias
        for classes, weight in self._weight_parts():
            out = logits[:, classes]
            self._algebra.multiply(self._features, weight.T, out, add=self._bias is not None)
        if self._head.round_logits:
            self._algebra.round_as_product(logits, features, self._head.weight)
        return logits

    def backward(self, index: Index, gradient: AnyArray) -> None:
        """Pass on the gradient by the last block's logits."""
        algebra = self._algebra
        if self._features_gradient is not None:
            rows = algebra.zeros(self._features.shape, self._dtype, gradient)
            for classes, weight in self._weight_parts():
                algebra.multiply(gradient[:, classes], weight, rows, add=True)
            self._features_gradient.add(index, rows)
        if self._weight_gradient is not None:
            algebra.multiply(gradient.T, self._features, self._weight_gradient, add=True)
        if self._bias_gradient is not None:
            self._bias_gradient += algebra.column_sums(gradient)

    def finish(self) -> None:
        """Make any product that `backward` has put off. It is called after the last block."""

    @property
    def gradients(self) -> list[AnyArray | None]:
        """The gradients by the weight and the bias."""
        return [self._weight_gradient, self._bias_gradient]

    def _new_weight_gradient(self, job: Job) -> AnyArray:
        return self._algebra.zeros_like(self._head.weight, self._dtype)

    def _new_block(self, rows: int) -> AnyArray:
        return self._algebra.zeros((rows, len(self._head.weight)), self._dtype, self._head.weight)

    def _weight_parts(self) -> Iterator[tuple[slice, AnyArray]]:
        weight = self._head.weight
        if self._algebra.can_multiply(weight, self._dtype):
            yield slice(None), weight
            return
        step = max(_CONVERTED_AT_ONCE // max(weight.shape[1], 1), 1)
        for start in range(0, len(weight), step):
            classes = slice(start, start + step)
            yield classes, self._algebra.converted(weight[classes], self._dtype)
