"""Prepares a kernel's launch: its tile, its arguments, and room for its results."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu.arguments import (
    BY_ROW,
    VECTOR,
    Config,
    Counting,
    Extent,
    Family,
    Number,
    Outputs,
    ScoreArray,
    Settings,
    Strided,
    Work,
)
from natloss._kernels.gpu.layout import Layout, Misalignment, misalignment
from natloss._kernels.measures import Side
from natloss._kernels.portable import devices
from natloss._kernels.portable.backend import empty_rows
from natloss._kernels.protocol import LABELS, SIDES, Operands, Result, Scalar, Spec, Upstream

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

    programs: int
    warps: int
    config: Config
    work: Work
    rows: tuple[Tensor, ...]
    #: Under a reduction: a row for each output and then the denominator, a column for each program.
    sums: Tensor | None

    def result(self) -> Result:
        """The pass's result, once the kernel has been started. It does not wait on the device."""
        if self.sums is None:
            return Result(self.rows, [0.0 for part in self.rows if part.is_floating_point()], 0.0)
        *sums, denominator = self.sums.sum(1)
        return Result((), sums, denominator)


def launch_for(
    spec: Spec, operands: Operands, out: Tensor | None, upstream: Upstream, family: Family
) -> Launch:
    """The launch that runs a pass in that family's kernel."""
    layout, device = Layout(operands, out, upstream, family), devices.device_of(operands)
    config = _config(spec, operands, family, layout)
    outer, inner, columns = layout.sizes
    column_programs = 1 if family in BY_ROW else -(-columns // config.columns)
    extent = Extent(inner, columns, -(-inner // config.rows), column_programs)
    programs = outer * extent.inner_programs * extent.column_programs

    rows, sums = empty_rows(spec, operands.batch, device), None
    if spec.reduction != "none" and (spec.outputs or not spec.by):
        sums = torch.empty(spec.outputs + 1, programs, dtype=torch.float64, device=device)
    like_q = misalignment(layout.strided(operands.q)) if config.aligns else None
    matrix = None if out is None else layout.strided(out)
    by_row = tuple(map(layout.strided, rows)) or None
    outputs = Outputs(
        by_row,
        sums,
        1 / operands.options.unit,
        matrix,
        _is_aligned(matrix, like_q),
        operands.row_totals,
    )

    p, q = (_score_array(spec, operands, side, layout, like_q) for side in SIDES)
    counting = _counting(spec, operands, upstream, layout)
    work = Work(p, q, counting, _settings(spec, operands, upstream), outputs, extent)
    return Launch(programs, _warps(operands, config), config, work, rows, sums)


def _config(spec: Spec, operands: Operands, family: Family, layout: Layout) -> Config:
    """Choose the tile for a pass, and list the options that its kernel is compiled for."""
    _, inner, length = layout.sizes
    columns = min(max(1 << (length - 1).bit_length(), _FEWEST_COLUMNS), _LONG_TILE[family])
    if _has_cap(operands):
        columns = min(columns, _SHARED_TILE[family])  # a cap is worked in float64
    q = None if operands.q is None else layout.strided(operands.q)
    if q is not None and inner >= _STRIDED_COLUMNS and q.inner == 1 and q.column > 1:
        columns = min(columns, _STRIDED_COLUMNS)
    rows = min(max(_SHARED_TILE[family] // columns, 1), _MOST_ROWS)
    loops = family in BY_ROW and length > columns
    has_room = family in BY_ROW and rows == 1 and (loops or length + VECTOR - 1 <= columns)
    return Config(
        family,
        spec.measure,
        spec.by or "",
        "labels" if spec.p in LABELS else spec.p or "",
        rows,
        columns,
        loops,
        has_room and columns >= VECTOR and q is not None and _needs_aligning(q, length),
        spec.reduction == "mean",
        spec.allows_any_class_weight and family == "binary",
    )


def _needs_aligning(q: Strided, classes: int) -> bool:
    """Whether tiles must be aligned by hand. Triton does it only for multiples of 16."""
    return misalignment(q) is not None and any(size % 16 for size in (classes, q.outer, q.inner))


def _is_aligned(array: Strided | None, like_q: Misalignment) -> int | None:
    """1 if tiles that are aligned in q are so in this array, or else None."""
    return None if array is None or like_q is None or misalignment(array) != like_q else 1


def _warps(operands: Operands, config: Config) -> int:
    """The warps in a program. Each repeats the work for the row, so a shorter row takes fewer."""
    if config.rows > 1 or _has_cap(operands):
        return _MOST_WARPS
    return max(_MOST_WARPS * config.columns // _LONG_TILE[config.family], 1)


def _has_cap(operands: Operands) -> bool:
    return any(operands.options.softcap(side) is not None for side in SIDES)


def _score_array(
    spec: Spec, operands: Operands, side: Side, layout: Layout, like_q: Misalignment
) -> ScoreArray | None:
    if spec.kind(side) in (None, *LABELS):
        return None
    array = layout.strided(operands.array(side))
    cap, temperature = operands.options.softcap(side), operands.options.temperature(side)
    is_aligned = _is_aligned(array, like_q)
    if cap is not None:
        return ScoreArray(array, _number(cap / temperature), _number(1 / cap), is_aligned)
    gain = None if temperature == 1 else _number(1 / temperature)
    return ScoreArray(array, gain, None, is_aligned)


def _number(number: float) -> Number:
    """Split a number into two float32s of one sign, so their products cannot cancel to NaN."""
    fraction, exponent = math.frexp(number)
    high = math.ldexp(math.floor(fraction * 2**24), exponent - 24)
    return Number(high, float(np.float32(number - high)))


def _counting(spec: Spec, operands: Operands, upstream: Upstream, layout: Layout) -> Counting:
    labels = operands.p if spec.p in LABELS else None
    host_scale: Scalar = upstream.scale
    device_scale = None
    if isinstance(host_scale, Tensor):
        host_scale, device_scale = 1.0, host_scale.resolve_neg()
    return Counting(
        None if labels is None else layout.strided(labels),
        None if labels is None else _ignored_value(labels, operands.options.ignore),
        operands.classes or 2,
        None if operands.sample_weight is None else layout.strided(operands.sample_weight),
        _class_weight(spec, operands, layout),
        tuple(map(layout.strided, upstream.rows)) or None,
        float(host_scale) / (operands.options.temperature(spec.by) if spec.by else 1.0),
        device_scale,
    )


def _ignored_value(labels: Tensor, ignore: float | None) -> float | None:
    """The label to ignore, or None if no label of this type can equal it."""
    if ignore is None:
        return None
    if not labels.is_floating_point():
        return int(ignore) if -(2**63) <= ignore < 2**63 and ignore == int(ignore) else None
    with np.errstate(over="ignore"):
        rounded = float(np.float32(ignore))
    return rounded if rounded == ignore or math.isnan(ignore) else None


def _class_weight(spec: Spec, operands: Operands, layout: Layout) -> Any:
    """The class weights as a kernel reads them. One bad weight turns all into NaN."""
    if operands.class_weight is None:
        return None
    if operands.classes is None:
        return layout.strided(operands.class_weight)
    weights = operands.class_weight.float().resolve_neg().contiguous()
    if spec.allows_any_class_weight:
        return weights
    return torch.where(((weights >= 0) & (weights < math.inf)).all(), weights, math.nan)


def _settings(spec: Spec, operands: Operands, upstream: Upstream) -> Settings:
    smoothing = 0.0 if spec.p in (None, "labels") else operands.options.smoothing
    kept = spread = baseline = None
    if smoothing:
        kept, spread = 1.0 - smoothing, smoothing / (operands.classes or 2)
    if spec.by == "p" and isinstance(upstream.baseline, Tensor):
        baseline = upstream.baseline
    return Settings(float(operands.options.z_loss) or None, kept, spread, baseline)
