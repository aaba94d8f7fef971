"""Runs tasks in other processes, so that a crash, a hang or a spoilt GPU context stops no other."""

import multiprocessing
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# After so many tasks of one group have hung, the rest of it would only use up the time.
_MOST_HANGS = 2


class Task(NamedTuple):
    name: str
    #: Tasks of one group run the same code.
    group: str
    #: It must be picklable. An `AssertionError` means a wrong result, and leaves the process fit.
    run: Callable[[], Any]


class Outcome(NamedTuple):
    value: Any = None
    #: One line, which is empty if the task passed.
    failure: str = ""
    details: str = ""


NO_TIME = Outcome(failure="not finished, as the time was up")


def run_all(
    chains: Sequence[Sequence[Task]],
    record: Callable[[Task, Outcome], None],
    *,
    workers: int,
    deadline: float,
    seconds_each: float,
) -> None:
    """Run each chain's tasks in turn on one worker, and `record` each outcome as it comes.

    `deadline` is a time of `time.monotonic`. `record` is called by one thread at a time.
    """
    waiting, lock, hangs = iter(chains), threading.Lock(), Counter[str]()

    def take() -> Sequence[Task] | None:
        with lock:
            return next(waiting, None)

    def attempt(worker: _Worker, task: Task) -> Outcome:
        if hangs[task.group] >= _MOST_HANGS:
            return Outcome(failure=f"not run, as other tasks of {task.group} hung")
        try:
            return worker.run(task, deadline, seconds_each)
        except TimeoutError:
            worker.stop()
            if time.monotonic() >= deadline:
                return NO_TIME
            with lock:
                hangs[task.group] += 1
            return Outcome(failure=f"hung: it had not ended after {seconds_each:g} s")
        except (EOFError, OSError):
            return Outcome(failure=f"its process died with status {worker.stop()}")

    def work() -> None:
        worker = _Worker()
        try:
            for chain in iter(take, None):
                for task in chain:
                    outcome = attempt(worker, task) if time.monotonic() < deadline else NO_TIME
                    with lock:
                        record(task, outcome)
        finally:
            worker.stop()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(workers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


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
