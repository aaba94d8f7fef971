"""Small calls, whose time goes on Python and dispatch, beside the eager code that they replace."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

import natloss as nl
import natloss.torch
from benchmarks import timing
from benchmarks.contests import name_of
from benchmarks.timing import Call, Contest

Loss = Callable[[Tensor, Tensor], Tensor]

SHAPES = [(32, 10), (256, 100), (256, 1000)]
_CALLS, _ROUNDS = 200, 41


def _step(loss: Loss, z: Tensor, truth: Tensor) -> Call:
    leaf = z.clone().requires_grad_()

    def call() -> tuple[Tensor, Tensor | None]:
        leaf.grad = None
        value = loss(leaf, truth)
        value.backward()
        return value.detach(), leaf.grad

    return call


def _on_tensors(work: str, own: Loss, peer: Loss, z: Tensor, truth: Tensor) -> Contest:
    peers = {"torch": _step(peer, z, truth)}
    return Contest(work, name_of(z.shape), _step(own, z, truth), peers, calls_per_round=_CALLS)


def _cross_entropy(z: Tensor, y: Tensor) -> Tensor:
    return nl.cross_entropy(y, nl.Logits(z), reduction="mean")


def _kl(z: Tensor, teacher: Tensor) -> Tensor:
    return nl.kl_divergence(nl.Logits(teacher), nl.Logits(z), reduction="mean")


def _plain_kl(z: Tensor, teacher: Tensor) -> Tensor:
    q, p = z.log_softmax(1), teacher.log_softmax(1)
    return functional.kl_div(q, p, reduction="batchmean", log_target=True)


def contests() -> Iterator[Contest]:
    for work, own in (("Drop-in", natloss.torch.cross_entropy), ("Cross-entropy", _cross_entropy)):
        for shape in SHAPES:
            z, y = torch.randn(shape), torch.randint(shape[1], shape[:1])
            yield _on_tensors(f"{work} and backward", own, functional.cross_entropy, z, y)
    z, other = torch.randn(2, *SHAPES[0])
    yield _on_tensors("KL and backward", _kl, _plain_kl, z, other)
    binary = (each.binary_cross_entropy_with_logits for each in (natloss.torch, functional))
    yield _on_tensors("Binary drop-in and backward", *binary, z, other.sigmoid())

    logits, rows = z.numpy(), np.arange(len(z))
    labels, probs = rows % z.shape[1], special.softmax(logits, axis=1)
    on_arrays = {
        "NumPy cross-entropy": (
            lambda: nl.cross_entropy(labels, nl.Logits(logits), reduction="mean"),
            lambda: -special.log_softmax(logits, axis=1)[rows, labels].mean(),
        ),
        "NumPy entropy": (lambda: nl.entropy(probs), lambda: special.entr(probs).sum(axis=1)),
    }
    for work, (call, peer) in on_arrays.items():
        yield Contest(work, name_of(z.shape), call, {"SciPy": peer}, calls_per_round=_CALLS)


def table() -> list[list[str]]:
    lines = [["Work", "Shape", "natloss", "Peer", "Its time", "Speed-up"]]
    for contest in contests():
        found = timing.run(contest, _ROUNDS)
        ((peer, seconds),) = found.peers.items()
        times = f"{found.natloss * 1e6:.1f}", peer, f"{seconds * 1e6:.1f}"
        lines.append([found.work, found.shape, *times, f"**{found.speedup:.2f}×**"])
    return lines
