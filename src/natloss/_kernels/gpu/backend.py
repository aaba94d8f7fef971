"""Runs a job in a Triton kernel if one covers it and has passed its check on the device."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from natloss._kernels.gpu import self_check
from natloss._kernels.gpu.arguments import Family, Plan
from natloss._kernels.gpu.coverage import family_for
from natloss._kernels.gpu.planning import Launch, launch_for
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import backend as portable
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Job, Result

ratio, empty_like, _run_portable = portable.ratio, portable.empty_like, portable.run

trust = Trust("its portable back end, which is as exact but slower")


class _Variant(NamedTuple):
    """One compiled form of a kernel."""

    plan: Plan
    argument_types: Any

    def __str__(self) -> str:
        gradient = f"the gradient by {self.plan.by} of " if self.plan.by else ""
        return f"one variant of its {self.plan.family} kernel, for {gradient}{self.plan.measure},"


def run(job: Job) -> Result:
    family, device = family_for(job), devices.device_of(job)
    if family is None or not _is_trusted(family, device):
        return _run_portable(job)
    launch = launch_for(job, family)
    if not trust.failed or (device, _variant_of(launch)) not in trust.failed:
        # Each variant is compiled on its first use, which may fail before anything is written.
        try:
            _launching().start(launch, device)
        except Exception as error:  # noqa: BLE001 - a compiler or driver may raise anything
            trust.give_up(device, _variant_of(launch), error)
        else:
            return launch.result()
    return _run_portable(job)


def _is_trusted(family: Family, device: torch.device) -> bool:
    check = partial(self_check.compare, family, device, _run_kernel)
    has_triton = trust.holds(device, "Triton", _launching)
    return has_triton and trust.holds(device, f"its {family} kernel", check)


def _run_kernel(job: Job, family: Family, device: torch.device) -> Result:
    launch = launch_for(job, family)
    _launching().start(launch, device)
    return launch.result()


def _launching() -> ModuleType:
    from natloss._kernels.gpu.kernels import launching  # noqa: PLC0415 - Triton may be missing

    return launching


def _variant_of(launch: Launch) -> _Variant:
    return _Variant(launch.plan, _types_of(launch.work))


def _types_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_types_of, argument))
    return argument.dtype if isinstance(argument, torch.Tensor) else type(argument)
