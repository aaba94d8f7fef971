"""A report as one HTML page. The template escapes a file's text, and the charts hold none."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from natloss import plot
from natloss._distributions import Probs
from natloss._reporting import pages
from natloss._reporting.display import Unit, counted, quoted
from natloss.scoring._report_data import Presentation, ReportData, presentation_of
from natloss.scoring._wording import Wording

_MOST_CLASSES = 1000


def render(report: ReportData) -> str:
    """The page of a report, with its tables and charts."""
    shown, words = presentation_of(report), Wording(report)
    subject = quoted(report.classes[1]) if len(report.classes) == 2 else "the likeliest class"
    rows, happened = len(shown.loss), Probs(shown.happened)
    sampled = f" From a sample of {counted(rows, 'row')}." if rows < report.rows else ""
    charts = [
        (
            "Reliability",
            _image(partial(plot.reliability, happened, shown.forecast, sample_weight=shown.weight)),
            f"How often {subject} was right, by the probability that it was given. A calibrated "
            f"model follows the diagonal.{sampled}",
        ),
        (
            "Distribution of losses",
            _image(partial(_draw_losses, shown, words.unit)),
            "Rows by their loss, if that is finite. A long tail is made of confident "
            f"mistakes.{sampled}",
        ),
    ]
    sections = words.sections(_MOST_CLASSES, len(report.worst_rows))
    return pages.render("scoring/page.html", words=words, sections=sections, charts=charts)


def _draw_losses(shown: Presentation, unit: Unit, ax: Any) -> None:
    losses = unit.convert(shown.loss[shown.loss < 1e300])
    ax.hist(losses, bins=40, range=(0, max(losses.max(initial=0), 1e-3)), log=len(losses) > 100)
    ax.set(xlabel=f"loss ({unit.name})", ylabel="rows")


def _image(draw: Callable[..., Any]) -> str:
    """Draw a chart as an SVG data URL. Inline, two charts' ids and styles could clash."""
    from matplotlib import rc_context  # noqa: PLC0415 - `plot` has checked for it
    from matplotlib.figure import Figure  # noqa: PLC0415

    figure, image = Figure(figsize=(4.8, 3.6), layout="constrained"), io.BytesIO()
    ax = figure.subplots()
    ax.spines[["top", "right"]].set_visible(False)
    draw(ax=ax)
    with rc_context({"svg.hashsalt": "natloss"}), np.errstate(all="ignore"):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
