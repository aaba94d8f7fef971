"""A report as one HTML page, with the text shaded. The template escapes that text."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from natloss._reporting import pages
from natloss._reporting.display import printable
from natloss.lm._report_data import Excerpt, ReportData, presentation_of
from natloss.lm._wording import Wording

_SHADES = 8
# The darkest shade starts here, so that one outlier does not bleach the rest.
_DARKEST_SHARE = 0.98


class _Token(NamedTuple):
    text: str
    shade: int
    remark: str


def render(report: ReportData) -> str:
    shown, words = presentation_of(report), Wording(report)
    values = [v for part in shown["sample"] for _, v in part["tokens"] if v and math.isfinite(v)]
    darkest = float(np.quantile(values, _DARKEST_SHARE)) if values else 1.0

    def token(text: str, value: float | None) -> _Token:
        text = "".join(c if c.isspace() and c not in "\v\f" else printable(c) for c in text)
        if value is None:
            return _Token(text, 0, "not scored")
        shade = int(_SHADES * value / darkest) if value < darkest else _SHADES
        return _Token(text, shade, f"{words.unit.show(value)} {words.unit.name}")

    def shaded(excerpts: list[Excerpt]) -> list[tuple[str, list[_Token]]]:
        return [(part["document"], [token(*each) for each in part["tokens"]]) for part in excerpts]

    return pages.render(
        "lm/page.html",
        words=words,
        measure="surprisal" if report.kl is None else "KL",
        shades=_SHADES,
        darkest=f"{words.unit.show(darkest)} {words.unit.name}",
        sample=shaded(shown["sample"]),
        passages=shaded(shown["passages"]),
    )
