"""A policy gradient with an entropy bonus, on a bandit whose right action depends on the state."""

from collections.abc import Callable

import torch
from torch import nn

import natloss as nl

STATES, ACTIONS, BONUS = 8, 20, 0.01


def loss(
    features: torch.Tensor, head: nn.Linear, actions: torch.Tensor, rewards: torch.Tensor
) -> torch.Tensor:
    """The mean reward, negated, with the policy gradient for its gradient; and the bonus."""
    summary = nl.summarize(actions, nl.Linear(features, head.weight, head.bias))
    ratio = (summary.log_prob - summary.log_prob.detach()).exp()
    baseline = rewards.mean()
    return -(ratio * (rewards - baseline) + baseline + BONUS * summary.entropy).mean()


def train(loss: Callable[..., torch.Tensor] = loss, steps: int = 100) -> list[float]:
    torch.manual_seed(0)
    body, head = nn.Embedding(STATES, 16), nn.Linear(16, ACTIONS)
    optimiser = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.02)
    losses = []
    for _ in range(steps):
        states = torch.randint(STATES, (512,))
        with torch.no_grad():
            actions = torch.multinomial(nl.softmax(head(body(states))), 1)[:, 0]
        value = loss(body(states), head, actions, (actions == 2 * states).float())
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    for step, value in list(enumerate(train()))[::11]:
        print(f"step {step:3}: loss {value:.3f}")
