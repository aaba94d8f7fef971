"""The kernel passes that one request needs, on whole arrays or on one block of a head's logits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from natloss._kernels.protocol import AnyArray, Backend, Job, Result, Side, outputs_of


def run_passes(
    backend: Backend, job: Job, outs: Mapping[Side, AnyArray], *, with_values: bool
) -> Result:
    """Write each side's gradient to its out, in order. Only the last may overwrite its scores."""
    passes = [replace(job, by=side, out=out) for side, out in outs.items()]
    source = next((one for one in passes if outputs_of(one.measure, one.by)), None)
    if with_values and source is None:
        source = job
        passes.insert(0, job)
    result = Result((), [], 0.0)
    for one in passes:
        found = backend.run(one)
        if found.bad_row is not None:
            return found
        if one is source:
            result = found
    return result
