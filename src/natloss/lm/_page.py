"""A report as one HTML page, with the text shaded. The template escapes that text."""

from __future__ import annotations

import math

import numpy as np

from natloss._reporting import pages
from natloss._reporting.display import printable
from natloss.lm._charts import charts_of
from natloss.lm._wording import Wording

_SHADES = 8
# The darkest shade starts here, so that one outlier does not bleach the rest.
_DARKEST_SHARE = 0.98


def render(words: Wording) -> str:
    """The page of a report."""
    sample = words.presentation["sample"]
    values = [v for excerpt in sample for _, v in excerpt["tokens"] if v and math.isfinite(v)]
    darkest = float(np.quantile(values, _DARKEST_SHARE)) if values else 1.0

    def shade(value: float | None) -> int:
        return 0 if value is None else int(_SHADES * min(1, value / darkest))

    shading = {"shades": _SHADES, "darkest": darkest, "shade": shade, "visible": _visible}
    return pages.render("lm/page.html", words=words, charts=list(charts_of(words)), **shading)


def _visible(text: str) -> str:
    """The text with its white space kept, and other control characters spelled out."""
    return "".join(c if c.isspace() and c not in "\v\f" else printable(c) for c in text)
