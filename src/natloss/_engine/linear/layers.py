"""One side of a call in the block loop: its logits for a block of rows, and its gradients."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from natloss._engine.rows import Index
from natloss._kernels.protocol import Algebra, AnyArray, Head, Shape

# A weight that has to be converted goes through the product this many elements at a time.
_CONVERTED_AT_ONCE = 2**21


class RowGradient:
    """Gathers blocks into the gradient of an array with one row for each, or for several."""

    def __init__(
        self, algebra: Algebra, array: AnyArray, batch: Shape, dtype: np.dtype[Any]
    ) -> None:
        self._algebra, self.is_shared = algebra, array.shape[:-1] != batch
        self.total = algebra.zeros(tuple(array.shape), dtype, array)
        self._padded = self.total[(None,) * (2 + len(batch) - len(array.shape))]

    def add(self, index: Index, rows: AnyArray) -> None:
        if not self.is_shared:
            self._padded[index] = rows
            return
        sizes = zip(index, self._padded.shape, strict=False)
        self._algebra.add_rows(self._padded, tuple(part % size for part, size in sizes), rows)


class Layer:
    """A last linear layer. `wanted` names those of "weight" and "bias" that need a gradient."""

    def __init__(
        self,
        algebra: Algebra,
        head: Head,
        dtype: np.dtype[Any],
        most_rows: int,
        features_gradient: RowGradient | None,
        wanted: Collection[str],
        in_halves: bool,
    ) -> None:
        self._algebra, self._dtype, self._head = algebra, dtype, head
        self._bias = None if head.bias is None else algebra.converted(head.bias, dtype)
        self._logits = self._new_block(most_rows)
        self._features_gradient = features_gradient
        #: The gradients by the weight and the bias, under those names.
        self.gradients = self._new_weight_gradient(in_halves) if "weight" in wanted else {}
        if "bias" in wanted:
            self.gradients["bias"] = algebra.zeros((len(head.weight),), dtype, head.weight)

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
        if "weight" in self.gradients:
            algebra.multiply(gradient.T, self._features, self.gradients["weight"], add=True)
        if "bias" in self.gradients:
            self.gradients["bias"] += algebra.column_sums(gradient)

    def finish(self) -> None:
        """Make any product that `backward` has put off. It is called after the last block."""

    def _new_weight_gradient(self, in_halves: bool) -> dict[str, AnyArray]:
        return {"weight": self._algebra.zeros_like(self._head.weight, self._dtype)}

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
