"""Each measure as torch and optax users write it. Speed and accuracy use the same functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.nn import functional

from benchmarks.timing import Call


class Measure(NamedTuple):
    """Per-row results, from the prediction and then the truth."""

    torch: Callable[..., Any]
    jax: Callable[..., Any]


CROSS_ENTROPY = Measure(
    lambda z, y: functional.cross_entropy(z.float(), y, reduction="none"),
    lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z.astype(jnp.float32), y),
)
KL_OF_LOGITS = Measure(
    lambda q, p: functional.kl_div(
        q.log_softmax(-1), p.log_softmax(-1), log_target=True, reduction="none"
    ).sum(-1),
    lambda q, p: optax.losses.kl_divergence_with_log_targets(
        jax.nn.log_softmax(q), jax.nn.log_softmax(p)
    ),
)
KL_OF_PROBS_AND_LOGITS = Measure(
    lambda q, p: functional.kl_div(q.log_softmax(-1), p, reduction="none").sum(-1),
    lambda q, p: optax.losses.kl_divergence(jax.nn.log_softmax(q), p),
)
BINARY_CROSS_ENTROPY = Measure(
    lambda z, y: functional.binary_cross_entropy_with_logits(z, y, reduction="none"),
    optax.sigmoid_binary_cross_entropy,
)


def contenders(measure: Measure, *arrays: np.ndarray, result: str = "mean") -> dict[str, Call]:
    """Calls that give the "rows", their "mean", or the mean and its "gradient".

    Each library holds the data in its own arrays beforehand, so no conversion is timed.
    """
    tensors, jax_arrays = [_tensor(array) for array in arrays], [jnp.asarray(a) for a in arrays]

    def in_torch(*inputs: Any) -> Any:
        return measure.torch(*inputs) if result == "rows" else measure.torch(*inputs).mean()

    def in_jax(*inputs: Any) -> Any:
        return measure.jax(*inputs) if result == "rows" else measure.jax(*inputs).mean()

    def call_torch(function: Callable[..., Any]) -> Any:
        loss = function(*tensors)
        if result != "gradient":
            return loss
        return loss.detach(), torch.autograd.grad(loss, tensors[0])[0]

    tensors[0].requires_grad_(result == "gradient")
    torch.compiler.reset()  # past a few recompilations of one function, torch falls back to eager
    compiled = torch.compile(in_torch, dynamic=False, fullgraph=True)
    jitted = jax.jit(jax.value_and_grad(in_jax) if result == "gradient" else in_jax)
    return {
        "torch.compile": lambda: call_torch(compiled),
        "optax": lambda: jax.block_until_ready(jitted(*jax_arrays)),
        "torch": lambda: call_torch(in_torch),
    }


def _tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
