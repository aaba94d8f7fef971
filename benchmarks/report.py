"""Tables and a chart, written between the markers of a page in docs/."""

import platform
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding
from matplotlib import rc_context
from matplotlib.figure import Figure
from threadpoolctl import threadpool_info

from benchmarks.contests import THREADS
from benchmarks.timing import Outcome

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
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"Measured on {THREADS} threads of an {platform.machine()} processor that LLVM calls "
        f"`{binding.get_host_cpu_name()}`, with Python {platform.python_version()},\n{libraries}."
    )


def timings(outcomes: list[Outcome]) -> str:
    peers = [peer for peer in _PEERS if any(peer in outcome.peers for outcome in outcomes)]
    has_targets = any(outcome.target for outcome in outcomes)
    heading = ["Work", "Shape", "One read", "natloss", *peers, "Reads", "Speed-up"]
    table = [heading + ["Target"] * has_targets]
    for outcome in outcomes:
        times = [outcome.floor, outcome.natloss, *map(outcome.peers.get, peers)]
        row = [outcome.work, outcome.shape, *map(milliseconds, times)]
        row.append(f"{outcome.natloss / outcome.floor:.2f}" if outcome.floor else "")
        row.append(f"**{outcome.speedup:.{1 if outcome.speedup >= 3 else 2}f}×**")
        if outcome.target:
            row.append(f"{outcome.target:g}×" + ", missed" * (outcome.speedup < outcome.target))
        table.append(row)
    return markdown(table)


def blas() -> str:
    kernels = {
        f"{pool['internal_api']} {pool['version']} with its `{pool.get('architecture')}` kernel"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return f"Left to choose, SciPy and NumPy ran {' and '.join(sorted(kernels))}."


def training_timings(outcomes: list[Outcome]) -> str:
    peers = [peer for peer in _PEERS if any(peer in outcome.peers for outcome in outcomes)]
    table = [["Work", "Shape", "natloss", *peers, "Speed-up", "Floor", "Floors", "Target"]]
    for outcome in outcomes:
        times = [outcome.natloss, *map(outcome.peers.get, peers)]
        floors, targets = "", []
        if outcome.limit and outcome.floor:
            (most, floor_name), taken = outcome.limit, outcome.natloss / outcome.floor
            floors = f"**{taken:.2f}**"
            targets.append(f"{most:g}× {floor_name}" + ", missed" * (taken > most))
        if outcome.target:
            wanted = f"speed-up {outcome.target:g}×"
            targets.append(wanted + ", missed" * (outcome.speedup < outcome.target))
        row = [outcome.work, outcome.shape, *map(milliseconds, times)]
        row += [f"**{outcome.speedup:.2f}×**", milliseconds(outcome.floor), floors]
        table.append([*row, "; ".join(targets)])
    return markdown(table)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def chart(outcomes: list[Outcome]) -> None:
    figure = Figure(figsize=(8, 0.26 * len(outcomes) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(outcomes))
    speedups = [outcome.speedup for outcome in outcomes]
    colours = ["#2b6cb0" if speedup >= 1 else "#c05621" for speedup in speedups]
    axes.barh(places, [speedup - 1 for speedup in speedups], left=1, color=colours, height=0.7)
    for place, outcome in enumerate(outcomes):
        rival = min(outcome.peers, key=outcome.peers.__getitem__)
        reach = max(outcome.speedup, outcome.target or 1)
        axes.text(1.06 * reach, place, f"{outcome.speedup:.1f}× {rival}", va="center", size=8)
    targets = [outcome.target or float("nan") for outcome in outcomes]
    axes.plot(targets, places, "|", color="#f6c344", markersize=11, mew=2.5, label="target")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlim(0.8 * min(*speedups, 1), 2.6 * max(speedups))
    axes.set_yticks(places, [f"{outcome.work}, {outcome.shape}" for outcome in outcomes], size=8)
    axes.set_ylim(len(outcomes) - 0.4, -0.6)
    axes.set_xlabel("natloss's speed over the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "natloss"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})
