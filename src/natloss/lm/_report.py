"""The result of an evaluation. Its fields are the keys of the command's JSON."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass
from typing import Any, TypedDict

from natloss import _output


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
class Report:
    """In nats. `docs/language-models.md` explains each field; one that does not apply is None."""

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

    def __post_init__(self, _presentation: Presentation) -> None:
        vars(self)["_presentation"] = _presentation

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it, so a number that is not finite is a string such as "Infinity"."""
        found: dict[str, Any] = _output.as_json(asdict(self))
        return found

    def to_html(self) -> str:
        """A page that needs no other file, with a sample of the text shaded."""
        from natloss.lm import _page  # noqa: PLC0415 - it imports this module

        return _page.render(self)


def presentation_of(report: Report) -> Presentation:
    found: Presentation = vars(report)["_presentation"]
    return found
