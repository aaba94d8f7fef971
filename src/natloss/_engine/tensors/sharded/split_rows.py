"""Each rank holds whole rows. It makes an ordinary call on them, and only sums are exchanged."""

from __future__ import annotations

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
        # A drop-in's mean has a denominator of its own, and a z-loss may have none on this rank.
        has_weightless_loss = bool(job.z_loss) and job.class_weight is not None
        is_summed = is_mean and (job.is_drop_in or has_weightless_loss)
        results = list(tensors.evaluate(replace(job, reduction="sum") if is_summed else job))
        count = None
        if rows is not None:
            share = _share(job, rows)
            count = weighing.denominator(rows.weight, share)
            if not is_summed:  # from the mean, as a sum may be outside the working type's range
                has_mean = (rows.counted & (share != 0) | rows.bad).any()
                results = [where(has_mean, mean.double(), 0) * count for mean in results]
    if job.reduction == "none":
        return results
    totals = weighing.over_ranks(layout, results, count)
    return [total.to(execution.working_type(call)) for total in totals]


def _share(job: Job, rows: weighing.Weighing) -> Tensor:
    """What multiplies each row's weight in a mean's denominator."""
    share, p = rows.share, job.p
    is_soft = p is not None and not p.is_labels and p.kind != "values"
    if is_soft and job.classes is not None and job.class_weight is not None:
        assert p is not None
        weights = Operand("class_weight", "values", job.class_weight)
        shares = Job("expectation", weights, p, job.batch, job.classes, job.dtype)
        shares.sample_weight = rows.counted.reshape(job.batch)
        jobs.broadcast(shares)
        share = tensors.evaluate(shares)[0].reshape(-1, 1)
    return share
