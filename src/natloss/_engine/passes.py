"""The kernel passes that one request needs, on whole arrays or on one block of a head's logits."""

from __future__ import annotations

from collections.abc import Mapping

from natloss._kernels.protocol import AnyArray, Backend, Job, Result, Side, outputs_of


def run_passes(
    backend: Backend, job: Job, outs: Mapping[Side, AnyArray], *, with_values: bool
) -> Result:
    """Write each side's gradient to its out, in order. Only the last may overwrite its scores."""
    fused = [side for side in outs if outputs_of(job.measure, side)]
    passes: list[Side | None] = [None, *outs] if with_values and not fused else [*outs]
    result = Result((), [], 0.0)
    for side in passes:
        job.by, job.out = side, None if side is None else outs[side]
        found = backend.run(job)
        if found.bad_row is not None:
            return found
        if job.outputs:
            result = found
    return result
