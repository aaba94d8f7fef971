"""Hands a job to the back end for its arrays, and turns what comes back into results or errors."""

from __future__ import annotations

import dataclasses
import math
from functools import cache
from typing import Any

import numpy as np

from natloss._engine.faults import explain
from natloss._kernels import labels
from natloss._kernels.protocol import Array, Backend, Job, Result


def evaluate(job: Job) -> tuple[Any, ...]:
    """Each output of the measure, reduced as the job asks."""
    result = _run(job)
    if job.reduction == "none":
        return result.rows
    return tuple(to_working_type(total, job) for total in _reduced(job, result))


def evaluate_mean(job: Job) -> float:
    """The mean, before it is rounded to the working type."""
    return _reduced(job, _run(job))[0]


def evaluate_with_gradient(job: Job) -> Any:
    """The loss, with the gradient of its sum left in `job.out`."""
    scale = 1 / job.unit
    if job.reduction == "mean":
        denominator = _denominator(job)
        scale = scale / denominator if denominator else 0.0
    return evaluate(dataclasses.replace(job, gradient_scale=scale))[0]


def one_hot(job: Job) -> Array:
    """The job's labels as rows."""
    assert job.p is not None and job.classes is not None
    columns = labels.encode(job.p, job.p.array.reshape(-1), job.classes)
    if (unknown := columns == labels.UNKNOWN).any():
        raise ValueError(explain(job, int(unknown.argmax())))
    rows = np.zeros((columns.size, job.classes), job.dtype)
    rows[np.arange(columns.size), columns] = 1
    return rows.reshape(*job.batch, job.classes)


def to_working_type(number: float, job: Job) -> Any:
    if 1e-30 < abs(number) < 1e30:  # spares the usual case the cost of `errstate`
        return job.dtype.type(number)
    with np.errstate(all="ignore"):
        return job.dtype.type(number)


def _reduced(job: Job, result: Result) -> list[float]:
    if job.reduction == "sum":
        return result.sums
    return [total / result.denominator if result.denominator else math.nan for total in result.sums]


def _denominator(job: Job) -> float:
    """Found without reading q, so that the gradient can be written once, at its final scale."""
    p = job.p
    if job.class_weight is None and p is not None:
        p = dataclasses.replace(p, smoothing=0.0) if p.is_labels and p.ignore is not None else None
    if p is None and job.sample_weight is None:
        return math.prod(job.batch)
    counting = dataclasses.replace(job, measure="denominator", p=p, q=None, out=None)
    # A bad row is left for the main pass, which may find an earlier one in q.
    return _numpy_backend().run(counting).denominator


def _run(job: Job) -> Result:
    result = _numpy_backend().run(job)
    if result.bad_row is not None:
        raise ValueError(explain(job, result.bad_row))
    return result


@cache
def _numpy_backend() -> Backend:
    from natloss._kernels.cpu import backend  # noqa: PLC0415 - Numba is slow to import

    return backend
