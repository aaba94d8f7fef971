"""A mean and its backward pass on a GPU, in bfloat16, beside whichever peers are installed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import natloss as nl
from benchmarks.timing import Call, in_turns

LOGITS, HEAD = (8192, 131072), (8192, 4096, 151936)
# A peer may round its loss and gradients to bfloat16, and Cut Cross-Entropy drops small terms.
TOLERANCE = 2**-5

Loss = Callable[..., Tensor]


@dataclass
class Work:
    name: str
    #: The first is natloss's.
    losses: dict[str, Loss]
    trained: list[Tensor]
    others: list[Tensor]
    floor_name: str
    floor: Call

    def step(self, contender: str) -> Call:
        """Each has inputs of its own, as Liger writes to them."""
        leaves = [tensor.clone().requires_grad_() for tensor in self.trained]

        def call() -> list[Tensor]:
            value = self.losses[contender](*leaves, *self.others)
            return [value.detach(), *torch.autograd.grad(value, leaves)]

        return call


def works(device: str, logits: tuple[int, int], head: tuple[int, int, int]) -> Iterator[Work]:
    yield from _from_logits(device, *logits)
    yield _from_head(device, *head)


def require_agreement(work: Work, contender: str) -> None:
    for found, own in zip(work.step(contender)(), work.step("natloss")(), strict=True):
        gap = float((found - own).abs().max())
        if not gap <= TOLERANCE * float(own.abs().max()):
            raise SystemExit(f"{work.name}: {contender} differs from natloss by {gap}")


def table() -> list[list[str]]:
    """For logits, the bandwidth is of reading the inputs once forward, as a share of a copy's."""
    rows = [["Work", "Library", "Forward, ms", "Bandwidth", "With backward, ms", "Floors", "GiB"]]
    for work in works("cuda", LOGITS, HEAD):
        floor = _seconds(work.floor)
        rows.append([work.name, work.floor_name, "", "", f"{floor * 1e3:.2f}", "1.00", ""])
        for contender in work.losses:
            try:
                cells = _cells(work, contender, floor)
            except Exception as error:
                if contender == "natloss":
                    raise
                cells = [type(error).__name__, *[""] * 4]
            rows.append([work.name, contender, *cells])
    return rows


def _cells(work: Work, contender: str, floor: float) -> list[str]:
    require_agreement(work, contender)
    seconds, extra = _seconds(step := work.step(contender)), _extra_bytes(step)
    inputs = [*(tensor.clone() for tensor in work.trained), *work.others]
    forward = _seconds(partial(work.losses[contender], *inputs))
    share = sum(tensor.nbytes for tensor in inputs) / forward / (2 * inputs[0].nbytes / floor)
    bandwidth = f"{share:.0%}" if len(work.trained) == 1 else ""
    both = [f"{seconds * 1e3:.2f}", f"{seconds / floor:.2f}", f"{extra / 2**30:.2f}"]
    return [f"{forward * 1e3:.2f}", bandwidth, *both]


def _seconds(call: Call) -> float:
    def finished() -> None:
        call()
        torch.cuda.synchronize()

    finished()
    return in_turns([finished], repeats=3)[0]


def _extra_bytes(step: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = sum(result.nbytes for result in step())
    return torch.cuda.max_memory_allocated() - before - gradients


def _contenders(own: Loss, plain: Loss) -> dict[str, Loss]:
    return {"natloss": own, "torch": plain, "torch.compile": torch.compile(plain, dynamic=False)}


def _from_logits(device: str, rows: int, classes: int) -> Iterator[Work]:
    z = torch.randn(rows, classes, device=device, dtype=torch.bfloat16)
    y, teacher = torch.randint(classes, (rows,), device=device), torch.randn_like(z)
    work = partial(Work, trained=[z], floor_name="a copy", floor=partial(z.clone().copy_, z))

    def entropy(z: Tensor) -> Tensor:
        logs = z.float().log_softmax(1)
        return -(logs.exp() * logs).sum(1).mean()

    def kl(z: Tensor, teacher: Tensor) -> Tensor:
        q, p = (logits.float().log_softmax(1) for logits in (z, teacher))
        return functional.kl_div(q, p, reduction="batchmean", log_target=True)

    losses = _contenders(
        lambda z, y: nl.cross_entropy(y, nl.Logits(z), reduction="mean"),
        lambda z, y: functional.cross_entropy(z.float(), y),
    )
    divergences = _contenders(
        lambda z, teacher: nl.kl_divergence(nl.Logits(teacher), nl.Logits(z), reduction="mean"), kl
    )
    with suppress(ImportError):
        from liger_kernel import transformers as liger  # noqa: PLC0415

        losses["Liger"] = liger.LigerCrossEntropyLoss()
        liger_kl = liger.LigerKLDIVLoss(reduction="batchmean", log_target=True)
        divergences["Liger"] = lambda *pair: liger_kl(*(z.float().log_softmax(1) for z in pair))
    entropies = _contenders(lambda z: nl.entropy(nl.Logits(z), reduction="mean"), entropy)
    yield work("Cross-entropy", losses, others=[y])
    yield work("Entropy", entropies, others=[])
    yield work("KL", divergences, others=[teacher])


def _from_head(device: str, rows: int, width: int, classes: int) -> Work:
    features = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
    weight = torch.randn(classes, width, device=device, dtype=torch.bfloat16) / width**0.5
    y = torch.randint(classes, (rows,), device=device)

    def products() -> list[Tensor]:
        logits = features @ weight.T
        return [logits @ weight, logits.T @ features]

    losses = _contenders(
        lambda x, w, y: nl.cross_entropy(y, nl.Linear(x, w), reduction="mean"),
        lambda x, w, y: functional.cross_entropy((x @ w.T).float(), y),
    )
    with suppress(ImportError):
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss  # noqa: PLC0415

        liger = LigerFusedLinearCrossEntropyLoss()
        losses["Liger"] = lambda x, w, y: liger(w, x, y)
    with suppress(ImportError):
        from cut_cross_entropy import linear_cross_entropy  # noqa: PLC0415

        losses["Cut Cross-Entropy"] = linear_cross_entropy
    return Work("`Linear`", losses, [features, weight], [y], "three products", products)
