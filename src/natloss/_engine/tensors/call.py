"""A job in the form that torch can record: a flat list of tensors, and plain options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from natloss._engine import jobs
from natloss._kernels.protocol import (
    NORMALISERS,
    OUTPUTS,
    AnyArray,
    Head,
    Job,
    Kind,
    Measure,
    Operand,
    Reduction,
)

#: In the order of `jobs.arrays_of`.
Tensors = Sequence[Tensor | None]
TENSOR_NAMES = (
    *("p", "p_weight", "p_bias"),
    *("q", "q_weight", "q_bias"),
    *("sample_weight", "class_weight"),
)

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_ABSENT = Operand("", "values", None)


class Call(NamedTuple):
    measure: Measure
    batch: Sequence[int]
    classes: int | None
    in_float64: bool
    z_loss: float
    beta: float
    unit: float
    reduction: Reduction
    is_drop_in: bool
    smoothing: float
    ignore: float | None
    p_name: str
    p_kind: Kind
    p_temperature: float
    p_softcap: float | None
    p_rounds: bool
    q_name: str
    q_kind: Kind
    q_temperature: float
    q_softcap: float | None
    q_rounds: bool

    @property
    def results(self) -> int:
        """How many tensors the measure gives."""
        if self.measure in NORMALISERS:
            return 1
        return OUTPUTS.get(self.measure, 1) + (self.measure == "summarize")

    @property
    def gives_one_number(self) -> bool:
        """If so, its upstream gradient is one number too."""
        return self.reduction != "none" and OUTPUTS.get(self.measure, 1) == 1


#: The types of `Call`'s fields, as an operator's schema spells them.
CALL_TYPES = (
    *("str", "SymInt[]", "SymInt?", "bool", "float", "float", "float", "str", "bool"),
    *("float", "Scalar?"),
    *("str", "str", "float", "float?", "bool") * 2,
)


def call_of(job: Job, p: Operand | None, q: Operand | None) -> Call:
    p, q = _ABSENT if p is None else p, _ABSENT if q is None else q
    return Call(
        job.measure,
        job.batch,
        job.classes,
        job.dtype == _FLOAT64,
        job.z_loss,
        job.beta,
        job.unit,
        job.reduction,
        job.is_drop_in,
        p.smoothing,
        p.ignore,
        *_side_options(p),
        *_side_options(q),
    )


def _side_options(side: Operand) -> tuple[str, Kind, float, float | None, bool]:
    rounds = side.head is not None and side.head.round_logits
    return side.name, side.kind, side.temperature, side.softcap, rounds


def job_of(call: Call, arrays: Sequence[AnyArray | None]) -> Job:
    p = _operand(arrays[jobs.P_PARTS], *call[-10:-5])
    if p is not None:
        p.smoothing, p.ignore = call.smoothing, call.ignore
    return Job(
        call.measure,
        p,
        _operand(arrays[jobs.Q_PARTS], *call[-5:]),
        tuple(call.batch),
        call.classes,
        _FLOAT64 if call.in_float64 else _FLOAT32,
        arrays[-2],
        arrays[-1],
        call.z_loss,
        call.beta,
        call.unit,
        call.reduction,
        call.is_drop_in,
    )


def _operand(
    parts: Sequence[Any],
    name: str,
    kind: Kind,
    temperature: float,
    softcap: float | None,
    rounds: bool,
) -> Operand | None:
    array, weight, bias = parts
    if array is None:
        return None
    head = None if weight is None else Head(weight, bias, rounds)
    return Operand(name, kind, array, temperature, softcap, head=head)


def has_head(tensors: Tensors) -> bool:
    return tensors[1] is not None or tensors[4] is not None


def first_of(tensors: Tensors) -> Tensor:
    """The array of q, or without one, of p."""
    tensor = tensors[0] if tensors[3] is None else tensors[3]
    assert tensor is not None
    return tensor
