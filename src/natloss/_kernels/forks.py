"""Makes `fork` wait for work that cannot survive it.

A child inherits the locks of threads that it does not have: Numba's, or those of modules that were
being imported.
"""

from __future__ import annotations

# Handlers run last to first. Those of `logging` take a lock that the awaited work may still need.
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_PROCESS = os.getpid()  # `import natloss` loads this module
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def is_child() -> bool:
    return os.getpid() != _FIRST_PROCESS


@contextmanager
def held_off() -> Iterator[None]:
    """One thread at a time is inside."""
    with _lock:
        yield
