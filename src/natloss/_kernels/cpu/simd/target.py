"""What the processor that Numba compiles for can do."""

from __future__ import annotations

import platform
from functools import cache

from numba.core import codegen, config

from natloss._kernels import forks
from natloss._kernels.cpu.simd.value import Type, width_of


@cache
def has(feature: str) -> bool:
    """Whether code may use an LLVM feature. NUMBA_CPU_FEATURES overrides the host's."""
    features = getattr(config, "CPU_FEATURES", None)
    if features is None:
        with forks.held_off():  # any call to LLVM takes a lock
            features = codegen.get_host_cpu_features()
    return f"+{feature}" in features.split(",")


def vector_bytes() -> int:
    """Arm's 16-byte registers are used in pairs, which hides their latency."""
    return 64 if has("avx512f") else 32


def register_lanes(element: Type) -> int:
    return 8 * vector_bytes() // width_of(element)


def converts_float16() -> bool:
    """Without an instruction for it, LLVM calls a helper that Numba cannot link."""
    return has("f16c") or _is_arm()


def fuses_multiply_add() -> bool:
    return has("fma") or _is_arm()


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")
