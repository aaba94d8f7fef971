"""Picks the back end for a job's arrays. Each is slow to import, so it is imported when needed."""
# ruff: noqa: PLC0415

from __future__ import annotations

import os
from functools import cache

from natloss import _arrays
from natloss._kernels import forks
from natloss._kernels.protocol import Algebra, AnyArray, Backend, Job


def chosen_name() -> str:
    """The back end that the environment asks for, for tensors. Empty leaves it to their device."""
    chosen = os.environ.get("NATLOSS_BACKEND", "")
    if chosen not in ("", "portable", "triton"):
        raise ValueError(
            f'NATLOSS_BACKEND is {chosen!r}: set it to "portable" or "triton", or unset it.'
        )
    return chosen


def uses_triton(array: AnyArray) -> bool:
    if not _arrays.is_tensor(array):
        return False
    chosen = chosen_name()
    if chosen == "triton" and array.is_cpu:
        if not _is_interpreting():
            raise ValueError(
                'NATLOSS_BACKEND is "triton", but the tensors are on the CPU. Move them to a GPU, '
                "or start Python with TRITON_INTERPRET=1 to interpret the kernels."
            )
        return True
    return chosen != "portable" and bool(array.is_cuda)


def backend_for(job: Job) -> Backend:
    array = _scores(job)
    if not _arrays.is_tensor(array):
        return _backend("numba")
    return _backend("triton" if uses_triton(array) else "portable")


def algebra_for(job: Job) -> Algebra:
    return _algebra(_arrays.is_tensor(_scores(job)))


@cache
@forks.held_off()
def _algebra(is_tensor: bool) -> Algebra:
    if not is_tensor:
        from natloss._kernels.cpu import algebra as for_arrays

        return for_arrays
    from natloss._kernels.portable import algebra as for_tensors

    return for_tensors


@cache
@forks.held_off()
def _backend(name: str) -> Backend:
    if name == "numba":
        from natloss._kernels.cpu import backend as for_arrays

        return for_arrays
    if name == "triton":
        from natloss._kernels.gpu import backend as for_gpus

        return for_gpus
    from natloss._kernels.portable import backend as for_tensors

    return for_tensors


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _scores(job: Job) -> AnyArray:
    return job.side("p" if job.q is None else "q").array
