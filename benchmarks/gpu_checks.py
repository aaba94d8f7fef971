"""Each kernel's values and gradients against the oracle: eager, in a CUDA graph, and compiled."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import natloss as nl
import natloss.torch
from benchmarks.gpu_device import DEVICE, captured, kernels_only, oracle

MODES = ("eager", "graph", "compiled")
#: Types and class counts: misaligned rows of several tiles, rows that share one, and aligned rows.
LAYOUTS = ((torch.bfloat16, 5003), (torch.float32, 10), (torch.float16, 4352))

_ROWS, _FEATURES, _IGNORED = 6, 64, -100
# The oracle takes a millisecond for each element of a binary measure.
_MOST_BINARY_COLUMNS = 192
_SMOOTHING, _Z_LOSS, _TEMPERATURE, _CAP = 0.125, 2.0**-13, 0.7, 30.0
#: Exact in float32, and their exponentials sum to 1.003.
_LISTED = (-1.0, -2.0, -1.5, -1.28125)


class Inputs(NamedTuple):
    """The tensors that a check's call may use."""

    p: Tensor
    #: Logits, or for `Linear`, the features.
    q: Tensor
    weight: Tensor
    probs: Tensor
    labels: Tensor
    class_weight: Tensor

    @property
    def y(self) -> nl.Labels:
        return nl.Labels(self.labels, ignore=_IGNORED)


class OracleRow(NamedTuple):
    """One row of the inputs, as the oracle's distributions."""

    p: Any
    q: Any
    probs: Any
    label: int
    class_weight: Sequence[float]

    def y(self, smoothing: float = 0.0) -> Any:
        return oracle.label_row(self.label, len(self.q.probs), smoothing)


class Truth(NamedTuple):
    """The true value of one output for one row, and each gradient's entries and error scale."""

    value: Any
    by_q: tuple[Sequence[Any], Any] | None = None
    by_p: tuple[Sequence[Any], Any] | None = None
    #: The row's part of a mean's denominator.
    share: Any = 1
    #: What the value's error is relative to, if not the value.
    scale: Any = None


def _cross_entropy(p: Any, q: Any, class_weight: Any = None, z_loss: float = 0.0) -> Truth:
    terms = oracle.gradient_terms(p, q, class_weight, z_loss)
    entries = [push - pull for push, pull in terms]
    is_hard = max(p.probs) == 1 and not z_loss
    scale = max(map(abs, entries)) if is_hard else max(max(map(abs, pair)) for pair in terms)
    by_p = oracle.gradient_through(p, [-log for log in q.logs]) if p.kind == "logits" else None
    value = oracle.cross_entropy(p, q, class_weight, z_loss)
    return Truth(value, (entries, scale), by_p, sum(pull for _, pull in terms))


def _entropy(row: Any, side: str = "by_q") -> Truth:
    gradient = oracle.gradient_through(row, [-log for log in row.logs])
    return Truth(oracle.entropy(row), **{side: gradient})


def _kl(p: Any, q: Any) -> Truth:
    pairs = list(zip(p.logs, q.logs, strict=True))
    sizes = [max(abs(a), abs(b)) for a, b in pairs]
    by_p = oracle.gradient_through(p, [a - b for a, b in pairs], sizes)
    return Truth(oracle.kl_divergence(p, q), _cross_entropy(p, q).by_q, by_p)


def _of_label(r: OracleRow, value: Any, factor: Any) -> Truth:
    """The truth of a function of the label's log-probability, whose slope by that is `factor`."""
    entries, scale = _cross_entropy(r.y(), r.q).by_q
    return Truth(value, ([-factor * entry for entry in entries], abs(factor) * scale))


def _logsumexp(q: Any) -> Truth:
    scale = max(abs(max(q.scores)), abs(max(q.logs)))
    return Truth(q.logsumexp, (q.probs, max(q.probs)), scale=scale)


def _log_softmax(q: Any) -> Truth:
    return Truth(q.logs, ([1 - len(q.probs) * mass for mass in q.probs], len(q.probs)))


def _top_k(x: Inputs) -> nl.TopK:
    """The last classes, with the probabilities of `_LISTED`."""
    rows, classes = x.q.shape
    indices = torch.arange(classes - 3, classes, device=x.q.device).expand(rows, 3)
    *listed, rest = (x.q.new_full((rows,), log, dtype=torch.float32) for log in _LISTED)
    return nl.TopK(torch.stack(listed, 1), indices, rest=rest)


