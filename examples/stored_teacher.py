"""Store a teacher's likeliest classes once, and train a student from the file alone."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import natloss as nl

EXAMPLES, INPUTS, CLASSES, K = 4096, 16, 500, 20


def network(width: int) -> tuple[nn.Module, nn.Linear]:
    return nn.Sequential(nn.Linear(INPUTS, width), nn.Tanh()), nn.Linear(width, CLASSES)


def store_teacher(path: Path) -> None:
    (body, head), inputs = network(96), torch.randn(EXAMPLES, INPUTS)
    nn.init.normal_(head.weight, std=0.5)  # a teacher with opinions
    top = nl.top_k(nl.Linear(body(inputs), head.weight, head.bias), K)
    torch.save((inputs, top.log_probs, top.indices, top.rest), path)


def loss(teacher: nl.TopK, features: torch.Tensor, head: nn.Linear) -> torch.Tensor:
    return nl.kl_divergence(teacher, nl.Linear(features, head.weight, head.bias), reduction="mean")


def train(loss: Callable[..., torch.Tensor] = loss, steps: int = 100) -> list[float]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        store_teacher(Path(folder, "teacher.pt"))
        inputs, log_probs, indices, rest = torch.load(Path(folder, "teacher.pt"))
    teacher, (body, head) = nl.TopK(log_probs, indices, rest=rest), network(24)
    optimiser = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        batch = torch.randint(EXAMPLES, (256,))
        value = loss(teacher[batch], body(inputs[batch]), head)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    for step, value in list(enumerate(train()))[::11]:
        print(f"step {step:3}: loss {value:.3f}")
