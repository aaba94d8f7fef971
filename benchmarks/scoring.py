"""`natloss score` as a whole process, beside a script of pandas and scikit-learn."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special

ROWS, CLASSES, TURNS = 10_000_000, 10, 3
_PEER = """
import sys, pandas, sklearn.metrics
table = pandas.read_csv(sys.argv[1])
print(sklearn.metrics.log_loss(table["label"], table.iloc[:, 1:]))
"""
# Linux counts a parent's memory towards a child's peak, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def table() -> list[list[str]]:
    found = [["Work", "natloss", "Its memory", "Peer", "Its memory", "Speed-up"]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.csv")
        for rows, prefix in ((ROWS, ""), (ROWS, "class"), (ROWS // 10, ""), (100, "")):
            _write(path, rows, prefix)
            own, peer = _in_turns(["-m", "natloss", "score", path, "--json"], ["-c", _PEER, path])
            if abs(json.loads(own.printed)["log_loss"] / float(peer.printed) - 1) > 1e-4:
                raise SystemExit(f"the log losses of {rows} rows differ")
            work = f"{rows:,} rows, labels as {'text' if prefix else 'numbers'}"
            found.append(
                [work, *_cells(own), *_cells(peer), f"**{peer.seconds / own.seconds:.1f}×**"]
            )
    (run,) = _in_turns(["-m", "natloss", "--help"])
    return [*found, ["`--help`", *_cells(run), "", "", ""]]


def _cells(run: Run) -> list[str]:
    return [f"{run.seconds:.2f} s", f"{run.megabytes:.0f} MB"]


def _write(path: Path, rows: int, prefix: str) -> None:
    rng, names = np.random.default_rng(0), [f"{prefix}{k}" for k in range(CLASSES)]
    with path.open("wb") as file:
        for start in range(0, rows, 10**6):
            z = 1.5 * rng.standard_normal((min(rows, 10**6), CLASSES))
            labels = pl.Series("label", names).gather((z + rng.gumbel(size=z.shape)).argmax(axis=1))
            frame = pl.DataFrame(special.softmax(z, axis=1), schema=names).insert_column(0, labels)
            frame.write_csv(file, include_header=not start, float_precision=6)
        os.fsync(file.fileno())


def _in_turns(*commands: list) -> list[Run]:
    _run(commands[0])  # fills the kernel cache
    turns = [list(map(_run, commands)) for _ in range(TURNS)]
    return [
        Run(
            statistics.median(r.seconds for r in runs),
            max(r.megabytes for r in runs),
            runs[0].printed,
        )
        for runs in zip(*turns, strict=True)
    ]


def _run(arguments: list) -> Run:
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, "-W", "ignore", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return Run(time.perf_counter() - start, int(done.stderr.split()[-1]) * 1024 / 1e6, done.stdout)
