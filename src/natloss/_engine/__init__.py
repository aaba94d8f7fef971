"""Takes a job from the front end, and gives back results of the same sort as its arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from natloss import _arrays
from natloss._engine import evaluation, jobs
from natloss._engine.faults import explain
from natloss._kernels import labels
from natloss._kernels.protocol import AnyArray, Array, Job


def holds_tensor(job: Job) -> bool:
    return _arrays.any_tensor(jobs.arrays_of(job))


def is_distributed(job: Job) -> bool:
    return _arrays.any_distributed(jobs.arrays_of(job))


def evaluate(job: Job) -> tuple[Any, ...]:
    """Each output of the measure, reduced as the job asks."""
    arrays = jobs.arrays_of(job)
    if not _arrays.any_tensor(arrays):
        return _evaluate_arrays(job)
    if _arrays.any_distributed(arrays):
        return _evaluate_shards(job)
    from natloss._engine import tensors  # noqa: PLC0415 - it imports torch

    return tensors.evaluate(job)


@_arrays.untraced
def _evaluate_shards(job: Job) -> tuple[Any, ...]:
    from natloss._engine.tensors import sharded  # noqa: PLC0415 - it imports torch.distributed

    return sharded.evaluate(job)


@_arrays.untraced
def _evaluate_arrays(job: Job) -> tuple[Any, ...]:
    return _as_results(evaluation.values(job), job)


def exponential_of(job: Job) -> Any:
    """Of a reduced value. For NumPy, it is taken before that is rounded to the working type."""
    return evaluate(job)[0].exp() if holds_tensor(job) else _exponential_of_arrays(job)


@_arrays.untraced
def _exponential_of_arrays(job: Job) -> Any:
    try:
        return evaluation.to_working_type(math.exp(evaluation.values(job)[0]), job)
    except OverflowError:
        return evaluation.to_working_type(math.inf, job)


def evaluate_with_gradient(job: Job) -> tuple[Any, list[Array]]:
    """For NumPy: the loss, and the gradients of its sum by each of q's arrays."""
    parts = jobs.arrays_of(job)[jobs.Q_PARTS]
    wanted = [False] * 3 + [part is not None for part in parts]
    values, gradients = evaluation.gradients(job, wanted, with_values=True)
    return _as_results(values, job)[0], [g for g in gradients if g is not None]


def one_hot(job: Job) -> AnyArray:
    """The job's labels as rows."""
    if is_distributed(job):
        raise NotImplementedError("one_hot does not take a DTensor. Pass y.to_local().")
    if holds_tensor(job):
        from natloss._engine import tensors  # noqa: PLC0415 - it imports torch

        return tensors.one_hot(job)
    return _one_hot_array(job)


@_arrays.untraced
def _one_hot_array(job: Job) -> Array:
    assert job.p is not None and job.classes is not None
    columns = labels.encode(job.p, job.p.array.reshape(-1), job.classes)
    if (unknown := columns == labels.UNKNOWN).any():
        raise ValueError(explain(job, int(unknown.argmax())))
    rows = np.zeros((columns.size, job.classes), job.dtype)
    rows[np.arange(columns.size), columns] = 1
    return rows.reshape(*job.batch, job.classes)


def _as_results(values: tuple[Any, ...], job: Job) -> tuple[Any, ...]:
    if job.reduction == "none":
        return values
    return tuple([evaluation.to_working_type(total, job) for total in values])
