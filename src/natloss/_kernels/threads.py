"""A thread pool that several callers can share, and that a forked child starts afresh.

Numba's own pool will not do: depending on its layer, it aborts on concurrent calls or after fork.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from natloss._kernels.thread_count import get_num_threads, set_num_threads

# Pickles of format 1 name the last two here.
__all__ = ["for_each", "get_num_threads", "set_num_threads"]


class _Work:
    """Numbered tasks, which any thread may take. A helper that comes late finds none left."""

    def __init__(self, task: Callable[[int], None], count: int) -> None:
        self._task: Callable[[int], None] | None = task
        self._numbers = deque(range(count))
        # Each helper holds one while it works. A `Condition` would cost as much as a small block.
        self._busy: list[threading.Lock] = []
        self.error: BaseException | None = None

    def take_tasks(self) -> None:
        while (task := self._task) is not None:
            try:
                number = self._numbers.popleft()
            except IndexError:
                return
            task(number)

    def help(self) -> None:
        busy = threading.Lock()
        with busy:
            self._busy.append(busy)
            try:
                self.take_tasks()
            except BaseException as error:  # noqa: BLE001 - raised again by the caller
                self.error, self._task = error, None

    def close(self) -> None:
        self._task = None  # also frees the caller's arrays from a helper's queue
        for busy in self._busy:
            with busy:
                pass


class _Pool:
    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._queue: SimpleQueue[_Work] = SimpleQueue()
        self._growing = threading.Lock()
        self._size = 0

    def offer(self, work: _Work, helpers: int) -> None:
        with self._growing:
            while self._size < helpers:
                try:
                    threading.Thread(target=self._serve, name="natloss", daemon=True).start()
                except RuntimeError:  # at exit, or at a limit on threads: the caller does the rest
                    break
                self._size += 1
        for _ in range(min(helpers, self._size)):
            self._queue.put(work)

    def _serve(self) -> None:
        while True:
            self._queue.get().help()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget_threads)


def for_each(task: Callable[[int], None], count: int, threads: int | None = None) -> None:
    """Run `task(0)` to `task(count - 1)`, the calling thread taking its share."""
    helpers = min(threads or get_num_threads(), count) - 1 if count > 1 else 0
    if helpers == 0:
        for number in range(count):
            task(number)
        return
    work = _Work(task, count)
    try:
        _pool.offer(work, helpers)
        work.take_tasks()
    finally:
        work.close()
    if work.error is not None:
        raise work.error
