"""Parquet, read by a process of its own.

On a damaged file Polars may print a panic or abort, and Python can prevent neither.
"""

from __future__ import annotations

import io
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from natloss._reporting.text import damaged
from natloss.scoring._reading import frames
from natloss.scoring._reading.table import Table

_WORKER = Path(__file__).with_name("parquet_worker.py")


def read(source: str, file: IO[bytes], resources: ExitStack) -> Table:
    """Read Parquet in batches, from a process that ends when `resources` is closed."""
    worker = subprocess.Popen(
        [sys.executable, "-P", _WORKER, str(frames.BATCH_CELLS)],
        stdin=subprocess.PIPE if isinstance(file, io.BytesIO) else file,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    resources.enter_context(worker)
    resources.callback(worker.kill)  # a refusal may come before the last batch
    if worker.stdin is not None:
        with suppress(BrokenPipeError), worker.stdin, file:
            worker.stdin.write(file.read())
    total = _receive(source, worker)

    def received() -> Iterator[Any]:
        done = 0
        while (frame := _receive(source, worker)) is not None:
            done += frame.height
            yield frame
        if done != total:  # a panic in one of Polars' threads only ends the batches
            raise damaged(source, "Parquet file", f"it gave {done:,} rows of {total:,}")

    return frames.of_frames(source, received(), total)


def _receive(source: str, worker: subprocess.Popen[bytes]) -> Any:
    """The worker's next message. Refuses the file if that is an error, or never comes."""
    assert worker.stdout is not None
    try:
        message = pickle.load(worker.stdout)
    except (EOFError, pickle.UnpicklingError):
        message = f"the process that was reading it ended with status {worker.wait()}"
    if isinstance(message, str):
        raise damaged(source, "Parquet file", message)
    return message
