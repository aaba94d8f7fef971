"""The result of scoring. Its fields are the keys of the command's JSON."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass
from typing import Any, NamedTuple

from natloss import _output
from natloss._kernels.protocol import Array


class Presentation(NamedTuple):
    """What a page needs beyond the figures. The arrays are of the sampled rows."""

    source: str
    #: What an id is, where there is no column of them: "line" or "row".
    place: str
    bits: bool
    #: Of the second of two classes, or else of the likeliest.
    forecast: Array
    happened: Array
    loss: Array
    weight: Array | None


@dataclass(frozen=True)
class Report:
    """In nats. `docs/scoring.md` explains each field; one that does not apply is None."""

    rows: int
    classes: list[str]
    columns: dict[str, Any]
    log_loss: float
    log_loss_interval: list[float] | None
    perplexity: float
    accuracy: float
    brier: float
    baseline_log_loss: float
    skill: float | None
    decomposition: dict[str, Any] | None
    by_class: list[dict[str, Any]]
    worst_rows: list[dict[str, Any]]
    impossible_rows: dict[str, Any] | None
    comparison: dict[str, Any] | None
    notices: list[str]
    _presentation: InitVar[Presentation]

    def __post_init__(self, _presentation: Presentation) -> None:
        vars(self)["_presentation"] = _presentation

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it, so a number that is not finite is a string such as "Infinity"."""
        found: dict[str, Any] = _output.as_json(asdict(self))
        return found

    def to_html(self) -> str:
        """A page that needs no other file. It takes the `plot` extra."""
        from natloss.scoring import _page  # noqa: PLC0415 - it imports Matplotlib

        return _page.render(self)


def presentation_of(report: Report) -> Presentation:
    found: Presentation = vars(report)["_presentation"]
    return found
