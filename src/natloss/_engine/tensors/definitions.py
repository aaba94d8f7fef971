"""Every measure in torch's own operators, which autograd can differentiate to any order.

They give only derivatives that no kernel has, so they neither check a call nor promise its values.
An impossible class counts for nothing here, and a head's logits are made whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, where

from natloss._engine import counting
from natloss._engine.tensors import means
from natloss._engine.tensors.conversion import working_type
from natloss._engine.top_k import listing
from natloss._engine.top_k.outcomes import listing_side
from natloss._kernels.measures import Side
from natloss._kernels.protocol import CLASS_NUMBERS, Operands, Spec


def evaluate(spec: Spec, operands: Operands) -> list[Tensor]:
    """Each differentiable output of the measure, weighted and reduced as the spec asks."""
    call = _Call(spec, operands)
    values = _FORMULAS[spec.measure](call)
    if not spec.facts.outputs:
        return values
    values = [value * call.weight / operands.options.unit for value in values]
    if spec.reduction == "none":
        return values
    if spec.reduction == "sum":
        return [value.sum() for value in values]
    share = torch.ones_like(call.weight)
    if counting.weighs_classes(spec, operands):
        share = (call.rows("p").probs * operands.class_weight.to(call.dtype)).sum(-1)
    count = means.denominator(call.weight, share)
    return [means.divide(value.sum(), count) for value in values]


class _Rows(NamedTuple):
    probs: Tensor
    logs: Tensor
    logsumexp: Tensor


class _Call:
    """A call whose sides have their classes last. A binary measure's have two."""

    def __init__(self, spec: Spec, operands: Operands) -> None:
        self.spec, self.operands, self.options = spec, operands, operands.options
        self.dtype, ignore = working_type(spec), operands.options.ignore
        #: Each row's weight, which is 0 if it is not counted.
        self.weight = operands.q.new_ones(operands.batch, dtype=self.dtype)
        if operands.sample_weight is not None:
            self.weight = self.weight * operands.sample_weight.to(self.dtype)
        if spec.p in CLASS_NUMBERS and ignore is not None:
            labels = operands.p if operands.p.is_floating_point() else operands.p.long()
            is_ignored = labels.isnan() if math.isnan(ignore) else labels == ignore
            self.weight = where(is_ignored, 0, self.weight)
        if spec.p == "labels" and counting.weighs_classes(spec, operands):
            is_weightless = ((self._one_hot() * operands.class_weight) == 0).all(-1)
            self.weight = where(is_weightless & (not self.options.z_loss), 0, self.weight)

    def rows(self, side: Side, *, fixes_zeros: bool = False) -> _Rows:
        """A side's distribution. With `fixes_zeros`, nothing varies with a mass of exactly 0."""
        kind, smoothing = self.spec.kind(side), self.options.smoothing
        scores = self._one_hot() if kind in CLASS_NUMBERS else self._scores(side)
        if fixes_zeros and kind != "logits":
            scores = where(scores == 0, 0, scores)
        if "top_k" in (self.spec.p, self.spec.q):
            scores = self._gathered(side, scores)
        if kind in ("logits", "top_k"):
            return _of_logits(scores)
        if kind in ("smoothed", "values"):
            scores = scores * (1 - smoothing) + smoothing / scores.shape[-1]
        if kind == "values":
            return _Rows(scores, scores, scores)
        return _of_masses(scores)

    def _scores(self, side: Side) -> Tensor:
        """A side's array after any product, cap and temperature. Uncounted rows are not read."""
        is_binary, is_counted = self.operands.classes is None, self.weight != 0
        scores: Tensor = self.operands.array(side).to(self.dtype)
        if head := self.operands.head(side):
            features = where(
                is_counted.any(-1, keepdim=True) if is_binary else is_counted[..., None], scores, 0
            )
            scores = features @ head.weight.to(self.dtype).T
            scores = scores if head.bias is None else scores + head.bias.to(self.dtype)
            if head.round_logits and self.operands.array(side).dtype == head.weight.dtype:
                rounding = scores.to(head.weight.dtype) - scores
                scores = scores + rounding.detach().nan_to_num(0, 0, 0)
        scores = where(is_counted if is_binary else is_counted[..., None], scores, 0.5)
        if softcap := self.options.softcap(side):
            scores = where(scores.isinf(), scores, (scores / softcap).tanh() * softcap)
        scores = scores / self.options.temperature(side)
        if not is_binary:
            return scores
        if self.spec.kind(side) == "logits":  # against the larger, so that +inf does not appear
            return torch.stack([where(scores > 0, -scores, 0), where(scores > 0, 0, scores)], -1)
        return torch.stack([1 - scores, scores], -1)

    def _gathered(self, side: Side, scores: Tensor) -> Tensor:
        """A side's scores on the k + 1 outcomes of a `TopK`."""
        kind, batch = self.spec.kind(side), self.operands.batch
        packed = self.operands.array(listing_side(self.spec))
        packed = packed.expand(*batch, -1).reshape(-1, packed.shape[-1])
        classes, logits, _ = listing.read(packed, self.operands.classes or 0)
        if kind == "top_k":
            logits = logits.reshape(*batch, logits.shape[1]).to(self.dtype)
            return where(self.weight[..., None] != 0, logits, 0)
        nothing, width = -math.inf if kind == "logits" else 0, scores.shape[-1] + 1
        padded = torch.nn.functional.pad(scores, (0, 1), value=nothing)
        classes = classes.reshape(*batch, classes.shape[1]) % width
        others = padded.scatter(-1, classes, nothing)
        rest = others.sum(-1, keepdim=True)
        if kind == "logits":
            is_empty = (others == nothing).all(-1, keepdim=True)
            rest = where(
                is_empty, nothing, _of_logits(where(is_empty, 0, others)).logsumexp[..., None]
            )
        return torch.cat([padded.gather(-1, classes), rest], -1)

    def _one_hot(self) -> Tensor:
        classes = self.operands.classes or 2
        labels: Tensor = self.operands.p.long().clamp(0, classes - 1)
        return (labels[..., None] == torch.arange(classes, device=labels.device)).to(self.dtype)


