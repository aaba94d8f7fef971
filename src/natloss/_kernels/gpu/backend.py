"""Runs a pass in a Triton kernel if one covers it and has passed its check on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from natloss._kernels.gpu import self_check, unlisted
from natloss._kernels.gpu.arguments import Config, Family
from natloss._kernels.gpu.coverage import covers_unlisted, family_for
from natloss._kernels.gpu.preparation import Launch, launch_for
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import backend as portable
from natloss._kernels.portable import devices
from natloss._kernels.protocol import NO_UPSTREAM, Operands, Pass, Result, Spec, Unlisted, Upstream

ratio, empty_like, _run_portable = portable.ratio, portable.empty_like, portable.run

trust = Trust("its portable back end, which is as exact but slower")


class _Variant(NamedTuple):
    """One compiled form of a kernel."""

    config: Config
    argument_types: Any

    def __str__(self) -> str:
        config = self.config
        gradient = f"the gradient by {config.by} of " if config.by else ""
        return f"one variant of its {config.family} kernel, for {gradient}{config.measure},"


def plan(spec: Spec) -> Pass:
    """The pass for a spec. It chooses between a kernel and the portable back end at each run."""
    return partial(_run, spec)


def unlisted_kernels(
    matrices: Sequence[Tensor], temperature: float, thread_count: int | None
) -> Unlisted | None:
    dtype, device = matrices[0].dtype, matrices[0].device
    if not (covers_unlisted(matrices, temperature) and trust.holds(device, "Triton", _launching)):
        return None
    check = partial(unlisted.check, dtype, device)
    return unlisted if trust.holds(device, f"its TopK kernels for {dtype}", check) else None


def _run(
    spec: Spec, operands: Operands, out: Tensor | None = None, upstream: Upstream = NO_UPSTREAM
) -> Result:
    family, device = family_for(spec, operands, out, upstream), devices.device_of(operands)
    if family is None or not _is_trusted(family, device):
        return _run_portable(spec, operands, out, upstream)
    launch = launch_for(spec, operands, out, upstream, family)
    if not trust.failed or (device, _variant_of(launch)) not in trust.failed:
        # Each variant is compiled on its first use, which may fail before anything is written.
        try:
            _launching().start(launch, device)
        except Exception as error:  # noqa: BLE001 - a compiler or driver may raise anything
            trust.give_up(device, _variant_of(launch), error)
        else:
            return launch.result()
    return _run_portable(spec, operands, out, upstream)


def _is_trusted(family: Family, device: torch.device) -> bool:
    """Whether Triton imports, and the family's kernel has passed its check on the device."""
    check = partial(self_check.compare, family, device, partial(_run_kernel, family))
    has_triton = trust.holds(device, "Triton", _launching)
    return has_triton and trust.holds(device, f"its {family} kernel", check)


def _run_kernel(family: Family, spec: Spec, operands: Operands, out: Tensor | None) -> Result:
    """Run a pass in its kernel, with no fall-back. The self-check needs that."""
    launch = launch_for(spec, operands, out, NO_UPSTREAM, family)
    _launching().start(launch, devices.device_of(operands))
    return launch.result()


def _launching() -> ModuleType:
    from natloss._kernels.gpu.kernels import launching  # noqa: PLC0415 - Triton may be missing

    return launching


def _variant_of(launch: Launch) -> _Variant:
    return _Variant(launch.config, _types_of(launch.work))


def _types_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_types_of, argument))
    return argument.dtype if isinstance(argument, torch.Tensor) else type(argument)
