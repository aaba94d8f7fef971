"""Reads and limits the thread count of BLAS, which is one number for the whole process.

threadpoolctl cannot see Apple's Accelerate. There a limit does nothing, which may cost time but
changes no more than the rounding of a product.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from natloss._kernels import forks, versions


def _libraries() -> list[Any]:
    """Each BLAS that is loaded: NumPy's, and SciPy's from the first product on."""
    return _found("scipy.linalg.cython_blas" in sys.modules)


@cache
@forks.held_off()
def _found(has_scipy: bool) -> list[Any]:
    from threadpoolctl import ThreadpoolController  # noqa: PLC0415

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _Limits:
    """The limits that natloss's callers have asked for. The latest holds, while any remain."""

    def __init__(self) -> None:
        self._applied: tuple[int | None, int] = None, 0
        #: For each library: the count that the user gave it, and the one that we left it with.
        self._counts: dict[str, tuple[int, int]] = {}
        self.forget_callers()

    def forget_callers(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[object, int] = {}

    @contextmanager
    def limited_to(self, count: int) -> Iterator[None]:
        """Give BLAS so many threads inside the block."""
        caller, libraries = object(), _libraries()
        try:
            with self._lock:
                self._requests[caller] = count
                self._apply(libraries)
            yield
        finally:
            with self._lock:
                self._requests.pop(caller, None)
                self._apply(libraries)

    def set_by_user(self) -> list[int]:
        """Each threaded library's count, as `threadpool_limits` or the environment has set it."""
        threaded = list(filter(_has_threads, _libraries()))
        with self._lock:
            return list(map(self._users_count, threaded))

    def _users_count(self, library: Any) -> int:
        current: int = library.get_num_threads()
        users, ours = self._counts.get(library.filepath, (current, current))
        return users if current == ours else current

    def _apply(self, libraries: list[Any]) -> None:
        count = next(reversed(self._requests.values()), None)
        if (count, len(libraries)) == self._applied:
            return
        self._applied = count, len(libraries)
        for library in libraries:
            users = self._users_count(library)
            wanted = count or users
            if not versions.can_add_blas_threads(library.internal_api, library.version):
                wanted = min(wanted, users)
            if wanted != library.get_num_threads():
                library.set_num_threads(wanted)
                # threadpoolctl ignores all threads but the first to set it, until that lets go.
                getattr(library, "clear_controlling_thread", lambda: None)()
            self._counts[library.filepath] = users, library.get_num_threads()


def _has_threads(library: Any) -> bool:
    """Whether a count of 1 would be a limit, and not how the library is built or starts."""
    return library.internal_api != "blis" and getattr(library, "threading_layer", "") != "disabled"


_limits = _Limits()
limited_to, set_by_user = _limits.limited_to, _limits.set_by_user
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limits.forget_callers)
