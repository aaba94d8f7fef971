"""`vmap` rules. The mapped axis becomes a batch axis where it can, and is looped over otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from natloss._engine.jobs import ARRAYS, DIFFERENTIABLE
from natloss._engine.tensors.call import Call, Tensors, first_of, has_head
from natloss._engine.tensors.execution import MOST_UPSTREAM
from natloss._kernels.portable import devices
from natloss._kernels.protocol import NORMALISERS

_Axes = Sequence[int | None]
_Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]

_NO_GRADIENTS = [False] * DIFFERENTIABLE


def measure_arguments(arguments: Sequence[Any]) -> tuple[Tensors, list[bool], Call]:
    return arguments[:ARRAYS], arguments[ARRAYS], Call(*arguments[ARRAYS + 1 :])


def gradient_arguments(arguments: Sequence[Any]) -> tuple[Tensors, Tensors, list[bool], Call]:
    end = ARRAYS + MOST_UPSTREAM
    return arguments[:ARRAYS], arguments[ARRAYS:end], arguments[end], Call(*arguments[end + 1 :])


def measure(info: Any, axes: _Axes, *arguments: Any) -> _Mapped:
    operator, size = torch.ops.natloss.measure.default, info.batch_size
    tensors, _, call = measure_arguments(arguments)
    if not _can_fold(call, tensors, axes):
        return _looped(operator, size, axes, arguments)
    folded, rows_call = _folded(call, tensors, size, axes)
    results = list(operator(*folded, _NO_GRADIENTS, *rows_call))
    if call.reduction != "none":
        count = _denominators(call, rows_call, folded)
        for output in range(call.results):
            results[output] = (_sums(results[output]) / count).to(results[output].dtype)
    return tuple(results), tuple(0 if k < call.results else None for k in range(len(results)))


def gradients(info: Any, axes: _Axes, *arguments: Any) -> _Mapped:
    operator, size = torch.ops.natloss.gradients.default, info.batch_size
    tensors, upstream, wanted, call = gradient_arguments(arguments)
    if not _can_fold(call, tensors, axes):
        return _looped(operator, size, axes, arguments)
    folded, rows_call = _folded(call, tensors, size, axes)
    count = None if call.reduction == "none" else _denominators(call, rows_call, folded)
    rank = len(call.batch) + (call.measure in NORMALISERS)

    def by_row(part: Tensor, axis: int | None) -> Tensor:
        part = _mapped_first(part, axis, size)
        return _padded(part if count is None else (part / count.clamp(min=1)).to(part.dtype), rank)

    parts = zip(upstream, axes[ARRAYS:], strict=False)
    found = operator(
        *folded, *(None if u is None else by_row(u, axis) for u, axis in parts), wanted, *rows_call
    )
    shaped = [
        gradient.reshape(_mapped_first(tensor, axis, size).shape)
        if wants and tensor is not None
        else gradient
        for gradient, tensor, axis, wants in zip(found, tensors, axes, wanted, strict=False)
    ]
    return tuple(shaped), tuple(0 if wants else None for wants in wanted)


def _can_fold(call: Call, tensors: Tensors, axes: _Axes) -> bool:
    """Not a head, whose gradient is a sum over rows, nor a mean whose denominator has weights."""
    sample_weight, class_weight = tensors[-2:]
    if call.classes is None:
        class_weight = None
    if has_head(tensors) or (class_weight is not None and axes[ARRAYS - 1] is not None):
        return False
    return call.reduction != "mean" or (sample_weight is None and class_weight is None)


def _folded(call: Call, tensors: Tensors, size: int, axes: _Axes) -> tuple[Tensors, Call]:
    """The call by row, with the mapped axis as its first batch axis."""
    has_classes = call.classes is not None
    class_axes = {0: has_classes and call.p_kind != "labels", 3: has_classes}
    folded = [
        tensor
        if tensor is None or (has_classes and k == ARRAYS - 1)
        else _padded(_mapped_first(tensor, axis, size), len(call.batch) + class_axes.get(k, 0))
        for k, (tensor, axis) in enumerate(zip(tensors, axes, strict=False))
    ]
    return folded, call._replace(batch=[size, *call.batch], reduction="none")


def _denominators(call: Call, rows_call: Call, folded: Tensors) -> Tensor:
    like = first_of(folded)
    if call.reduction == "sum":
        return like.new_ones((), dtype=torch.float32)
    if call.ignore is None:
        return _sums(like.new_ones((), dtype=torch.float32).expand(rows_call.batch))
    counting = rows_call._replace(measure="counted", unit=1.0, smoothing=0.0)
    labels_alone = [folded[0], *[None] * (ARRAYS - 1)]
    counted = torch.ops.natloss.measure.default(*labels_alone, _NO_GRADIENTS, *counting)[0]
    return _sums((counted != 0).float())


def _sums(rows: Tensor) -> Tensor:
    return rows[..., None].flatten(1).sum(1, dtype=devices.widest_float(rows.device))


def _mapped_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _padded(tensor: Tensor, rank: int) -> Tensor:
    """With `rank` axes after the first."""
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]


def _looped(operator: Any, size: int, axes: _Axes, arguments: Sequence[Any]) -> _Mapped:
    if size == 0:
        raise ValueError(
            "natloss cannot map this call over an axis of size 0: skip an empty batch."
        )

    def picked(position: int) -> list[Any]:
        pairs = zip(arguments, axes, strict=True)
        return [a.select(axis, position) if isinstance(axis, int) else a for a, axis in pairs]

    calls = [operator(*picked(position)) for position in range(size)]
    return tuple(map(torch.stack, zip(*calls, strict=True))), (0,) * len(calls[0])
