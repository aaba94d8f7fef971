"""Sends tests written for NumPy through tensors, so that one suite holds every back end."""

import numpy as np
import torch

from natloss import _engine
from natloss._engine import tensors
from natloss._kernels import arrays
from natloss._kernels.portable import devices

# Test processes share the cores, and threads of torch's that spin would slow them tenfold.
torch.set_num_threads(1)


def choose(name, monkeypatch):
    """For calls on tensors. The last stands for a device such as Apple's."""
    assert name in ("numba", "triton", "portable", "portable without float64")
    monkeypatch.setenv("NATLOSS_BACKEND", "" if name == "numba" else name.split()[0])
    if name == "portable without float64":
        monkeypatch.setattr(devices, "has_float64", lambda device: False)


def reroute(monkeypatch):
    """From now on, arrays go in and come out as they do for NumPy, but are tensors in between."""
    monkeypatch.setattr(_engine, "evaluate", _evaluate)
    monkeypatch.setattr(_engine, "evaluate_with_gradient", _evaluate_with_gradient)


def _evaluate(spec, operands):
    side = "p" if operands.q is None else "q"
    if side == "q" or operands.options.columns is None:
        operands = operands._replace(**{side: arrays.from_numpy(operands.array(side))})
    elif operands.sample_weight is None:
        operands = operands._replace(sample_weight=torch.ones(operands.batch))
    return tuple(map(_as_result, tensors.evaluate(spec, operands)))


def _evaluate_with_gradient(spec, operands):
    leaves = {
        name: arrays.from_numpy(array if arrays.is_float(array) else array.astype(spec.dtype))
        for name in ("q", "q_weight", "q_bias")
        if (array := operands.array(name)) is not None
    }
    for leaf in leaves.values():
        leaf.requires_grad_()
    (loss,) = tensors.evaluate(spec, operands._replace(**leaves))
    gradients = torch.autograd.grad(loss.sum(), list(leaves.values()))
    return _as_result(loss), list(map(arrays.as_numpy, gradients))


def _as_result(tensor):
    return np.array(arrays.as_numpy(tensor))[()]
