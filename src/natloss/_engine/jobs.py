"""A job's arrays: listing them, replacing them and broadcasting them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from operator import attrgetter

from natloss import _arrays
from natloss._kernels.protocol import AnyArray, Job, Operand, Shape, Side

#: In `arrays_of`, each side's array, weight and bias. Gradients come in the same order.
P_PARTS, Q_PARTS = slice(0, 3), slice(3, 6)
SIDES: tuple[tuple[Side, slice], ...] = (("p", P_PARTS), ("q", Q_PARTS))
DIFFERENTIABLE, ARRAYS = 6, 8

# Copying by position is several times as fast as `replace`, and is done for every block.
_job_fields = attrgetter(*(field.name for field in fields(Job)))
_operand_fields = attrgetter(*(field.name for field in fields(Operand)))


def arrays_of(job: Job) -> list[AnyArray | None]:
    return [*_parts(job.p), *_parts(job.q), job.sample_weight, job.class_weight]


def _parts(operand: Operand | None) -> tuple[AnyArray | None, ...]:
    if operand is None:
        return None, None, None
    if operand.head is None:
        return operand.array, None, None
    return operand.array, operand.head.weight, operand.head.bias


def has_head(job: Job) -> bool:
    return bool((job.p and job.p.head) or (job.q and job.q.head))


def with_row_arrays(job: Job, change: Callable[[AnyArray], AnyArray]) -> Job:
    """Change every array that has the batch's axes."""
    part = Job(*_job_fields(job))
    part.p, part.q = _with_array(job.p, change), _with_array(job.q, change)
    if job.sample_weight is not None:
        part.sample_weight = change(job.sample_weight)
    if job.classes is None and job.class_weight is not None:
        part.class_weight = change(job.class_weight)
    part.upstream = tuple(map(change, job.upstream))
    return part


def _with_array(operand: Operand | None, change: Callable[[AnyArray], AnyArray]) -> Operand | None:
    if operand is None:
        return None
    changed = Operand(*_operand_fields(operand))
    changed.array = change(operand.array)
    return changed


def broadcast(job: Job) -> None:
    """Give every array the batch's shape, as views."""
    if job.sample_weight is not None:
        job.sample_weight = _arrays.broadcast_to(job.sample_weight, job.batch)
    if job.upstream:
        job.upstream = tuple(_arrays.broadcast_to(part, job.batch) for part in job.upstream)
    if job.classes is not None:
        job.p, job.q = _broadcast(job.p, job.batch), _broadcast(job.q, job.batch)
    elif job.class_weight is not None:
        job.class_weight = _arrays.broadcast_to(job.class_weight, job.batch)


def _broadcast(operand: Operand | None, batch: Shape) -> Operand | None:
    if operand is None or operand.kind == "labels" or operand.array.shape[:-1] == batch:
        return operand
    *given_batch, width = operand.array.shape
    array = _arrays.broadcast_to(operand.array, (*batch, width))
    return replace(operand, array=array, given_batch=tuple(given_batch))
