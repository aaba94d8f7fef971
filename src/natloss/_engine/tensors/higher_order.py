"""Second and forward-mode derivatives, taken of `definitions`. The kernels still give the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from natloss._engine.tensors import definitions
from natloss._kernels import arrays
from natloss._kernels.portable.devices import without_autocast
from natloss._kernels.protocol import AnyArray, Operands, Spec

_ByName = dict[str, AnyArray]


def may_have_tangent(tensors: Iterable[Tensor | None]) -> bool:
    """Whether forward mode may need derivatives by these. A transform can hide a tangent."""
    return arrays.is_forward_mode() and (
        torch._C._are_functorch_transforms_active()
        or any(tensor is not None and arrays.has_tangent(tensor) for tensor in tensors)
    )


def detached(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def attach_to_results(
    spec: Spec, operands: Operands, exact: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Give results that were computed from detached operands their derivatives by `operands`."""
    with without_autocast(operands.q.device):
        plain = definitions.evaluate(spec, operands)
    return *map(_with_value, plain, exact), *exact[len(plain) :]


def attach_to_gradients(
    spec: Spec, operands: Operands, upstream: Sequence[Tensor | None], exact: _ByName
) -> _ByName:
    """Give gradients that were computed from detached tensors their derivatives by these."""
    with without_autocast(operands.q.device):
        plain = _gradients(spec, operands, _used(upstream), exact)
    return {name: _with_value(plain[name], exact[name]) for name in exact}


def second_derivatives(
    spec: Spec,
    operands: Operands,
    upstream: Sequence[Tensor | None],
    directions: _ByName,
    wanted: Collection[str],
) -> tuple[dict[int, Tensor], _ByName]:
    """Differentiate Σ direction · gradient by each upstream gradient and each wanted array."""

    def gradients(factors: dict[int, Tensor], leaves: _ByName) -> _ByName:
        return _gradients(spec, operands._replace(**leaves), factors, directions)

    with without_autocast(operands.q.device):
        _, pull = torch.func.vjp(gradients, _used(upstream), _picked(operands, wanted))[:2]
        by_upstream, by_name = pull(directions)
    return by_upstream, by_name


def _gradients(
    spec: Spec, operands: Operands, upstream: Mapping[int, Tensor], wanted: Collection[str]
) -> _ByName:
    if spec.reduction == "none" and spec.facts.outputs:
        # A NaN row must not spoil the others if it is not used. A finite one may be used later.
        results = definitions.evaluate(spec, operands.with_arrays(detached(operands.arrays())))
        counts = sum((factor != 0) | results[k].isfinite() for k, factor in upstream.items()) != 0
        weight = operands.sample_weight
        operands = operands._replace(sample_weight=counts if weight is None else counts * weight)

    def total(leaves: _ByName) -> Tensor:
        results = definitions.evaluate(spec, operands._replace(**leaves))
        return torch.stack([(results[k] * factor).sum() for k, factor in upstream.items()]).sum()

    found: _ByName = torch.func.grad(total)(_picked(operands, wanted))
    return found


def _used(upstream: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {output: part for output, part in enumerate(upstream) if part is not None}


def _picked(operands: Operands, names: Iterable[str]) -> _ByName:
    return {name: operands.array(name) for name in names}


def _with_value(plain: Tensor, exact: Tensor) -> Tensor:
    """A tensor with the derivatives of `plain`. Adding the difference would lose an infinity."""
    result = plain + torch.zeros_like(exact)
    result.detach().copy_(exact)
    return result
