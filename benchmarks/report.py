"""Tables, written between the markers of a page in docs/."""

import platform
import re
import statistics
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from benchmarks.timing import THREADS, Outcome

DOCS = Path(__file__).parents[1] / "docs"
_PEERS = ["torch.compile", "optax", "torch chunked", "torch", "SciPy", "scikit-learn"]


def write(page: str, marker: str, text: str) -> None:
    path, start, end = DOCS / page, f"<!-- {marker} -->", f"<!-- end of {marker} -->"
    before, found, after = re.split(f"({start}.*{end})", path.read_text("utf-8"), flags=re.DOTALL)
    path.write_text(f"{before}{found[: len(start)]}\n{text}\n{end}{after}", "utf-8")
    print(text, end="\n\n")


def markdown(table: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(table[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [table[0], rule, *table[1:]])


def machine(names: Iterable[str] = ("numpy", "numba", "torch", "jax", "optax", "scipy")) -> str:
    from llvmlite import binding  # noqa: PLC0415 - `make gpu` does without it

    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"Measured on {THREADS} threads of an {platform.machine()} processor that LLVM calls "
        f"`{binding.get_host_cpu_name()}`, with Python {platform.python_version()},\n{libraries}."
    )


def timings(outcomes: list[Outcome]) -> str:
    peers = [peer for peer in _PEERS if any(peer in outcome.peers for outcome in outcomes)]
    table = [["Work", "Shape", "natloss", *peers, "Speed-up", "Floor", "Floors"]]
    for outcome in outcomes:
        times = [outcome.natloss, *map(outcome.peers.get, peers)]
        row = [outcome.work, outcome.shape, *map(milliseconds, times)]
        row.append(f"**{outcome.speedup:.{1 if outcome.speedup >= 3 else 2}f}×**")
        row.append(", ".join(filter(None, [milliseconds(outcome.floor), outcome.floor_name])))
        table.append([*row, f"{outcome.natloss / outcome.floor:.2f}" if outcome.floor else ""])
    return markdown(table)


def blas() -> str:
    from threadpoolctl import threadpool_info  # noqa: PLC0415 - `make gpu` does without it

    kernels = {
        f"{pool['internal_api']} {pool['version']} with its `{pool.get('architecture')}` kernel"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return f"Left to choose, SciPy and NumPy ran {' and '.join(sorted(kernels))}."


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def kernels(outcomes: dict[tuple[str, bool], Outcome]) -> str:
    """From each measure's name, and whether its gradient was taken."""

    def cells(outcome: Outcome | None) -> list[str]:
        if outcome is None:
            return [""] * 3
        floors, speedup = outcome.natloss / outcome.floor, outcome.speedup
        return [milliseconds(outcome.natloss), f"{floors:.1f}", f"**{speedup:.1f}×**"]

    table = [["Measure", "Value", "Floors", "Speed-up", "With gradient", "Floors", "Speed-up"]]
    for name in dict.fromkeys(name for name, _ in outcomes):
        table.append([name, *cells(outcomes[name, False]), *cells(outcomes.get((name, True)))])
    return markdown(table)


def sweep_summary(speedups: dict[str, float]) -> str:
    slowest = min(speedups, key=speedups.__getitem__)
    behind = sum(speedup < 1 for speedup in speedups.values())
    return (
        f"Of the {len(speedups)} points above a million elements, {behind or 'none'} "
        f"{'are' if behind > 1 else 'is'} slower than `torch.compile`. The median speed-up is "
        f"{statistics.median(speedups.values()):.1f}×,\nand the least {speedups[slowest]:.2f}× "
        f"({slowest})."
    )
