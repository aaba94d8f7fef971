"""The result of scoring, which gives itself as JSON or as a page."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from natloss._reporting import output, pages
from natloss.scoring._report_data import Presentation, ReportData

# Stored reports look for it here.
Presentation.__module__ = __name__


@dataclass(frozen=True)
class Report(ReportData):
    """The figures of `score`, in nats. `docs/scoring.md` explains each field."""

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it, with a string for a number that is not finite."""
        found: dict[str, Any] = output.as_json(asdict(self))
        return found

    def to_html(self) -> str:
        """A page that needs no other file. It takes the `plot` extra."""
        from natloss.scoring import _page  # noqa: PLC0415 - it imports Matplotlib

        return _page.render(self)

    def _repr_html_(self) -> str | None:
        return pages.for_notebook(self.to_html)
