"""The block loop on tensors, for a caller who takes several measures of each block."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from natloss._engine import jobs, linear
from natloss._engine.tensors import execution
from natloss._engine.tensors.adoption import adopt
from natloss._kernels.protocol import Job


def run_together(job: Job, measure: Callable[[slice, list[Tensor]], None]) -> None:
    """`measure` gets some rows and their logits, p's first. No gradient is recorded."""
    call, tensors = adopt(job)

    def on_tensors(rows: slice, block: Job) -> None:
        measure(rows, [execution._as_tensor(side.array) for side in (block.p, block.q) if side])

    job = execution._job(call, tensors, execution.uses_numba(tensors))
    if jobs.has_head(job):
        linear.run_together(job, on_tensors)
    else:
        on_tensors(slice(0, job.batch[0]), job)
