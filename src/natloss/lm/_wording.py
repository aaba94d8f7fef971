"""A report in words and tables, which the terminal and the page both lay out."""

from __future__ import annotations

from collections.abc import Callable

from natloss._reporting.display import (
    Section,
    Unit,
    counted,
    impossible_headline,
    number,
    printable,
)
from natloss.lm._report_data import ReportData, presentation_of

_QUANTILES = {
    "median": "Median",
    "p90": "90th percentile",
    "p99": "99th percentile",
    "p999": "99.9th percentile",
    "max": "Maximum",
}
_START_TOKENS = {
    "every-window": ", with a start token in every window",
    "first-window": ", with a start token in a document's first window only",
    "none": ", with no start token",
}


class Wording:
    def __init__(self, report: ReportData) -> None:
        self._report, self._shown = report, presentation_of(report)
        shown, self.unit = self._shown, Unit.of(self._shown["bits"])
        self.title = (
            f"{'PARTIAL RESULT. ' * report.partial}{shown['names'][0]}: "
            f"{counted(report.tokens, 'token')}, {counted(report.bytes, 'byte')}, "
            f"{counted(report.documents, 'document')}"
        )
        self.method = (
            f"Context {shown['context']:,}, stride {shown['stride']:,}"
            f"{_START_TOKENS.get(report.start_token or '', '')}."
            + f" Intervals are 95%, by {shown['unit']}."
            * bool(report.cross_entropy_interval)
        )
        self.notices = list(map(printable, report.notices))

    @property
    def verdict(self) -> str | None:
        if (found := self._report.comparison) is None:
            return None
        own, other = self._shown["names"]
        if impossible := found.get("impossible"):  # a stored report may lack the key
            return impossible_headline(impossible, own, other, "token", "what came next")
        if self._report.kl and self._report.kl["max"] == 0:
            return f"On this text, {own} and {other} predict exactly alike."
        if found["verdict"] == "unclear":
            return f"This text does not show that either of {own} and {other} is better."
        return f"On this text, {own} is {found['verdict']} than {other}."

    def summaries(self) -> list[Section]:
        report, nats = self._report, self.unit.show
        rows = [
            _row("Cross-entropy", report.cross_entropy, report.cross_entropy_interval, nats),
            _row("Perplexity", report.perplexity, report.perplexity_interval, number),
            _row("Bits per byte", report.bits_per_byte, report.bits_per_byte_interval, number),
            _row("Entropy", report.entropy, report.entropy_interval, nats),
            _row("Top-1 accuracy", report.accuracy, report.accuracy_interval, _percent),
        ]
        sections = [Section(f"Per token, in {self.unit.name}", None, rows)]
        if report.kl is None or report.comparison is None:
            return sections
        kl, found = report.kl, report.comparison
        rows = [
            _row("Its cross-entropy", found["cross_entropy"], None, nats),
            _row("Its perplexity", found["perplexity"], None, number),
            _row("Change in loss", found["difference"], found["difference_interval"], nats),
            _row("Same top token", report.top_agreement, report.top_agreement_interval, _percent),
        ]
        if (impossible := found.get("impossible")) and (rest := impossible["rest"]):
            change = rest["difference"], rest["difference_interval"]
            rows.insert(3, _row("Change on the rest", *change, nats))
        sections.append(Section(f"Against {found['reference']}", None, rows))
        rows = [_row("Mean", kl["mean"], kl["mean_interval"], nats)]
        rows += [_row(name, kl[key], None, nats) for key, name in _QUANTILES.items()]
        return [*sections, Section("KL(reference‖model) per token", None, rows)]

    def passages(self, most: int) -> list[Section]:
        rows = [
            [
                self.unit.show(found["kl"]),
                f"{found['document']}, token {found['position']:,}",
                printable(f"{found['before'][-48:]}[{found['token']}]{found['after'][:12]}"),
            ]
            for found in (self._report.worst_passages or [])[:most]
        ]
        section = Section("Passages that moved most", ["KL", "Where", "Text"], rows, "", (1, 2))
        return [section] if rows else []


def _row(
    name: str, value: float | None, interval: list[float] | None, show: Callable[[float], str]
) -> list[str]:
    figure = "undefined" if value is None else show(value)
    return [name, figure, " to ".join(map(show, interval or ()))]


def _percent(share: float) -> str:
    return f"{share:.2%}"
