"""Brings a pass's arrays, whatever their strides, to the three axes that a kernel walks."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from natloss._kernels.gpu.arguments import BY_ROW, VECTOR, Family, Strided
from natloss._kernels.protocol import Operands, Upstream

Misalignment = tuple[int, int] | None


class Layout:
    """A pass's axes, merged into an outer one, an inner one and the columns, where `fits` is true.

    The columns are the classes, or for element-wise work, the batch's last axes.
    """

    def __init__(
        self, operands: Operands, out: Tensor | None, upstream: Upstream, family: Family
    ) -> None:
        arrays = [operands.p, operands.q, operands.sample_weight, out, *upstream.rows]
        if operands.classes is None:
            arrays.append(operands.class_weight)
        runs = _evenly_spaced_runs(operands.batch, [array for array in arrays if array is not None])
        if family in BY_ROW:
            runs.append((operands.classes or 0, len(operands.batch)))
        self.fits = len(runs) <= 3
        padded = [(1, None)] * (3 - len(runs)) + runs
        self.sizes, self._axes = [size for size, _ in padded], [axis for _, axis in padded]

    def strided(self, array: Tensor) -> Strided:
        """The array with its three strides. One number for each row has a column stride of 0."""
        array = array.resolve_neg()
        strides = array.stride()
        steps = [0 if axis is None or axis >= array.ndim else strides[axis] for axis in self._axes]
        return Strided(array, *steps)


def misalignment(array: Strided) -> Misalignment:
    """How far a step along the outer and the inner axis moves a row's start from alignment.

    None if the columns are not contiguous, or the array itself does not start aligned.
    """
    if array.column != 1 or array.data.data_ptr() % 16:
        return None
    return array.outer % VECTOR, array.inner % VECTOR


def _evenly_spaced_runs(
    batch: Sequence[int], arrays: Sequence[Tensor]
) -> list[tuple[int, int | None]]:
    """Neighbouring axes that every array can walk as one: their joint size, and the last axis."""
    runs: list[tuple[int, int | None]] = []
    strides = [array.stride() for array in arrays]
    last = None
    for axis, size in enumerate(batch):
        if size == 1:
            continue
        if last is not None and all(steps[last] == size * steps[axis] for steps in strides):
            runs[-1] = (runs[-1][0] * size, axis)
        else:
            runs.append((size, axis))
        last = axis
    return runs
