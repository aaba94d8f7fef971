"""Times a mean loss and its backward pass on a GPU, in bfloat16, beside the installed peers."""

import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import natloss as nl
from benchmarks.gpu_device import DEVICE, IS_INTERPRETED, kernels_only, synchronize

LIBRARIES = ("natloss", "torch", "Liger", "Cut Cross-Entropy", "torch.compile")
_PACKAGES = {"Liger": "liger_kernel", "Cut Cross-Entropy": "cut_cross_entropy"}
# A peer may round its loss and gradients to bfloat16, and Cut Cross-Entropy drops small terms.
_TOLERANCE = 2**-5
# A round is long beside the time that the host takes to start its first call.
_ROUNDS, _ROUND_SECONDS = (1, 0.0) if IS_INTERPRETED else (5, 0.1)
# Plain torch makes the reference in so many parts, to fit a small GPU.
_REFERENCE_PARTS = 8

Loss = Callable[..., Tensor]


class Work(NamedTuple):
    """A loss and a shape to be timed."""

    name: str
    family: str
    #: Rows and classes, with the width between them for `Linear`.
    shape: tuple[int, ...]
    #: What the loss takes after the tensors that it trains: "labels", "logits", "probs" or "".
    target: str


class Timing(NamedTuple):
    """One library's times in seconds. The floor is a copy of the logits, or a head's products."""

    forward: float
    with_backward: float
    floor: float
    #: The bytes that the forward pass, and both passes, must move, in units of a copy's.
    copies: tuple[float, float] | None
    #: The peak beyond the inputs and their gradients.
    extra_bytes: int | None


