"""A report as one HTML page. The template escapes a file's text."""

from __future__ import annotations

from functools import partial

from natloss._reporting import pages
from natloss._reporting.charts import Chart
from natloss._reporting.display import counted, quoted
from natloss.scoring import _charts
from natloss.scoring._report_data import ReportData, presentation_of
from natloss.scoring._wording import Wording

_MOST_LISTED, _MOST_DRAWN = 1000, 30


def render(report: ReportData) -> str:
    """The page of a report, with its tables and charts."""
    shown, words = presentation_of(report), Wording(report)
    subject = quoted(report.classes[1]) if len(report.classes) == 2 else "the likeliest class"
    subject = "a class" if words.is_multilabel else subject
    rows = len(shown.loss)
    sampled = f" From a sample of {counted(rows, 'row')}." if rows < report.rows else ""
    charts = [
        Chart.of(
            "Reliability",
            partial(_charts.reliability, shown),
            f"How often {subject} was right, by the probability that it was given, with a 95% band "
            f"for each dot. A calibrated model follows the diagonal.{sampled}",
        ),
        Chart.of(
            "Distribution of losses",
            partial(_charts.losses, shown, words.unit),
            "Rows by their loss, if that is finite. A long tail is made of confident "
            f"mistakes.{sampled}",
        ),
    ]
    return pages.render(
        "scoring/page.html",
        words=words,
        sections=words.sections(_MOST_LISTED, len(report.worst_rows)),
        charts=charts,
        ranking_chart=_ranking_chart(report, words),
        groups=words.groups(_MOST_LISTED),
        groups_chart=_groups_chart(report, words),
    )


def _ranking_chart(report: ReportData, words: Wording) -> Chart | None:
    if report.ranking is None:
        return None
    caption = "The intervals hold all at once, at 95%. A hollow dot's model is ruled out."
    draw = partial(_charts.ranking, report.ranking, words.unit)
    return Chart.of("Difference from the best", draw, caption)


def _groups_chart(report: ReportData, words: Wording) -> Chart | None:
    if report.by_group is None:
        return None
    caption = f"With 95% intervals, for {words.name}. A small group is hollow, and has none."
    ordered = [group for group in report.by_group if group["group"] is not None]
    if presentation_of(report).is_curve and len(ordered) > 2:
        draw = partial(_charts.curve, ordered, words.name, words.unit)
    else:
        draw = partial(_charts.groups, words.shown_groups(_MOST_DRAWN), words.unit)
        caption += f" Only the first {_MOST_DRAWN} are drawn." * (len(ordered) > _MOST_DRAWN)
    return Chart.of(f"Loss by {quoted(report.columns['by'])}", draw, caption)
