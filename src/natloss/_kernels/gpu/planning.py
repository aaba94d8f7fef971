"""Turns a job into a kernel's arguments, with room for its results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu.arguments import (
    BY_ROW,
    VECTOR,
    Counting,
    Extent,
    Family,
    Number,
    Outputs,
    Plan,
    Scores,
    Settings,
    Strided,
    Work,
)
from natloss._kernels.gpu.layout import Layout, Misalignment, misalignment
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Job, Operand, Result, Scalar

# Elements in the tile of a program that has one row. More would spill registers.
_LONG_TILE: dict[Family, int] = {"single": 4096, "pair": 2048, "binary": 1024, "counting": 1024}
# Each row has sums of its own, so a tile of several rows is smaller.
_SHARED_TILE: dict[Family, int] = {"single": 1024, "pair": 512, "binary": 1024, "counting": 1024}
_MOST_ROWS = 128
# Where the classes are far apart in memory, neighbouring rows make the loads contiguous instead.
_STRIDED_COLUMNS = 16
_FEWEST_COLUMNS, _MOST_WARPS = 4, 4


class Launch(NamedTuple):
    """A kernel's arguments and grid, and the tensors that receive its results."""

    family: Family
    programs: int
    warps: int
    plan: Plan
    work: Work
    rows: tuple[Tensor, ...]
    #: By output, the denominator last, and by program.
    sums: Tensor | None

    def result(self) -> Result:
        if self.sums is None:
            return Result(self.rows, [0.0 for part in self.rows if part.is_floating_point()], 0.0)
        *sums, denominator = self.sums.sum(1)
        return Result((), sums, denominator)


