"""The arguments of a Triton kernel.

Triton compiles a variant for each `Config`, and for each choice of the fields that are None.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

#: A number or a tensor on the host, and in a kernel, Triton's value for it.
Value: TypeAlias = Any

Family = Literal["single", "pair", "binary", "counting"]
#: These sweep along rows of classes. The others work element by element.
BY_ROW: tuple[Family, ...] = ("single", "pair")
#: The half-precision elements in 16 bytes, which is the widest load or store.
VECTOR = 8


class Config(NamedTuple):
    """The measure, tile and options that a kernel is compiled for."""

    family: Family
    measure: str
    #: The side that is differentiated, or "".
    by: str
    #: The kind of p, or "".
    truth: str
    #: The shape of a tile. Both are powers of two.
    rows: int
    columns: int
    #: Whether a row takes several tiles in turn.
    loops: bool
    #: Whether a row's tiles start up to `VECTOR - 1` classes early, at an aligned address of q.
    aligns: bool
    is_mean: bool
    allows_any_weight: bool


class Extent(NamedTuple):
    """The sizes that a kernel walks. A batch has an outer axis, an inner one and then columns."""

    inner: Value
    columns: Value
    #: How many programs share each of those axes.
    inner_programs: Value
    column_programs: Value


class Strided(NamedTuple):
    """An array's first element, and its stride along each axis."""

    data: Value
    outer: Value
    inner: Value
    column: Value


class Number(NamedTuple):
    """A positive float64 as the sum of two float32s, which is all that a tuple can pass."""

    high: Value
    low: Value


class ScoreArray(NamedTuple):
    """One side's scores z. Its logits are gain · z, or with a cap, gain · tanh(sharpness · z)."""

    array: Value
    gain: Value
    sharpness: Value
    #: 1 if the config aligns tiles and they are aligned in this array too, or else None.
    is_aligned: Value


class Counting(NamedTuple):
    """The labels, weights and scales that decide whether a row counts, and for how much."""

    labels: Value
    ignore: Value
    classes: Value
    sample_weight: Value
    #: One for each class, and already checked. Element-wise, it is `Strided` and not checked.
    class_weight: Value
    upstream: Value
    #: A gradient is scaled by both: a number from the host, and one on the device.
    host_scale: Value
    device_scale: Value


class Settings(NamedTuple):
    """A loss's numeric options. Each is None where it does not apply."""

    z_loss: Value
    #: Smoothing turns a target t into kept · t + spread.
    kept: Value
    spread: Value
    #: `Upstream.baseline`, as a tensor.
    baseline: Value


class Outputs(NamedTuple):
    """The tensors that a kernel writes to. Each is None where the pass has no such result."""

    #: A `Strided` for each output, or None under a reduction.
    rows: Value
    #: Under a reduction, each program's sum of each output and of the denominator.
    sums: Value
    #: Multiplies each value: 1 / `Options.unit`.
    per_unit: Value
    #: Receives a gradient or a softmax.
    matrix: Value
    #: 1 if tiles are aligned in the matrix as they are in q, or else None.
    is_matrix_aligned: Value
    #: `Operands.row_totals`. A pass for the values writes them, and one for a gradient reads them.
    row_totals: Value


class Work(NamedTuple):
    """A kernel's run-time arguments: all but its `Config`."""

    #: `ScoreArray`, or None where the measure has no such side, or that side is labels.
    p: Value
    q: Value
    counting: Counting
    settings: Settings
    outputs: Outputs
    extent: Extent