def _logits(classes: int) -> tuple[int, int]:
    return (8, 40 + classes % 1000) if IS_INTERPRETED else (2**30 // classes, classes)


WORKS = [
    *(
        Work("Cross-entropy", "single", _logits(classes), "labels")
        for classes in (32000, 50257, 131072, 262144)
    ),
    Work("`Linear`", "single", (8, 16, 150) if IS_INTERPRETED else (8192, 4096, 151936), "labels"),
    Work("Entropy", "single", _logits(131072), ""),
    Work("KL", "pair", _logits(131072), "logits"),
    Work("Binary cross-entropy", "binary", _logits(1024), "probs"),
]


def _entropy(z: Tensor) -> Tensor:
    logs = z.float().log_softmax(1)
    return -(logs.exp() * logs).sum(1).mean()


def _kl(divergence: Loss, z: Tensor, teacher: Tensor) -> Tensor:
    q, p = (logits.float().log_softmax(1) for logits in (z, teacher))
    return divergence(q, p)


def _liger(name: str, **options: Any) -> Loss:
    """One of Liger's losses, which is imported when it is called."""

    def loss(*inputs: Tensor) -> Tensor:
        return getattr(import_module("liger_kernel.transformers"), name)(**options)(*inputs)

    return loss


def _cut_cross_entropy(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return import_module("cut_cross_entropy").linear_cross_entropy(features, weight, labels)


_OF_LOGS = {"reduction": "batchmean", "log_target": True}
_LOSSES: dict[str, dict[str, Loss]] = {
    "Cross-entropy": {
        "natloss": lambda z, y: nl.cross_entropy(y, nl.Logits(z), reduction="mean"),
        "torch": lambda z, y: functional.cross_entropy(z.float(), y),
        "Liger": _liger("LigerCrossEntropyLoss"),
    },
    "`Linear`": {
        "natloss": lambda x, w, y: nl.cross_entropy(y, nl.Linear(x, w), reduction="mean"),
        "torch": lambda x, w, y: functional.cross_entropy((x @ w.T).float(), y),
        "Liger": lambda x, w, y: _liger("LigerFusedLinearCrossEntropyLoss")(w, x, y),
        "Cut Cross-Entropy": _cut_cross_entropy,
    },
    "Entropy": {"natloss": lambda z: nl.entropy(nl.Logits(z), reduction="mean"), "torch": _entropy},
    "KL": {
        "natloss": lambda z, p: nl.kl_divergence(nl.Logits(p), nl.Logits(z), reduction="mean"),
        "torch": partial(_kl, partial(functional.kl_div, **_OF_LOGS)),
        "Liger": partial(_kl, _liger("LigerKLDIVLoss", **_OF_LOGS)),
    },
    "Binary cross-entropy": {
        "natloss": lambda z, p: nl.binary_cross_entropy(p, nl.Logits(z), reduction="mean"),
        "torch": lambda z, p: functional.binary_cross_entropy_with_logits(z.float(), p.float()),
    },
}


def takes_part(work: Work, library: str) -> bool:
    """Whether the library can do this work, and is installed."""
    if library not in _PACKAGES:
        return True
    return library in _LOSSES[work.name] and find_spec(_PACKAGES[library]) is not None


def run(work: Work, library: str) -> Timing:
    """Time one library. It raises `AssertionError` if its results are not plain torch's."""
    losses, (trained, targets) = _LOSSES[work.name], _inputs(work)
    if library == "torch.compile":
        torch.compiler.reset()
        loss = torch.compile(losses["torch"], dynamic=False)
    else:
        loss = losses[library]
    is_head = len(trained) == 2
    floor = _seconds(partial(_products, *trained) if is_head else _copier(trained[0]))
    # Liger writes to the tensors that it trains.
    leaves = [tensor.clone().requires_grad_() for tensor in trained]

    def step() -> list[Tensor]:
        value = loss(*leaves, *targets)
        return [value.detach(), *torch.autograd.grad(value, leaves)]

    is_ours = library == "natloss"
    with kernels_only(work.family, half_products=is_head) if is_ours else nullcontext():
        _require_agreement(step(), _reference(losses["torch"], trained, targets))
        with_backward, extra_bytes = _seconds(step), _extra_bytes(step)
        forward = _seconds(partial(loss, *trained, *targets))
    read = sum(tensor.nbytes for tensor in (*trained, *targets)) / (2 * trained[0].nbytes)
    copies = None if is_head else (read, 2 * read + 0.5)
    return Timing(forward, with_backward, floor, copies, extra_bytes)


def _inputs(work: Work) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that are trained, and the target if there is one."""
    torch.manual_seed(0)
    normal = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    rows, width, classes = work.shape[0], work.shape[1], work.shape[-1]
    trained = [normal(rows, width)]
    if len(work.shape) == 3:
        trained.append(normal(classes, width) / width**0.5)
    if work.target == "labels":
        return trained, [torch.randint(classes, (rows,), device=DEVICE)]
    if work.target == "probs":
        return trained, [normal(rows, classes).sigmoid_()]
    return trained, [normal(rows, classes)] if work.target else []


def _copier(tensor: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_like(tensor).copy_, tensor)


def _products(features: Tensor, weight: Tensor) -> list[Tensor]:
    logits = features @ weight.T
    return [logits @ weight, logits.T @ features]


def _reference(plain: Loss, trained: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
    """The value and the gradients, from plain torch."""
    by_row, *shared = leaves = [tensor.detach().requires_grad_() for tensor in trained]
    total, step = torch.zeros((), device=DEVICE), -(-len(by_row) // _REFERENCE_PARTS)
    for start in range(0, len(by_row), step):
        part, *part_targets = (tensor[start : start + step] for tensor in (by_row, *targets))
        value = plain(part, *shared, *part_targets) * (len(part) / len(by_row))
        value.backward()
        total += value.detach()
    return [total, *(leaf.grad for leaf in leaves)]


def _require_agreement(results: list[Tensor], expected: list[Tensor]) -> None:
    for found, true in zip(results, expected, strict=True):
        gap, largest = float((found - true).abs_().max()), float(true.abs().max())
        if not gap <= _TOLERANCE * largest:
            raise AssertionError(f"it differs from plain torch by {gap:.3g} in {largest:.3g}")


def _seconds(call: Callable[[], Any]) -> float:
    """The median time of a call, in rounds that keep the device busy."""

    def mean_of(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    call()  # it may compile
    calls = int(_ROUND_SECONDS / mean_of(1)) + 1
    return statistics.median(mean_of(calls) for _ in range(_ROUNDS))


def _extra_bytes(step: Callable[[], list[Tensor]]) -> int | None:
    if IS_INTERPRETED:
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(result.nbytes for result in step())
    return torch.cuda.max_memory_allocated() - before - gradients
