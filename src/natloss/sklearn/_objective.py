"""The function that a fit minimises, and its gradient.

Parameters are one float64 matrix: a row for each feature, then one of intercepts, and a column for
each logit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from natloss import _engine
from natloss._kernels.cpu.sparse import SparseRows
from natloss._kernels.protocol import Array, Operands, Options, Reduction, Result, Spec
from natloss._kernels.thread_count import get_num_threads
from natloss.sklearn._features import working_type
from natloss.sklearn._moments import Moments
from natloss.sklearn._targets import Targets

#: Runs over some rows once, and gives their sums and the gradients by "q_weight" and "q_bias".
Loop = Callable[[], tuple[Result, dict[str, Array]]]


@dataclass
class Objective:
    """The weighted mean cross-entropy, plus `penalty` / 2 times the squared coefficients."""

    #: An array, or a CSR matrix.
    features: Any
    targets: Targets
    #: In a stream, these are of all rows so far, and `features` are a sample.
    moments: Moments
    C: float
    smoothing: float
    has_intercept: bool

    def __post_init__(self) -> None:
        weight, classes = self.moments.weight, len(self.targets.classes)
        if not (self.C * weight > 1e-300 and weight < math.inf):
            raise ValueError(
                f"C is {self.C} and the weights sum to {weight:.3g}, which is beyond the range "
                "of floats. Scale them towards 1."
            )
        self.penalty, self.dtype = 1 / (self.C * weight), working_type(self.features)
        self.rows, self.width = self.features.shape
        self.logits = 1 if classes == 2 else classes
        self.shape = (self.width + 1, self.logits)
        self._mean_weight, self._threads = weight / self.moments.rows, get_num_threads()
        #: The parameters in the working type, where the loops read them.
        self._layer = np.zeros(self.shape, self.dtype)

    def class_frequencies(self) -> Array:
        """Each class's share of the smoothed targets. One with no weight counts as very rare."""
        totals, smoothing = self.targets.totals, self.smoothing
        frequencies: Array = (1 - smoothing) * totals / totals.sum() + smoothing / len(totals)
        frequencies[frequencies == 0] = 1e-3 * frequencies[frequencies > 0].min()
        frequencies /= frequencies.sum()
        return frequencies

    def first_guess(self) -> Array:
        """The parameters of the best model that ignores the features."""
        parameters = np.zeros(self.shape)
        if self.has_intercept:
            logits = np.log(self.class_frequencies())
            parameters[-1] = np.diff(logits) if len(logits) == 2 else logits - logits.mean()
        return parameters

    def value(self, parameters: Array) -> float:
        loop = self._loop(self.features, self.targets, with_gradient=False)
        return self._mean_loss(parameters, loop, self.rows)[0] + self._regulariser(parameters)

    def row_losses(self, parameters: Array) -> Array:
        """Each row's weighted loss, without smoothing or penalty."""
        loop = self._loop(self.features, self.targets, with_gradient=False, reduction="none")
        return np.asarray(self._run(loop, parameters)[0].rows[0], np.float64).ravel()

    def with_gradient(self, parameters: Array) -> tuple[float, Array]:
        loss, gradient = self._mean_loss(parameters, self._whole_loop, self.rows)
        gradient = self._add_regulariser_gradient(parameters, gradient)
        return loss + self._regulariser(parameters), gradient

    def batch_gradient(self, parameters: Array, rows: Array) -> Array:
        """The gradient as these rows estimate it: without bias, if they are drawn at random."""
        loop = self._loop(self.features[rows], self.targets.take(rows))
        _, gradient = self._mean_loss(parameters, loop, len(rows))
        return self._add_regulariser_gradient(parameters, gradient)

    def _regulariser(self, parameters: Array) -> float:
        """What the L2 penalty and label smoothing add to the mean loss."""
        coefficients = parameters[:-1]
        extra = self.penalty / 2 * np.vdot(coefficients, coefficients) if self.penalty else 0
        return float(
            extra + np.vdot(self._smoothing_slope, parameters) if self.smoothing else extra
        )

    def _add_regulariser_gradient(self, parameters: Array, gradient: Array) -> Array:
        if self.penalty:
            # In one pass. The gradient is our own, and contiguous, so BLAS adds in place.
            blas.daxpy(parameters[:-1].ravel(), gradient[:-1].ravel(), a=self.penalty)
        if self.smoothing:
            gradient += self._smoothing_slope
        return gradient

    @cached_property
    def _smoothing_slope(self) -> Array:
        """The constant gradient of what label smoothing adds.

        That is ε (target - uniform) · logits for each row, which is linear in the parameters. At
        zero the model is uniform, so the plain gradient there gives the slope.
        """
        _, gradient = self._mean_loss(np.zeros(self.shape), self._whole_loop, self.rows)
        return -self.smoothing * gradient

    @cached_property
    def _whole_loop(self) -> Loop:
        return self._loop(self.features, self.targets)

    def _run(self, loop: Loop, parameters: Array) -> tuple[Result, dict[str, Array]]:
        self._layer[...] = parameters
        result, gradients = loop()
        if result.bad_row is not None:  # soft targets are checked beforehand, but not copied
            raise ValueError(
                "a row of y is no longer a distribution: leave y as it is during a fit."
            )
        return result, gradients

    def _mean_loss(self, parameters: Array, loop: Loop, rows: int) -> tuple[float, Array]:
        result, found = self._run(loop, parameters)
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
        is_binary, weight = self.logits == 1, targets.kernel_weight
        measure = "binary_cross_entropy" if is_binary else "cross_entropy"
        spec = Spec(measure, targets.kind, "logits", self.dtype == np.float64, reduction)
        operands = Operands(
            (len(rows), 1) if is_binary else (len(rows),),
            None if is_binary else self.logits,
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
