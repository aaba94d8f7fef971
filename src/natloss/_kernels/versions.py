"""The few questions whose answer depends on the release of a library that is installed."""

from __future__ import annotations

import re
import sys


def release_of(version: str | None) -> tuple[int, ...]:
    """The numbers of a version, such as (0, 3, 30) for "0.3.30.dev". An unknown one has none."""
    return tuple(map(int, re.findall(r"\d+", version or "")))


def is_cpu_matmul_exact() -> bool:
    """Whether the user has left torch to multiply float32 on the CPU without rounding it first."""
    torch = sys.modules["torch"]
    if release_of(torch.__version__) < (2, 9):
        return bool(torch.get_float32_matmul_precision() == "highest")
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")


def can_add_blas_threads(library: str, version: str | None) -> bool:
    """Older OpenBLAS may crash with more threads than it started with: one, under torchrun."""
    return library != "openblas" or release_of(version) >= (0, 3, 30)
