"""The chart in docs/performance.md."""

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import DOCS
from benchmarks.timing import Outcome

_COLOURS, _MARKERS = ["#2b6cb0", "#c05621", "#2f855a"], "os^"
_TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]


def sweep(outcomes: dict[tuple[str, str, str], Outcome]) -> None:
    """From each point's panel, label and line."""
    panels = list(dict.fromkeys(panel for panel, _, _ in outcomes))
    figure = Figure(figsize=(9, 9.5), layout="constrained")
    grid = figure.subplots(len(panels) // 2, 2, sharey=True).ravel()
    for axes, panel in zip(grid, panels, strict=True):
        points = {key[1:]: found.speedup for key, found in outcomes.items() if key[0] == panel}
        _draw_panel(axes, points)
        axes.set_title(panel, size=10)
    found = [outcome.speedup for outcome in outcomes.values()]
    grid[0].set_ylim(0.8 * min(*found, 1), 1.25 * max(found))
    figure.supylabel("natloss's speed over torch.compile's", size=10)
    entries = grid[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "natloss"}):
        figure.savefig(DOCS / "sweep.svg", metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, points: dict[tuple[str, str], float]) -> None:
    labels, lines = (list(dict.fromkeys(names)) for names in zip(*points, strict=True))
    for line, colour, marker in zip(lines, _COLOURS, _MARKERS, strict=True):
        heights = [points.get((label, line), float("nan")) for label in labels]
        axes.plot(heights, marker, color=colour, label=line, markersize=5, alpha=0.85)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.set_yticks(_TICKS, [f"{tick:g}×" for tick in _TICKS], size=8)
    axes.set_xticks(range(len(labels)), labels, size=8, rotation=40, ha="right")
    axes.minorticks_off()
    axes.grid(axis="y", color="#e2e8f0")
    axes.spines[["top", "right"]].set_visible(False)
