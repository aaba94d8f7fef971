"""Draws a chart for a page."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import Any

import numpy as np


def image(draw: Callable[..., Any]) -> str:
    """Draw a chart as an SVG data URL. Inline, two charts' ids and styles could clash."""
    from matplotlib import rc_context  # noqa: PLC0415 - the caller has checked for it
    from matplotlib.figure import Figure  # noqa: PLC0415

    figure, drawing = Figure(figsize=(4.8, 3.6), layout="constrained"), io.BytesIO()
    ax = figure.subplots()
    ax.spines[["top", "right"]].set_visible(False)
    draw(ax=ax)
    with rc_context({"svg.hashsalt": "natloss"}), np.errstate(all="ignore"):
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
