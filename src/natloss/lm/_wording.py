"""A report in words and tables, which the terminal and the page both lay out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rich.filesize import decimal

from natloss._reporting import display
from natloss._reporting.display import Section, Unit, counted, number, printable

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
        # A stored report may lack the later keys.
        self.ranking: list[dict[str, Any]] | None = report.get("ranking")
        self.has_reference = report["kl"] is not None
        #: The name of the figure that models are ranked by.
        self.criterion = "Mean KL" if self.has_reference else "Bits per byte"
        subject = counted(len(self.ranking), "model") if self.ranking else shown["names"][0]
        self.title = (
            f"{'PARTIAL RESULT. ' * report['partial']}{subject}: "
            f"{counted(report['tokens'], 'token')}, {counted(report['bytes'], 'byte')}, "
            f"{counted(report['documents'], 'document')}"
        )
        start = _START_TOKENS[report.get("start_token")]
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

    @property
    def ranking_verdict(self) -> str:
        """Which model is best, and which others this text cannot tell from it."""
        best, *others = self.ranking or []
        rivals = [model["name"] for model in others if model["could_be_best"]]
        claim = f"On this text, {best['name']} " + (
            f"is closest to {self.presentation['names'][1]}"
            if self.has_reference
            else "needs the fewest bits"
        )
        if rivals:
            return f"{claim}, but {' or '.join(rivals)} could be as good."
        return claim + ", beyond noise" * bool(others) + "."

    def ranked_figure(self, figures: Mapping[str, Any]) -> tuple[float, list[float]]:
        """The figure that models are ranked by, as it is shown, and any interval of it."""
        if not self.has_reference:
            value = figures["bits_per_byte"]
            return math.nan if value is None else value, figures["bits_per_byte_interval"] or []
        kl, convert = figures["kl"], self.unit.convert
        return convert(kl["mean"]), list(map(convert, kl["mean_interval"] or ()))

    def ranking_table(self, *, in_full: bool = False) -> Section:
        """The ranking. `in_full` adds columns that a terminal has no room for."""
        return self._ranked("Ranking", self.ranking or [], in_full)

    def group_tables(self, *, in_full: bool = False) -> list[Section]:
        """One table of the groups or, with several models, a ranking for each group."""
        groups, by = self._report.get("by_group") or [], printable(self.presentation.get("by"))
        names = ["(none)" if g["group"] is None else printable(g["group"], 60) for g in groups]
        if self.ranking:
            return [
                self._ranked(f"{by}: {name}", group["ranking"], in_full)._replace(
                    remark=f"{counted(group['tokens'], 'token')}, "
                    f"{counted(group['documents'], 'document')}"
                )
                for name, group in zip(names, groups, strict=True)
            ]
        rows = [
            {"Group": name + " *" * group["small"], "Tokens": f"{group['tokens']:,}"}
            | self._cells(group, with_interval=True)
            for name, group in zip(names, groups, strict=True)
        ]
        remark = "* few documents, so a rough interval" * any(g["small"] for g in groups)
        return [_table(f"By {by}", rows, remark)] if rows else []

    def _ranked(self, title: str, ranking: list[dict[str, Any]], in_full: bool) -> Section:
        rows, convert = [], self.unit.convert if self.has_reference else float
        for place, model in enumerate(ranking, 1):
            size = "" if model["size"] is None else decimal(model["size"])
            row = {"Model": f"{place}. {model['name']}", "Size": size}
            row |= self._cells(model, with_interval=in_full)
            if in_full:
                ends = map(convert, model["difference_interval"] or ())
                row["Above the best"] = _between(ends) * (place > 1)
            standing = "best" if place == 1 else "unclear" if model["could_be_best"] else "worse"
            rows.append(row | {"Verdict": standing})
        return _table(title, rows, f"KL in {self.unit.name}" * self.has_reference)

    def _cells(self, figures: Mapping[str, Any], *, with_interval: bool) -> dict[str, str]:
        """The main figures of one model on some text, by their headings."""
        value, interval = self.ranked_figure(figures)
        cells = {"Perplexity": number(figures["perplexity"]), self.criterion: _fine(value)}
        if with_interval:
            cells["Interval"] = _between(interval)
        if self.has_reference:
            cells["99% KL"] = self.unit.show(figures["kl"]["p99"])
            cells["Same top"] = f"{figures['top_agreement']:.2%}"
        return cells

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


def _fine(value: float) -> str:
    return number(value, 5)


def _between(ends: Iterable[float]) -> str:
    return " to ".join(map(_fine, ends))


def _table(title: str, rows: list[dict[str, str]], remark: str) -> Section:
    return Section(title, list(rows[0]), [list(row.values()) for row in rows], remark, (0,))


def _row(name: str, figures: Mapping[str, Any], key: str, show: Callable[[Any], str]) -> list[str]:
    """A table's row for one figure, with its interval if it has one."""
    value = "undefined" if figures[key] is None else show(figures[key])
    return [name, value, " to ".join(map(show, figures.get(f"{key}_interval") or ()))]
