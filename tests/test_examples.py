"""The PyTorch examples learn, and start as they would with plain torch's losses."""

import runpy
from pathlib import Path

import pytest
import torch
from cases import assert_close
from torch.nn import functional

EXAMPLES = Path(__file__).parents[1] / "examples"


def next_token(features, head, targets):
    return functional.cross_entropy(head(features).mT, targets)


def distillation(taught, teacher, learnt, student):
    p, q = (teacher(taught).detach() / 2).softmax(1), (student(learnt) / 2).log_softmax(1)
    return functional.kl_div(q, p, reduction="batchmean") * 4


def stored_teacher(teacher, features, head):
    q = head(features).softmax(1).gather(1, teacher.indices)
    p, q = (
        torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in (teacher.log_probs.exp(), q)
    )
    return functional.kl_div(q.log(), p, reduction="batchmean")


def policy_gradient(features, head, actions, rewards):
    policy = torch.distributions.Categorical(logits=head(features))
    surrogate = (policy.log_prob(actions) * (rewards - rewards.mean())).mean()
    return surrogate.detach() - surrogate - rewards.mean() - 0.01 * policy.entropy().mean()


@pytest.mark.parametrize(
    ("plain", "least_fall"),
    [(next_token, 2.5), (distillation, 1.0), (stored_teacher, 1.0), (policy_gradient, 0.8)],
)
def test_the_loss_falls_and_follows_plain_torch(plain, least_fall, capsys):
    example = runpy.run_path(f"{EXAMPLES}/{plain.__name__}.py", run_name="__main__")
    assert "step  99" in capsys.readouterr().out
    losses = example["train"]()
    assert losses[0] - losses[-1] > least_fall
    assert_close(losses[:10], example["train"](plain, steps=10), 1e-4)
