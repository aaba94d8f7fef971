"""The result of an evaluation, which gives itself as JSON or as a page."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass
from typing import Any

from natloss._reporting import output, pages
from natloss.lm import _page
from natloss.lm._wording import Wording


@dataclass(frozen=True)
class Report:
    """The figures of `evaluate`, which are also the keys of `natloss lm --json`.

    Losses are in nats, and means are over tokens. A figure's 95% interval is `[low, high]`, under
    its name plus `_interval`. Without a reference, `kl` to `worst_passages` are None.

    Attributes:
        documents: The number of documents that were scored.
        tokens: The number of their scored tokens.
        bytes: The length of those tokens in UTF-8.
        cross_entropy: The mean loss.
        perplexity: Its exponential.
        bits_per_byte: The total loss in bits over `bytes`, which compares between tokenizers.
        entropy: That of the predictions. Below the cross-entropy, the model is overconfident.
        accuracy: How often the likeliest token came next.
        kl: KL(reference‖model): its `mean`, `mean_interval`, `median`, `p90`, `p99`, `p999` and
            `max`.
        top_agreement: How often the two models have the same likeliest token.
        comparison: The `reference` by name, with its `cross_entropy` and `perplexity`. The
            `difference` is the model's loss less that one, with a paired `difference_interval`.
            The `verdict` is "better", "worse" or "unclear". `impossible` counts any tokens of
            infinite loss, and compares the rest, as in the report of `score`.
        worst_passages: Up to ten tokens of highest KL: the `document`, the `position` among its
            tokens from 0, the `kl`, and the text `before`, of the `token` and `after`.
        partial: Whether the run was interrupted, or one of several models failed.
        notices: Sentences for a person.
        start_token: Which windows began with one: "every-window", "first-window" or "none".
        ranking: Every model, best first: its `name`, the `size` of its weights on disk, its figures
            from `documents` to `comparison`, its `difference` from the best with a
            `difference_interval`, and whether it `could_be_best`.
        by_group: For each `group`: the same figures, whether it is `small` (under 30 documents),
            and its `ranking`.
    """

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
        """Each model's figures on each document, as columns that a `DataFrame` takes.

        They are `name`, `document`, `group`, `tokens`, `bytes`, `bits_per_byte`, `cross_entropy`,
        `entropy` and `accuracy`, and with a reference `kl`, `top_agreement` and
        `reference_cross_entropy`.
        """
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
