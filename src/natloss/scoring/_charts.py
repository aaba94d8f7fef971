"""The charts of a report's page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from natloss import plot
from natloss._distributions import Probs
from natloss._reporting.display import Unit, printable
from natloss.scoring._report_data import Presentation

_ROW_HEIGHT, _NAME_WIDTH, _MOST_TICKS = 0.22, 28, 12


def reliability(shown: Presentation, ax: Any) -> None:
    facts = {"sample_weight": shown.weight, "cluster": shown.clusters}
    plot.reliability(Probs(shown.happened), shown.forecast, ax=ax, **facts)  # type: ignore[arg-type]


def losses(shown: Presentation, unit: Unit, ax: Any) -> None:
    values = unit.convert(shown.loss[shown.loss < 1e300])
    ax.hist(values, bins=40, range=(0, max(values.max(initial=0), 1e-3)), log=len(values) > 100)
    ax.set(xlabel=f"loss ({unit.name})", ylabel="rows")
    # A log axis would write its ticks as mathematics.
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.yaxis.set_minor_formatter("")


def ranking(models: Sequence[dict[str, Any]], unit: Unit, ax: Any) -> None:
    """Each model's difference from the best. Those that are ruled out are hollow."""
    names, is_hollow = [m["name"] for m in models], [not m["could_be_best"] for m in models]
    _rows_of_intervals(names, _with_ends(models, "difference", unit), is_hollow, ax)
    ax.axvline(0, color="grey", linestyle=":", zorder=0)
    ax.set(xlabel=f"loss beyond the best model's ({unit.name})")


def groups(found: Sequence[dict[str, Any]], unit: Unit, ax: Any) -> None:
    """Each group's loss. Small groups are hollow."""
    names, is_hollow = [group["group"] for group in found], [group["small"] for group in found]
    values = _with_ends(found, "log_loss", unit)
    values[1:, is_hollow] = np.nan  # their intervals would squeeze the others'
    _rows_of_intervals(names, values, is_hollow, ax)
    ax.set(xlabel=f"log loss ({unit.name})")


def curve(found: Sequence[dict[str, Any]], name: str, unit: Unit, ax: Any) -> None:
    """The loss along ordered groups: the named model's with a band, and any others' as lines."""
    (loss, low, high), steps = _with_ends(found, "log_loss", unit), np.arange(len(found))
    is_small = np.array([group["small"] for group in found])
    ax.plot(steps, loss, label=name, zorder=3)
    ax.scatter(steps, loss, 20, np.where(is_small, "white", "C0"), edgecolors="C0", zorder=4)
    ax.fill_between(steps, low, high, where=~is_small, alpha=0.2, linewidth=0)
    others = [{m["name"]: m["log_loss"] for m in group["ranking"] or []} for group in found]
    for other in sorted(others[0].keys() - {name}):
        ax.plot(steps, [unit.convert(group[other]) for group in others], label=other, linewidth=1)
    if 1 < len(ax.lines) <= 10:  # each has a colour of its own
        labels = [_short(line.get_label()) for line in ax.lines]
        ax.figure.legend(ax.lines, labels, loc="outside upper center", ncols=2, frameon=False)
    ticks = steps[:: -(-len(found) // _MOST_TICKS)]
    labels = [_short(found[tick]["group"]) for tick in ticks]
    ax.set_xticks(ticks, labels, rotation=35, ha="right", rotation_mode="anchor")
    ax.set(ylabel=f"log loss ({unit.name})")


def _with_ends(parts: Sequence[dict[str, Any]], key: str, unit: Unit) -> Any:
    """A figure of each part and its interval's ends, as three rows. What is not finite is NaN."""
    values = np.array([[part[key], *(part[f"{key}_interval"] or [np.nan] * 2)] for part in parts])
    return unit.convert(np.where(np.abs(values) < 1e300, values, np.nan).T)


def _rows_of_intervals(names: list[str], values: Any, is_hollow: list[bool], ax: Any) -> None:
    rows, (middle, low, high) = np.arange(len(names)), values
    ax.figure.set_figheight(max(0.8 + _ROW_HEIGHT * len(names), 1.6))
    ax.hlines(rows, low, high, alpha=0.6)
    ax.scatter(middle, rows, 25, np.where(is_hollow, "white", "C0"), edgecolors="C0", zorder=3)
    ax.set_yticks(rows, list(map(_short, names)))
    ax.set(ylim=(len(names) - 0.5, -0.5))
    ax.locator_params("x", nbins=5)


def _short(name: str) -> str:
    """A name's end, which is where paths differ."""
    name = printable(name)
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]