def _kl_from_top_k(q: Any) -> Truth:
    p = oracle.Row("logits", _LISTED)
    gathered = oracle.Row("probs", [*q.probs[-3:], sum(q.probs[:-3])])
    ratios = [a / b for a, b in zip(p.probs, gathered.probs, strict=True)]
    slopes = [-ratio for ratio in ratios[-1:] * (len(q.probs) - 3) + ratios[:3]]
    return Truth(oracle.kl_divergence(p, gathered), oracle.gradient_through(q, slopes))


class Check(NamedTuple):
    """A public call, the kernel that should run it, and its true results."""

    family: str
    call: Callable[[Inputs], Any]
    #: One for each output. The gradients are those of the outputs' sum.
    truths: Callable[[OracleRow], list[Truth]]
    #: The fields of `Inputs` that are differentiated.
    leaves: tuple[str, ...] = ("q",)
    has_labels: bool = False
    is_mean: bool = False
    is_capped: bool = False
    #: What stands in a masked class. Smoothing onto -inf would make a mean infinite.
    mask: float = -np.inf


def _summary(x: Inputs) -> tuple[Tensor, ...]:
    summary = nl.summarize(x.y, nl.Logits(x.q))
    return summary.log_prob, summary.entropy, summary.logsumexp


CHECKS = {
    "mean cross-entropy": Check(
        "single",
        lambda x: nl.cross_entropy(x.y, nl.Logits(x.q), reduction="mean"),
        lambda r: [_cross_entropy(r.y(), r.q)],
        has_labels=True,
        is_mean=True,
    ),
    "Linear": Check(
        "single",
        lambda x: nl.cross_entropy(x.y, nl.Linear(x.q, x.weight), reduction="mean"),
        lambda r: [_cross_entropy(r.y(), r.q)],
        ("q", "weight"),
        has_labels=True,
        is_mean=True,
    ),
    "KL": Check(
        "pair",
        lambda x: nl.kl_divergence(nl.Logits(x.p), nl.Logits(x.q)),
        lambda r: [_kl(r.p, r.q)],
        ("p", "q"),
    ),
    "binary cross-entropy": Check(
        "binary",
        lambda x: nl.binary_cross_entropy(x.probs, nl.Logits(x.q)),
        lambda r: [_cross_entropy(r.probs, r.q)],
    ),
    "KL from a top k": Check(
        "unlisted",
        lambda x: nl.kl_divergence(_top_k(x), nl.Logits(x.q)),
        lambda r: [_kl_from_top_k(r.q)],
    ),
    "cap, temperature, weights and z-loss": Check(
        "single",
        lambda x: nl.cross_entropy(
            x.y,
            nl.Logits(x.q, temperature=_TEMPERATURE, softcap=_CAP),
            class_weight=x.class_weight,
            z_loss=_Z_LOSS,
        ),
        lambda r: [_cross_entropy(r.y(), r.q, r.class_weight, _Z_LOSS)],
        has_labels=True,
        is_capped=True,
    ),
    "weighted mean of smoothed labels": Check(
        "pair",
        lambda x: nl.cross_entropy(
            nl.Labels(x.labels, ignore=_IGNORED, smoothing=_SMOOTHING),
            nl.Logits(x.q),
            class_weight=x.class_weight,
            reduction="mean",
        ),
        lambda r: [_cross_entropy(r.y(_SMOOTHING), r.q, r.class_weight)],
        mask=-60,
        has_labels=True,
        is_mean=True,
    ),
    "cross-entropy of logits": Check(
        "pair",
        lambda x: nl.cross_entropy(nl.Logits(x.p), nl.Logits(x.q)),
        lambda r: [_cross_entropy(r.p, r.q)],
        ("p", "q"),
    ),
    "cross-entropy of probabilities": Check(
        "pair",
        lambda x: nl.cross_entropy(x.probs, nl.Logits(x.q)),
        lambda r: [_cross_entropy(r.probs, r.q)],
    ),
    "drop-in with soft targets": Check(
        "pair",
        lambda x: natloss.torch.cross_entropy(x.q, x.probs, reduction="none"),
        lambda r: [_cross_entropy(r.probs, r.q, [r.probs.total] * len(r.q.probs))],
    ),
    "decompose": Check(
        "pair",
        lambda x: tuple(nl.decompose(nl.Logits(x.p), nl.Logits(x.q))),
        lambda r: [_cross_entropy(r.p, r.q), _entropy(r.p, "by_p"), _kl(r.p, r.q)],
        ("p", "q"),
    ),
    "entropy": Check("single", lambda x: nl.entropy(nl.Logits(x.q)), lambda r: [_entropy(r.q)]),
    "log-likelihood": Check(
        "single",
        lambda x: nl.log_likelihood(x.y, nl.Logits(x.q)),
        lambda r: [_of_label(r, r.q.logs[r.label], 1)],
        has_labels=True,
    ),
    "pmf": Check(
        "single",
        lambda x: nl.pmf(x.y, nl.Logits(x.q)),
        lambda r: [_of_label(r, r.q.probs[r.label], r.q.probs[r.label])],
        has_labels=True,
    ),
    "summarize": Check(
        "single",
        _summary,
        lambda r: [_of_label(r, r.q.logs[r.label], 1), _entropy(r.q), _logsumexp(r.q)],
        has_labels=True,
    ),
    "logsumexp": Check("single", lambda x: nl.logsumexp(x.q), lambda r: [_logsumexp(r.q)]),
    "softmax": Check("single", lambda x: nl.softmax(x.q), lambda r: [Truth(r.q.probs)], ()),
    "log-softmax": Check("single", lambda x: nl.log_softmax(x.q), lambda r: [_log_softmax(r.q)]),
    "binary mean of labels": Check(
        "binary",
        lambda x: nl.binary_cross_entropy(x.y, nl.Logits(x.q), reduction="mean"),
        lambda r: [_cross_entropy(r.y(), r.q)],
        has_labels=True,
        is_mean=True,
    ),
    "binary KL": Check(
        "binary",
        lambda x: nl.binary_kl_divergence(nl.Logits(x.p), nl.Logits(x.q)),
        lambda r: [_kl(r.p, r.q)],
        ("p", "q"),
    ),
    "binary entropy": Check(
        "binary", lambda x: nl.binary_entropy(nl.Logits(x.q)), lambda r: [_entropy(r.q)]
    ),
    "surprisal": Check(
        "binary",
        lambda x: nl.surprisal(nl.Logits(x.q)),
        lambda r: [_cross_entropy(oracle.label_row(1, 2), r.q)],
    ),
}


