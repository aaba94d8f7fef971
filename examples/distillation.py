"""Distil a wide head into a narrow one. Neither head's logits are ever whole."""

from collections.abc import Callable

import torch
from torch import nn

import natloss as nl

INPUTS, CLASSES, TEMPERATURE = 16, 500, 2.0


def network(width: int) -> tuple[nn.Module, nn.Linear]:
    return nn.Sequential(nn.Linear(INPUTS, width), nn.Tanh()), nn.Linear(width, CLASSES)


def loss(
    taught: torch.Tensor, teacher: nn.Linear, learnt: torch.Tensor, student: nn.Linear
) -> torch.Tensor:
    with torch.no_grad():  # detaches the teacher, so its gradients cost no product
        p = nl.Linear(taught, teacher.weight, teacher.bias, temperature=TEMPERATURE)
    q = nl.Linear(learnt, student.weight, student.bias, temperature=TEMPERATURE)
    return nl.kl_divergence(p, q, reduction="mean") * TEMPERATURE**2


def train(loss: Callable[..., torch.Tensor] = loss, steps: int = 100) -> list[float]:
    torch.manual_seed(0)
    (teacher_body, teacher), (student_body, student) = network(96), network(24)
    nn.init.normal_(teacher.weight, std=0.5)  # a teacher with opinions
    optimiser = torch.optim.Adam([*student_body.parameters(), *student.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        inputs = torch.randn(256, INPUTS)
        value = loss(teacher_body(inputs), teacher, student_body(inputs), student)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    for step, value in list(enumerate(train()))[::11]:
        print(f"step {step:3}: loss {value:.3f}")
