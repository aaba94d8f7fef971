"""What the forward pass makes for the backward pass.

Gradients, for an upstream gradient of 1, spare a head one product and a loss on the CPU one sweep.
On a GPU, a loss on logits saves a few totals of each row instead.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from natloss._engine.plans import BackendName
from natloss._kernels.measures import MEASURES
from natloss._kernels.protocol import CLASS_NUMBERS, ROW_TOTALS, Operands, Spec

# A row of at most this many classes is still in cache for a second sweep.
_SHORT_ROW = 1024


def to_make_in_forward(
    spec: Spec, operands: Operands, wanted: tuple[str, ...], backend: BackendName, is_eager: bool
) -> tuple[str, ...]:
    """Choose what the forward pass makes: the wanted gradients, "row_totals", or nothing."""
    facts = MEASURES[spec.measure]
    gives_one_number = spec.reduction != "none" and facts.outputs == 1
    if operands.has_head():
        return wanted if gives_one_number else ()
    if backend == "triton":
        is_long = operands.classes is not None and operands.classes > _SHORT_ROW
        has_kernel = (
            facts.outputs and spec.q == "logits" and spec.p != "top_k" and not spec.in_float64
        )
        reads_only_q = spec.p is None or spec.p in CLASS_NUMBERS or facts.has_fused_gradient
        return ("row_totals",) if "q" in wanted and is_long and has_kernel and reads_only_q else ()
    # On scores it pays only where an upstream gradient of 1 can be seen, and the scaling skipped.
    is_fused = facts.has_fused_gradient or spec.p == "top_k"
    if not (is_eager and gives_one_number and is_fused and wanted == ("q",)):
        return ()
    # A half-precision gradient could underflow before a loss scale reached it.
    has_working_type = operands.q.dtype is (torch.float64 if spec.in_float64 else torch.float32)
    return wanted if has_working_type and operands.q.is_cpu else ()


def new_row_totals(operands: Operands) -> Tensor:
    """A tensor of NaN in which a GPU kernel may leave its sums over each row."""
    room: Tensor = operands.q.new_full((*operands.batch, ROW_TOTALS), math.nan, dtype=torch.float32)
    return room
