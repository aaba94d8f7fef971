"""Checks the options that measures share, and sets them on a job."""

from __future__ import annotations

import math
from typing import Any

from natloss import _axis_names, _inputs
from natloss._arrays import broadcast_shapes, shape_of
from natloss._distributions import Scores, Sides
from natloss._kernels.protocol import AnyArray, Job, Reduction


def checked_reduction(reduction: Reduction) -> Reduction:
    if not isinstance(reduction, str) or reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}.')
    return reduction


def set_common(
    job: Job, sides: Sides, sample_weight: Any, reduction: Reduction, base: float | None
) -> Job:
    job.reduction = checked_reduction(reduction)
    if base is not None:
        base = _inputs.real_option(base, "base")
        if base <= 1:
            raise ValueError(f"base must be above 1, not {base}. Use 2 for bits, or None for nats.")
        job.unit = math.log(base)
    if sample_weight is not None:
        job.sample_weight = _sample_weight(sample_weight, job)
        for name, side in sides.items():
            if side._names and (names := _axis_names.axes_of(sample_weight)):
                rows = side._names
                if isinstance(side, Scores) and job.classes is not None:
                    rows = side._rows_names[:-1]
                _axis_names.check(names, "sample_weight", rows, name)
    return job


def set_class_weight(job: Job, sides: Sides, class_weight: Any) -> None:
    if isinstance(class_weight, dict | str):
        raise TypeError(
            f"class_weight must list one weight for each class, in order, not {class_weight!r:.60}."
        )
    weights = _inputs.as_constants(class_weight, "class_weight")
    if weights.shape != (job.classes,):
        raise ValueError(
            f"class_weight has shape {shape_of(weights)}, but there are {job.classes} classes. "
            "Give one weight for each; weights for rows go in sample_weight."
        )
    if names := _axis_names.axes_of(class_weight, strict=True):
        for name, side in sides.items():
            if isinstance(side, Scores):
                _axis_names.check(names, "class_weight", side._rows_names, name, last="classes")
            else:
                _axis_names.check_classes(side._columns, names[0], "class_weight")
    job.class_weight = weights


def set_pos_weight(job: Job, sides: Sides, pos_weight: Any) -> None:
    weights = _inputs.as_constants(pos_weight, "pos_weight")
    if broadcast_shapes(shape_of(weights), job.batch) != job.batch:
        raise ValueError(
            f"pos_weight, of shape {shape_of(weights)}, does not broadcast to the forecasts' "
            f"shape {job.batch}. Give one number, or one for each position on the last axis."
        )
    for name, side in sides.items():
        if side._names and (names := _axis_names.axes_of(pos_weight, strict=True)):
            _axis_names.check_elements(names, "pos_weight", side._names, name)
    job.class_weight = weights


def set_z_loss(job: Job, z_loss: float, base: float | None) -> None:
    job.z_loss = _inputs.real_option(z_loss, "z_loss")
    if job.z_loss < 0:
        raise ValueError(f"z_loss must be at least 0, not {z_loss}.")
    if job.z_loss and job.q is not None and job.q.kind != "logits":
        raise ValueError("z_loss penalises the logsumexp of logits: wrap q in Logits, or drop it.")
    if job.z_loss and base is not None:
        raise ValueError("z_loss is not a quantity of information, so it has no base: drop one.")


def _sample_weight(sample_weight: Any, job: Job) -> AnyArray:
    weights = _inputs.as_constants(sample_weight, "sample_weight")
    if weights.shape == job.batch:
        return weights
    if weights.ndim != len(job.batch) or any(
        size != wanted and size != 1 for size, wanted in zip(weights.shape, job.batch, strict=True)
    ):
        raise ValueError(
            f"sample_weight has shape {shape_of(weights)}, but the rows have shape {job.batch}. "
            "Give it as many axes, with size 1 on any that should share a weight."
        )
    return weights
