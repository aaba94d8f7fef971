"""How many threads a large call may use."""

from __future__ import annotations

import operator
import os
import sys
from functools import cache

from natloss._kernels import blas_threads, forks

#: The count that `set_num_threads` was given, and the process that gave it.
_chosen: tuple[int, int] | None = None


def get_num_threads() -> int:
    """Return the number of threads that a large call on NumPy arrays uses.

    Until `set_num_threads` is called, that is the lowest of: the processors that this process may
    run on, its container's CPU quota, `OMP_NUM_THREADS`, and BLAS's count, which
    `threadpoolctl.threadpool_limits` sets. In a `DataLoader` worker it is torch's count.

    Tensors follow `torch.get_num_threads()` in place of the last two. While a `Linear` runs, it
    sets BLAS's count for the whole process. Apple's Accelerate can be neither read nor limited in
    that way: only `VECLIB_MAXIMUM_THREADS` limits its products.
    """
    if _is_data_loader_worker():
        return for_tensors()
    if _chosen is not None:
        return _chosen[0]
    # Process pools such as joblib's set this to keep their workers from oversubscribing.
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits = [int(openmp)] if openmp.isdecimal() else []
    return max(1, min([_processors(), *limits, *blas_threads.set_by_user()]))


def set_num_threads(n: int) -> None:
    """Use `n` threads for large calls, throughout the process. Results do not depend on `n`."""
    global _chosen  # noqa: PLW0603
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be a whole number of threads, not {n!r}.")
    if n < 1:
        raise ValueError(f"n must be at least 1, not {n}. Pass 1 to use the calling thread alone.")
    _chosen = operator.index(n), os.getpid()


def for_tensors() -> int:
    """The chosen count, or else torch's within the CPU quota, which torch itself ignores."""
    # Every worker would inherit the whole of its parent's choice.
    if _chosen is not None and (_chosen[1] == os.getpid() or not _is_data_loader_worker()):
        return _chosen[0]
    count: int = sys.modules["torch"].get_num_threads()
    return count if count == 1 else min(count, _processors())


def _is_data_loader_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None


@cache
@forks.held_off()
def _processors() -> int:
    import joblib  # noqa: PLC0415 - a small call need not wait for it

    return int(joblib.cpu_count())


if hasattr(os, "register_at_fork"):  # a child may be pinned to processors of its own
    os.register_at_fork(after_in_child=_processors.cache_clear)
