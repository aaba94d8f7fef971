"""Says what is wrong with a row that a kernel has refused, and how to mend it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss import _arrays
from natloss._engine import jobs
from natloss._kernels import labels
from natloss._kernels.protocol import (
    SUM_TOLERANCE,
    UNLIMITED_CLASSES,
    Array,
    Job,
    Kind,
    Operand,
    Result,
)

_SHOWN = 6


def raise_if_bad(job: Job, result: Result) -> None:
    if result.bad_row is not None:
        raise ValueError(explain(job, result.bad_row))


def check_class_weight(job: Job) -> None:
    """On an accelerator this is left to the kernels, which give NaN."""
    weights = job.class_weight
    if weights is None or job.is_drop_in or not getattr(weights, "is_cpu", True):
        return
    weights, largest = _arrays.as_numpy(weights), float(np.finfo(job.dtype).max)
    with np.errstate(all="ignore"):
        if weights.size == 0 or (float(weights.min()) >= 0 and float(weights.max()) <= largest):
            return
        widened = weights.astype(np.float64).ravel()
    position = int(np.argmin((widened >= 0) & (widened <= largest)))
    raise ValueError(
        f"entry {position} of {'class' if job.classes else 'pos'}_weight is {widened[position]}: "
        f"each weight must be at least 0, and finite in {job.dtype}."
    )


def explain(job: Job, flat_row: int) -> str:
    job = jobs.with_row_arrays(job, _arrays.as_numpy)
    index = _index_of(job, flat_row)
    if job.sample_weight is not None and job.reduction == "mean" and job.sample_weight[index] < 0:
        return (
            f"{_place(job, index, 'sample_weight')} is {_show(job.sample_weight[index])}, and a "
            'mean has no negative weights. For signed weights, use reduction="sum".'
        )
    operands = [operand for operand in (job.p, job.q) if operand is not None]
    with np.errstate(all="ignore"):
        for operand in operands:
            if message := _explain_operand(job, operand, index, SUM_TOLERANCE):
                return message
        # The kernel's sum is rounded differently, and may fall just the other side of the limit.
        for operand in operands:
            if message := _explain_operand(job, operand, index, 0.999 * SUM_TOLERANCE):
                return message
    raise AssertionError(f"a kernel refused row {index}, which breaks no rule")


def _explain_operand(
    job: Job, operand: Operand, index: tuple[int, ...], tolerance: float
) -> str | None:
    own_index = (
        index if operand.given_batch is None else index[len(index) - len(operand.given_batch) :]
    )
    place = _place(job, own_index, operand.name)
    if operand.is_labels:
        return _explain_label(job, operand, index, place)
    if operand.kind not in ("probs", "counts"):
        return None
    row = operand.array[index]
    if job.classes is None:
        if not (row < 0 or row > 1):
            return None
        fix = "wrap log-odds in Logits."
        if operand is job.p and row == np.floor(row):
            fix += " Wrap other labels than 0 and 1 in Labels, with classes= or ignore=."
        return f"{place} is {_show(row)}, which is not a probability: {fix}"
    if (negative := row < 0).any():
        column = int(negative.argmax())
        return negative_mass(place, operand.kind, f"{_show(row[column])} for class {column}")
    total = float(row.sum(dtype=np.float64))
    if operand.kind == "counts" or not abs(total - 1) > tolerance:
        return None
    return wrong_sum(place, total) + _other_readings(job, operand, row, is_batched=bool(own_index))


def negative_mass(place: str, kind: Kind, found: str) -> str:
    noun = "probability" if kind == "probs" else "count"
    return f"{place} has a negative {noun}, {found}: wrap logits or log-probabilities in Logits."


def wrong_sum(place: str, total: float) -> str:
    return f"{place} sums to {total:.6g}: wrap logits in Logits, or counts in Counts."


def _other_readings(job: Job, operand: Operand, row: Array, *, is_batched: bool) -> str:
    if is_batched and job.classes == 1:
        return " For one yes-or-no probability in each row, use binary_cross_entropy."
    if is_batched:
        return " If the classes are on another axis, say which with axis=."
    hint = ""
    if operand is job.p and (row == np.floor(row)).all():
        hint = " Wrap observed classes in Labels."
    return hint + (
        f" A one-dimensional {operand.name} is one distribution; for separate yes-or-no "
        "probabilities, use binary_cross_entropy, binary_entropy or binary_kl_divergence."
    )


def _explain_label(job: Job, operand: Operand, index: tuple[int, ...], place: str) -> str | None:
    classes = job.classes or 2
    given = operand.array[(*index, np.newaxis)]
    if labels.encode(operand, given, classes)[0] != labels.UNKNOWN:
        return None
    if operand.kind == "one_hot":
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
        if operand.columns is not None:
            problem = f"is not among the classes {listed(list(operand.columns))}"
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
    if job.is_drop_in:
        fix = f"If it marks padding, pass ignore_index={_show(given[0])}."
    if job.q is None and operand.name == "y":  # one_hot takes no wrapper
        fix = "List every label in classes."
    return f"{found} {problem}. {fix}"


def place_of(job: Job, flat_row: int, name: str) -> str:
    return _place(job, _index_of(job, flat_row), name)


def _index_of(job: Job, flat_row: int) -> tuple[int, ...]:
    return tuple(int(position) for position in np.unravel_index(flat_row, job.batch))


def _place(job: Job, index: tuple[int, ...], name: str) -> str:
    if not index:
        return name
    position = index[0] if len(index) == 1 else index
    return f"{'row' if job.classes else 'element'} {position} of {name}"


def _show(value: Any) -> str:
    if isinstance(value, np.generic):
        return repr(value.item()) if value.dtype.kind in "SU" else str(value)
    return repr(value)


def listed(values: list[Any]) -> str:
    more = ", ..." if len(values) > _SHOWN else ""
    return f"[{', '.join(map(_show, values[:_SHOWN]))}{more}]"
