"""`vmap` rules. The mapped axis becomes a batch axis where it can, and is looped over otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from natloss._engine import counting
from natloss._engine.tensors import schema
from natloss._engine.tensors.schema import BEFORE_CALL, MOST_UPSTREAM
from natloss._kernels.portable import devices
from natloss._kernels.protocol import ARRAYS, CLASS_NUMBERS, DIFFERENTIABLE, Operands, Spec

_Axes = Sequence[int | None]
_Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]


def measure(info: Any, axes: _Axes, *arguments: Any) -> _Mapped:
    """The `vmap` rule of `natloss::measure`."""
    operator, size = torch.ops.natloss.measure.default, info.batch_size
    spec, operands, _ = schema.unpacked(arguments)
    if (folded := _folded(spec, operands, size, axes)) is None:
        return _looped(operator, size, axes, arguments)
    results = list(operator(*schema.packed(spec._replace(reduction="none"), folded, ())))
    mapped = schema.result_count(spec)
    if spec.reduction != "none":
        count = _denominators(spec, folded)
        results[:mapped] = [(_sums(rows) / count).to(rows.dtype) for rows in results[:mapped]]
    return tuple(results), tuple(0 if k < mapped else None for k in range(len(results)))


def gradients(info: Any, axes: _Axes, *arguments: Any) -> _Mapped:
    """The `vmap` rule of `natloss::gradients`."""
    operator, size = torch.ops.natloss.gradients.default, info.batch_size
    spec, operands, wanted = schema.unpacked(arguments[len(BEFORE_CALL) :])
    own_axes = axes[len(BEFORE_CALL) :]
    if (folded := _folded(spec, operands, size, own_axes)) is None:
        return _looped(operator, size, axes, arguments)
    count = None if spec.reduction == "none" else _denominators(spec, folded)
    rank = len(operands.batch) + (not spec.facts.outputs)

    def by_row(part: Tensor | None, axis: int | None) -> Tensor | None:
        if part is None:
            return None
        part = _mapped_first(part, axis, size)
        return _padded(part if count is None else (part / count.clamp(min=1)).to(part.dtype), rank)

    upstream = map(by_row, arguments[:MOST_UPSTREAM], axes)
    # The rows' totals only save time, and are dropped.
    found = operator(
        *upstream, None, *schema.packed(spec._replace(reduction="none"), folded, wanted)
    )
    shaped = [
        gradient.reshape(_mapped_first(operands.array(name), axis, size).shape)
        if name in wanted
        else gradient
        for gradient, name, axis in zip(found, DIFFERENTIABLE, own_axes, strict=False)
    ]
    return tuple(shaped), tuple(0 if name in wanted else None for name in DIFFERENTIABLE)


def top_k(info: Any, axes: _Axes, *arguments: Any) -> _Mapped:
    """The `vmap` rule of `natloss::top_k`."""
    return _looped(torch.ops.natloss.top_k.default, info.batch_size, axes, arguments)


def _folded(spec: Spec, operands: Operands, size: int, axes: _Axes) -> Operands | None:
    """The operands with the mapped axis as their first batch axis.

    None for a head, whose gradient is a sum over rows, and for a weighted mean.
    """
    axis_of, has_classes = dict(zip(ARRAYS, axes, strict=False)), operands.classes is not None
    has_class_weight = has_classes and operands.class_weight is not None
    is_weighted = has_class_weight or operands.sample_weight is not None
    if operands.has_head() or (is_weighted and spec.reduction == "mean"):
        return None
    if has_class_weight and axis_of["class_weight"] is not None:
        return None
    class_axes = {"p": has_classes and spec.p not in CLASS_NUMBERS, "q": has_classes}
    folded = [
        tensor
        if tensor is None or (has_classes and name == "class_weight")
        else _padded(
            _mapped_first(tensor, axis_of[name], size),
            len(operands.batch) + class_axes.get(name, 0),
        )
        for name, tensor in zip(ARRAYS, operands.arrays(), strict=True)
    ]
    return operands.with_arrays(folded)._replace(batch=(size, *operands.batch))


def _denominators(spec: Spec, folded: Operands) -> Tensor:
    """The denominator of each mapped call's unweighted mean, or 1 for a sum."""
    one: Tensor = folded.scores().new_ones((), dtype=torch.float32)
    if spec.reduction == "sum":
        return one
    if folded.options.ignore is None:
        return _sums(one.expand(folded.batch))
    counted, labels = counting.of_labels(spec, folded)
    arguments = schema.packed(counted._replace(in_float64=spec.in_float64), labels, ())
    return _sums((torch.ops.natloss.measure.default(*arguments)[0] != 0).float())


def _sums(rows: Tensor) -> Tensor:
    return rows[..., None].flatten(1).sum(1, dtype=devices.widest_float(rows.device))


def _mapped_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _padded(tensor: Tensor, rank: int) -> Tensor:
    """Insert axes of size 1 after a tensor's first, until `rank` axes follow it."""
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
