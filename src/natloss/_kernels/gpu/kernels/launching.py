"""Starts a kernel, on the current stream of its tensors' device."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any, cast

import numpy as np
import torch

from natloss._kernels.gpu.arguments import Plan, Work
from natloss._kernels.gpu.kernels.binary import binary_kernel
from natloss._kernels.gpu.kernels.counting import counting_kernel
from natloss._kernels.gpu.kernels.language import IS_INTERPRETED, constexpr, jit, tl
from natloss._kernels.gpu.kernels.pair import pair_kernel
from natloss._kernels.gpu.kernels.single import single_kernel
from natloss._kernels.gpu.planning import Launch


@jit
def natloss_kernel(arguments: Work, plan: constexpr) -> None:
    """The entry point of every kernel."""
    # Triton makes a constant of each argument that is 1. Up to 3.6, the types of the tuples around
    # it still say None, and a loop rebuilds values from their types. Assignment renews the types.
    work = arguments
    if plan.family == "single":
        single_kernel(work, plan)
    elif plan.family == "pair":
        pair_kernel(work, plan)
    elif plan.family == "binary":
        binary_kernel(work, plan)
    else:
        counting_kernel(work, plan)


def call(
    launch: Launch, *, is_amd: bool = bool(torch.version.hip), only_compile: bool = False
) -> Any:
    # Left to choose, NVIDIA's assembler may spill a few values to fit more programs at once.
    # That pays only where a kernel waits on memory.
    is_long_row = launch.family == "single" and launch.plan.rows == 1
    waits_on_memory = is_long_row and launch.work.q.sharpness is None  # a cap is slow
    registers = {} if is_amd or waits_on_memory else {"maxnreg": 255}
    return cast(Any, natloss_kernel).run(
        launch.work,
        _as_constants(launch.plan),
        grid=(launch.programs,),
        warmup=only_compile,
        num_warps=launch.warps,
        # A fused multiply-add would break the error-free sums, and the exact 0 of equal rows.
        enable_fp_fusion=False,
        **registers,
    )


def start(launch: Launch, device: torch.device) -> None:
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            call(launch)
        return
    # Up to 3.6, the interpreter reads a loop's bound in a way that NumPy 2.4 refuses.
    extent = launch.work.extent._replace(columns=tl.constexpr(launch.work.extent.columns))
    launch = launch._replace(work=launch.work._replace(extent=extent))
    # The interpreter works in NumPy, which warns of the infinities that a GPU takes in silence.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        call(launch)


@cache
def _as_constants(plan: Plan) -> Plan:
    """Triton 3.7 cannot build a shape from plain integers."""
    return Plan(*map(tl.constexpr, plan))
