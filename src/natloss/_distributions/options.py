"""Checks the options that measures share, and makes a pair of arguments into a call."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss._distributions import axis_names, inputs
from natloss._distributions.pairing import Pairing
from natloss._distributions.top_k import TopK
from natloss._distributions.wrappers import Labels, Scores
from natloss._kernels import arrays
from natloss._kernels.arrays import broadcast_shapes, shape_of
from natloss._kernels.measures import MEASURES, Side
from natloss._kernels.protocol import AnyArray, Operands, Options, Reduction, Spec

_DEFAULTS = Options()
_ABSENT: tuple[AnyArray, AnyArray, AnyArray] = (None, None, None)


def call_of(
    measure: str,
    pair: Pairing,
    sample_weight: Any = None,
    reduction: Reduction = "none",
    base: float | None = None,
    class_weight: AnyArray = None,
    **numbers: Any,
) -> tuple[Spec, Operands]:
    """Check the shared options, and turn paired arguments into a `Spec` and `Operands`.

    `class_weight` and `numbers`, which are fields of `Options`, have been checked by the caller.
    """
    p, q, batch, classes, p_name, q_name, p_kind = pair
    checked_reduction(reduction)
    if base is not None:
        numbers["unit"] = _unit(base)
    if sample_weight is not None:
        sample_weight = _sample_weight(sample_weight, pair)

    size = 0 if q is None else q._float_size
    if isinstance(p, Scores) and p_kind != "values":
        size = max(size, p._float_size)
    in_float64 = not 0 < size < 8
    first, second, q_kind = _ABSENT, _ABSENT, None
    if isinstance(p, Labels):
        first, p_kind = (p._array, None, None), "smoothed" if p._smoothing else "labels"
        if not p._smoothing:
            measure = MEASURES[measure].on_hard_labels or measure
        if p._smoothing or p._ignore is not None or p._columns is not None:
            numbers["smoothing"], numbers["ignore"] = p._smoothing, p._ignore
            numbers["columns"] = p._columns
    elif p is not None and p_kind is not None:
        first = p._classes_last(), None, None
    elif p is not None:
        first, p_kind = _arrays(p, "p", classes, in_float64, numbers), p._kind
    if q is not None:
        second, q_kind = _arrays(q, "q", classes, in_float64, numbers), q._kind
    options = Options(**numbers) if numbers else _DEFAULTS
    heads, weights = first[1:] + second[1:], (sample_weight, class_weight)
    spec = Spec(measure, p_kind, q_kind, in_float64, reduction, p_name, q_name)
    return spec, Operands(batch, classes, options, first[0], second[0], *heads, *weights)


def checked_reduction(reduction: Reduction) -> Reduction:
    if not isinstance(reduction, str) or reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}.')
    return reduction


def checked_class_weight(class_weight: Any, pair: Pairing) -> AnyArray:
    if any(isinstance(side, TopK) for side in (pair.p, pair.q)):
        raise ValueError(
            "class_weight has no weight for the unlisted classes of a TopK: drop it, or pass both "
            "sides whole."
        )
    if isinstance(class_weight, (dict, str)):
        raise TypeError(
            f"class_weight must list one weight for each class, in order, not {class_weight!r:.60}."
        )
    weights = inputs.as_constants(class_weight, "class_weight")
    if weights.shape != (pair.classes,):
        raise ValueError(
            f"class_weight has shape {shape_of(weights)}, but there are {pair.classes} classes. "
            "Give one weight for each; weights for rows go in sample_weight."
        )
    if names := axis_names.axes_of(class_weight, strict=True):
        for name, side in pair.by_name():
            if isinstance(side, Scores):
                axis_names.check(names, "class_weight", side._rows_names, name, last="classes")
            else:
                axis_names.check_classes(side._columns, names[0], "class_weight")
    return weights


def checked_pos_weight(pos_weight: Any, pair: Pairing) -> AnyArray:
    weights = inputs.as_constants(pos_weight, "pos_weight")
    if broadcast_shapes(shape_of(weights), pair.batch) != pair.batch:
        raise ValueError(
            f"pos_weight, of shape {shape_of(weights)}, does not broadcast to the forecasts' "
            f"shape {pair.batch}. Give one number, or one for each position on the last axis."
        )
    for name, side in pair.by_name():
        if side._names and (names := axis_names.axes_of(pos_weight, strict=True)):
            axis_names.check_elements(names, "pos_weight", side._names, name)
    return weights


def checked_z_loss(z_loss: float, pair: Pairing, base: float | None) -> float:
    factor = inputs.real_option(z_loss, "z_loss")
    if factor < 0:
        raise ValueError(f"z_loss must be at least 0, not {z_loss}.")
    if factor and pair.q is not None and pair.q._kind != "logits":
        raise ValueError("z_loss penalises the logsumexp of logits: wrap q in Logits, or drop it.")
    if factor and base is not None:
        raise ValueError("z_loss is not a quantity of information, so it has no base: drop one.")
    return factor


def _arrays(
    scores: Scores, side: Side, classes: int | None, in_float64: bool, numbers: dict[str, Any]
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Unwrap the scores, classes last, and any weight and bias. Add its options to `numbers`."""
    is_as_given = (classes is None or scores._axis == -1) and scores._kind != "top_k"
    array = scores._array if is_as_given else scores._classes_last()
    # Counts and a TopK keep their digits and range: they are read in float64 where that matters.
    if scores._untyped and scores._kind not in ("counts", "top_k") and not arrays.is_in_dynamo():
        with np.errstate(all="ignore"):
            array = array.astype(np.float64 if in_float64 else np.float32, copy=False)
    if scores._temperature != 1 or scores._softcap is not None:
        numbers[f"{side}_temperature"] = scores._temperature
        numbers[f"{side}_softcap"] = scores._softcap
    if scores._head is None:
        return array, None, None
    numbers[f"{side}_rounds"] = scores._head.round_logits
    return array, scores._head.weight, scores._head.bias


def _unit(base: float) -> float:
    base = inputs.real_option(base, "base")
    if base <= 1:
        raise ValueError(f"base must be above 1, not {base}. Use 2 for bits, or None for nats.")
    return math.log(base)


def _sample_weight(sample_weight: Any, pair: Pairing) -> AnyArray:
    weights, batch = inputs.as_constants(sample_weight, "sample_weight"), pair.batch
    if weights.shape != batch and (
        weights.ndim != len(batch) or broadcast_shapes(shape_of(weights), batch) != batch
    ):
        raise ValueError(
            f"sample_weight has shape {shape_of(weights)}, but the rows have shape {batch}. "
            "Give it as many axes, with size 1 on any that should share a weight."
        )
    for name, side in pair.by_name():
        if side._names and (names := axis_names.axes_of(sample_weight)):
            has_classes = isinstance(side, Scores) and pair.classes is not None
            rows = side._rows_names[:-1] if has_classes else side._names  # type: ignore[union-attr]
            axis_names.check(names, "sample_weight", rows, name)
    return weights
