"""The function that a fit minimises, and its gradient.

Parameters are one float64 matrix: a row for each feature, then one of intercepts, and a column for
each logit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from natloss import _engine
from natloss._kernels.cpu.sparse import SparseRows
from natloss._kernels.protocol import Array, Operands, Options, Reduction, Result, Spec
from natloss._kernels.thread_count import get_num_threads
from natloss.sklearn._data import working_type
from natloss.sklearn._moments import Moments
from natloss.sklearn._targets import Targets

#: Runs over some rows once, and gives their sums and the gradients by "q_weight" and "q_bias".
Loop = Callable[[], tuple[Result, dict[str, Array]]]


class Objective:
    """The weighted mean cross-entropy, plus `penalty` / 2 times the squared coefficients."""

    def __init__(
        self,
        features: Any,
        targets: Targets,
        moments: Moments,
        *,
        C: float,
        smoothing: float,
        has_intercept: bool,
    ) -> None:
        """In a stream, the moments are those of all rows so far, and these rows are a sample."""
        if not (C * moments.weight > 1e-300 and moments.weight < math.inf):
            raise ValueError(
                f"C is {C} and the weights sum to {moments.weight:.3g}, which is beyond the range "
                "of floats. Scale them towards 1."
            )
        self.moments, self.penalty = moments, 1 / (C * moments.weight)
        self.features, self.targets, self.dtype = features, targets, working_type(features)
        self.smoothing, self.has_intercept = smoothing, has_intercept
        self.rows, self.width = features.shape
        self.shape = (self.width + 1, targets.logits)
        self._mean_weight = moments.weight / moments.rows
        self._threads = get_num_threads()
        #: The parameters in the working type, where the loops read them.
        self._layer = np.zeros(self.shape, self.dtype)

    @property
    def counted_rows(self) -> int:
        weight = self.targets.weight
        return self.rows if weight is None else int(np.count_nonzero(weight))

    def value(self, parameters: Array) -> float:
        loop = self._loop(self.features, self.targets, with_gradient=False)
        return self._mean_loss(parameters, loop, self.rows)[0] + self._extra(parameters)

    def row_losses(self, parameters: Array) -> Array:
        """Weighted, and without smoothing or penalty."""
        self._layer[...] = parameters
        loop = self._loop(self.features, self.targets, with_gradient=False, reduction="none")
        return np.asarray(_run(loop)[0].rows[0], np.float64).ravel()

    def with_gradient(self, parameters: Array) -> tuple[float, Array]:
        loss, gradient = self._mean_loss(parameters, self._whole_loop, self.rows)
        return loss + self._extra(parameters), self._add_extra_gradient(parameters, gradient)

    def gradient_from(self, parameters: Array, rows: Array) -> Array:
        """An unbiased estimate, if the rows are drawn at random."""
        loop = self._loop(self.features[rows], self.targets.take(rows))
        return self._add_extra_gradient(parameters, self._mean_loss(parameters, loop, len(rows))[1])

    def _extra(self, parameters: Array) -> float:
        coefficients = parameters[:-1]
        extra = self.penalty / 2 * np.vdot(coefficients, coefficients) if self.penalty else 0
        return float(extra + np.vdot(self._tilt, parameters) if self.smoothing else extra)

    def _add_extra_gradient(self, parameters: Array, gradient: Array) -> Array:
        if self.penalty:
            # In one pass. The gradient is our own, and contiguous, so BLAS adds in place.
            blas.daxpy(parameters[:-1].ravel(), gradient[:-1].ravel(), a=self.penalty)
        if self.smoothing:
            gradient += self._tilt
        return gradient

    @cached_property
    def _tilt(self) -> Array:
        """Smoothing adds ε (target - uniform) · logits to a row's loss, which is linear in the
        parameters. At zero the model is uniform, so the plain gradient there gives the slope.
        """
        _, gradient = self._mean_loss(np.zeros(self.shape), self._whole_loop, self.rows)
        return -self.smoothing * gradient

    @cached_property
    def _whole_loop(self) -> Loop:
        return self._loop(self.features, self.targets)

    def _mean_loss(self, parameters: Array, loop: Loop, rows: int) -> tuple[float, Array]:
        self._layer[...] = parameters
        result, found = _run(loop)
        gradient = np.zeros(self.shape)
        if "q_weight" in found:
            np.multiply(found["q_weight"].T, 1 / rows, out=gradient[:-1], dtype=np.float64)
        if "q_bias" in found:
            np.multiply(found["q_bias"], 1 / rows, out=gradient[-1], dtype=np.float64)
        return result.sums[0] / (rows * self._mean_weight), gradient

    def _loop(
        self,
        features: Any,
        targets: Targets,
        *,
        with_gradient: bool = True,
        reduction: Reduction = "sum",
    ) -> Loop:
        rows = SparseRows.of(features, self.dtype) if sparse.issparse(features) else features
        is_binary, weight = targets.logits == 1, targets.kernel_weight
        measure = "binary_cross_entropy" if is_binary else "cross_entropy"
        spec = Spec(measure, targets.kind, "logits", self.dtype == np.float64, reduction)
        operands = Operands(
            (len(rows), 1) if is_binary else (len(rows),),
            None if is_binary else targets.logits,
            Options(),
            p=targets.array,
            q=rows,
            q_weight=self._layer[:-1].T,
            q_bias=self._layer[-1] if self.has_intercept else None,
            sample_weight=weight[:, np.newaxis] if is_binary and weight is not None else weight,
            class_weight=targets.kernel_class_weight,
            threads=self._threads,
        )
        wanted = ("q_weight", "q_bias")[: 1 + self.has_intercept] if with_gradient else ()
        return _engine.prepare_repeated(spec, operands, wanted, 1 / self._mean_weight)


def _run(loop: Loop) -> tuple[Result, dict[str, Array]]:
    result, gradients = loop()
    if result.bad_row is not None:  # soft targets are checked beforehand, but not copied
        raise ValueError("a row of y is no longer a distribution: leave y as it is during a fit.")
    return result, gradients