def _of_logits(logits: Tensor) -> _Rows:
    """The top class is kept apart, so that a confident row's derivatives do not round to 0."""
    top_class = logits.argmax(-1, keepdim=True)
    is_top = torch.arange(logits.shape[-1], device=logits.device) == top_class
    top = logits.gather(-1, top_class)
    below = where(is_top, 0, logits - top)
    top_surprisal = where(is_top, 0, below.exp()).sum(-1, keepdim=True).log1p()
    logs = below - top_surprisal
    probs = logs.exp()
    # The logarithm of a finite mask could overflow on its way back to a probability of 0.
    return _Rows(where(probs == 0, 0, probs), logs, (top + top_surprisal)[..., 0])


def _of_masses(masses: Tensor) -> _Rows:
    total, is_zero = masses.sum(-1, keepdim=True), masses == 0
    logs = where(is_zero, -math.inf, where(is_zero, 1, masses).log() - total.log())
    return _Rows(masses / total, logs, total.log()[..., 0])


def _mean(probs: Tensor, logs: Tensor) -> Tensor:
    return (probs * where(logs == -math.inf, 0, logs)).sum(-1)


def _cross_entropy(call: _Call) -> list[Tensor]:
    pulls, q, weight = call.rows("p").probs, call.rows("q"), call.operands.class_weight
    if weight is not None and call.operands.classes is None:
        weight = torch.stack([torch.ones_like(weight), weight], -1)
    loss = -_mean(pulls if weight is None else pulls * weight.to(call.dtype), q.logs)
    return [loss + call.options.z_loss * q.logsumexp.square() if call.options.z_loss else loss]


def _entropy(call: _Call, side: Side = "q") -> list[Tensor]:
    rows = call.rows(side, fixes_zeros=True)
    return [-_mean(rows.probs, rows.logs)]


def _kl_divergence(call: _Call) -> list[Tensor]:
    p = call.rows("p", fixes_zeros=True)
    return [_mean(p.probs, p.logs) - _mean(p.probs, call.rows("q").logs)]


def _js_divergence(call: _Call) -> list[Tensor]:
    p, q = call.rows("p", fixes_zeros=True), call.rows("q", fixes_zeros=True)
    beta, larger = call.options.beta, torch.maximum(p.logs, q.logs).detach().nan_to_num(neginf=0)
    mixture = beta * (p.logs - larger).exp() + (1 - beta) * (q.logs - larger).exp()
    logs = larger + where(mixture == 0, 1, mixture).log()
    return [beta * _mean(p.probs, p.logs - logs) + (1 - beta) * _mean(q.probs, q.logs - logs)]


def _decompose(call: _Call) -> list[Tensor]:
    (loss,), (entropy,) = _cross_entropy(call), _entropy(call, "p")
    # All three require a gradient if one does, as the kernels' results do.
    return [loss, entropy + 0 * loss, *_kl_divergence(call)]


def _log_likelihood(call: _Call) -> list[Tensor]:
    return [_mean(call.rows("p").probs, call.rows("q").logs)]


def _expectation(call: _Call) -> list[Tensor]:
    values, probs = call.rows("p").probs, call.rows("q").probs
    return [(probs * where((probs == 0) & ~values.isfinite(), 0, values)).sum(-1)]


def _logsumexp(call: _Call) -> list[Tensor]:
    return [call.rows("q").logsumexp]


_FORMULAS: dict[str, Callable[[_Call], list[Tensor]]] = {
    "entropy": _entropy,
    "log_likelihood": _log_likelihood,
    "pmf": _expectation,
    "summarize": lambda call: _log_likelihood(call) + _entropy(call) + _logsumexp(call),
    "expectation": _expectation,
    "logsumexp": _logsumexp,
    "softmax": lambda call: [call.rows("q").probs],
    "log_softmax": lambda call: [call.rows("q").logs],
    "cross_entropy": _cross_entropy,
    "kl_divergence": _kl_divergence,
    "js_divergence": _js_divergence,
    "decompose": _decompose,
    "binary_cross_entropy": _cross_entropy,
    "binary_entropy": _entropy,
    "binary_kl_divergence": _kl_divergence,
    "surprisal": lambda call: [-call.rows("q").logs[..., 1]],
}
