"""Drop-ins for torch's losses: the same signatures and conventions, on natloss's kernels.

They have torch's defaults, result types and denominators, and take soft targets and weights as
given. These are all the differences:

- The loss and gradient of a confident prediction are tiny, where torch rounds them to 0.
- Half-precision input is worked in float32 and rounded once, so its sums do not overflow.
- A logit of -inf whose soft target or class weight is 0 adds nothing, where torch gives NaN.
- A binary logit of ±inf costs 0 if it is right, and otherwise +inf. torch often gives NaN.
- A row that is ignored, or whose weight or upstream gradient is 0, gets 0 even if it holds NaN.
- A mean whose denominator is 0 is NaN, with a gradient of 0.
- Narrow or boolean class indices, integer binary targets and a `weight` of another precision are
  accepted.
- A bad index, shape or type raises `ValueError` or `TypeError`, as does an input with no classes.
  On an accelerator a bad index makes its row NaN, where torch's assertion stops the device.
- A `weight` or `pos_weight` that requires a gradient raises.
- Logits that are changed in place before the backward pass raise, since no copy is kept.
- TorchScript, `fx.symbolic_trace` and `func.functionalize` raise.
"""

from __future__ import annotations

import operator
import warnings
from typing import Any

from natloss import _engine
from natloss._distributions import inputs
from natloss._distributions.options import checked_reduction
from natloss._kernels.arrays import autocast_type, broadcast_shapes, shape_of
from natloss._kernels.protocol import Kind, Operands, Options, Reduction, Spec
from natloss._reporting import extras

extras.require("torch", needed_by=__name__)

import torch  # noqa: E402
from torch import Tensor  # noqa: E402

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
]

#: The fields of a `Spec` from `p_name` to `allows_any_class_weight`.
_CONVENTIONS = ("target", "input", "If it marks padding, pass ignore_index={}.", True)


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
    smoothing = 0.0
    if label_smoothing:  # torch reads a negative one as none
        smoothing = max(inputs.real_option(label_smoothing, "label_smoothing"), 0.0)
    if not isinstance(ignore_index, int):
        if not hasattr(ignore_index, "__index__"):
            raise TypeError(f"ignore_index must be an integer, not {ignore_index!r:.60}.")
        ignore_index = operator.index(ignore_index)
    if smoothing > 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}.")
    if logits.ndim == 0:
        raise ValueError("input is a single number: give it a logit for each class.")
    shape = tuple(logits.shape)
    is_soft = target.ndim == len(shape) and target.shape == shape
    is_soft = is_soft and (target.is_floating_point() or shape != (1,))
    if len(shape) > 2:
        logits, target = logits.movedim(1, -1), target.movedim(1, -1) if is_soft else target
        shape = tuple(logits.shape)
    batch, classes = shape[:-1], shape[-1]
    if classes == 0:
        raise ValueError(f"input has no classes: its shape is {shape_of(input)}.")
    if weight is not None:
        weight = inputs.refuse_gradient(_tensor(weight, "weight"), "weight")
        if weight.shape != (classes,):
            raise ValueError(
                f"weight has shape {shape_of(weight)}, but input has {classes} classes on axis 1. "
                "Give one weight for each."
            )
    kind: Kind
    if is_soft:
        _check_soft_target(target, ignore_index)
        kind, dtype = "values", _promoted(logits, target, weight)
    else:
        target = _class_indices(target, input, batch)
        kind, dtype = "smoothed" if smoothing else "labels", logits.dtype
    in_float64, by_label = dtype is torch.float64, kind == "smoothed" and weight is not None
    spec = Spec("cross_entropy", kind, "logits", in_float64, how, *_CONVENTIONS, by_label)
    options = Options(smoothing=smoothing, ignore=None if is_soft else ignore_index)
    operands = Operands(batch, classes, options, target, logits, class_weight=weight)
    return _as_result(_engine.evaluate(spec, operands)[0], dtype)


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
    # torch's mean is over the number of elements, whatever their weights.
    is_divided_here = how == "mean" and weight is not None
    is_wide, how = _promoted(logits, target) is torch.float64, "sum" if is_divided_here else how
    spec = Spec("binary_cross_entropy", "values", "logits", is_wide, how, *_CONVENTIONS)
    operands = Operands(
        batch,
        None,
        Options(),
        target,
        logits,
        sample_weight=_element_weights(weight, "weight", logits),
        class_weight=_element_weights(pos_weight, "pos_weight", logits),
    )
    loss = _engine.evaluate(spec, operands)[0]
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
    return checked_reduction(reduction)


def _tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, not {type(value).__name__}. For arrays, and for wrappers "
            "such as Linear, use the functions in natloss itself, which take the truth first."
        )
    inputs.checked_tensor(value, name)
    return value


def _scores(value: Any, name: str) -> Tensor:
    tensor = _tensor(value, name)
    if not tensor.is_floating_point():
        raise TypeError(
            f"{name} must hold logits, as floats, not {tensor.dtype}. As in torch, the logits "
            "come first and the target second."
        )
    return tensor


def _check_soft_target(target: Tensor, ignore_index: int) -> None:
    if not target.is_floating_point():
        raise TypeError(
            f"target has the shape of input, so it must hold probabilities, as floats, not "
            f"{target.dtype}. For class indices, leave out the class axis."
        )
    if ignore_index >= 0:
        raise ValueError("ignore_index needs class indices, but target holds probabilities.")


def _class_indices(target: Tensor, logits: Tensor, batch: tuple[int, ...]) -> Tensor:
    if not batch and target.shape == (1,):
        target = target[0]
    if target.shape != batch:
        raise ValueError(
            f"target has shape {shape_of(target)}, but input, of shape {shape_of(logits)}, needs "
            f"class indices of shape {batch} or probabilities of its own shape. The classes are "
            "on axis 1."
        )
    if target.is_floating_point():
        raise TypeError(f"target must hold class indices, not {target.dtype}: pass target.long().")
    return target


def _element_weights(weights: Tensor | None, name: str, logits: Tensor) -> Tensor | None:
    if weights is None:
        return None
    checked: Tensor = inputs.refuse_gradient(_tensor(weights, name), name)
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


def _as_result(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """The loss in the type that torch's would have, which under autocast is at least float32."""
    if loss.dtype is dtype:
        return loss
    is_cast = autocast_type(loss.device) is not None
    return loss.to(torch.promote_types(dtype, torch.float32) if is_cast else dtype)
