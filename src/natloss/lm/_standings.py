"""A report's ranking and groups, in words and tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rich.filesize import decimal

from natloss._reporting.display import Section, Unit, counted, number, printable


class Standings:
    """The ranking and groups of a `Report`, made from its `vars`. A stored one may lack both."""

    def __init__(self, report: Mapping[str, Any], unit: Unit) -> None:
        self.ranking: list[dict[str, Any]] = report.get("ranking") or []
        self._groups: list[dict[str, Any]] = report.get("by_group") or []
        self._by = printable(report["_presentation"].get("by"))
        self._reference = report["comparison"] and report["comparison"]["reference"]
        #: The figure that models are ranked by, and its unit.
        self.criterion = "Mean KL" if self._reference else "Bits per byte"
        self._unit = unit if self._reference else Unit("", None)
        self.axis = f"mean KL ({unit.name})" if self._reference else "bits per byte"

    @property
    def verdict(self) -> str:
        """Which model is best, and which others this text cannot tell from it."""
        best, *others = self.ranking
        merit = f"is closest to {self._reference}" if self._reference else "needs the fewest bits"
        claim = f"On this text, {best['name']} {merit}"
        if rivals := [model["name"] for model in others if model["could_be_best"]]:
            return f"{claim}, but {' or '.join(rivals)} could be as good."
        return f"{claim}, beyond noise." if others else f"Only {best['name']} was finished."

    def figure_of(self, figures: Mapping[str, Any]) -> tuple[float, list[float]]:
        """The figure that models are ranked by, as it is shown, and any interval of it."""
        holder, key = (figures["kl"], "mean") if self._reference else (figures, "bits_per_byte")
        value = math.nan if holder[key] is None else holder[key]
        value, *ends = map(self._unit.convert, [value, *(holder[f"{key}_interval"] or ())])
        return value, ends

    def table(self, *, in_full: bool = False) -> Section:
        """The ranking. `in_full` adds intervals, which a terminal has no room for."""
        remark = f"KL in {self._unit.name}" if self._reference else ""
        return _table("Ranking", self._rows(self.ranking, in_full), remark)

    def group_tables(self, most: int | None = None) -> list[Section]:
        """One table of the first `most` groups or, with several models, a ranking for each."""
        groups = self._groups[:most]
        names = [printable(group["group"] or "(missing)", 40) for group in groups]
        cut = f"the first {most} of {len(self._groups):,} groups" * (
            len(groups) < len(self._groups)
        )
        if self.ranking:
            return [
                _table(
                    f"Where {self._by} is {name}",
                    self._rows(group["ranking"], in_full=most is None),
                    counted(group["tokens"], "token"),
                    counted(group["documents"], "document"),
                    cut,
                )
                for name, group in zip(names, groups, strict=True)
            ]
        rows = [
            {"Group": name + " *" * group["small"], "Tokens": f"{group['tokens']:,}"}
            | self._cells(group, with_interval=True)
            for name, group in zip(names, groups, strict=True)
        ]
        small = "* few documents, so a rough interval" * any(group["small"] for group in groups)
        return [_table(f"By {self._by}", rows, cut, small)] if rows else []

    def _rows(self, ranking: list[dict[str, Any]], in_full: bool) -> list[dict[str, str]]:
        rows = []
        for place, model in enumerate(ranking):
            size = "" if model["size"] is None else decimal(model["size"])
            row = {"Model": model["name"], "Size": size} | self._cells(model, with_interval=in_full)
            if in_full:
                ends = map(self._unit.convert, model["difference_interval"] or ())
                row["Behind by"] = _between(ends) if place else ""
            standing = "unclear" if model["could_be_best"] else "worse"
            rows.append(row | {"Verdict": standing if place else "best"})
        return rows

    def _cells(self, figures: Mapping[str, Any], *, with_interval: bool) -> dict[str, str]:
        """The main figures of one model on some text, by their headings."""
        value, interval = self.figure_of(figures)
        cells = {"Perplexity": number(figures["perplexity"]), self.criterion: number(value, 5)}
        if with_interval:
            cells["95% interval"] = _between(interval)
        if self._reference:
            cells["99% KL"] = self._unit.show(figures["kl"]["p99"])
            cells["Same top"] = f"{figures['top_agreement']:.2%}"
        return cells


def _between(ends: Iterable[float]) -> str:
    return " to ".join(number(end, 5) for end in ends)


def _table(title: str, rows: list[dict[str, str]], *remarks: str) -> Section:
    cells = [list(row.values()) for row in rows]
    return Section(title, list(rows[0]), cells, ", ".join(filter(None, remarks)), (0,))
