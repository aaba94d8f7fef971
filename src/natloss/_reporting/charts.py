"""Draws a chart for a page."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# A file's text in a chart is never read as mathematics, and is set in the browser's fonts.
_STYLE: Any = {
    "svg.hashsalt": "natloss",
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
}


class Chart(NamedTuple):
    """What the `figure` macro of a page shows."""

    title: str
    image: str
    caption: str

    @classmethod
    def of(cls, title: str, draw: Callable[[Any], Any], caption: str) -> Chart:
        return cls(title, _image(draw), caption)


def _image(draw: Callable[[Any], Any]) -> str:
    """Draw a chart as an SVG data URL. Inline, two charts' ids and styles could clash."""
    from matplotlib import rc_context  # noqa: PLC0415 - the caller has checked for it
    from matplotlib.figure import Figure  # noqa: PLC0415

    with rc_context(_STYLE), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, file = Figure(figsize=(4.8, 3.6), layout="constrained"), io.BytesIO()
        ax = figure.subplots()
        ax.spines[["top", "right"]].set_visible(False)
        draw(ax)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
