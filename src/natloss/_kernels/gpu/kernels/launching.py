"""Starts a kernel, on the current stream of its tensors' device."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np
import torch

from natloss._kernels.gpu.arguments import Config, Work
from natloss._kernels.gpu.kernels import unlisted
from natloss._kernels.gpu.kernels.binary import binary_kernel
from natloss._kernels.gpu.kernels.counting import counting_kernel
from natloss._kernels.gpu.kernels.language import IS_INTERPRETED, constexpr, jit, tl
from natloss._kernels.gpu.kernels.pair import pair_kernel
from natloss._kernels.gpu.kernels.single import single_kernel
from natloss._kernels.gpu.preparation import Launch


@jit
def natloss_kernel(arguments: Work, config: constexpr) -> None:
    """The entry point of every kernel."""
    # Triton makes a constant of each argument that is 1. Up to 3.6, the types of the tuples around
    # it still say None, and a loop rebuilds values from their types. Assignment renews the types.
    work = arguments
    if config.family == "single":
        single_kernel(work, config)
    elif config.family == "pair":
        pair_kernel(work, config)
    elif config.family == "binary":
        binary_kernel(work, config)
    else:
        counting_kernel(work, config)


def call(
    launch: Launch, *, is_amd: bool = bool(torch.version.hip), only_compile: bool = False
) -> Any:
    """Compile the launch's variant if it is new, and run it unless `only_compile` is set."""
    # Left to choose, NVIDIA's assembler may spill a few values to fit more programs at once. A
    # kernel that waits on memory needs four programs on an SM, which 128 registers allow.
    is_long_row = launch.config.family == "single" and launch.config.rows == 1
    waits_on_memory = is_long_row and launch.work.q.sharpness is None  # a cap is slow
    registers = {} if is_amd else {"maxnreg": 128 if waits_on_memory else 255}
    return cast(Any, natloss_kernel).run(
        launch.work,
        _as_constants(launch.config),
        grid=(launch.programs,),
        warmup=only_compile,
        num_warps=launch.warps,
        # A fused multiply-add would break the error-free sums, and the exact 0 of equal rows.
        enable_fp_fusion=False,
        **registers,
    )


def call_unlisted(name: str, arguments: tuple[Any, ...], *, only_compile: bool = False) -> Any:
    """The same for a kernel in `unlisted`, with a program for each row of its first argument."""
    kernel, rows = getattr(unlisted, name), len(arguments[0])
    return kernel.run(*arguments, grid=(rows,), warmup=only_compile, num_warps=8)


def start(launch: Launch, device: torch.device) -> None:
    """Run a launch on the device's current stream, or in Triton's interpreter."""
    if IS_INTERPRETED:  # up to 3.6, it reads a loop's bound in a way that NumPy 2.4 refuses
        extent = launch.work.extent._replace(columns=tl.constexpr(launch.work.extent.columns))
        launch = launch._replace(work=launch.work._replace(extent=extent))
    with on_device(device):
        call(launch)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """A context in which kernels start on that device, or in Triton's interpreter."""
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            yield
        return
    # The interpreter works in NumPy, which warns of the infinities that a GPU takes in silence.
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield


@cache
def _as_constants(config: Config) -> Config:
    """The config as Triton's constants, as 3.7 cannot build a shape from plain integers."""
    return Config(*map(tl.constexpr, config))
