"""Small jobs on which a device's kernels must agree with the portable back end on the CPU.

Their rows are those that a careless compiler or an inexact instruction would spoil first:
confident, near-equal, masked, ignored, misaligned, and longer than one tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu.arguments import Family
from natloss._kernels.portable import backend as portable
from natloss._kernels.protocol import ROW_TOTALS, Array, Job, Operand, Result

_ROWS, _CLASSES, _IGNORED = 4, 4201, -100
# Each back end may be 1e-5 from the truth, and may round a bfloat16 gradient its own way.
_TOLERANCE = {torch.float64: 2e-5, torch.float32: 2e-5, torch.bfloat16: 2.0**-7}
_FLOAT32 = np.dtype(np.float32)


def compare(
    family: Family, device: torch.device, run: Callable[[Job, Family, torch.device], Result]
) -> None:
    """Raise `ArithmeticError` if a kernel and the portable back end disagree. It waits."""
    pairs = zip(_jobs(family, device), _jobs(family, torch.device("cpu")), strict=True)
    for job, reference in pairs:
        found, expected = run(job, family, device), portable.run(reference)
        for part, true in zip(_values(job, found), _values(job, expected), strict=True):
            require_close(part, true, true.abs(), job.measure)
        if job.out is not None and reference.out is not None:
            largest = reference.out.abs().amax(-1, keepdim=True)
            require_close(job.out, reference.out, largest, f"the gradient of {job.measure}")


def require_close(found: Tensor, expected: Tensor, scale: Tensor, name: str) -> None:
    gap = (found.cpu().double() - expected.double()).abs()
    is_close = gap <= _TOLERANCE[found.dtype] * scale.double()
    is_close |= found.cpu().isnan() & expected.isnan()
    if not is_close.all():
        raise ArithmeticError(
            f"{name} is wrong in {int((~is_close).sum())} of {gap.numel()} places"
        )


def _values(job: Job, result: Result) -> list[Tensor]:
    return [*result.rows] if job.reduction == "none" else [*result.sums, result.denominator]


def _jobs(family: Family, device: torch.device) -> Iterator[Job]:
    def tensor(array: Array, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(array).to(device, dtype)

    def with_gradient(job: Job) -> Job:
        return replace(job, by="q", out=torch.zeros_like(job.side("q").array))

    z, noise = np.random.default_rng(0).standard_normal((2, _ROWS, _CLASSES))
    z[0, -1], z[1, :3000] = 40, -np.inf
    classes = np.array([_CLASSES - 1, 3000, 7, _IGNORED])
    labels = Operand("p", "labels", tensor(classes, torch.int64), ignore=_IGNORED)
    q = Operand("q", "logits", tensor(z))
    job = Job("cross_entropy", labels, q, (_ROWS,), _CLASSES, _FLOAT32)
    if family in ("single", "pair"):
        # Rows that share a program, one of them NaN, and overwritten as a head's are.
        short = Operand("q", "logits", tensor(noise[0, :400].reshape(40, 10).copy()))
        short.array[5, 3] = np.nan
        truth = replace(labels, array=tensor(np.arange(40) % 10, torch.int64))
        truth.smoothing = 0.1 if family == "pair" else 0.0
        yield Job("cross_entropy", truth, short, (40,), 10, _FLOAT32, by="q", out=short.array)
    if family == "single":
        # As in training, the gradient starts from the totals that the values' pass leaves.
        totals = tensor(np.full((_ROWS, ROW_TOTALS), np.nan))
        job = replace(job, q=replace(q, array=tensor(z, torch.bfloat16)), row_totals=totals)
        yield job
        yield with_gradient(job)
    elif family == "pair":
        near = Operand("p", "logits", tensor(z + 1e-3 * noise + 5))
        near.array[2, 0] = -np.inf  # this row takes the general formula
        yield replace(job, measure="kl_divergence", p=near)
        yield with_gradient(replace(job, p=replace(near, array=tensor(z + noise)), reduction="sum"))
    elif family == "binary":
        outcomes = Operand("p", "probs", tensor(z > -1))
        odds = replace(q, array=tensor(z * 1.5))
        yield (job := Job("binary_cross_entropy", outcomes, odds, z.shape, None, _FLOAT32))
        yield with_gradient(job)
    else:
        yield replace(job, measure="denominator", q=None, reduction="mean")
