"""Tables, written between the markers of a page in docs/."""

import platform
import re
import statistics
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from benchmarks.timing import THREADS, Outcome

DOCS = Path(__file__).parents[1] / "docs"
PERFORMANCE = DOCS / "performance.md"
_PEERS = ["torch.compile", "optax", "torch chunked", "torch", "SciPy", "scikit-learn"]

Table = list[list[str]]


def write(page: Path, marker: str, content: str | Table) -> None:
    """Replace what lies between a page's two markers of that name."""
    text = content if isinstance(content, str) else markdown(content)
    before, _, after = _split(page, marker)
    page.write_text(f"{before}\n{text}\n{after}", "utf-8")
    print(text, end="\n\n")


def read(page: Path, marker: str) -> Table:
    """The table that lies between a page's two markers of that name."""
    heading, _, *rows = _split(page, marker)[1].strip().splitlines()
    return [line[2:-2].split(" | ") for line in (heading, *rows)]


def _split(page: Path, marker: str) -> list[str]:
    pattern = f"(?<=<!-- {marker} -->)(.*)(?=<!-- end of {marker} -->)"
    return re.split(pattern, page.read_text("utf-8"), flags=re.DOTALL)


def markdown(table: Table) -> str:
    rule = ["---", *["---:"] * (len(table[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [table[0], rule, *table[1:]])


def machine(names: Iterable[str]) -> str:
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
