"""What a report holds: the figures, and what its page needs beyond them."""

from __future__ import annotations

from dataclasses import InitVar, dataclass
from typing import Any, NamedTuple

from natloss._kernels.protocol import Array


class Presentation(NamedTuple):
    """What a page needs beyond the figures. The arrays are of the sampled rows."""

    source: str
    #: What an id is, where there is no column of them: "line", "row", or in a folder, "place".
    place: str
    bits: bool
    #: The probability of the second of two classes, or else of the likeliest, and its outcome.
    forecast: Array
    happened: Array
    loss: Array
    weight: Array | None
    # The defaults serve reports that were stored without these.
    clusters: Array | None = None
    #: The first model's name, which may be that of its column.
    name: str | None = None
    #: Whether the groups are numbers or dates.
    is_curve: bool = False


@dataclass(frozen=True)
class ReportData:
    """The fields of a `Report`, which are the keys of the command's JSON."""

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
    ranking: list[dict[str, Any]] | None = None
    by_group: list[dict[str, Any]] | None = None

    def __post_init__(self, _presentation: Presentation) -> None:
        vars(self)["_presentation"] = _presentation


def presentation_of(report: ReportData) -> Presentation:
    found: Presentation = vars(report)["_presentation"]
    return found
