"""Starts a kernel, on the current stream of its tensors' device."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch

from natloss._kernels.gpu.arguments import Plan
from natloss._kernels.gpu.kernels import binary, counting, pair, single
from natloss._kernels.gpu.kernels.language import IS_INTERPRETED, tl
from natloss._kernels.gpu.planning import Launch

KERNELS: dict[str, Any] = {
    "single": single.single_kernel,
    "pair": pair.pair_kernel,
    "binary": binary.binary_kernel,
    "counting": counting.counting_kernel,
}


def call(
    launch: Launch, *, is_amd: bool = bool(torch.version.hip), only_compile: bool = False
) -> Any:
    # Left to choose, NVIDIA's assembler may spill a few values to fit more programs at once.
    # That pays only where a kernel waits on memory.
    waits_on_memory = launch.family == "single" and launch.plan.rows == 1
    registers = {} if is_amd or waits_on_memory else {"maxnreg": 255}
    return KERNELS[launch.family].run(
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
    # The interpreter works in NumPy, which warns of the infinities that a GPU takes in silence.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        call(launch)


@cache
def _as_constants(plan: Plan) -> Plan:
    """Triton 3.7 cannot build a shape from plain integers."""
    return Plan(*map(tl.constexpr, plan))
