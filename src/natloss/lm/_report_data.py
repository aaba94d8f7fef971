"""What a report holds: the figures, and what its page needs beyond them."""

from __future__ import annotations

from dataclasses import InitVar, dataclass
from typing import Any, TypedDict


# These are plain dicts when pickled, so a stored report names no private class.
class Heading(TypedDict):
    #: Of the model, and then of any reference.
    names: list[str]
    context: int
    stride: int
    bits: bool


class Excerpt(TypedDict):
    document: str
    #: Each token's text, and its KL or, without a reference, its surprisal. None if not scored.
    tokens: list[tuple[str, float | None]]


class Presentation(Heading):
    """What a page needs beyond the figures."""

    #: What the intervals treat as independent: "document" or "block".
    unit: str
    sample: list[Excerpt]
    passages: list[Excerpt]


@dataclass(frozen=True)
class ReportData:
    """The fields of a `Report`, which are the keys of the command's JSON."""

    documents: int
    tokens: int
    bytes: int
    cross_entropy: float
    cross_entropy_interval: list[float] | None
    perplexity: float
    perplexity_interval: list[float] | None
    bits_per_byte: float | None
    bits_per_byte_interval: list[float] | None
    entropy: float
    entropy_interval: list[float] | None
    accuracy: float
    accuracy_interval: list[float] | None
    kl: dict[str, Any] | None
    top_agreement: float | None
    top_agreement_interval: list[float] | None
    comparison: dict[str, Any] | None
    worst_passages: list[dict[str, Any]] | None
    partial: bool
    notices: list[str]
    _presentation: InitVar[Presentation]
    #: Which windows began with one. The default serves a report stored without this field.
    start_token: str | None = None

    def __post_init__(self, _presentation: Presentation) -> None:
        vars(self)["_presentation"] = _presentation


def presentation_of(report: ReportData) -> Presentation:
    found: Presentation = vars(report)["_presentation"]
    return found
