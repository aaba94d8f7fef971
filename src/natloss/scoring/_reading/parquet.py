"""Parquet, read by a process of its own.

On a damaged file Polars may print a panic or abort, and Python can prevent neither.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from natloss._reporting.text import damaged
from natloss.scoring._reading import frames
from natloss.scoring._reading.table import Table

_WORKER = Path(__file__).with_name("parquet_worker.py")


class Reader:
    """Reads any number of files, one batch at a time. Its process ends with `resources`."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources, self._turn = resources, threading.Lock()

    def read(self, source: str, file: str | bytes) -> Table:
        """A table of the file that has this path, or this content."""
        number, total, cells_in_row = self._ask(source, file)
        step = max(frames.BATCH_CELLS // cells_in_row, 16)

        def batches() -> Iterator[Any]:
            for start in range(0, total, step):
                frame = self._ask(source, (number, start, step))
                if frame.height != min(step, total - start):
                    cause = f"it gave {start + frame.height:,} rows of {total:,}"
                    raise damaged(source, "Parquet file", cause)
                yield frame

        return frames.of_frames(source, batches(), total)

    @cached_property
    def _worker(self) -> subprocess.Popen[bytes]:
        worker = subprocess.Popen(
            [sys.executable, "-P", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        self._resources.enter_context(suppress(BrokenPipeError))
        self._resources.enter_context(worker)
        self._resources.callback(worker.kill)
        return worker

    def _ask(self, source: str, request: object) -> Any:
        """The worker's answer. Refuses the file if that is an error, or never comes."""
        worker = self._worker
        assert worker.stdin is not None and worker.stdout is not None
        try:
            with self._turn:
                pickle.dump(request, worker.stdin)
                worker.stdin.flush()
                answer = pickle.load(worker.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            answer = f"the process that was reading it ended with status {worker.wait()}"
        if isinstance(answer, str):
            raise damaged(source, "Parquet file", answer)
        return answer
