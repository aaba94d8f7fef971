"""One rank's part of a call: its operands, and what each of its rows counts for."""

from __future__ import annotations

import math

import torch
from torch import Tensor, where

from natloss._engine import faults, rows
from natloss._engine.sharded.sharding import Sharding
from natloss._kernels.blocks import Block
from natloss._kernels.portable import devices
from natloss._kernels.portable.batch import Batch
from natloss._kernels.protocol import CLASS_NUMBERS, LABELS, Operands, Spec


class LocalCall:
    """A call as one rank sees it. On the CPU, making one refuses a bad label or weight.

    `counted`, `bad`, `weight` and `label` are columns, with an entry for each row of the flattened
    batch. The label is 0 where there is no class to read.
    """

    def __init__(self, spec: Spec, sharding: Sharding, operands: Operands) -> None:
        faults.check_class_weight(spec, operands)
        #: The operands have this rank's rows and scores, but the number and weights of all classes.
        self.spec, self.sharding, self.operands = spec, sharding, operands
        self.has_labels, self.has_soft_p = spec.p in LABELS, spec.p not in (None, *LABELS)
        self.smoothing = operands.options.smoothing
        count, device = math.prod(operands.batch), operands.scores().device
        self.label = torch.zeros(count, 1, dtype=torch.int64, device=device)
        self.weight = self.label.double()
        self.counted = self.bad = self.label.bool()
        if count:
            self._read_rows()

    @property
    def classes(self) -> range:
        """This rank's classes."""
        return self.sharding.ranges[-1]

    @property
    def class_weight(self) -> Tensor | None:
        """The weights of this rank's classes."""
        weights: Tensor | None = self.operands.class_weight
        return None if weights is None else weights[self.classes.start : self.classes.stop]

    def label_columns(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For some rows: the label's column here, or else any, and whether this rank holds it."""
        column = self.label[positions] - self.classes.start
        inside = column.clamp(0, len(self.classes) - 1)
        return inside, inside == column

    def share_by_label(self) -> Tensor:
        """Each row's Σ p·class_weight if p is labels, and otherwise 1."""
        spec, operands = self.spec, self.operands
        if spec.p not in CLASS_NUMBERS or operands.class_weight is None or not operands.classes:
            return torch.ones_like(self.weight)
        smoothing = 0 if spec.weighs_mean_by_label else self.smoothing
        weights: Tensor = operands.class_weight.double()
        return (1 - smoothing) * weights[self.label] + smoothing * weights.mean()

    def _read_rows(self) -> None:
        spec, given = self.spec._replace(q=None), self.operands._replace(q=None)
        if spec.p not in CLASS_NUMBERS:
            spec, given = spec._replace(p=None), given._replace(p=None)
        if given.classes is None:
            given = given._replace(class_weight=None)
        whole, device = Block((...,), 0, len(self.label)), self.label.device
        batch = Batch(spec, rows.broadcast(spec, given), whole, torch.float64, device)
        self.counted, self.bad = batch.counted, batch.bad & batch.counted
        if (row := first_marked_row(self.bad)) is not None:
            raise ValueError(faults.explain(spec, given, row))
        self.weight = where(batch.counted, batch.weight, 0)
        self.label = self.label if spec.p is None else batch.label


def first_marked_row(mask: Tensor) -> int | None:
    """The first row that a mask marks. None if it marks none, or is on an accelerator."""
    return int(mask.nonzero()[0, 0]) if devices.is_host(mask.device) and mask.any() else None
