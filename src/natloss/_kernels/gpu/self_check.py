"""Small passes on which a device's kernels must agree with the portable back end on the CPU.

Their rows are those that a careless compiler or an inexact instruction would spoil first:
confident, near-equal, masked, ignored, misaligned, and longer than one tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from natloss._kernels.gpu.arguments import Family
from natloss._kernels.portable import backend as portable
from natloss._kernels.protocol import ROW_TOTALS, Array, Operands, Options, Result, Spec

_ROWS, _CLASSES, _IGNORED = 4, 4201, -100
# Each back end may be 1e-5 from the truth, and may round a bfloat16 gradient its own way.
_TOLERANCE = {torch.float64: 2e-5, torch.float32: 2e-5, torch.bfloat16: 2.0**-7}
_TOLERANCE[torch.float16] = 2.0**-10


_Case = tuple[Spec, Operands, Tensor | None]


def compare(family: Family, device: torch.device, run: Callable[..., Result]) -> None:
    """Raise `ArithmeticError` if a kernel and the portable back end disagree. It waits."""
    pairs = zip(_cases(family, device), _cases(family, torch.device("cpu")), strict=True)
    for (spec, operands, out), (_, on_cpu, true_out) in pairs:
        found, expected = run(spec, operands, out), portable.run(spec, on_cpu, true_out)
        for part, true in zip(_values(spec, found), _values(spec, expected), strict=True):
            require_close(part, true, true.abs(), spec.measure)
        if out is not None and true_out is not None:
            largest = true_out.abs().amax(-1, keepdim=True)
            require_close(out, true_out, largest, f"the gradient of {spec.measure}")


def require_close(found: Tensor, expected: Tensor, scale: Tensor, name: str) -> None:
    """Raise `ArithmeticError` if any entry is off by more than its type's share of `scale`."""
    gap = (found.cpu().double() - expected.double()).abs()
    is_close = gap <= _TOLERANCE[found.dtype] * scale.double()
    is_close |= found.cpu().isnan() & expected.isnan()
    if not is_close.all():
        raise ArithmeticError(
            f"{name} is wrong in {int((~is_close).sum())} of {gap.numel()} places"
        )


def _values(spec: Spec, result: Result) -> list[Tensor]:
    return [*result.rows] if spec.reduction == "none" else [*result.sums, result.denominator]


def _cases(family: Family, device: torch.device) -> Iterator[_Case]:
    """The passes that check one family's kernel, with their tensors on that device."""

    def tensor(array: Array, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(array).to(device, dtype)

    def with_gradient(spec: Spec, operands: Operands) -> _Case:
        return spec._replace(by="q"), operands, torch.zeros_like(operands.q)

    z, noise = np.random.default_rng(0).standard_normal((2, _ROWS, _CLASSES))
    z[0, -1], z[1, :3000] = 40, -np.inf
    labels = tensor(np.array([_CLASSES - 1, 3000, 7, _IGNORED]), torch.int64)
    loss = Spec("cross_entropy", "labels", "logits", False)
    operands = Operands((_ROWS,), _CLASSES, Options(ignore=_IGNORED), labels, tensor(z))
    if family in ("single", "pair"):
        # Rows that share a program, one of them NaN, and overwritten as a head's are.
        short = tensor(noise[0, :400].reshape(40, 10).copy())
        short[5, 3] = np.nan
        options = Options(ignore=_IGNORED, smoothing=0.1 if family == "pair" else 0.0)
        spec = loss._replace(p="smoothed" if options.smoothing else "labels", by="q")
        truth = tensor(np.arange(40) % 10, torch.int64)
        yield spec, Operands((40,), 10, options, truth, short), short
    if family == "single":
        # As in training, the gradient starts from the totals that the values' pass leaves.
        totals = tensor(np.full((_ROWS, ROW_TOTALS), np.nan))
        operands = operands._replace(q=tensor(z, torch.bfloat16), row_totals=totals)
        yield loss, operands, None
        yield with_gradient(loss, operands)
    elif family == "pair":
        near = operands._replace(p=tensor(z + 1e-3 * noise + 5), options=Options())
        near.p[2, 0] = -np.inf  # this row takes the general formula
        yield loss._replace(measure="kl_divergence", p="logits"), near, None
        soft = loss._replace(p="logits", reduction="sum")
        yield with_gradient(soft, near._replace(p=tensor(z + noise)))
    elif family == "binary":
        binary = Spec("binary_cross_entropy", "probs", "logits", False)
        operands = Operands(z.shape, None, Options(), tensor(z > -1), tensor(z * 1.5))
        yield binary, operands, None
        yield with_gradient(binary, operands)
    else:
        yield Spec("denominator", "labels", None, False, "mean"), operands._replace(q=None), None
