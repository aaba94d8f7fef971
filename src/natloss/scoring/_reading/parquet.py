"""Parquet, read by a process of its own.

On a damaged file Polars may print a panic or abort, and Python can prevent neither.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from natloss._reporting.text import damaged
from natloss.scoring._reading import frames
from natloss.scoring._reading.table import Table

_WORKER = Path(__file__).with_name("parquet_worker.py")


class Reader:
    """Reads any number of files, with as few processes as it can. They end with `resources`."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources, self._idle = resources, list[Any]()

    def read(self, source: str, file: str | bytes) -> Table:
        """A table of the file that has this path, or this content."""
        total, head = self._ask(source, (file, "head", frames.BATCH_CELLS))

        def batches() -> Iterator[Any]:
            yield head
            done = head.height
            for frame in self._ask(source, (file, "rest", done)) if done < total else ():
                done += frame.height
                yield frame
            if done != total:  # a panic in one of Polars' threads only ends the batches
                raise damaged(source, "Parquet file", f"it gave {done:,} rows of {total:,}")

        return frames.of_frames(source, batches(), total)

    def _ask(self, source: str, request: object) -> Iterator[Any]:
        """A worker's answers. Refuses the file if one is an error, or never comes."""
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start()
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            while not isinstance(answer := pickle.load(worker.stdout), str | None):
                yield answer
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            answer = f"the process that was reading it ended with status {worker.wait()}"
        if answer is not None:
            raise damaged(source, "Parquet file", answer)
        self._idle.append(worker)

    def _start(self) -> Any:
        worker = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._resources.enter_context(suppress(BrokenPipeError))
        self._resources.enter_context(worker)
        self._resources.callback(worker.kill)  # a refusal may come before the last batch
        return worker
