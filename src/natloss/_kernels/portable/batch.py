"""The rows that a formula sees at one time: their scores, labels and weights, and their faults."""

from __future__ import annotations

import math

import torch
from torch import Tensor, where

from natloss._kernels.blocks import Block
from natloss._kernels.measures import Formulas, Side
from natloss._kernels.portable import devices
from natloss._kernels.portable.elementary import row_sum
from natloss._kernels.protocol import HARD_LABELS, LABELS, NO_UPSTREAM, Operands, Spec, Upstream

FORMULAS = Formulas()
formula = FORMULAS.register

_INT64 = torch.iinfo(torch.int64)


class Batch:
    """One block of a pass's rows, as matrices. An element-wise measure's have one column."""

    def __init__(
        self,
        spec: Spec,
        operands: Operands,
        block: Block,
        dtype: torch.dtype,
        device: torch.device,
        upstream: Upstream = NO_UPSTREAM,
    ) -> None:
        self.spec, self.options, self.classes = spec, operands.options, operands.classes or 2
        self.dtype, self.upstream, self._operands, self._block = dtype, upstream, operands, block
        self.wide = devices.widest_float(device)
        self.weight = torch.ones(block.rows, 1, dtype=self.wide, device=device)
        #: Rows whose value is NaN, and rows that break a rule.
        self.undefined = self.bad = torch.zeros_like(self.weight, dtype=torch.bool)
        #: The cap's derivative, on the side that is differentiated.
        self.slopes: Tensor | None = None
        if operands.sample_weight is not None:
            self.weight = self._rows(operands.sample_weight).to(self.wide)
            if spec.reduction == "mean":
                self.flag(bad=self.weight < 0)
        self.counted = self.weight != 0
        self._factors = [self._rows(part).to(self.wide) for part in upstream.rows]
        if self._factors:
            self.counted &= (torch.cat(self._factors, 1) != 0).any(1, keepdim=True)
        if spec.p in LABELS:
            self.label = self._read_labels()
        self.class_weight: Tensor | None = None
        #: What the class weights make of each row's share in a mean.
        self.class_share: Tensor | None = None
        if operands.class_weight is not None:
            self._read_class_weight(operands.class_weight)

    def flag(self, *, undefined: Tensor | None = None, bad: Tensor | None = None) -> None:
        """Mark more rows as undefined, or as breaking a rule."""
        if undefined is not None:
            self.undefined = self.undefined | undefined
        if bad is not None:
            self.bad = self.bad | bad

    def constant(self, number: float) -> Tensor:
        """A column that holds this number for each row."""
        return torch.full_like(self.weight, number, dtype=self.dtype)

    def scale(self, output: int = 0) -> Tensor:
        """The factor on each row's gradient of one of the measure's outputs."""
        assert self.spec.by is not None
        scale: Tensor = self.weight * self.upstream.scale
        if self._factors:
            scale = scale * self._factors[output]
        return (scale / self.options.temperature(self.spec.by)).to(self.dtype)

    def scores(self, side: Side) -> Tensor:
        """A side's rows after its cap and temperature, which are applied in the widest type."""
        scores, softcap = self._rows(self._operands.array(side)), self.options.softcap(side)
        if not self.options.transforms(side):
            return scores.to(self.dtype).contiguous()
        given = logits = scores.to(self.wide).contiguous()
        if softcap is not None:
            logits = (given / softcap).tanh() * softcap
            if side == self.spec.by:
                slopes = (given / softcap).cosh().square().reciprocal()
                self.slopes = slopes.nan_to_num(0).to(self.dtype)
        # A finite mask, such as the lowest float, must not overflow into an impossible class.
        cooled = (logits / self.options.temperature(side)).clamp(min=torch.finfo(self.dtype).min)
        return where(given.isfinite(), cooled, given).to(self.dtype)

    def finished(self, values: Tensor) -> Tensor:
        """The values, with zeros in uncounted rows and NaN in undefined or bad ones."""
        return where(self.counted, where(self.undefined | self.bad, math.nan, values), 0)

    def _rows(self, array: Tensor) -> Tensor:
        return array[self._block.selector].reshape(self._block.rows, -1)

    def _read_labels(self) -> Tensor:
        """Each row's class. A bad or ignored label reads as class 0."""
        given = self._rows(self._operands.p)
        if self.spec.p == "one_hot":
            ones, has_nan = given == 1, given.isnan().any(1, keepdim=True)
            is_one_hot = (row_sum(given != 0) == 1) & ones.any(1, keepdim=True)
            self.flag(undefined=has_nan, bad=~is_one_hot & ~has_nan)
            return ones.to(torch.uint8).argmax(1, keepdim=True)
        is_float = given.is_floating_point() or given.dtype == torch.uint64
        given = given.to(self.wide if is_float else torch.int64)
        ignore = self.options.ignore
        if ignore is not None and is_float:
            self.counted &= ~given.isnan() if math.isnan(ignore) else given != float(ignore)
        elif ignore is not None and _INT64.min <= ignore <= _INT64.max and ignore == int(ignore):
            self.counted &= given != int(ignore)
        is_class = (given >= 0) & (given < self.classes)
        if is_float:
            is_class &= given == given.floor()
        self.flag(bad=~is_class)
        return where(is_class, given, 0).to(torch.int64)

    def _read_class_weight(self, weights: Tensor) -> None:
        is_binary = self._operands.classes is None
        self.class_weight = (self._rows(weights) if is_binary else weights[None]).to(self.dtype)
        if not is_binary and self.spec.p in HARD_LABELS:
            self.class_share = self.class_weight[0][self.label]
            if not self.options.z_loss:
                self.counted &= (self.class_share != 0) | self.bad
        if not self.spec.allows_any_class_weight:
            is_valid = (self.class_weight >= 0) & self.class_weight.isfinite()
            self.flag(bad=~is_valid.all(1, keepdim=True))