def launch_for(job: Job, family: Family) -> Launch:
    layout, device = Layout(job, family), devices.device_of(job)
    plan = _plan(job, family, layout)
    outer, inner, columns = layout.sizes
    column_programs = 1 if family in BY_ROW else -(-columns // plan.columns)
    extent = Extent(inner, columns, -(-inner // plan.rows), column_programs)
    programs = outer * extent.inner_programs * extent.column_programs

    rows, sums = _empty_rows(job, device) if job.reduction == "none" else (), None
    if job.reduction != "none" and (job.outputs or job.measure == "denominator"):
        sums = torch.empty(job.outputs + 1, programs, dtype=torch.float64, device=device)
    like_q = misalignment(layout.strided(job.side("q").array)) if plan.aligns else None
    matrix = None if job.out is None else layout.strided(job.out)
    by_row = tuple(map(layout.strided, rows)) or None
    outputs = Outputs(
        by_row, sums, 1 / job.unit, matrix, _is_aligned(matrix, like_q), job.row_totals
    )

    p, q = _scores(job.p, layout, like_q), _scores(job.q, layout, like_q)
    work = Work(p, q, _counting(job, layout), _settings(job), outputs, extent)
    return Launch(family, programs, _warps(job, family, plan), plan, work, rows, sums)


def _plan(job: Job, family: Family, layout: Layout) -> Plan:
    _, inner, length = layout.sizes
    columns = min(max(1 << (length - 1).bit_length(), _FEWEST_COLUMNS), _LONG_TILE[family])
    if _has_cap(job):
        columns = min(columns, _SHARED_TILE[family])  # a cap is worked in float64
    q = None if job.q is None else layout.strided(job.q.array)
    if q is not None and inner >= _STRIDED_COLUMNS and q.inner == 1 and q.column > 1:
        columns = min(columns, _STRIDED_COLUMNS)
    rows = min(max(_SHARED_TILE[family] // columns, 1), _MOST_ROWS)
    loops = family in BY_ROW and length > columns
    has_room = family in BY_ROW and rows == 1 and (loops or length + VECTOR - 1 <= columns)
    return Plan(
        family,
        job.measure,
        job.by or "",
        "" if job.p is None else job.p.kind,
        rows,
        columns,
        loops,
        has_room and columns >= VECTOR and q is not None and _needs_aligning(q, length),
        job.reduction == "mean",
        job.is_drop_in and family == "binary",
    )


def _needs_aligning(q: Strided, classes: int) -> bool:
    """Triton widens loads by itself only if the sizes and strides are multiples of 16."""
    return misalignment(q) is not None and any(size % 16 for size in (classes, q.outer, q.inner))


def _is_aligned(array: Strided | None, like_q: Misalignment) -> int | None:
    """1 if tiles that are aligned in q are so in this array, or else None."""
    return None if array is None or like_q is None or misalignment(array) != like_q else 1


def _warps(job: Job, family: Family, plan: Plan) -> int:
    """The warps in a program. Each repeats the work for the row, so a shorter row takes fewer."""
    if plan.rows > 1 or _has_cap(job):
        return _MOST_WARPS
    return max(_MOST_WARPS * plan.columns // _LONG_TILE[family], 1)


def _has_cap(job: Job) -> bool:
    return any(side is not None and side.softcap is not None for side in (job.p, job.q))


def _empty_rows(job: Job, device: torch.device) -> tuple[Tensor, ...]:
    types = [devices.as_torch_type(job.dtype)] * job.outputs
    if job.measure == "summarize" and job.by is None:
        types.append(torch.int64)
    return tuple(torch.empty(job.batch, dtype=dtype, device=device) for dtype in types)


def _scores(operand: Operand | None, layout: Layout, like_q: Misalignment) -> Scores | None:
    if operand is None or operand.is_labels:
        return None
    array, cap = layout.strided(operand.array), operand.softcap
    is_aligned = _is_aligned(array, like_q)
    if cap is not None:
        return Scores(array, _number(cap / operand.temperature), _number(1 / cap), is_aligned)
    gain = None if operand.temperature == 1 else _number(1 / operand.temperature)
    return Scores(array, gain, None, is_aligned)


def _number(number: float) -> Number:
    """Split in two parts of one sign, whose products with a huge logit cannot cancel to NaN."""
    fraction, exponent = math.frexp(number)
    high = math.ldexp(math.floor(fraction * 2**24), exponent - 24)
    return Number(high, float(np.float32(number - high)))


def _counting(job: Job, layout: Layout) -> Counting:
    labels = job.p if job.p is not None and job.p.is_labels else None
    host_scale: Scalar = job.gradient_scale if job.by else 1.0
    device_scale = None
    if isinstance(host_scale, Tensor):
        host_scale, device_scale = 1.0, host_scale.resolve_neg()
    return Counting(
        None if labels is None else layout.strided(labels.array),
        None if labels is None else _ignored_value(labels),
        job.classes or 2,
        None if job.sample_weight is None else layout.strided(job.sample_weight),
        _class_weight(job, layout),
        tuple(map(layout.strided, job.upstream)) or None,
        float(host_scale) / (job.side(job.by).temperature if job.by else 1.0),
        device_scale,
    )


def _ignored_value(labels: Operand) -> float | None:
    """The label to ignore, or None if no label of this type can equal it."""
    ignore = labels.ignore
    if ignore is None:
        return None
    if not labels.array.is_floating_point():
        return int(ignore) if -(2**63) <= ignore < 2**63 and ignore == int(ignore) else None
    with np.errstate(over="ignore"):
        rounded = float(np.float32(ignore))
    return rounded if rounded == ignore or math.isnan(ignore) else None


def _class_weight(job: Job, layout: Layout) -> Any:
    """The class weights as a kernel reads them. One bad weight turns all into NaN."""
    if job.class_weight is None:
        return None
    if job.classes is None:
        return layout.strided(job.class_weight)
    weights = job.class_weight.float().resolve_neg().contiguous()
    if job.is_drop_in:
        return weights
    return torch.where(((weights >= 0) & (weights < math.inf)).all(), weights, math.nan)


def _settings(job: Job) -> Settings:
    smoothing = 0.0 if job.p is None else job.p.smoothing
    kept, spread = (1.0 - smoothing, smoothing / (job.classes or 2)) if smoothing else (None, None)
    baseline = job.baseline if isinstance(job.baseline, Tensor) and job.by == "p" else None
    return Settings(float(job.z_loss) or None, kept, spread, baseline)
