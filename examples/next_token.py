"""Train a small next-character model, without ever holding all its logits."""

from collections.abc import Callable

import torch
from torch import nn

import natloss as nl

TEXT = (
    "a good forecast is seldom surprised. a bad forecast is often surprised. "
    "the loss is the surprise, on average, and training makes it smaller. "
)
LETTERS = sorted(set(TEXT))
PADDING = -100


class Model(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(LETTERS), width)
        self.body = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, len(LETTERS))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The head's input, not its output."""
        features: torch.Tensor = self.body(self.embedding(tokens))[0]
        return features


def loss(features: torch.Tensor, head: nn.Linear, targets: torch.Tensor) -> torch.Tensor:
    truth = nl.Labels(targets, ignore=PADDING)
    return nl.cross_entropy(truth, nl.Linear(features, head.weight, head.bias), reduction="mean")


def train(loss: Callable[..., torch.Tensor] = loss, steps: int = 100) -> list[float]:
    torch.manual_seed(0)
    sentences = [torch.tensor([LETTERS.index(c) for c in s]) for s in TEXT.split(". ") if s]
    tokens = nn.utils.rnn.pad_sequence([s[:-1] for s in sentences], batch_first=True)
    targets = nn.utils.rnn.pad_sequence([s[1:] for s in sentences], True, PADDING)
    model, losses = Model(), []
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        value = loss(model(tokens), model.head, targets)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    for step, value in list(enumerate(train()))[::11]:
        print(f"step {step:3}: {value:.3f} nats a character")
