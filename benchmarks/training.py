"""The work on tensors that is timed: a loss and its backward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import natloss as nl
from benchmarks.contests import SHAPES, name_of
from benchmarks.timing import Call, Contest
from natloss._engine.linear import cpu_products

ROWS, WIDTH, CLASSES = 2048, 768, 50257
IGNORED = -100

Loss = Callable[..., Tensor]


def head(rows: int = ROWS) -> tuple[Tensor, Tensor]:
    """Features and a weight whose logits are about standard normal."""
    return torch.randn(rows, WIDTH), torch.randn(CLASSES, WIDTH) / WIDTH**0.5


def with_backward(loss: Loss, trained: list[Tensor], *others: Tensor) -> Call:
    leaves = [tensor.detach().requires_grad_() for tensor in trained]

    def call() -> Any:
        value = loss(*leaves, *others)
        return value.detach(), *torch.autograd.grad(value, leaves)

    return call


def compiled(loss: Loss) -> Loss:
    torch.compiler.reset()  # past a few recompilations of one function, torch falls back to eager
    return torch.compile(loss, dynamic=False, fullgraph=True)


def fused_loss(features: Tensor, weight: Tensor, y: Tensor) -> Tensor:
    truth = nl.Labels(y, ignore=IGNORED)
    return nl.cross_entropy(truth, nl.Linear(features, weight), reduction="mean")


def head_peers() -> dict[str, Loss]:
    def unfused(features: Tensor, weight: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(features @ weight.T, y)

    options = torch.nn.LinearCrossEntropyOptions()
    chunked = partial(functional.linear_cross_entropy, options=options)
    return {"torch.compile": compiled(unfused), "torch chunked": chunked, "torch": unfused}


def _bare_products(*heads: tuple[Tensor, Tensor]) -> list[Call]:
    """Each head's logits and the last one's gradients, into memory that is already in use."""
    features, weight = heads[-1]
    logits = torch.ones(ROWS, CLASSES)
    products = [(own_features, own_weight.T, logits) for own_features, own_weight in heads]
    products += [(logits, weight, features.clone()), (logits.T, features, weight.clone())]
    return [
        lambda: [np.matmul(a.numpy(), b.numpy(), out=out.numpy()) for a, b, out in products],
        lambda: [torch.mm(a, b, out=out) for a, b, out in products],
    ]


def _from_logits(work: str, shape: tuple[int, int], loss: Loss) -> Contest:
    z, y = torch.randn(shape), torch.randint(shape[1], shape[:1])
    rivals = {"torch.compile": compiled(_plain_loss), "torch": _plain_loss}
    peers = {name: with_backward(rival, [z], y) for name, rival in rivals.items()}
    return Contest(work, name_of(shape), with_backward(loss, [z], y), peers)


def _plain_loss(z: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(z, y)


def _own_loss(z: Tensor, y: Tensor) -> Tensor:
    return nl.cross_entropy(y, nl.Logits(z), reduction="mean")


def from_logits() -> Iterator[Contest]:
    for shape in SHAPES:
        yield _from_logits("Loss and backward", shape, _own_loss)


def from_top_k() -> Iterator[Contest]:
    """KL from a teacher's top 64. Its floor is natloss's cross-entropy with labels."""
    logits, y, student = torch.randn(SHAPES[0]), torch.randint(SHAPES[0][1], (ROWS,)), head()
    for tensors, shape, wrap, of_labels in (
        ([logits], SHAPES[0], nl.Logits, _own_loss),
        ([*student], (ROWS, WIDTH, CLASSES), nl.Linear, fused_loss),
    ):
        teacher = nl.top_k(wrap(3 * tensors[0].flip(0), *tensors[1:]), 64)

        def own(*tensors: Tensor, teacher: nl.TopK = teacher, wrap: Any = wrap) -> Tensor:
            return nl.kl_divergence(teacher, wrap(*tensors), reduction="mean")

        def plain(*tensors: Tensor, teacher: nl.TopK = teacher) -> Tensor:
            z = tensors[0] if len(tensors) == 1 else functional.linear(*tensors)
            rest = z.scatter(1, teacher.indices, -torch.inf).logsumexp(1, keepdim=True)
            q = torch.cat([z.gather(1, teacher.indices), rest], 1).log_softmax(1)
            p = torch.cat([teacher.log_probs, teacher.rest[:, None]], 1)
            return functional.kl_div(q, p, reduction="batchmean", log_target=True)

        rivals = {"torch.compile": compiled(plain), "torch": plain}
        yield Contest(
            f"KL from a top 64 to `{wrap.__name__}`",
            name_of(shape),
            with_backward(own, tensors),
            {name: with_backward(rival, tensors) for name, rival in rivals.items()},
            [with_backward(of_labels, tensors, y)],
            floor_name="with labels",
        )


def from_bfloat16_heads() -> Iterator[Contest]:
    """Only where the processor has such products: without them, torch's take minutes."""
    if not cpu_products._has_bfloat16_products():
        return
    rows = ROWS // 2
    student, y = [tensor.bfloat16() for tensor in head(rows)], torch.randint(CLASSES, (rows,))

    def unfused(features: Tensor, weight: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy((features @ weight.T).float(), y)

    rivals = {"torch.compile": compiled(unfused), "torch": unfused}
    peers = {name: with_backward(rival, student, y) for name, rival in rivals.items()}
    own, shape = with_backward(fused_loss, student, y), name_of((rows, WIDTH, CLASSES))
    yield Contest("`Linear`, bfloat16", shape, own, peers)


def from_heads() -> Iterator[Contest]:
    student, y = head(), torch.randint(CLASSES, (ROWS,))
    shape, whole = name_of((ROWS, WIDTH, CLASSES)), with_backward(fused_loss, [*student], y)

    def peers(labels: Tensor) -> dict[str, Call]:
        return {name: with_backward(f, [*student], labels) for name, f in head_peers().items()}

    floors = _bare_products(student)
    yield Contest("`Linear`", shape, whole, peers(y), floors, floor_name="three products")

    few = torch.where(torch.randperm(ROWS) < ROWS // 4, y, IGNORED)
    own = with_backward(fused_loss, [*student], few)
    yield Contest("75% of rows ignored", shape, own, peers(few), [whole], floor_name="all rows")

    def fused(*tensors: Tensor) -> Tensor:
        return nl.kl_divergence(nl.Linear(*tensors[2:]), nl.Linear(*tensors[:2]), reduction="mean")

    def unfused(*tensors: Tensor) -> Tensor:
        q, p = ((a @ b.T).log_softmax(1) for a, b in (tensors[:2], tensors[2:]))
        return functional.kl_div(q, p, reduction="batchmean", log_target=True)

    teacher, rivals = head(), {"torch.compile": compiled(unfused), "torch": unfused}
    yield Contest(
        "KL between two heads",
        shape,
        with_backward(fused, [*student], *teacher),
        {name: with_backward(rival, [*student], *teacher) for name, rival in rivals.items()},
        _bare_products(teacher, student),
        floor_name="four products",
    )
