"""Checks the options that measures share, and sets them on a job."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from natloss import _class_names, _inputs
from natloss._kernels.protocol import Array, Job

Reduction = Literal["none", "sum", "mean"]


def set_common(job: Job, sample_weight: Any, reduction: Reduction, base: float | None) -> Job:
    if not isinstance(reduction, str) or reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", not {reduction!r}.')
    job.reduction = reduction
    if base is not None:
        base = _inputs.real_option(base, "base")
        if base <= 1:
            raise ValueError(f"base must be above 1, not {base}. Use 2 for bits, or None for nats.")
        job.unit = math.log(base)
    if sample_weight is not None:
        job.sample_weight = _sample_weight(sample_weight, job)
    return job


def set_class_weight(job: Job, class_weight: Any, p_names: Any, q_names: Any) -> None:
    if isinstance(class_weight, dict | str):
        raise TypeError(
            f"class_weight must list one weight for each class, in order, not {class_weight!r:.60}."
        )
    weights = _inputs.as_numbers(class_weight, "class_weight")
    if weights.shape != (job.classes,):
        raise ValueError(
            f"class_weight has shape {weights.shape}, but there are {job.classes} classes. "
            "Give one weight for each; weights for rows go in sample_weight."
        )
    names = _class_names.names_on(class_weight, 0)
    _class_names.require_same(names, "class_weight", q_names, "q")
    _class_names.require_same(names, "class_weight", p_names, "p")
    if job.p is not None and job.p.is_labels:
        _class_names.require_order(names, "class_weight", job.p.columns)
    job.class_weight = _non_negative(weights, "class_weight", job)


def set_pos_weight(job: Job, pos_weight: Any) -> None:
    weights = _inputs.as_numbers(pos_weight, "pos_weight")
    try:
        job.class_weight = np.broadcast_to(weights, job.batch)
    except ValueError:
        raise ValueError(
            f"pos_weight, of shape {weights.shape}, does not broadcast to the forecasts' shape "
            f"{job.batch}. Give one number, or one for each position on the last axis."
        ) from None
    _non_negative(weights, "pos_weight", job)


def set_z_loss(job: Job, z_loss: float, base: float | None) -> None:
    job.z_loss = _inputs.real_option(z_loss, "z_loss")
    if job.z_loss < 0:
        raise ValueError(f"z_loss must be at least 0, not {z_loss}.")
    if job.z_loss and job.q is not None and job.q.kind != "logits":
        raise ValueError("z_loss penalises the logsumexp of logits: wrap q in Logits, or drop it.")
    if job.z_loss and base is not None:
        raise ValueError("z_loss is not a quantity of information, so it has no base: drop one.")


def _sample_weight(sample_weight: Any, job: Job) -> Array:
    weights = _inputs.as_numbers(sample_weight, "sample_weight")
    if weights.shape == job.batch:
        return weights
    if weights.ndim != len(job.batch) or any(
        size not in (1, wanted) for size, wanted in zip(weights.shape, job.batch, strict=True)
    ):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but the rows have shape {job.batch}. "
            "Give it as many axes, with size 1 on any that should share a weight."
        )
    return np.broadcast_to(weights, job.batch)


def _non_negative(weights: Array, name: str, job: Job) -> Array:
    largest = float(np.finfo(job.dtype).max)
    with np.errstate(all="ignore"):
        if weights.size == 0 or (float(weights.min()) >= 0 and float(weights.max()) <= largest):
            return weights
        widened = weights.astype(np.float64).ravel()
    position = int(np.argmin((widened >= 0) & (widened <= largest)))
    raise ValueError(
        f"entry {position} of {name} is {widened[position]}: "
        f"each weight must be at least 0, and finite in {job.dtype}."
    )
