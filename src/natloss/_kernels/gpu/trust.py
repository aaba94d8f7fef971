"""Remembers, for each device, which parts of a fast path have passed or failed there."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable

import torch

from natloss._kernels.portable import devices


class Trust:
    """The parts that have passed or failed on each device. A failure warns once, and is final."""

    def __init__(self, fallback: str) -> None:
        self._fallback = fallback
        self._passed: set[tuple[torch.device, Hashable]] = set()
        self.failed: set[tuple[torch.device, Hashable]] = set()
        self._lock = threading.RLock()

    def holds(self, device: torch.device, part: str, check: Callable[[], object]) -> bool:
        """Whether the part has passed `check`, which runs once, and never during graph capture."""
        key = device, part
        if key not in self._passed and key not in self.failed and devices.can_wait(device):
            with self._lock:
                if key not in self._passed and key not in self.failed:
                    try:
                        check()
                    except Exception as error:  # noqa: BLE001 - a compiler may raise anything
                        self.give_up(device, part, error)
                    else:
                        self._passed.add(key)
        return key in self._passed

    def give_up(self, device: torch.device, part: Hashable, error: Exception) -> None:
        """Record a failure and warn of it. A lack of memory is not the part's fault, and raises."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        with self._lock:
            is_first = (device, part) not in self.failed
            self.failed.add((device, part))
        if is_first:
            warnings.warn(
                f"natloss cannot use {part} on {device}, so that work goes to {self._fallback}. "
                "Set NATLOSS_BACKEND=portable to choose that for all work, without this warning. "
                f"The cause: {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
