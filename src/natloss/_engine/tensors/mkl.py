"""torch's own matrix product, for the large blocks of a head on an Intel processor.

MKL is at least as fast as OpenBLAS there, and its threads are the ones that the rest of a model
uses. OpenBLAS's would spin against them at each change. On AMD's processors MKL is the slower.
"""

from __future__ import annotations

from functools import cache

import torch

from natloss._engine.tensors.adoption import from_numpy
from natloss._kernels import forks
from natloss._kernels.protocol import Array, Product

# MKL keeps a packed copy of part of the right factor, which grows with that factor's columns.
_COLUMNS_AT_ONCE = 8192


def product_for(threads: int) -> Product | None:
    is_exact = torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    # OpenMP's threads do not survive a fork, and a child would wait for them forever.
    is_usable = threads == torch.get_num_threads() and not forks.is_child()
    return _multiply if is_exact and is_usable and _is_at_home() else None


@cache
def _is_at_home() -> bool:
    name = str(torch.cpu.get_capabilities().get("cpu_name"))
    return bool(torch.backends.mkl.is_available()) and "Intel" in name


def _multiply(a: Array, b: Array, out: Array, *, add: bool) -> None:
    left, right, product = from_numpy(a), from_numpy(b), from_numpy(out)
    for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        product[:, columns].addmm_(left, right[:, columns], beta=int(add))
