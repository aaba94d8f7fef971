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
    """The figures of `score`, which are also the keys of `natloss score --json`.

    Losses are in nats, and means are weighted. An interval is `[low, high]`, at 95%. A part that
    does not apply is None. An id is a string from the id column. Without one it is the line of a
    text file or workbook, from 1, or else the row, from 0. In a folder it names the file too.

    Attributes:
        rows: The number of rows.
        classes: The classes' names, in the order of their columns.
        columns: What was used: the lists `label` and `pred`; the columns `classes`, `id`, `weight`,
            `cluster` and `by`; the `positive` class; whether they are `logits`, and `multilabel`;
            and whether a separate truth was `matched_by` "id" or "position".
        log_loss: The mean cross-entropy, with its `log_loss_interval`.
        perplexity: The exponential of the log loss.
        accuracy: The truth's share on the likeliest class, which is the first on a tie.
        brier: The mean of Σ (q - truth)² over the classes. For two classes it is halved.
        baseline_log_loss: The loss of always predicting the class frequencies.
        skill: The share of the baseline that the model saves.
        decomposition: The log loss as `uncertainty` - `discrimination` + `miscalibration`, with the
            `miscalibration_interval`. It also has the recalibration's `method`, any `temperature`
            and `biases`, and the `rows` that it used. A temperature above 1 shows overconfidence,
            and a negative bias a class that is predicted too often.
        by_class: For each true `class`, its `rows`, `log_loss` and `accuracy`. A soft row counts
            towards each by its share.
        worst_rows: Up to 10, each with its `id`, `label`, the `probability` given to that, the
            `predicted` class and its `loss`. These are often wrong labels.
        impossible_rows: Those whose true class had probability 0: their `count`, the first 20
            `ids`, and the `log_loss_of_rest`.
        comparison: The last model it is `against`, with its `pred` columns, how it was
            `matched_by`, and its `log_loss`. The `difference` is the first model's loss less that
            one, with a `difference_interval`. The `verdict` on the first is "better", "worse" or
            "unclear". If a loss is infinite, `impossible` has the `count` of such rows, their
            number `by_model`, and the `rest`: its `count`, two `losses`, difference and verdict.
        notices: Sentences for a person. Their wording may change.
        ranking: Every model, best first: its `name`, its figures from `log_loss` to `skill`, its
            `difference` from the best with a `difference_interval`, and whether it `could_be_best`.
        by_group: For each `group`: its `rows`, whether it is `small` (under 30 rows or clusters),
            its figures from `log_loss` to `decomposition`, and its `ranking`.
    """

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
