"""The one rule for which jobs the Triton kernels take. The portable back end runs the others."""

from __future__ import annotations

import math

import torch

from natloss._kernels.gpu.arguments import Family
from natloss._kernels.gpu.layout import Layout
from natloss._kernels.protocol import Job, Measure, Operand

_SOFT: dict[str, Family] = {"smoothed": "pair", "logits": "pair", "probs": "pair"}
#: For each measure, the family that takes each sort of p beside logits q.
_FAMILIES: dict[Measure, dict[str, Family]] = {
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
# A kernel numbers a row's classes in 32 bits, and is given its options in float32.
_MOST_CLASSES, _SMALLEST_OPTION, _LARGEST_OPTION = 2**30, 1e-12, 1e12


def family_for(job: Job) -> Family | None:
    p, q = job.p, job.q
    truth = "" if p is None else "smoothed" if p.kind == "labels" and p.smoothing else p.kind
    family = _FAMILIES.get(job.measure, {}).get(truth)
    if family is None or (q is not None and q.kind != "logits") or math.prod(job.batch) == 0:
        return None
    is_exact_in_any_type = family == "counting" and job.class_weight is None
    if not is_exact_in_any_type and (job.dtype.itemsize != 4 or (job.classes or 0) > _MOST_CLASSES):
        return None
    if job.out is not None and job.out.shape != job.side("q").array.shape:
        return None  # rows share a gradient, which would need atomic additions
    is_readable = all(_can_read(side) for side in (p, q) if side is not None)
    return family if is_readable and _is_moderate(job.z_loss) and Layout(job, family).fits else None


def _can_read(operand: Operand) -> bool:
    types = {"logits": _FLOAT_TYPES, "labels": _INTEGER_TYPES + _FLOAT_TYPES}.get(operand.kind)
    options = operand.temperature, operand.softcap, operand.smoothing
    return (types is None or operand.array.dtype in types) and all(map(_is_moderate, options))


def _is_moderate(option: float | None) -> bool:
    return not option or _SMALLEST_OPTION <= option <= _LARGEST_OPTION
