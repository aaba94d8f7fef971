"""Gathers whole rows into a listing's outcomes, and spreads a gradient back over their classes."""

from __future__ import annotations

import math
from typing import Any

from natloss._kernels.arrays import namespace
from natloss._kernels.measures import Side
from natloss._kernels.protocol import AnyArray, Kind, Operands, Unlisted


def gather(kind: Kind | None, kernels: Unlisted | None, *arguments: Any) -> Gathered:
    """Gather a side of this kind. The other arguments are those of `Gathered`."""
    return GatheredLogits(*arguments, kernels=kernels) if kind == "logits" else Gathered(*arguments)


class Gathered:
    """One side's matrix of masses as k + 1 outcomes. The last is the sum of the unlisted classes.

    Args:
        classes: The listed classes of each row, rising, with -1 for an empty slot.
        counted: Marks the rows that have to be read.
        dtype: The widest type of the device.
    """

    #: Whether the unlisted classes have been summed only in float32.
    is_rough = False

    def __init__(
        self, operands: Operands, side: Side, classes: AnyArray, counted: AnyArray, dtype: Any
    ) -> None:
        self._given, self._options, self._side = operands.array(side), operands.options, side
        self._xp, self._classes, self._dtype = (
            namespace(classes),
            classes.reshape(-1).reshape(classes.shape),
            dtype,
        )
        self._listed = self._xp.arange(len(classes), device=classes.device)[:, None], classes
        self.scores = self._gather(counted)

    def spread(self, gradient: AnyArray, out: AnyArray) -> None:
        """Turn a gradient by `scores` into one by the whole rows."""
        self._write(gradient[:, -1:], gradient[:, :-1], out, self._shrink)

    def _gather(self, counted: AnyArray) -> AnyArray:
        xp, (listed, others) = self._xp, self._split(self._given, 0)
        lowest = xp.amin(others, axis=1)  # a negative mass has to show, to be refused
        # Counts near the largest float must not overflow their sum.
        is_huge = xp.amax(others, axis=1, keepdims=True) > xp.finfo(self._dtype).max * 2.0**-40
        self._shrink = xp.where(is_huge, 2.0**-40, xp.ones_like(others[:, :1]))
        rest = xp.where(lowest < 0, lowest, (others * self._shrink).sum(1))
        return xp.concatenate([listed * self._shrink, rest[:, None]], axis=1)

    def _split(self, scores: AnyArray, nothing: float) -> tuple[AnyArray, AnyArray]:
        """The listed scores, and a copy of all in which those are `nothing`."""
        others = self._padded(scores, nothing)
        listed = others[self._listed]
        others[self._listed] = nothing
        return listed, others

    def _write(self, others: AnyArray, listed: AnyArray, out: AnyArray, slopes: Any = 1) -> None:
        gradient = self._padded(others, 0)
        gradient[self._listed] = listed
        out[...] = gradient[:, :-1] * slopes

    def _padded(self, matrix: AnyArray, last: float) -> AnyArray:
        """A copy in the widest type, with one more column, which an empty slot's -1 picks."""
        rows, classes = self._given.shape
        padded = self._xp.empty((rows, classes + 1), dtype=self._dtype, device=matrix.device)
        padded[:, :-1], padded[:, -1] = matrix, last
        return padded


class GatheredLogits(Gathered):
    """The same for logits, through a back end's kernels where those take them."""

    def __init__(self, *arguments: Any, kernels: Unlisted | None) -> None:
        self._kernels = kernels
        super().__init__(*arguments)

    def refine(self, rows: AnyArray) -> None:
        """Sum the unlisted classes of the marked rows again, in float64."""
        self._fill_table(rows, in_float64=True)
        self.scores = self._from_table()

    def spread(self, gradient: AnyArray, out: AnyArray) -> None:
        xp, top, total = self._xp, self._table[:, -2:-1], self._table[:, -1:]
        gradient = gradient / self._temperature
        factor = gradient[:, -1:] / xp.where(total > 0, total, 1)  # an uncounted row's may be NaN
        if self._kernels:
            table = xp.concatenate([gradient[:, :-1], top, factor], axis=1)
            self._kernels.scatter(self._given, self._classes, table, self._temperature, out)
            return
        logits, slopes = self._capped()
        others = xp.where(factor == 0, 0, xp.exp((logits - top) / self._temperature) * factor)
        self._write(others, gradient[:, :-1], out, slopes)

    @property
    def _temperature(self) -> float:
        return self._options.temperature(self._side)

    def _gather(self, counted: AnyArray) -> AnyArray:
        rows, k = self._classes.shape
        self._table = self._xp.zeros((rows, k + 2), dtype=self._dtype, device=counted.device)
        self.is_rough = self._kernels is not None and self._given.itemsize < 8
        self._fill_table(counted, in_float64=not self.is_rough)
        return self._from_table()

    def _fill_table(self, rows: AnyArray, *, in_float64: bool) -> None:
        """Do what `Unlisted.gather` does."""
        xp, table, temperature = self._xp, self._table, self._temperature
        if self._kernels:
            self._kernels.gather(self._given, self._classes, table, temperature, rows, in_float64)
            return
        table[:, :-2], others = self._split(self._capped()[0], -math.inf)
        top = xp.amax(others, axis=1)
        table[:, -2] = xp.where(top == -math.inf, 0, top)
        table[:, -1] = xp.exp((others - table[:, -2:-1]) / temperature).sum(1)

    def _from_table(self) -> AnyArray:
        xp, total = self._xp, self._table[:, -1]
        logits = xp.asarray(self._table[:, :-1], copy=True)
        logits[:, -1] = xp.where(total == 0, -math.inf, logits[:, -1])
        if not self._options.z_loss:  # a large offset would cost the rest its digits
            logits -= xp.amax(logits, axis=1, keepdims=True)
        logits /= self._temperature
        logits[:, -1] += xp.log(total)
        return logits

    def _capped(self) -> tuple[AnyArray, Any]:
        """The logits after any cap, and its derivative."""
        xp, softcap = self._xp, self._options.softcap(self._side)
        logits = xp.asarray(self._given, dtype=self._dtype)
        if softcap is None:
            return logits, 1
        is_finite = xp.isfinite(logits)
        capped = xp.where(is_finite, xp.tanh(logits / softcap) * softcap, logits)
        return capped, xp.where(is_finite, xp.cosh(logits / softcap) ** -2, 0)
