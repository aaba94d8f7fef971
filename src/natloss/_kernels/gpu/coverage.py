"""The one rule for which passes the Triton kernels take. The portable back end runs the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from natloss._kernels.gpu.arguments import Family
from natloss._kernels.gpu.layout import Layout
from natloss._kernels.protocol import CLASS_NUMBERS, SIDES, Kind, Operands, Spec, Upstream

_SOFT: dict[str, Family] = {"smoothed": "pair", "logits": "pair", "probs": "pair"}
#: For each measure, the family that takes each sort of p beside logits q.
_FAMILIES: dict[str, dict[str, Family]] = {
    "entropy": {"": "single"},
    "logsumexp": {"": "single"},
    "softmax": {"": "single"},
    "log_softmax": {"": "single"},
    "log_likelihood": {"labels": "single"},
    "pmf": {"labels": "single"},
    "summarize": {"labels": "single"},
    "cross_entropy": {"labels": "single", "values": "pair", **_SOFT},
    "kl_divergence": {"labels": "single", "logits": "pair"},
    "decompose": {"labels": "single", "logits": "pair"},
    "binary_cross_entropy": dict.fromkeys(("labels", "values", *_SOFT), "binary"),
    "binary_kl_divergence": {"labels": "binary", "logits": "binary"},
    "binary_entropy": {"": "binary"},
    "surprisal": {"": "binary"},
    "denominator": {"": "counting", "labels": "counting", **_SOFT},
    "counted": {"": "counting", "labels": "counting"},
}
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_INTEGER_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_READABLE: dict[Kind | None, tuple[torch.dtype, ...]] = {
    "logits": _FLOAT_TYPES,
    **dict.fromkeys(CLASS_NUMBERS, _INTEGER_TYPES + _FLOAT_TYPES),
}
# A kernel numbers a row's classes in 32 bits, and is given its options in float32.
_MOST_CLASSES, _SMALLEST_OPTION, _LARGEST_OPTION = 2**30, 1e-12, 1e12


def family_for(
    spec: Spec, operands: Operands, out: Tensor | None, upstream: Upstream
) -> Family | None:
    """The family of kernels that takes a pass, if any does."""
    family, options = _FAMILIES.get(spec.measure, {}).get(spec.p or ""), operands.options
    if family is None or spec.q not in (None, "logits") or math.prod(operands.batch) == 0:
        return None
    is_exact_in_any_type = family == "counting" and operands.class_weight is None
    if not is_exact_in_any_type and (spec.in_float64 or (operands.classes or 0) > _MOST_CLASSES):
        return None
    if out is not None and out.shape != operands.q.shape:
        return None  # rows share a gradient, which would need atomic additions
    numbers: list[float | None] = [options.z_loss, options.smoothing]
    for side in SIDES:
        types = _READABLE.get(spec.kind(side))
        if types is not None and operands.array(side).dtype not in types:
            return None
        numbers += [options.temperature(side), options.softcap(side)]
    fits = all(map(_is_moderate, numbers)) and Layout(operands, out, upstream, family).fits
    return family if fits else None


def covers_unlisted(matrices: Sequence[Tensor], temperature: float) -> bool:
    """Whether the kernels for the logits beside a `TopK` take these."""
    are_plain = all(m.dtype in _FLOAT_TYPES and m.stride(-1) == 1 for m in matrices)
    return are_plain and _is_moderate(temperature)


def _is_moderate(option: float | None) -> bool:
    return not option or _SMALLEST_OPTION <= option <= _LARGEST_OPTION
