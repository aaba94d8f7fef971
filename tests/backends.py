"""Sends tests written for NumPy through tensors, so that one suite holds every back end."""

import dataclasses

import numpy as np
import torch

from natloss import _arrays, _engine
from natloss._engine import jobs, tensors
from natloss._engine.tensors.adoption import from_numpy
from natloss._kernels.portable import devices
from natloss._kernels.protocol import Head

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


def _evaluate(job):
    side = "p" if job.q is None else "q"
    operand = job.side(side)
    if operand.columns is None:
        job = dataclasses.replace(job, **{side: _as_tensors(operand)})
    elif job.sample_weight is None:
        job.sample_weight = torch.ones(job.batch)
    return tuple(map(_as_result, tensors.evaluate(job)))


def _evaluate_with_gradient(job):
    job.q = _as_tensors(job.q, differentiable_as=job.dtype)
    (loss,) = tensors.evaluate(job)
    leaves = [part for part in jobs.arrays_of(job)[jobs.Q_PARTS] if part is not None]
    return _as_result(loss), list(map(_arrays.as_numpy, torch.autograd.grad(loss.sum(), leaves)))


def _as_tensors(operand, differentiable_as=None):
    def convert(array):
        if array is None or differentiable_as is None:
            return array if array is None else from_numpy(array)
        floats = array if _arrays.is_float(array) else array.astype(differentiable_as)
        return from_numpy(floats).requires_grad_()

    head = operand.head and Head(*map(convert, operand.head[:2]), operand.head.round_logits)
    return dataclasses.replace(operand, array=convert(operand.array), head=head)


def _as_result(tensor):
    return np.array(_arrays.as_numpy(tensor))[()]
