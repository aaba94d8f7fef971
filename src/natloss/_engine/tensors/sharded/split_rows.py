"""Each rank holds whole rows. It makes an ordinary call on them, and only sums are exchanged."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor, where

from natloss._engine import jobs, tensors
from natloss._engine.tensors import execution
from natloss._engine.tensors.adoption import adopt
from natloss._engine.tensors.call import first_of, job_of
from natloss._engine.tensors.sharded import collectives, weighing
from natloss._engine.tensors.sharded.layout import Layout
from natloss._kernels.protocol import Job, Operand


def evaluate(whole: Job, layout: Layout) -> list[Tensor]:
    arrays, is_mean = layout.local_arrays(), whole.reduction == "mean"
    with collectives.raising_together(layout.mesh, layout.shape):
        call, parts = adopt(layout.local_job(arrays))
        job = job_of(call, parts)
        rows = weighing.weigh(job, first_of(parts).device) if is_mean else None
        results = list(tensors.evaluate(replace(job, reduction="sum") if is_mean else job))
        count = None if rows is None else _count(job, rows)
    if job.reduction == "none":
        return results
    totals = weighing.over_ranks(layout, results, count)
    return [total.to(execution.working_type(call)) for total in totals]


def _count(job: Job, rows: weighing.Weighing) -> Tensor:
    """This rank's part of a mean's denominator."""
    share, p = rows.share, job.p
    is_soft = p is not None and not p.is_labels and p.kind != "values"
    if is_soft and job.classes is not None and job.class_weight is not None:
        assert p is not None
        weights = Operand("class_weight", "values", job.class_weight)
        shares = Job("expectation", weights, p, job.batch, job.classes, job.dtype)
        shares.sample_weight = rows.counted.reshape(job.batch)
        jobs.broadcast(shares)
        share = tensors.evaluate(shares)[0].reshape(-1, 1)
    return where(rows.bad.any(), math.nan, weighing.denominator(rows.weight, share))
