"""Runs a job in a Triton kernel if one covers it and the device has passed its check."""

from __future__ import annotations

from functools import partial

import torch

from natloss._kernels.gpu import self_check
from natloss._kernels.gpu.arguments import Family
from natloss._kernels.gpu.coverage import family_for
from natloss._kernels.gpu.planning import launch_for
from natloss._kernels.gpu.trust import Trust
from natloss._kernels.portable import backend as portable
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Job, Result

ratio, empty_like, _run_portable = portable.ratio, portable.empty_like, portable.run

trust = Trust("Triton kernels", "its portable back end, which is as exact but slower")


def run(job: Job) -> Result:
    family, device = family_for(job), devices.device_of(job)
    if family is None:
        return _run_portable(job)
    if trust.holds(device, family, partial(self_check.compare, family, device, _run_kernel)):
        # Each variant is compiled on its first use, which may fail before anything is written.
        with trust.lost_on_error(device):
            return _run_kernel(job, family, device)
    return _run_portable(job)


def _run_kernel(job: Job, family: Family, device: torch.device) -> Result:
    from natloss._kernels.gpu.kernels import launching  # noqa: PLC0415 - Triton may be missing

    launch = launch_for(job, family)
    launching.start(launch, device)
    return launch.result()
