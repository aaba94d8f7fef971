"""A report in words and tables, which the terminal and the page both lay out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from natloss._reporting import display
from natloss._reporting.display import Section, Unit, counted, number, printable
from natloss.lm._standings import Standings

_KL_ROWS = {
    "mean": "Mean",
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
    None: "",
}


class Wording:
    """The sentences and tables of a `Report`, made from its `vars`."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        self._report, shown = report, report["_presentation"]
        self.presentation, self.unit = shown, Unit.of(shown["bits"])
        self.standings = Standings(report, self.unit)
        ranking = self.standings.ranking
        subject = counted(len(ranking), "model") if ranking else shown["names"][0]
        self.title = (
            f"{'PARTIAL RESULT. ' * report['partial']}{subject}: "
            f"{counted(report['tokens'], 'token')}, {counted(report['bytes'], 'byte')}, "
            f"{counted(report['documents'], 'document')}"
        )
        start = _START_TOKENS[report.get("start_token")]  # a stored report may lack the key
        self.method = f"Context {shown['context']:,}, stride {shown['stride']:,}{start}."
        if report["cross_entropy_interval"]:
            self.method += f" Intervals are 95%, by {shown['unit']}."
        if shown.get("has_chats"):
            self.method += " In chats, only the answers are scored."
        self.notices = list(map(printable, report["notices"]))

    @property
    def verdict(self) -> str | None:
        """Which of the model and its reference is better, if there is a reference."""
        if (found := self._report["comparison"]) is None:
            return None
        own, other = self.presentation["names"]
        if impossible := found.get("impossible"):  # a stored report may lack the key
            return display.impossible_headline(impossible, own, other, "token", "what came next")
        if self._report["kl"]["max"] == 0:
            return f"On this text, {own} and {other} predict exactly alike."
        if found["verdict"] == "unclear":
            return f"This text does not show that either of {own} and {other} is better."
        return f"On this text, {own} is {found['verdict']} than {other}."

    def summaries(self) -> list[Section]:
        """The tables of figures: the model's own, and any against the reference."""
        report, nats = self._report, self.unit.show
        rows = [
            _row("Cross-entropy", report, "cross_entropy", nats),
            _row("Perplexity", report, "perplexity", number),
            _row("Bits per byte", report, "bits_per_byte", number),
            _row("Entropy", report, "entropy", nats),
            _row("Top-1 accuracy", report, "accuracy", "{:.2%}".format),
        ]
        own = Section(f"Per token, in {self.unit.name}", None, rows)
        if (found := report["comparison"]) is None:
            return [own]
        rows = [
            _row("Its cross-entropy", found, "cross_entropy", nats),
            _row("Its perplexity", found, "perplexity", number),
            _row("Change in loss", found, "difference", nats),
            _row("Same top token", report, "top_agreement", "{:.2%}".format),
        ]
        if (impossible := found.get("impossible")) and impossible["rest"]:
            rows.insert(3, _row("Change on the rest", impossible["rest"], "difference", nats))
        kl = [_row(name, report["kl"], key, nats) for key, name in _KL_ROWS.items()]
        against = Section(f"Against {found['reference']}", None, rows)
        return [own, against, Section("KL(reference‖model) per token", None, kl)]

    def passages(self, most: int) -> list[Section]:
        """A table of the passages of highest KL, if there are any."""
        rows = [
            [
                self.unit.show(found["kl"]),
                f"{found['document']}, token {found['position']:,}",
                printable(f"{found['before'][-48:]}[{found['token']}]{found['after'][:12]}"),
            ]
            for found in (self._report["worst_passages"] or [])[:most]
        ]
        section = Section("Passages that moved most", ["KL", "Where", "Text"], rows, "", (1, 2))
        return [section] if rows else []


def _row(name: str, figures: Mapping[str, Any], key: str, show: Callable[[Any], str]) -> list[str]:
    """A table's row for one figure, with its interval if it has one."""
    value = "undefined" if figures[key] is None else show(figures[key])
    return [name, value, " to ".join(map(show, figures.get(f"{key}_interval") or ()))]
