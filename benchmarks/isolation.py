"""Runs tasks in other processes, so that a crash, a hang or a spoilt GPU context stops no other."""

import multiprocessing
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# After so many tasks of one group have hung, the rest of it would only use up the time.
_MOST_HANGS = 2


class Task(NamedTuple):
    """A named piece of work for another process."""

    name: str
    #: Tasks of one group run the same code.
    group: str
    #: It must be picklable. An `AssertionError` means a wrong result, and leaves the process fit.
    run: Callable[[], Any]


class Outcome(NamedTuple):
    """What a task returned, or why it failed."""

    value: Any = None
    #: One line, which is empty if the task passed.
    failure: str = ""
    details: str = ""


NO_TIME = Outcome(failure="not finished, as the time was up")
_LEFT_OUT = Outcome(failure="not run, as tasks like it hung")


class Runner:
    """Runs tasks on workers, and gives each outcome to `record`, from one thread at a time."""

    def __init__(self, record: Callable[[Task, Outcome], None], seconds_each: float) -> None:
        self._record, self._seconds_each = record, seconds_each
        self._hung = Outcome(failure=f"hung: it had not ended after {seconds_each:g} s")
        self._lock, self._hangs = threading.Lock(), Counter[str]()

    def run(self, chains: Sequence[Sequence[Task]], workers: int, deadline: float) -> None:
        """Run each chain's tasks in turn on one worker, until a time of `time.monotonic`.

        A chain's later tasks build on its first, so they are left out if that hangs.
        """
        waiting = deque(chain for chain in chains if chain)
        work = partial(self._work, waiting, deadline)
        threads = [threading.Thread(target=work, daemon=True) for _ in range(workers)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _work(self, waiting: deque[Sequence[Task]], deadline: float) -> None:
        worker = _Worker()
        try:
            while True:
                with self._lock:
                    if not waiting:
                        return
                    first, *later = waiting.popleft()
                outcome = self._recorded(first, self._attempt(worker, first, deadline))
                is_stuck = outcome in (self._hung, _LEFT_OUT)
                for task in later:
                    outcome = _LEFT_OUT if is_stuck else self._attempt(worker, task, deadline)
                    self._recorded(task, outcome)
        finally:
            worker.stop()

    def _attempt(self, worker: "_Worker", task: Task, deadline: float) -> Outcome:
        if time.monotonic() >= deadline:
            return NO_TIME
        if self._hangs[task.group] >= _MOST_HANGS:
            return _LEFT_OUT
        try:
            return worker.run(task, deadline, self._seconds_each)
        except TimeoutError:
            worker.stop()
            return NO_TIME if time.monotonic() >= deadline else self._hung
        except (EOFError, OSError):
            return Outcome(failure=f"its process died with status {worker.stop()}")

    def _recorded(self, task: Task, outcome: Outcome) -> Outcome:
        with self._lock:
            self._hangs[task.group] += outcome == self._hung
            self._record(task, outcome)
        return outcome


class _Worker:
    """A process that is started when it is needed, and replaced after an error."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, task: Task, deadline: float, seconds: float) -> Outcome:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._connection.send(task.run)
        self._receive(deadline)  # its imports are done, and do not count against `seconds`
        outcome, is_fit = self._receive(min(deadline, time.monotonic() + seconds))
        if not is_fit:
            self.stop()
        return outcome

    def stop(self) -> int | None:
        """End the process, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._connection.close()
        process.join(0.5)
        process.kill()
        process.join(5)
        return process.exitcode

    def _receive(self, until: float) -> Any:
        if not self._connection.poll(max(until - time.monotonic(), 0)):
            raise TimeoutError
        return self._connection.recv()


def _serve(connection: Connection) -> None:
    while True:
        try:
            run = connection.recv()
        except EOFError:
            return
        connection.send("started")
        try:
            reply = Outcome(run()), True
        except Exception as error:  # noqa: BLE001 - any failure is a result
            failure = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            is_wrong = isinstance(error, AssertionError)
            reply = Outcome(None, failure, "" if is_wrong else traceback.format_exc()), is_wrong
        connection.send(reply)
