"""Runs the Triton kernels for a test: on a GPU if there is one, and otherwise interpreted."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from natloss._kernels.gpu import backend, products
from natloss._kernels.gpu.kernels import launching
from natloss._kernels.gpu.kernels.language import IS_INTERPRETED

DEVICE = torch.device("cpu" if IS_INTERPRETED else "cuda")


class Kernels:
    """Lists the launches, and lends CPU tensors to the GPU for each, with their strides."""

    def __init__(self, monkeypatch):
        self.launches, self.memory, self._start = [], None, launching.start
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("NATLOSS_BACKEND", "triton")
        if IS_INTERPRETED:
            import simulated_gpu  # noqa: PLC0415 - it needs the interpreter

            self.memory = simulated_gpu.install(monkeypatch.setattr)
        else:
            monkeypatch.setattr("natloss._engine.plans._is_interpreting", lambda: True)
        monkeypatch.setattr(launching, "start", self._start_on_device)
        # A self-check would count as a launch, and one failure would send later tests elsewhere.
        for module in (backend, products):
            monkeypatch.setattr(module.trust, "holds", lambda *_: True)
            monkeypatch.setattr(module.trust, "give_up", _raise)

    @property
    def families(self):
        return {launch.config.family for launch in self.launches}

    def forbid_portable(self):
        def refuse(spec, *_):
            pytest.fail(f"{spec.measure} by {spec.by} went to the portable back end")

        self._monkeypatch.setattr(backend, "_run_portable", refuse)

    def _start_on_device(self, launch, device):
        self.launches.append(launch)
        if self.memory is not None:
            self.memory.allow(filter(torch.is_tensor, tree_leaves(launch.work)))
        if device.type == DEVICE.type:
            self._start(launch, device)
        else:
            start_on_copies(self._start, launch, DEVICE)


def start_on_copies(start, launch, device):
    """Tensors that share memory still do so on the device. Only the outputs' is copied back."""
    copies = {}

    def lent(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = _as_bytes(storage).to(device, copy=True)
        copy = copies[storage.data_ptr()].untyped_storage()
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        return empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())

    start(launch._replace(work=tree_map_only(torch.Tensor, lent, launch.work)), device)
    for output in filter(torch.is_tensor, tree_leaves(launch.work.outputs)):
        storage = output.untyped_storage()
        _as_bytes(storage).copy_(copies[storage.data_ptr()])


def _raise(device, part, error):
    raise error


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
