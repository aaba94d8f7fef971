"""Values and gradients of a job whose arrays are all of one sort. It finishes means and raises.

A reduced value is left in the widest type, for the caller to round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from natloss import _arrays
from natloss._engine import faults, jobs, linear
from natloss._engine.backends import backend_for
from natloss._engine.passes import run_passes
from natloss._kernels.protocol import (
    NORMALISERS,
    AnyArray,
    Backend,
    Job,
    Operand,
    Result,
    Scalar,
    Side,
)


def values(job: Job) -> tuple[Any, ...]:
    backend = backend_for(job)
    faults.check_class_weight(job)
    jobs.broadcast(job)
    if job.measure in NORMALISERS:
        job.out = backend.empty_like(job.side("q").array, job.dtype)
        backend.run(job)
        return (job.out,)
    return _finished(backend, job, _forward_pass(backend, job))


def gradients(
    job: Job, wanted: Sequence[bool], upstream: Sequence[Any] = (), *, with_values: bool = False
) -> tuple[tuple[Any, ...], list[AnyArray | None]]:
    """The values if asked for, and the wanted gradients, in the order of `jobs.arrays_of`.

    Without `upstream`, they are those of the one output's sum. A job with a head gives them in the
    working type, and any other in the type of each array.
    """
    backend, given = backend_for(job), jobs.arrays_of(job)
    faults.check_class_weight(job)
    job.gradient_scale = 1 / job.unit
    if job.measure in NORMALISERS:
        job = _as_row_measure(job, upstream[0])
    elif job.reduction != "none" and len(upstream) == 1:
        job.gradient_scale = upstream[0] * job.gradient_scale
    else:
        job.upstream = tuple(upstream)
    jobs.broadcast(job)
    if job.reduction == "mean":
        denominator = _denominator(backend, job, wanted)
        job.gradient_scale = backend.ratio(job.gradient_scale, denominator, 0.0)

    if jobs.has_head(job):
        result, found = linear.run(job, wanted, with_values=with_values)
    else:
        found = [None] * jobs.DIFFERENTIABLE
        outs: dict[Side, AnyArray] = {}
        for side, parts in jobs.SIDES:
            if wanted[parts.start]:
                array = given[parts.start]
                out = backend.empty_like(array, None if _arrays.is_float(array) else job.dtype)
                missing_axes = job.side(side).array.ndim - out.ndim
                found[parts.start] = out
                outs[side] = out[(None,) * missing_axes] if missing_axes else out
        result = run_passes(backend, job, outs, with_values=with_values)
    faults.raise_if_bad(job, result)
    return _finished(backend, job, result) if with_values else (), found


def to_working_type(number: float, job: Job) -> Any:
    if 1e-30 < abs(number) < 1e30:  # spares the usual case the cost of `errstate`
        return job.dtype.type(number)
    with np.errstate(all="ignore"):
        return job.dtype.type(number)


def _forward_pass(backend: Backend, job: Job) -> Result:
    return linear.run(job)[0] if jobs.has_head(job) else backend.run(job)


def _as_row_measure(job: Job, upstream: AnyArray) -> Job:
    """A softmax's backward pass is an expectation's, and a log-softmax's is a cross-entropy's."""
    job.p = Operand("upstream", "values", upstream)
    if job.measure == "softmax":
        return replace(job, measure="expectation")
    return replace(job, measure="cross_entropy", reduction="sum", gradient_scale=-1.0)


def _finished(backend: Backend, job: Job, result: Result) -> tuple[Any, ...]:
    faults.raise_if_bad(job, result)
    if job.reduction == "none":
        return result.rows
    if job.reduction == "sum":
        return tuple(result.sums)
    return tuple([backend.ratio(total, result.denominator, math.nan) for total in result.sums])


def _denominator(backend: Backend, job: Job, wanted: Sequence[bool]) -> Scalar:
    """Found beforehand, so that a gradient can be written once, at its final scale.

    That seldom needs q. Where p moves the denominator, this also sets the job's baseline.
    """
    p = job.p
    # Neither `pos_weight` nor the weights of targets taken as given enter the denominator.
    counts_classes = job.classes is not None and p is not None and p.kind != "values"
    class_weight = job.class_weight if counts_classes else None
    if class_weight is not None and p is not None and (p.head or any(wanted[jobs.P_PARTS])):
        result = _forward_pass(backend, replace(job, upstream=()))
        faults.raise_if_bad(job, result)
        job.baseline = backend.ratio(result.sums[0] * job.unit, result.denominator, 0.0)
        return result.denominator
    if class_weight is None and p is not None:
        p = p if p.is_labels and p.ignore is not None else None
        p = replace(p, smoothing=0.0) if p is not None and p.smoothing else p
    if p is None and job.sample_weight is None:
        return math.prod(job.batch)
    counting = Job(
        "denominator",
        p,
        None,
        job.batch,
        job.classes,
        job.dtype,
        job.sample_weight,
        class_weight,
        reduction="mean",
        is_drop_in=job.is_drop_in,
        threads=job.threads,
    )
    # A bad row is left for the main pass, which may find an earlier one in q.
    return backend.run(counting).denominator
