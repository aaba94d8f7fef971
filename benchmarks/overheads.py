"""What a call costs besides its arithmetic: the first result, and scratch memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

_FIRST_CALLS = {
    "Cross-entropy": "nl.cross_entropy(y, nl.Logits(z))",
    "With its gradient": "nl.cross_entropy_and_grad(y, nl.Logits(z), reduction='mean')",
    "KL of logits": "nl.kl_divergence(nl.Logits(z), nl.Logits(z))",
}
_MEMORY_CALLS = {
    "Contiguous float32": ("float32", "nl.cross_entropy(y, nl.Logits(z), reduction='mean')"),
    "Transposed float16, capped, weighted": (
        "float16",
        "nl.cross_entropy(y, nl.Logits(z.reshape(1000, -1), axis=0, softcap=9), "
        "sample_weight=y, reduction='mean')",
    ),
}
_SET_UP = """
import numpy as np, natloss as nl
nl.set_num_threads(2)
z, y = np.ones(({rows}, 1000), "{dtype}"), np.ones({rows}, int)
"""
# The first call compiles. Dropping the threads' scratch space makes the second allocate it again.
_PEAK = """
import threading, tracemalloc
from natloss._kernels.cpu import staging
{call}
staging._local = threading.local()
tracemalloc.start()
{call}
print(tracemalloc.get_traced_memory()[1])
"""


def _python(script: str, cache: str) -> tuple[float, str]:
    start = time.perf_counter()
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_CACHE_DIR": cache}, text=True
    )
    return time.perf_counter() - start, printed


def first_results() -> list[list[str]]:
    table = [["First result", "Empty cache", "Cached"]]
    for work, call in _FIRST_CALLS.items():
        script, runs = _SET_UP.format(rows=32, dtype="float32") + call, []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                runs.append([_python(script, cache)[0] for _ in ("empty", "cached")])
        table.append(
            [work, *(f"{statistics.median(run):.2f} s" for run in zip(*runs, strict=True))]
        )
    return table


def scratch_memory() -> list[list[str]]:
    sizes = (50_000, 500_000)
    table = [["Scratch memory, both threads", *(f"{rows:,} × 1000" for rows in sizes)]]
    with tempfile.TemporaryDirectory() as cache:
        for work, (dtype, call) in _MEMORY_CALLS.items():
            scripts = (_SET_UP.format(rows=n, dtype=dtype) + _PEAK.format(call=call) for n in sizes)
            peaks = (int(_python(script, cache)[1]) for script in scripts)
            table.append([work, *(f"{peak / 1e6:.2f} MB" for peak in peaks)])
    return table
