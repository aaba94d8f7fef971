"""Says what is wrong with a row that a kernel has refused, and how to mend it."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from natloss._engine import rows
from natloss._engine.top_k import listing
from natloss._kernels import arrays, labels
from natloss._kernels.measures import Side
from natloss._kernels.protocol import (
    CLASS_NUMBERS,
    LABELS,
    SIDES,
    SUM_TOLERANCE,
    UNLIMITED_CLASSES,
    Array,
    Kind,
    Operands,
    Result,
    Spec,
)

_SHOWN = 6


def raise_if_bad(spec: Spec, given: Operands, result: Result) -> None:
    if result.bad_row is not None:
        raise ValueError(explain(spec, given, result.bad_row))


def check_class_weight(spec: Spec, operands: Operands) -> None:
    """Refuse a negative or infinite class weight. On an accelerator, the kernels give NaN."""
    weights = operands.class_weight
    if weights is None or spec.allows_any_class_weight or not arrays.is_on_host(weights):
        return
    weights, largest = arrays.as_numpy(weights), float(np.finfo(spec.dtype).max)
    with np.errstate(all="ignore"):
        if weights.size == 0 or (float(weights.min()) >= 0 and float(weights.max()) <= largest):
            return
        widened = weights.astype(np.float64).ravel()
    position = int(np.argmin((widened >= 0) & (widened <= largest)))
    raise ValueError(
        f"entry {position} of {'class' if operands.classes else 'pos'}_weight is "
        f"{widened[position]}: each weight must be at least 0, and finite in {spec.dtype}."
    )


def explain(spec: Spec, given: Operands, flat_row: int) -> str:
    """Word the error for the bad row at a flat position. `given` has not been broadcast."""
    operands = rows.changed(rows.broadcast(spec, given), given.batch, arrays.as_numpy)
    index, weights = _index_of(given, flat_row), operands.sample_weight
    if weights is not None and spec.reduction == "mean" and weights[index] < 0:
        return (
            f"{_place(given, index, 'sample_weight')} is {_show(weights[index])}, and a "
            'mean has no negative weights. For signed weights, use reduction="sum".'
        )
    # The kernel's sum is rounded differently, and may fall just the other side of the limit.
    for tolerance, side in itertools.product((SUM_TOLERANCE, 0.999 * SUM_TOLERANCE), SIDES):
        if (kind := spec.kind(side)) not in (*LABELS, "probs", "counts", "top_k"):
            continue
        batch_axes = given.array(side).ndim - bool(given.classes and kind not in CLASS_NUMBERS)
        place = _place(given, index[len(index) - batch_axes :], spec.name(side))
        with np.errstate(all="ignore"):
            if kind in LABELS:
                message = _explain_label(spec, operands, operands.p[(*index, np.newaxis)], place)
            elif kind == "top_k":
                other = operands.p[index] if side == "q" and spec.p == kind else None
                row = operands.array(side)[index]
                message = listing.explain(row, given.classes or 0, place, other)
            elif given.classes is None:
                message = _explain_chance(side, operands.array(side)[index], place)
            else:
                row = operands.array(side)[index]
                message = _explain_masses(spec, side, row, place, tolerance, batch_axes > 0)
        if message:
            return message
    raise AssertionError(f"a kernel refused row {index}, which breaks no rule")


def _explain_chance(side: Side, chance: Any, place: str) -> str | None:
    if not (chance < 0 or chance > 1):
        return None
    fix = "wrap log-odds in Logits."
    if side == "p" and chance == np.floor(chance):
        fix += " Wrap other labels than 0 and 1 in Labels, with classes= or ignore=."
    return f"{place} is {_show(chance)}, which is not a probability: {fix}"


def _explain_masses(
    spec: Spec, side: Side, row: Array, place: str, tolerance: float, is_batched: bool
) -> str | None:
    kind, total = spec.kind(side), float(row.sum(dtype=np.float64))
    if (negative := row < 0).any():
        column = int(negative.argmax())
        return negative_mass(place, kind, f"{_show(row[column])} for class {column}")
    if kind == "counts" or not abs(total - 1) > tolerance:
        return None
    if is_batched and len(row) == 1:
        hint = " For one yes-or-no probability in each row, use binary_cross_entropy."
    elif is_batched:
        hint = " If the classes are on another axis, say which with axis=."
    else:
        could_be_labels = side == "p" and (row == np.floor(row)).all()
        hint = (" Wrap observed classes in Labels." if could_be_labels else "") + (
            f" A one-dimensional {spec.name(side)} is one distribution; for separate yes-or-no "
            "probabilities, use binary_cross_entropy, binary_entropy or binary_kl_divergence."
        )
    return wrong_sum(place, total) + hint


def negative_mass(place: str, kind: Kind | None, found: str) -> str:
    noun = "probability" if kind == "probs" else "count"
    return f"{place} has a negative {noun}, {found}: wrap logits or log-probabilities in Logits."


def wrong_sum(place: str, total: float) -> str:
    return f"{place} sums to {total:.6g}: wrap logits in Logits, or counts in Counts."


def _explain_label(spec: Spec, operands: Operands, given: Array, place: str) -> str | None:
    classes, columns = operands.classes or 2, operands.options.columns
    if labels.encode(spec.p, given, operands.options, classes)[0] != labels.UNKNOWN:
        return None
    if spec.p == "one_hot":
        return (
            f"{place} is not one-hot: {listed(given[0][: _SHOWN + 1].tolist())}. "
            "For soft targets, use cross_entropy."
        )
    label = given.tolist()[0]
    found = f"label {_show(given[0])} in {place}"
    if labels.is_missing(label):
        problem, fix = (
            "is not a class",
            "If it marks a missing label, pass Labels(y, ignore=np.nan).",
        )
    else:
        fix = f"If it marks padding, pass Labels(y, ignore={_show(given[0])})."
        if columns is not None:
            problem = f"is not among the classes {listed(list(columns))}"
        elif math.isfinite(label) and label != math.floor(label):
            problem, fix = "is not a whole number", "Wrap soft targets in Probs."
        elif classes == UNLIMITED_CLASSES:
            problem = "is not a class number"
        elif classes == 1:
            problem = "is outside 0..0"
            fix += " For one yes-or-no score in each row, use binary_cross_entropy."
        else:
            problem = f"is outside 0..{classes - 1}"
            fix += " For labels that are not column numbers, pass classes=."
    return f"{found} {problem}. {spec.label_advice.format(_show(given[0])) or fix}"


def place_of(operands: Operands, flat_row: int, name: str) -> str:
    """Name a row of an argument for an error, as in "row (2, 5) of q"."""
    return _place(operands, _index_of(operands, flat_row), name)


def _index_of(operands: Operands, flat_row: int) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(flat_row, operands.batch))


def _place(operands: Operands, index: tuple[int, ...], name: str) -> str:
    if not index:
        return name
    position = index[0] if len(index) == 1 else index
    return f"{'row' if operands.classes else 'element'} {position} of {name}"


def _show(value: Any) -> str:
    if isinstance(value, np.generic):
        return repr(value.item()) if value.dtype.kind in "SU" else str(value)
    return repr(value)


def listed(values: list[Any]) -> str:
    """Write the first few values as a list, for an error."""
    more = ", ..." if len(values) > _SHOWN else ""
    return f"[{', '.join(map(_show, values[:_SHOWN]))}{more}]"
