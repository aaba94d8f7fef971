"""The result of an evaluation, which gives itself as JSON or as a page."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass
from typing import Any

from natloss._reporting import output, pages
from natloss.lm import _page
from natloss.lm._wording import Wording


@dataclass(frozen=True)
class Report:
    """The figures of `evaluate`, in nats. `docs/language-models.md` explains each field."""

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
    #: What a page needs beyond the figures. Pickles hold it, so its keys are a stored format: the
    #: models' `names`, `context`, `stride`, `bits`, the intervals' `unit`, and the excerpts in
    #: `sample` and `passages`. The first release lacks `by`, `has_chats`, `has_failures`, and the
    #: figures by `positions` and `documents`.
    _presentation: InitVar[dict[str, Any]]
    #: Which windows began with one. The defaults serve a report stored without these fields.
    start_token: str | None = None
    ranking: list[dict[str, Any]] | None = None
    by_group: list[dict[str, Any]] | None = None

    def __post_init__(self, _presentation: dict[str, Any]) -> None:
        vars(self)["_presentation"] = _presentation

    @property
    def by_document(self) -> dict[str, list[Any]] | None:
        """Each model's figures on each document, as columns that a `DataFrame` takes."""
        columns = vars(self)["_presentation"].get("documents")
        return columns and {key: column.copy() for key, column in columns.items()}

    def to_dict(self) -> dict[str, Any]:
        """The fields as `--json` prints them. A number that is not finite becomes a string."""
        found: dict[str, Any] = output.as_json(asdict(self))
        return found

    def to_html(self) -> str:
        """A page that needs no other file, with a sample of the text shaded."""
        return _page.render(Wording(vars(self)))

    def _repr_html_(self) -> str | None:
        return pages.for_notebook(self.to_html)