def run(name: str, dtype: torch.dtype, classes: int, mode: str) -> float:
    """Run a check, and give its worst error as a share of the bound. Past 1, it raises."""
    check, (given, expected) = CHECKS[name], _case(name, dtype, classes)
    inputs = Inputs(*(tensor.to(DEVICE, copy=True) for tensor in given))
    call = check.call
    if mode == "compiled":
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=torch.__version__ >= "2.11", dynamic=False)

    def step() -> list[Tensor]:
        leaves = {leaf: getattr(inputs, leaf).detach().requires_grad_() for leaf in check.leaves}
        result = call(inputs._replace(**leaves))
        outputs = result if isinstance(result, tuple) else (result,)
        ones = [torch.ones_like(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], ones) if leaves else ()
        return [tensor.detach() for tensor in (*outputs, *gradients)]

    with kernels_only(check.family, half_products=name == "Linear" and dtype.itemsize == 2):
        if mode == "graph":
            # It is captured on other values than it is replayed on, so it must read them again.
            _fill(inputs, [tensor.flip(0) for tensor in given])
            replay = captured(step)
            _fill(inputs, given)
            found = replay()
        else:
            found = step()
    if not all(torch.equal(now.cpu(), before) for now, before in zip(inputs, given, strict=True)):
        raise AssertionError("an input was written to")
    parts = ["a value"] * (len(found) - len(check.leaves))
    parts += [f"the gradient by {leaf}" for leaf in check.leaves]
    errors = [_error(result, *true) for result, true in zip(found, expected, strict=True)]
    for part, error in zip(parts, errors, strict=True):
        if not error <= 1:
            raise AssertionError(f"{part} is off by {error:.3g} times the bound")
    return max(errors)


