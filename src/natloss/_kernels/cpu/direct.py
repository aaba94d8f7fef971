"""Calls a row kernel on whole contiguous arrays, given nothing but their addresses."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

from natloss._kernels.cpu import kernel
from natloss._kernels.cpu.interface import DONE, TOTALS
from natloss._kernels.cpu.tiling import Tiling
from natloss._kernels.protocol import NO_UPSTREAM, Operands, Options, Spec

# `batch.Arguments`, with padding for what such a call does not read.
_MATRIX, _VECTOR, _UNUSED, _RESULTS = "q16xq", "q24x", "32x", "qq8xq"
_ARRAYS = (_MATRIX * 2, _VECTOR * 2, _UNUSED, _VECTOR, _UNUSED, _RESULTS, _VECTOR, _MATRIX, _VECTOR)
_pack = struct.Struct("=" + "".join(_ARRAYS) + "qq8xqqq11d").pack
_Totals = ctypes.c_double * TOTALS


class DirectKernel:
    """The kernel for passes whose arrays have the types and the layout of an example's."""

    def __init__(self, spec: Spec, example: Operands, out: Any) -> None:
        tiling = Tiling(spec, example, out, NO_UPSTREAM)
        #: The type that class weights must have.
        self.arithmetic = tiling.arithmetic
        #: False if such arrays would have to be copied.
        self.is_usable = not tiling.is_staged()
        self._variant = tiling.variant
        self._function: Any = None
        self._sizes = tuple(tiling.types[name].itemsize for name in ("p", "q", "matrix"))
        self._result_size, self._limits = spec.dtype.itemsize, kernel.limits_of(spec)

    def run(
        self,
        given: tuple[int, int, Options, list[int]],
        matrix: int = 0,
        scale: float = 1.0,
        results: int = 0,
        top_class: int = 0,
    ) -> Any:
        """The sum of each output with the denominator last, or None if there is a bad row.

        `given` is the rows, the classes, the options, and the addresses of p, q, the sample weights
        in float64 and the class weights. The other integers are addresses to write to.
        """
        if self._function is None:
            self._function = kernel.kernel_for(self._variant).on_words
        rows, classes, options, (p, q, sample_weight, class_weight) = given
        (p_size, q_size, matrix_size), (lowest, p_tolerance, q_tolerance) = (
            self._sizes,
            self._limits,
        )
        totals, ignore = _Totals(), options.ignore
        arguments = _pack(
            p, classes * p_size, q, classes * q_size, p, sample_weight, class_weight,
            results, results, rows * self._result_size, top_class, matrix, classes * matrix_size,
            ctypes.addressof(totals), rows, classes, classes, ignore is not None, ignore or 0,
            lowest, p_tolerance, q_tolerance, options.p_temperature, options.q_temperature,
            options.smoothing, options.z_loss, options.beta, scale, 0.0, options.unit,
        )  # fmt: skip
        return totals if self._function(arguments) == DONE else None
