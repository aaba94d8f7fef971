"""Draws the picture of `--plot`."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import natloss as nl
from natloss._reporting import extras, output
from natloss._reporting.display import Unit, printable
from natloss._reporting.refusal import Refusal
from natloss.cli._explain.fitting import Descent
from natloss.cli._explain.problem import Problem

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(path: Path, problem: Problem, descent: Descent | None, unit: Unit) -> None:
    """Write a picture of the descent or, without one, of the distributions and their loss."""
    output.check_destination(path)
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise Refusal(f"{printable(path)}: end the name in .png, .svg or .pdf.")
    extras.require("matplotlib", needed_by="--plot")
    from matplotlib.figure import Figure  # noqa: PLC0415

    from natloss import plot  # noqa: PLC0415

    figure, image = Figure(figsize=(8, 3.6), layout="constrained"), io.BytesIO()
    # Matplotlib reads text between dollar signs as mathematics.
    names = [printable(name, 20).replace("$", r"\$") for name in problem.names]
    if descent is None:
        bars, split = figure.subplots(1, 2, width_ratios=[3, 2])
        _distributions(bars, problem, names)
        q = problem.p if problem.q is None else problem.q
        plot.decomposition(problem.truth, q, base=unit.base, ax=split)
    else:
        losses, shares = figure.subplots(1, 2, sharex=True)
        _descent(losses, shares, descent, names, unit)
    figure.savefig(image, format=kind, dpi=150)
    output.write(path, image.getvalue())


def _distributions(ax: Axes, problem: Problem, names: list[str]) -> None:
    """Draw p beside q or, if each observation has its own q, the probability that each got."""
    if problem.q is None:
        bars = [(0.0, "p", problem.probabilities(problem.p))]
    elif problem.sample is not None and problem.has_q_for_each:
        names = [names[outcome] for outcome in problem.sample]
        bars = [(0, "q of what happened", nl.pmf(nl.Labels(problem.sample), problem.q))]
    else:
        p, q = map(problem.probabilities, (problem.p, problem.q))
        bars = [(-0.2, "p", p), (0.2, "q", q)]
    places = np.arange(len(names))
    for offset, label, heights in bars:
        ax.bar(places + offset, heights, 0.4, label=label, color="C0" if label == "p" else "C2")
    stride = len(names) // 20 + 1
    is_crowded = len(names[::stride]) * max(map(len, names)) > 45
    ax.set_xticks(places[::stride], names[::stride], rotation=90 * is_crowded)
    ax.set(xlabel="outcome", ylabel="probability")
    ax.margins(y=0.2)
    ax.legend(loc="upper left", ncols=2, frameon=False)


def _descent(losses: Axes, shares: Axes, descent: Descent, names: list[str], unit: Unit) -> None:
    """Draw the loss falling to H(p), and each followed outcome's q reaching its p."""
    losses.plot(unit.convert(descent.losses), marker=".", markevery=[0, -1], label="H(p, q)")
    losses.axhline(nl.entropy(descent.p, base=unit.base), color="grey", linestyle=":", label="H(p)")
    losses.set_xscale("symlog", linthresh=1, linscale=0.3)
    losses.xaxis.set_major_formatter("{x:g}")
    losses.set(xlabel="step", ylabel=f"loss ({unit.name})", xlim=(0, max(len(descent.losses), 2)))
    losses.legend(frameon=False)
    for outcome, q in zip(descent.followed, descent.q.T, strict=True):
        (line,) = shares.plot(q, marker=".", markevery=[0, -1], label=f"q({names[outcome]})")
        shares.axhline(descent.p[outcome], color=line.get_color(), linestyle=":")
    shares.set(xlabel="step", ylabel="probability (p is dotted)")
    shares.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
