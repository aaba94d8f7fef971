"""One block of a call that has a `TopK`, on its k + 1 outcomes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from natloss._engine.top_k import listing
from natloss._engine.top_k.gathering import GatheredLogits, gather
from natloss._kernels import arrays, labels
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    NO_UPSTREAM,
    SIDES,
    AnyArray,
    Operands,
    Options,
    Result,
    Scalar,
    Spec,
    Unlisted,
    Upstream,
)

#: As `Plan.run`.
Run = Callable[[Operands, Mapping[Side, AnyArray], Upstream, bool], Result]

# How far float32 may move the sum of the unlisted classes, and how much of the bound that may use.
_REST_ERROR, _ALLOWED_ERROR = 1.5e-6, 9e-6


def listing_side(spec: Spec) -> Side:
    """The first side that is a `TopK`."""
    return "p" if spec.p == "top_k" else "q"


def whole_side(spec: Spec) -> Side | None:
    """The side that has a score for every class, if one does."""
    return next((side for side in SIDES if spec.kind(side) not in (None, "labels", "top_k")), None)


class Outcomes:
    """Rows along one axis. `factors` are their upstream gradients, and `run` measures outcomes."""

    def __init__(
        self,
        spec: Spec,
        operands: Operands,
        factors: tuple[AnyArray, ...],
        kernels: Unlisted | None,
        run: Run,
    ) -> None:
        self._xp = xp = arrays.namespace(operands.q)
        self._spec, self._side, self._factors, self._run = spec, whole_side(spec), factors, run
        sides = [side for side in SIDES if spec.kind(side) == "top_k"]
        listings = [listing.read(operands.array(side), operands.classes or 0) for side in sides]
        self._listing = first = listings[0]
        is_bad = first.is_bad
        for second in listings[1:]:
            is_bad = is_bad | second.is_bad | (second.classes != first.classes).any(1)

        #: Each row's weight, which is 0 if it is not counted.
        self.weight = xp.ones_like(first.logits[:, 0])
        if operands.sample_weight is not None:
            self.weight[...] = operands.sample_weight
            is_bad = is_bad | (self.weight < 0) if spec.reduction == "mean" else is_bad
        if factors:
            self.weight = xp.where(sum(part != 0 for part in factors) != 0, self.weight, 0)
        scores: dict[str, Any] = {}
        if spec.p == "labels":
            scores["p"], is_ignored, is_class = _outcomes_of_labels(operands, first)
            self.weight, is_bad = xp.where(is_ignored, 0, self.weight), is_bad | ~is_class

        is_bad = is_bad & (self.weight != 0)
        can_tell = arrays.is_on_host(is_bad) and is_bad.any()
        self.bad_row = int((is_bad * 1).argmax()) if can_tell else None
        for side, listed in zip(sides, listings, strict=True):
            scores[side] = xp.where(is_bad[:, None], math.nan, listed.logits)
        if self._side:
            given = operands, self._side, first.classes, self.weight != 0, self.weight.dtype
            self._whole = gather(spec.kind(self._side), kernels, *given)
        options, threads = operands.options, operands.threads if kernels else 1
        options = Options(z_loss=options.z_loss, beta=options.beta, unit=options.unit)
        self._operands = Operands(
            operands.batch,
            first.logits.shape[1],
            options,
            sample_weight=self.weight,
            threads=threads,
            **scores,
        )

    def values(self) -> tuple[AnyArray, ...]:
        """Each output by row, weighted."""
        xp, facts, values = self._xp, self._spec.facts, self._measure({}, NO_UPSTREAM)
        if self.bad_row is not None:
            return ()
        if facts.is_divergence and self._side and self._whole.is_rough:
            assert isinstance(self._whole, GatheredLogits)
            doubtful = self._doubtful_rows(values[-1] * self._operands.options.unit / self.weight)
            if not arrays.is_on_host(doubtful) or doubtful.any():
                self._whole.refine(doubtful)
                values = self._measure({}, NO_UPSTREAM)
        if not facts.gives_top_class:
            return values
        classes, logits, _ = self._listing  # the top class is a listed one, whatever the rest is
        top = classes[xp.arange(len(classes), device=classes.device), logits[:, :-1].argmax(1)]
        return *values[:-1], xp.where(values[-1] < 0, -1, top)

    def write_gradient(self, scale: Scalar, out: AnyArray) -> None:
        """Write the gradient by the whole side."""
        assert self._side is not None
        gradient = self._xp.empty_like(self._whole.scores)
        self._measure({self._side: gradient}, Upstream(scale, self._factors))
        if self.bad_row is None:
            self._whole.spread(gradient, out)

    def _measure(self, outs: Mapping[Side, AnyArray], upstream: Upstream) -> tuple[AnyArray, ...]:
        whole: dict[str, Any] = {self._side: self._whole.scores} if self._side else {}
        result = self._run(self._operands._replace(**whole), outs, upstream, not outs)
        bad_rows = [row for row in (self.bad_row, result.bad_row) if row is not None]
        self.bad_row = min(bad_rows, default=None)
        return result.rows

    def _doubtful_rows(self, divergence: AnyArray) -> AnyArray:
        """Mark the rows whose divergence a rough rest could take past the bound.

        An error in the logarithm of one rest moves it by that error times the gap between the two.
        """
        masses = [self._xp.exp(logits) for logits in (self._listing.logits, self._whole.scores)]
        listed, whole = (part[:, -1] / part.sum(1) for part in masses)
        error = _REST_ERROR * (abs(listed - whole) + _REST_ERROR * whole)
        return error > _ALLOWED_ERROR * divergence


def _outcomes_of_labels(operands: Operands, listed: listing.Listing) -> tuple[AnyArray, ...]:
    """Each label's outcome, and masks of the ignored labels and of those that are classes."""
    xp, given, ignore = arrays.namespace(operands.q), operands.p, operands.options.ignore
    if operands.options.columns is not None:
        given, ignore = labels.encode("labels", given, operands.options, 0), labels.IGNORED
    given = xp.asarray(given, dtype=listed.logits.dtype)
    is_class = (given >= 0) & (given < operands.classes) & (given == xp.floor(given))
    is_ignored = given == (math.nan if ignore is None else ignore)
    if ignore is not None and math.isnan(ignore):
        is_ignored = xp.isnan(given)
    is_label = listed.classes == given[:, None]
    outcomes = xp.where(is_label.any(1), (is_label * 1).argmax(1), is_label.shape[1])
    return outcomes, is_ignored, is_class
