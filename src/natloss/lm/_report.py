"""The result of an evaluation, which gives itself as JSON or as a page."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from natloss._reporting import output
from natloss.lm import _page
from natloss.lm._report_data import ReportData


@dataclass(frozen=True)
class Report(ReportData):
    """The figures of `evaluate`, in nats. `docs/language-models.md` explains each field."""

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it, so a number that is not finite is a string such as "Infinity"."""
        found: dict[str, Any] = output.as_json(asdict(self))
        return found

    def to_html(self) -> str:
        """A page that needs no other file, with a sample of the text shaded."""
        return _page.render(self)
