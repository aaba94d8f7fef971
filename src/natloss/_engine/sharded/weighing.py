"""What each of a rank's rows counts for, and sums and means over the rows of all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, where

from natloss._engine import faults, rows
from natloss._engine.sharded import collectives
from natloss._engine.sharded.layout import Layout
from natloss._kernels.blocks import Block
from natloss._kernels.portable import devices
from natloss._kernels.portable.batch import Batch
from natloss._kernels.protocol import CLASS_NUMBERS, Operands, Spec


class Weighing(NamedTuple):
    """What each row of the flattened batch counts for. Each field is a column."""

    counted: Tensor
    bad: Tensor
    #: The sample weight, or 0 in a row that is not counted.
    weight: Tensor
    #: 0 where there is none, or it is ignored or bad.
    label: Tensor
    #: What multiplies the weight in a mean's denominator, unless that depends on a soft p.
    share: Tensor


def weigh(spec: Spec, given: Operands) -> Weighing:
    """What the labels and weights alone say of each row. On the CPU, it raises if they are bad."""
    faults.check_class_weight(spec, given)
    device, has_labels, count = (
        given.scores().device,
        spec.p in CLASS_NUMBERS,
        math.prod(given.batch),
    )
    class_weight = None if given.classes is None else given.class_weight
    spec = spec._replace(p=spec.p if has_labels else None, q=None)
    given = given._replace(p=given.p if has_labels else None, q=None, class_weight=class_weight)
    share = torch.ones(count, 1, dtype=torch.float64, device=device)
    label = torch.zeros_like(share, dtype=torch.int64)
    if not count:
        return Weighing(label.bool(), label.bool(), share, label, share)
    batch = Batch(spec, rows.broadcast(spec, given), Block((...,), 0, count), torch.float64, device)
    bad = batch.bad & batch.counted
    if (row := first_of_marked(bad)) is not None:
        raise ValueError(faults.explain(spec, given, row))
    if has_labels:
        label = batch.label
        if class_weight is not None:
            smoothing = 0 if spec.weighs_mean_by_label else given.options.smoothing
            weights = class_weight.double()
            share = (1 - smoothing) * weights[label] + smoothing * weights.mean()
    return Weighing(batch.counted, bad, where(batch.counted, batch.weight, 0), label, share)


def first_of_marked(mask: Tensor) -> int | None:
    """The first row that a mask marks, where finding that does not wait on a device."""
    return int(mask.nonzero()[0, 0]) if devices.is_host(mask.device) and mask.any() else None


def denominator(weight: Tensor, share: Tensor) -> Tensor:
    """A mean's denominator. A NaN row is left out, or it would reach the others' gradients."""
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
