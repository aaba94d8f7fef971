"""The charts of a report's page."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

from natloss._reporting.charts import image
from natloss._reporting.display import printable
from natloss.lm._wording import Wording

_LONGEST_LABEL = 24
_BY_POSITION = {"cross_entropy": "Loss", "kl": "KL"}


def charts_of(words: Wording) -> Iterator[tuple[str, str, str]]:
    """Each chart's title, image and caption. There are none without Matplotlib."""
    if find_spec("matplotlib") is None:
        return
    ranking = words.ranking or []
    labels = {model["name"]: _label(k, model["name"]) for k, model in enumerate(ranking, 1)}
    if sized := [m for m in ranking if m["size"] and math.isfinite(words.ranked_figure(m)[0])]:
        yield (
            f"{words.criterion} against size",
            image(partial(_draw_sizes, words, sized, labels)),
            "With 95% intervals. The line joins the models that no smaller one beats.",
        )
    models = words.presentation.get("positions", [])  # a stored report may lack the key
    for key, title in _BY_POSITION.items():
        if models and key in models[0]:
            yield (
                f"{title} by position in the window",
                image(partial(_draw_positions, words, key, labels)),
                "The mean over tokens, by how many the model had read before. Only a document's "
                "first window scores the early positions.",
            )


def _label(place: int, name: str) -> str:
    """A model's place in the ranking, with the end of its name if every font can draw that."""
    name = PurePath(name).name.removesuffix(".gguf")
    name = name if len(name) <= _LONGEST_LABEL else "..." + name[3 - _LONGEST_LABEL :]
    return f"{place}. " + printable(name).replace("$", r"\$") * name.isascii()


def _draw_sizes(
    words: Wording, models: list[dict[str, Any]], labels: dict[str, str], ax: Any
) -> None:
    points, frontier = [], list[tuple[float, float]]()
    for model in sorted(models, key=lambda model: model["size"]):
        size, (value, interval) = model["size"] / 1e6, words.ranked_figure(model)
        if interval:
            ax.plot([size, size], interval, color="C0")
        ax.annotate(labels[model["name"]], (size, value), (5, 3), textcoords="offset points")
        points.append((size, value))
        if not frontier or value < frontier[-1][1]:
            frontier.append((size, value))
    ax.plot(*zip(*frontier, strict=True), color="0.75", zorder=0)
    ax.plot(*zip(*points, strict=True), "o", color="C0")
    unit = f" ({words.unit.name})" * words.has_reference
    ax.set(xlabel="size on disk (MB)", ylabel=words.criterion + unit)
    _scale(ax, [value for _, value in points])
    ax.margins(0.15, 0.1)


def _draw_positions(words: Wording, key: str, labels: dict[str, str], ax: Any) -> None:
    order = list(labels)
    models = words.presentation["positions"]
    drawn = []
    for model in sorted(models, key=lambda model: order.index(model["name"])) if order else models:
        values = list(map(words.unit.convert, model[key]))
        ax.plot(model["position"], values, marker=".", label=labels.get(model["name"]))
        drawn += filter(math.isfinite, values)
    ax.set(xlabel="tokens read", ylabel=words.unit.name, xscale="log")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    _scale(ax, drawn)
    if labels:
        ax.figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")


def _scale(ax: Any, values: list[float]) -> None:
    """Make the vertical axis logarithmic if the values span more than a factor of 20."""
    if values and 0 < 20 * min(values) < max(values):
        ax.set_yscale("log")
