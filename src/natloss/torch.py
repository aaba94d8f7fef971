"""Drop-ins for torch's losses: the same signatures and conventions, on natloss's kernels.

`docs/pytorch.md` lists where their results differ.
"""

from __future__ import annotations

import math
import operator
import warnings
from typing import Any

import numpy as np

from natloss import _engine, _extras, _inputs, _options
from natloss._arrays import autocast_type, broadcast_shapes, shape_of
from natloss._kernels.protocol import Job, Measure, Operand, Reduction

_extras.require("torch", needed_by=__name__)

import torch  # noqa: E402
from torch import Tensor  # noqa: E402

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
]

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`: logits first, with their classes on axis 1.

    >>> cross_entropy(torch.tensor([[25.0, 0.0, 0.0]]), torch.tensor([0]))
    tensor(2.7776e-11)
    """
    how = _reduction(size_average, reduce, reduction)
    logits, target = _scores(input, "input"), _tensor(target, "target")
    smoothing = _inputs.real_option(label_smoothing or 0.0, "label_smoothing")
    if not isinstance(ignore_index, int):
        if not hasattr(ignore_index, "__index__"):
            raise TypeError(f"ignore_index must be an integer, not {ignore_index!r:.60}.")
        ignore_index = operator.index(ignore_index)
    if smoothing > 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}.")
    smoothing = max(smoothing, 0.0)  # torch reads a negative one as none
    if logits.ndim == 0:
        raise ValueError("input is a single number: give it a logit for each class.")
    is_soft = target.ndim == logits.ndim and target.shape == logits.shape
    is_soft = is_soft and (target.is_floating_point() or logits.shape != (1,))
    if logits.ndim > 2:
        logits, target = logits.movedim(1, -1), target.movedim(1, -1) if is_soft else target
    batch, classes = shape_of(logits)[:-1], logits.shape[-1]
    if classes == 0:
        raise ValueError(f"input has no classes: its shape is {shape_of(input)}.")
    if weight is not None:
        weight = _inputs.refuse_gradient(_tensor(weight, "weight"), "weight")
        if weight.shape != (classes,):
            raise ValueError(
                f"weight has shape {shape_of(weight)}, but input has {classes} classes on axis 1. "
                "Give one weight for each."
            )
    if is_soft:
        truth = _soft_target(target, ignore_index, smoothing)
    else:
        truth = _class_indices(target, input, batch, ignore_index, smoothing)
    dtype = _promoted(logits, *([target, weight] if is_soft else []))
    job = _job("cross_entropy", truth, logits, batch, classes, dtype, how)
    job.class_weight = weight
    is_smoothed_mean = how == "mean" and smoothing and not is_soft
    # Over ranks, the engine finds this denominator itself.
    if is_smoothed_mean and weight is not None and not _engine.is_distributed(job):
        job.reduction = "sum"
        loss = _over_label_weights(_engine.evaluate(job)[0], truth, weight)
    else:
        loss = _engine.evaluate(job)[0]
    return _as_result(loss, dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`.

    >>> binary_cross_entropy_with_logits(torch.tensor([-30.0]), torch.tensor([0.0]))
    tensor(9.3576e-14)
    """
    how = _reduction(size_average, reduce, reduction)
    logits, target = _scores(input, "input"), _tensor(target, "target")
    batch = shape_of(logits)
    if shape_of(target) != batch:
        raise ValueError(
            f"target has shape {shape_of(target)}, but input has shape {batch}. They pair "
            "elements one to one and never broadcast: reshape one to match the other."
        )
    result_type = target.dtype if target.is_floating_point() else logits.dtype
    truth = Operand("target", "values", target)
    # torch's mean is over the number of elements, whatever their weights.
    is_divided_here = how == "mean" and weight is not None
    job = _job(
        "binary_cross_entropy",
        truth,
        logits,
        batch,
        None,
        _promoted(logits, target),
        "sum" if is_divided_here else how,
    )
    job.sample_weight = _element_weights(weight, "weight", logits)
    job.class_weight = _element_weights(pos_weight, "pos_weight", logits)
    loss = _engine.evaluate(job)[0]
    return _as_result(loss / logits.numel() if is_divided_here else loss, result_type)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, with the same attributes and state."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class BCEWithLogitsLoss(torch.nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss`, with the same attributes and state."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


def _reduction(size_average: bool | None, reduce: bool | None, reduction: Any) -> Reduction:
    if size_average is not None or reduce is not None:
        reduction = "sum" if size_average is not None and not size_average else "mean"
        reduction = "none" if reduce is not None and not reduce else reduction
        warnings.warn(
            f"size_average and reduce are deprecated: pass reduction={reduction!r}.", stacklevel=3
        )
    elif reduction == "elementwise_mean":
        warnings.warn("'elementwise_mean' is deprecated: pass reduction='mean'.", stacklevel=3)
        reduction = "mean"
    return _options.checked_reduction(reduction)


def _tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(value).__name__}. For arrays, and for wrappers "
            "such as Linear, use the functions in natloss itself, which take the truth first."
        )
    tensor: Tensor = _inputs.as_numbers(value, name)
    return tensor


def _scores(value: Any, name: str) -> Tensor:
    tensor = _tensor(value, name)
    if not tensor.is_floating_point():
        raise TypeError(
            f"{name} must hold logits, as floats, not {tensor.dtype}. As in torch, the logits "
            "come first and the target second."
        )
    return tensor


def _soft_target(target: Tensor, ignore_index: int, smoothing: float) -> Operand:
    if not target.is_floating_point():
        raise TypeError(
            f"target has the shape of input, so it must hold probabilities, as floats, not "
            f"{target.dtype}. For class indices, leave out the class axis."
        )
    if ignore_index >= 0:
        raise ValueError("ignore_index needs class indices, but target holds probabilities.")
    return Operand("target", "values", target, smoothing=smoothing)


def _class_indices(
    target: Tensor, logits: Tensor, batch: tuple[int, ...], ignore_index: int, smoothing: float
) -> Operand:
    if logits.ndim == 1 and target.shape == (1,):
        target = target[0]
    if shape_of(target) != batch:
        raise ValueError(
            f"target has shape {shape_of(target)}, but input, of shape {shape_of(logits)}, needs "
            f"class indices of shape {batch} or probabilities of its own shape. The classes are "
            "on axis 1."
        )
    if target.is_floating_point():
        raise TypeError(f"target must hold class indices, not {target.dtype}: pass target.long().")
    return Operand("target", "labels", target, smoothing=smoothing, ignore=ignore_index)


def _element_weights(weights: Tensor | None, name: str, logits: Tensor) -> Tensor | None:
    if weights is None:
        return None
    checked: Tensor = _inputs.refuse_gradient(_tensor(weights, name), name)
    shape, batch = shape_of(checked), shape_of(logits)
    if broadcast_shapes(shape, batch) != batch:
        raise ValueError(f"{name}, of shape {shape}, does not broadcast to input's shape {batch}.")
    if not shape and checked.is_cpu and not logits.is_cpu:  # torch takes it as a plain number
        return logits.new_ones((), dtype=torch.float32) * checked
    return checked


def _promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    dtype = first.dtype
    for other in others:
        dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
    return dtype


def _job(
    measure: Measure,
    truth: Operand,
    logits: Tensor,
    batch: tuple[int, ...],
    classes: int | None,
    dtype: torch.dtype,
    reduction: Reduction,
) -> Job:
    working = _FLOAT64 if dtype == torch.float64 else _FLOAT32
    forecast = Operand("input", "logits", logits)
    return Job(
        measure, truth, forecast, batch, classes, working, reduction=reduction, is_drop_in=True
    )


def _over_label_weights(total: Tensor, labels: Operand, weight: Tensor) -> Tensor:
    """torch's mean counts each row by its label's weight alone, even under smoothing."""
    indices = labels.array.long()
    of_rows = weight[indices.clamp(0, len(weight) - 1)].to(total.dtype)
    count = torch.where(indices == labels.ignore, 0, of_rows).sum()
    return torch.where(count == 0, math.nan, total / torch.where(count == 0, 1, count))


def _as_result(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast runs torch's losses in float32."""
    if loss.dtype == dtype:
        return loss
    is_cast = autocast_type(loss.device) is not None
    return loss.to(torch.promote_types(dtype, torch.float32) if is_cast else dtype)
