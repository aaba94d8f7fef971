"""Remembers, for each device, whether a fast path has passed its checks there."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from natloss._kernels.portable import devices


class Trust:
    def __init__(self, subject: str, fallback: str) -> None:
        self._subject, self._fallback = subject, fallback
        self._passed: set[tuple[torch.device, Hashable]] = set()
        self._failed: set[torch.device] = set()
        self._lock = threading.RLock()

    def holds(self, device: torch.device, part: Hashable, check: Callable[[], None]) -> bool:
        """`check` raises if that part is wrong. It runs once, but not during a graph's capture."""
        if (device, part) not in self._passed and devices.can_wait(device):
            with self._lock, self.lost_on_error(device):
                if device not in self._failed and (device, part) not in self._passed:
                    check()
                    self._passed.add((device, part))
        return device not in self._failed and (device, part) in self._passed

    @contextmanager
    def lost_on_error(self, device: torch.device) -> Iterator[None]:
        """An error becomes one warning. A lack of memory is no fault of the path, and is raised."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - a compiler or driver may raise anything
            with self._lock:
                is_first = device not in self._failed
                self._failed.add(device)
            if is_first:
                warnings.warn(
                    f"natloss's {self._subject} failed on {device}, so it uses {self._fallback}. "
                    "Set NATLOSS_BACKEND=portable to choose that without this warning. The cause: "
                    f"{type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=3,
                )
