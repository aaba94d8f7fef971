"""torch's own matrix product, for the large blocks of a head on an Intel processor.

MKL is at least as fast as OpenBLAS there, and its threads are the ones that the rest of a model
uses. OpenBLAS's would spin against them at each change. On AMD's processors MKL is the slower.
"""

from __future__ import annotations

from functools import cache

import torch

from natloss._kernels import forks, versions
from natloss._kernels.arrays import from_numpy
from natloss._kernels.protocol import Array, Product

# MKL keeps a packed copy of part of the right factor, which grows with that factor's columns.
_COLUMNS_AT_ONCE = 8192
_NOT_INTEL = ("znver", "bdver", "btver", "amd", "c86", "generic", "x86-64")


def product_for(threads: int) -> Product | None:
    """torch's matrix product, or None unless it is faster, exact and uses so many threads."""
    # OpenMP's threads do not survive a fork, and a child would wait for them forever.
    is_usable = threads == torch.get_num_threads() and not forks.is_child()
    if is_usable and _is_mkl_on_intel() and versions.is_cpu_matmul_exact():
        return _multiply
    return None


@cache
@forks.held_off()  # any call to LLVM takes a lock
def _is_mkl_on_intel() -> bool:
    """Whether torch has MKL, and the processor is Intel's."""
    from llvmlite import binding  # noqa: PLC0415 - a GPU needs none of Numba

    # MKL runs only on x86, so a processor that LLVM knows and is not AMD's is Intel's.
    is_other = binding.get_host_cpu_name().startswith(_NOT_INTEL)
    return bool(torch.backends.mkl.is_available()) and not is_other


def _multiply(a: Array, b: Array, out: Array, *, add: bool) -> None:
    left, right, product = from_numpy(a), from_numpy(b), from_numpy(out)
    for start in range(0, out.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        product[:, columns].addmm_(left, right[:, columns], beta=int(add))
