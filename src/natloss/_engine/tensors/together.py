"""The block loop on tensors, for a caller who takes several measures of each block."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from natloss import _arrays
from natloss._engine import jobs, linear
from natloss._engine.backends import algebra_for
from natloss._engine.counting import Counted
from natloss._engine.tensors import execution
from natloss._engine.tensors.adoption import adopt
from natloss._kernels.protocol import AnyArray, Array, Job


def run_together(job: Job, measure: Callable[[Array, list[Tensor]], None]) -> None:
    """`measure` gets some rows' numbers and their logits, p's first, perhaps on several threads.

    The rows lie along one axis, and all count. No gradient is recorded.
    """
    job = execution.job_for(*adopt(job))
    every_row = algebra_for(job).positions(job.batch[0], job.side("q").array)

    def visit(rows: AnyArray, block: Job, outs: object = None) -> None:
        logits = [execution.as_tensor(side.array) for side in (block.p, block.q) if side]
        measure(_arrays.as_numpy(rows), logits)

    if jobs.has_head(job):
        linear.Loop(job, linear.NOTHING, Counted(every_row), visit=visit).run()
    else:
        visit(every_row, job)
