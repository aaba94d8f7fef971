"""Finds the rows that need a product, from their labels and weights alone."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from natloss._engine import rows
from natloss._engine.backends import algebra_for, backend_for
from natloss._kernels.protocol import AnyArray, Job

_AT_ONCE = 2**18


class Counted(NamedTuple):
    positions: AnyArray
    #: Where the device cannot be waited on, the positions are all of them, and this tells which.
    mask: AnyArray | None = None
    bad_row: int | None = None


def counted_rows(job: Job) -> Counted:
    backend, algebra, like = backend_for(job), algebra_for(job), job.side("q").array
    batch, elements = rows.split_batch(job)
    count = math.prod(batch)
    positions, counting = algebra.positions(count, like), _counting_job(job)
    if counting is None:
        return Counted(positions)
    mask = algebra.zeros((count,), np.dtype(bool), like)
    width = math.prod(elements)
    step = max(_AT_ONCE // max(width, 1), 1)
    for start in range(0, count, step):
        some = positions[start : start + step]
        result = backend.run(rows.take(counting, some)[1])
        if result.bad_row is not None:
            return Counted(positions, bad_row=rows.in_whole_job(job, some, result.bad_row))
        mask[start : start + step] = (result.rows[0] != 0).reshape(len(some), width).any(1)
    counted = algebra.true_positions(mask)
    return Counted(positions, mask) if counted is None else Counted(counted)


def _counting_job(job: Job) -> Job | None:
    """None if every row is sure to count."""
    labels = job.p if job.p is not None and job.p.kind == "labels" else None
    ignores = labels is not None and labels.ignore is not None
    class_weight = job.class_weight if job.classes and labels and not labels.smoothing else None
    if not (ignores or job.upstream) and job.sample_weight is None and class_weight is None:
        return None
    return replace(
        job,
        measure="counted",
        p=labels and replace(labels, smoothing=0.0),
        q=None,
        class_weight=class_weight,
        dtype=np.dtype(np.float64),  # in which no weight rounds to 0
        unit=1.0,
        reduction="none",
        # The kernel takes one factor for each output, and this measure has one output.
        upstream=job.upstream and (sum(part != 0 for part in job.upstream),),
    )
