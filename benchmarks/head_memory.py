"""Peak memory of a head's loss and gradients, beyond its inputs and the gradients themselves.

Each figure comes from a process of its own, through Linux's count of resident pages.
"""

import re
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import training
from benchmarks.timing import THREADS

_LIBRARIES = ["natloss", "torch.compile", "torch chunked", "torch"]


def table() -> list[list[str]]:
    def measured(library: str, rows: int) -> str:
        command = [sys.executable, "-m", __name__, library, str(rows)]
        return f"{int(subprocess.check_output(command)) / 2**20:.0f}"

    rows = training.ROWS
    return [
        ["Rows", "natloss", *_LIBRARIES[1:]],
        [str(rows), *(measured(library, rows) for library in _LIBRARIES)],
        [str(10 * rows), measured("natloss", 10 * rows), *[""] * 3],
    ]


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    call()
    return _resident("VmHWM") - before


def _extra_bytes(library: str, rows: int) -> int:
    torch.set_num_threads(THREADS)
    loss = training.fused_loss if library == "natloss" else training.head_peers()[library]
    (features, weight), y = training.head(rows), torch.randint(training.CLASSES, (rows,))
    # The first call loads or compiles code. Only `torch.compile` needs it at full size.
    first = slice(None if library == "torch.compile" else 2)
    training.with_backward(loss, [features[first], weight], y[first])()
    call = training.with_backward(loss, [features, weight], y)
    return peak_growth(call) - features.nbytes - weight.nbytes


if __name__ == "__main__":
    print(_extra_bytes(sys.argv[1], int(sys.argv[2])))