def _fill(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for tensor, source in zip(tensors, sources, strict=True):
        tensor.copy_(source)


def _error(result: Tensor, true: np.ndarray, allowed: np.ndarray) -> float:
    """The largest error as a share of what is allowed, less any rounding to half precision."""
    found, info = result.cpu().double().numpy(), torch.finfo(result.dtype)
    with np.errstate(invalid="ignore"):
        true, allowed = true.reshape(found.shape), allowed.reshape(found.shape)
        rounding = info.eps / 2 * np.maximum(abs(true), info.tiny) if result.itemsize == 2 else 0
        errors = np.where(found == true, 0, np.maximum(abs(found - true) - rounding, 0) / allowed)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


@lru_cache(1)  # the modes of one case run in turn
def _case(name: str, dtype: torch.dtype, classes: int) -> tuple[Inputs, list[Any]]:
    """The inputs, and for each output and gradient, its true entries and their allowed errors."""
    check, is_binary = CHECKS[name], CHECKS[name].family == "binary"
    inputs = _binary_inputs(dtype, classes) if is_binary else _inputs(dtype, classes, check.mask)
    p, q, weight, probs, _, class_weight = (tensor.double().numpy() for tensor in inputs)
    slope = 1.0
    if name == "Linear":
        # Eighths, so that the logits are exact.
        features = np.random.default_rng(1).integers(-8, 9, (_ROWS, _FEATURES)) / 8
        inputs, q = inputs._replace(q=torch.from_numpy(features).to(dtype)), features @ weight.T
    elif check.is_capped:
        slope = np.cosh(q / _CAP) ** -2 / _TEMPERATURE
        q = np.where(np.isinf(q), q, np.tanh(q / _CAP) * _CAP / _TEMPERATURE).astype(np.float32)
    if is_binary:
        make_row, scores = oracle.binary_row, zip(p.flat, q.flat, probs.flat, strict=True)
    else:
        make_row, scores = oracle.Row, zip(p, q, probs, strict=True)
    truths = []
    for (a, b, masses), label in zip(scores, inputs.labels.flatten().tolist(), strict=True):
        sides = make_row("logits", a), make_row("logits", b), make_row("probs", masses)
        truths.append(check.truths(OracleRow(*sides, max(label, 0), class_weight)))

    counted = (inputs.labels.flatten().numpy() != _IGNORED) | (not check.has_labels)
    shares = _floats([row[0].share for row in truths])
    factor = counted / (shares[counted].sum() if check.is_mean else 1)
    expected = [_values(output, factor, check.is_mean) for output in zip(*truths, strict=True)]
    for side in ("p", "q"):
        if side in check.leaves:
            true, allowed = _gradient(truths, f"by_{side}", factor)
            expected.append((true[:, 1], allowed[:, 1]) if is_binary else (true * slope, allowed))
    if name == "Linear":
        true, allowed = expected.pop()
        allowed = allowed + torch.finfo(dtype).eps / 2 * abs(true)  # it is rounded for its products
        expected += [(true @ weight, allowed @ abs(weight))]
        expected += [(true.T @ features, allowed.T @ abs(features))]
    return inputs, expected


def _values(truths: Sequence[Truth], factor: np.ndarray, is_mean: bool) -> tuple[Any, Any]:
    true = _floats([truth.value for truth in truths])
    scale = abs(_floats([truth.value if truth.scale is None else truth.scale for truth in truths]))
    true, scale = ((array.T * factor).T for array in (true, scale))
    if is_mean:
        true, scale = true.sum(keepdims=True), scale.sum(keepdims=True)
    return true, _allowed(scale)


def _gradient(truths: list[list[Truth]], side: str, factor: np.ndarray) -> tuple[Any, Any]:
    parts = [[getattr(truth, side) for truth in row if getattr(truth, side)] for row in truths]
    true, scale = (_floats([[part[k] for part in row] for row in parts]).sum(1) for k in (0, 1))
    return true * factor[:, None], np.broadcast_to(_allowed(scale * factor)[:, None], true.shape)


def _allowed(scale: np.ndarray) -> np.ndarray:
    return oracle.BOUND[4] * np.maximum(scale, oracle.FLOOR[4])


def _floats(numbers: Any) -> np.ndarray:
    return np.array(numbers, dtype=object).astype(float)


def _inputs(dtype: torch.dtype, classes: int, mask: float) -> Inputs:
    """Rows that are plain, confident, near-equal, masked alike, rising, and ignored."""
    rng = np.random.default_rng(0)
    p, q = 2 * rng.standard_normal((2, _ROWS, classes))
    labels = np.array([0, classes - 1, 3, classes - 2, 5, _IGNORED])
    p[1, -1], q[1, -1] = 20, 30
    p[2] = q[2] + 1e-3 * p[2]
    p[3, : classes // 2] = q[3, : classes // 2] = mask
    q[4] = np.sort(q[4]) + 10
    weight = rng.integers(-4, 5, (classes, _FEATURES)) / 8
    p, q, weight = (torch.from_numpy(array) for array in (p, q, weight))
    class_weight = 1 + torch.arange(classes) % 4 / 2
    floats = (tensor.to(dtype) for tensor in (p, q, weight, p.softmax(1)))
    return Inputs(*floats, torch.from_numpy(labels), class_weight)


def _binary_inputs(dtype: torch.dtype, classes: int) -> Inputs:
    """The rows of `_inputs` as log-odds, further apart, with a label for each element."""
    inputs = _inputs(dtype, min(classes, _MOST_BINARY_COLUMNS + classes % 16), -30)
    p, q = 2 * inputs.p, 2 * inputs.q
    labels = torch.tensor([0, 1, 1, 0, _IGNORED])[torch.arange(q.numel()).view(q.shape) % 5]
    return inputs._replace(p=p, q=q, probs=p.sigmoid(), labels=labels)
