"""Picks the back end for a job's arrays. Each is slow to import, so it is imported when needed."""
# ruff: noqa: PLC0415

from __future__ import annotations

from functools import cache

from natloss import _arrays
from natloss._kernels.protocol import Algebra, Backend, Job


def backend_for(job: Job) -> Backend:
    return _backend(_is_numpy(job))


def algebra_for(job: Job) -> Algebra:
    if _is_numpy(job):
        from natloss._kernels.cpu import algebra as for_arrays

        return for_arrays
    from natloss._kernels.portable import algebra as for_tensors

    return for_tensors


@cache
def _backend(is_numpy: bool) -> Backend:
    if is_numpy:
        from natloss._kernels.cpu import backend as for_arrays

        return for_arrays
    from natloss._kernels.portable import backend as for_tensors

    return for_tensors


def _is_numpy(job: Job) -> bool:
    return not _arrays.is_tensor(job.side("p" if job.q is None else "q").array)
