"""Rows of a job that has a head, picked by their positions in the flattened batch."""

from __future__ import annotations

import math

from natloss._engine import jobs
from natloss._kernels.protocol import AnyArray, Job, Shape

#: Picks rows from an array that has been given a first axis of size 1, so that it has at least one.
Index = tuple[AnyArray, ...]


def split_batch(job: Job) -> tuple[Shape, Shape]:
    """The shape of the rows, and of the elements in each, which only a binary measure has."""
    return (job.batch, ()) if job.classes else (job.batch[:-1], job.batch[-1:])


def take(job: Job, positions: AnyArray) -> tuple[Index, Job]:
    """These rows as a job of their own."""
    batch, elements = split_batch(job)
    index: Index = ()
    rest = positions
    for size in reversed(batch):
        index, rest = (rest % size, *index), rest // size
    index = (rest, *index)
    part = jobs.with_row_arrays(job, lambda array: array[None][index])
    part.batch = (len(positions), *elements)
    return index, part


def take_range(job: Job, some: slice) -> tuple[Index, Job]:
    """The same without a copy, where the rows lie along one axis."""
    part = jobs.with_row_arrays(job, lambda array: array[some])
    part.batch = (some.stop - some.start, *job.batch[1:])
    return (0, some), part


def in_whole_job(job: Job, positions: AnyArray, bad_row: int) -> int:
    """Where a bad row of those that were taken lies."""
    width = math.prod(split_batch(job)[1])
    return int(positions[bad_row // width]) * width + bad_row % width
