"""Starts the kernels for the logits beside a `TopK`, and checks them: see `protocol.Unlisted`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu.self_check import require_close


def gather(
    logits: Tensor,
    classes: Tensor,
    table: Tensor,
    temperature: float,
    rows: Tensor,
    in_float64: bool,
) -> None:
    _start("gather_kernel", logits, classes, table, temperature, rows.view(torch.int8), in_float64)


def scatter(
    logits: Tensor, classes: Tensor, table: Tensor, temperature: float, out: Tensor
) -> None:
    _start("scatter_kernel", logits, classes, table, temperature, out, out.stride(0))


def check(dtype: torch.dtype, device: torch.device) -> None:
    """Raise `ArithmeticError` if the kernels disagree with torch, on rows of several tiles."""
    logits = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 4201))).to(dtype)
    logits[0, -1], logits[1, :3000] = 200, -math.inf
    classes = torch.tensor([[7, 2048, 4200], [0, 3001, 3002]], device="cpu")
    listed, others = logits.gather(1, classes), logits.double().scatter(1, classes, -math.inf)
    top = others.amax(1, keepdim=True)
    masses = ((others - top) / 2).exp()
    true = torch.cat([listed, top, masses.sum(1, keepdim=True)], 1).nan_to_num(neginf=-1)
    given = logits.to(device), classes.to(device)
    for in_float64 in (False, True):
        table = torch.zeros_like(true, device=device)
        gather(*given, table, 2.0, torch.ones(2, dtype=torch.bool, device=device), in_float64)
        require_close(table.nan_to_num_(neginf=-1), true, true.abs(), "the rest of a TopK")
    scatter(*given, table, 2.0, out := torch.empty_like(given[0]))
    true = (masses * true[:, -1:]).scatter(1, classes, true[:, :3])
    require_close(out, true, true.abs(), "the gradient beside a TopK")


def _start(
    name: str, logits: Tensor, classes: Tensor, table: Tensor, temperature: float, *others: Any
) -> None:
    from natloss._kernels.gpu.kernels import launching  # noqa: PLC0415 - Triton may be missing

    gain = table.new_full((), 1 / temperature)  # as an argument it would be a float32
    row = logits, logits.stride(0), logits.shape[1], classes, classes.shape[1]
    if len(logits):
        with launching.on_device(logits.device):
            launching.call_unlisted(name, (*row, table, gain, *others))
