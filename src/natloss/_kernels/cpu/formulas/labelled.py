"""Rows of logits measured against the label's own, which spares the pass for the maximum.

The loss is log1p of the other classes' masses, so it is exact however small it is.
"""

from __future__ import annotations

import math

from natloss._kernels.cpu.batch import Batch
from natloss._kernels.cpu.formulas.exponentials import quick_exp
from natloss._kernels.cpu.formulas.rows import LIFT, Entry, unlifted
from natloss._kernels.cpu.formulas.scored import LogitRows, ScoredRows
from natloss._kernels.cpu.formulas.sides import rows_of_q, sweep
from natloss._kernels.cpu.simd.control import Variable, each, leavable
from natloss._kernels.cpu.simd.value import (
    F64,
    Value,
    any_lane,
    at_most,
    is_finite,
    is_nan,
    multiply_add,
    where,
)
from natloss._kernels.cpu.tiles.base import Cursor, Tile

# A class further ahead of the label might overflow a sum, so its row is swept again from the top.
_FURTHEST = {32: 48.0, 64: 600.0}
# Beyond these, smoothing or z-loss could cancel the digits of a large loss: those rows are too.
_MOST_SMOOTHING, _MOST_Z_LOSS = 0.5, 0.01
# Keeps a sum of logits in range.
_SHRINK = 2.0**-20


def starts_from_label(batch: Batch) -> bool:
    """A long row's label is in another thread's segment. A class weight may leave z-loss alone."""
    variant = batch.variant
    return variant.q == "logits" and variant.layout != "long" and not variant.class_weighted


def observe(batch: Batch, tile: Tile) -> tuple[ScoredRows, Entry]:
    """q, swept, and its entry at the label."""
    if starts_from_label(batch):
        labelled = LabelledLogits(batch, tile)
        return labelled, labelled.observed
    q = rows_of_q(batch, tile)
    observed = q.pick(batch.label)
    sweep(batch, tile, q)
    return q, observed()


class LabelledLogits(LogitRows):
    """Swept as they are made. Their `top` is the label's logit, unless that is far behind."""

    def __init__(self, batch: Batch, tile: Tile) -> None:
        self._batch = batch
        super().__init__(tile, batch.q)
        self.check(batch)

    def _request_sums(self, tile: Tile) -> None:
        arguments, picked = self._batch.arguments, tile.pick(self._source, self._batch.label)
        tile.sweep()
        self._own = picked()
        may_cancel = (arguments.smoothing > _MOST_SMOOTHING) | (arguments.z_loss > _MOST_Z_LOSS)
        ceiling = math.exp(_FURTHEST[self._own.width] - 1) * 2.0**LIFT

        origin, pending = Variable(self._own), Variable(tile.counted)
        sums = [Variable(tile.rows.constant(0)) for _ in range(2)]
        with leavable() as settled, each(0, 2) as attempt, tile.only(pending.get()):
            self._origin = origin.get()
            for total, found in zip(sums, self._sums(tile), strict=False):
                total.set(where(pending.get(), found, total.get()))
            pending.set(pending.get() & (~(sums[0].get() < ceiling) | may_cancel))
            settled.take_if(~any_lane(pending.get()) | (attempt == 1))
            top = tile.max(self.read)
            tile.sweep()
            origin.set(where(pending.get(), top.value, origin.get()))
        self._origin = origin.get()
        self._others, self._shrunken_logs = unlifted(sums[0].get()), sums[1].get()
        self.observed = self._entry(self._own)

    def _sums(self, tile: Tile) -> list[Value]:
        def other_mass(at: Cursor) -> Value:
            log = self.at(at).log
            ceiling = at.marked(self._batch.label, -math.inf, _FURTHEST[log.width])
            return quick_exp(at_most(log, ceiling), LIFT)

        def shrunken_log(at: Cursor) -> Value:
            return multiply_add(self.read(at), _SHRINK, at.row(self.top) * -_SHRINK)

        terms = [other_mass, shrunken_log] if self._batch.variant.p == "smoothed" else [other_mass]
        sums = [tile.sum(term) for term in terms]
        tile.sweep()
        return [total.value for total in sums]

    @property
    def top(self) -> Value:
        return self._origin

    @property
    def rest_mass(self) -> Value:
        others, observed = self._others, self.observed
        return where(observed.is_top, others, (others - 1) + unlifted(observed.lifted))

    @property
    def has_masked_class(self) -> Value:
        """For smoothed labels only, as is `mean_log_times`."""
        return self._shrunken_logs == -math.inf

    def mean_log_times(self, factor: Value) -> Value:
        """The plain mean of `Entry.log` over the classes, times a float64."""
        share = factor / (self._batch.arguments.classes.to(F64) * _SHRINK)
        return (self._shrunken_logs.to(F64) * share).to(self.top.element)

    def check(self, batch: Batch) -> None:
        batch.flag(undefined=is_nan(self._others) | ~is_finite(self.top))
