"""The charts of a report's page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

from natloss._reporting.charts import Chart
from natloss.lm._standings import Standings
from natloss.lm._wording import Wording

_LONGEST_LABEL, _COLOURS = 20, 10
_BY_POSITION = {"cross_entropy": "Loss", "kl": "KL"}


def charts_of(words: Wording) -> Iterator[Chart]:
    """The charts that apply to a report. There are none without Matplotlib."""
    if find_spec("matplotlib") is None:
        return
    standings = words.standings
    if sized := [
        m for m in standings.ranking if m["size"] and standings.figure_of(m)[0] < math.inf
    ]:
        yield Chart.of(
            f"{standings.criterion} against size",
            partial(_draw_sizes, standings, sized),
            "With 95% intervals. The line joins the models that no smaller one beats.",
        )
    models = words.presentation.get("positions", [])  # a stored report may lack the key
    for key, title in _BY_POSITION.items():
        if models and key in models[0]:
            yield Chart.of(
                f"{title} by position in the window",
                partial(_draw_positions, words, key),
                "The mean over tokens, by how many the model had read before. Only a document's "
                "first window scores the early positions.",
            )


def _label(name: str, models: list[dict[str, Any]]) -> str:
    """The end of a model's name, with its folder if another of the models has that end too."""
    path = PurePath(name)
    is_shared = sum(PurePath(model["name"]).name == path.name for model in models) > 1
    ends = [part.removesuffix(".gguf") for part in path.parts[-1 - is_shared :]]
    return "/".join(e if len(e) <= _LONGEST_LABEL else "…" + e[-_LONGEST_LABEL:] for e in ends)


def _draw_sizes(standings: Standings, models: list[dict[str, Any]], ax: Any) -> None:
    points, frontier = [], list[tuple[float, float]]()
    for model in sorted(models, key=lambda model: model["size"]):
        size, (value, interval) = model["size"] / 1e6, standings.figure_of(model)
        if interval:
            ax.plot([size, size], interval, color="C0")
        label = _label(model["name"], models)
        ax.annotate(label, (size, value), (5, 3), textcoords="offset points")
        points.append((size, value))
        if not frontier or value < frontier[-1][1]:
            frontier.append((size, value))
    ax.plot(*zip(*frontier, strict=True), color="0.75", zorder=0)
    ax.plot(*zip(*points, strict=True), "o", color="C0")
    ax.set(xlabel="size on disk (MB)", ylabel=standings.axis)
    _scale(ax, [value for _, value in points])
    ax.margins(0.15, 0.1)


def _draw_positions(words: Wording, key: str, ax: Any) -> None:
    models, drawn = words.presentation["positions"], list[float]()
    for k, model in enumerate(models):
        values = list(map(words.unit.convert, model[key]))
        style = ".-" if k < _COLOURS else ".--"
        ax.plot(model["position"], values, style, label=_label(model["name"], models))
        drawn += filter(math.isfinite, values)
    ax.set(xlabel="tokens read", ylabel=words.unit.name)
    if key == "kl":
        _scale(ax, drawn)
    if len(models) > 1:
        ax.figure.legend(
            loc="outside lower center", ncols=min(len(models), 4), frameon=False, fontsize="small"
        )


def _scale(ax: Any, values: list[float]) -> None:
    """Make the vertical axis logarithmic if the values span more than a factor of 20."""
    if values and 0 < 20 * min(values) < max(values):
        ax.set_yscale("log")
        # Its own ticks would be written as mathematics.
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter("")
