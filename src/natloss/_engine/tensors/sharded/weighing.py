"""What each of a rank's rows counts for, and sums and means over the rows of all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, where

from natloss._engine import faults, jobs
from natloss._engine.tensors.sharded import collectives
from natloss._engine.tensors.sharded.layout import Layout
from natloss._kernels.blocks import Block
from natloss._kernels.portable import devices
from natloss._kernels.portable.batch import Batch
from natloss._kernels.protocol import Job


class Weighing(NamedTuple):
    """Each is a column, with an entry for each row of the flattened batch."""

    counted: Tensor
    bad: Tensor
    #: The sample weight, or 0 in a row that is not counted.
    weight: Tensor
    #: 0 where there is none, or it is ignored or bad.
    label: Tensor
    #: What multiplies the weight in a mean's denominator, unless that depends on a soft p.
    share: Tensor


def weigh(job: Job, device: torch.device) -> Weighing:
    """From the job's labels and weights alone. On the CPU, it raises if they are bad."""
    faults.check_class_weight(job)
    labels = job.p if job.p is not None and job.p.kind == "labels" else None
    class_weight = None if job.classes is None else job.class_weight
    job = replace(job, p=labels, q=None, class_weight=class_weight)
    jobs.broadcast(job)
    rows = math.prod(job.batch)
    share = torch.ones(rows, 1, dtype=torch.float64, device=device)
    label = torch.zeros_like(share, dtype=torch.int64)
    if not rows:
        return Weighing(label.bool(), label.bool(), share, label, share)
    batch = Batch(job, Block((...,), 0, rows), torch.float64, device)
    bad = batch.bad & batch.counted
    if (row := first_of_marked(bad)) is not None:
        raise ValueError(faults.explain(job, row))
    if labels is not None:
        label = batch.label
        if class_weight is not None:
            # torch's mean counts each row by its label's weight alone.
            smoothing, weights = 0 if job.is_drop_in else labels.smoothing, class_weight.double()
            share = (1 - smoothing) * weights[label] + smoothing * weights.mean()
    return Weighing(batch.counted, bad, where(batch.counted, batch.weight, 0), label, share)


def first_of_marked(mask: Tensor) -> int | None:
    """The first row that it marks, where finding that does not wait on a device."""
    return int(mask.nonzero()[0, 0]) if devices.is_host(mask.device) and mask.any() else None


def denominator(weight: Tensor, share: Tensor) -> Tensor:
    """A NaN row makes the mean NaN, but must not reach the other rows' gradients through this."""
    shares = weight * share
    return where(shares.isnan(), 0, shares).sum()


def over_ranks(layout: Layout, sums: Sequence[Tensor], count: Tensor | None) -> list[Tensor]:
    """Each of this rank's sums added to the others', and over the whole count if there is one."""
    # Apart, as a sum that is not used must get no gradient: 0 would not cancel its infinities.
    totals = [collectives.total(part.double(), layout.mesh, layout.row_dims) for part in sums]
    if count is None:
        return totals
    count = collectives.total(count, layout.mesh, layout.row_dims)
    is_empty = count == 0
    return [where(is_empty, math.nan, total / where(is_empty, 1, count)) for total in totals]
