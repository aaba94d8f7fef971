"""A report in words and tables, which the terminal and the page both lay out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from natloss._reporting.display import (
    Section,
    Unit,
    counted,
    impossible_headline,
    listed,
    number,
    printable,
    quoted,
)
from natloss._reporting.intervals import ENOUGH_UNITS
from natloss.scoring._report_data import ReportData, presentation_of

_NAME_WIDTH = 40


class Wording:
    """The sentences and tables of one report. A part that does not apply is None."""

    def __init__(self, report: ReportData) -> None:
        self._report, self._presentation = report, presentation_of(report)
        self.unit = Unit.of(self._presentation.bits)
        size = f"{counted(report.rows, 'row')}, {len(report.classes):,} classes"
        self.title = f"{self._presentation.source}: {size}"
        #: The first model's name. A stored report may lack it, and the columns' newer keys.
        self.name = self._presentation.name or self._presentation.source
        self.is_multilabel = bool(report.columns.get("multilabel"))
        self.notices = list(map(printable, report.notices))

    @property
    def columns(self) -> str:
        """Which columns were used as what."""
        columns = self._report.columns
        kind = "Logits" if columns["logits"] else "Probabilities"
        if columns["positive"] is not None:
            lone = "Log-odds" if columns["logits"] else "Probability"
            kind = f"{lone} of {quoted(columns['positive'])}"
        kind += ", each class on its own" * self.is_multilabel
        joined = f", matched by {columns['matched_by']}" if columns["matched_by"] else ""
        parts = [f"Truth: {listed(columns['label'])}{joined}", f"{kind}: {listed(columns['pred'])}"]
        roles = ("classes", "id", "weight", "cluster")
        parts += [
            f"{role.capitalize()}: {quoted(columns[role])}" for role in roles if columns[role]
        ]
        return ". ".join(parts) + "."

    @property
    def impossible(self) -> str | None:
        """Which rows make the loss infinite."""
        if (found := self._report.impossible_rows) is None:
            return None
        names = ", ".join(printable(name, _NAME_WIDTH) for name in found["ids"][:10])
        more = " and others" * (found["count"] > 10)
        rest = found["log_loss_of_rest"]
        without = "" if rest is None else f" The loss of the rest is {self._loss(rest)}."
        return (
            "The loss is infinite: the true class has probability 0 in "
            f"{counted(found['count'], 'row')} "
            f"({self._id_name} {names}{more}).{without} To put a floor under the probabilities, "
            "pass --clip 1e-15."
        )

    @property
    def verdict(self) -> str | None:
        """How the model compares with its rival, or which of several could be the best."""
        if len(models := self._report.ranking or []) > 2:
            return self._headline(models)
        if (found := self._report.comparison) is None:
            return None
        own, other = self.name, printable(found["against"])
        origin = f" From {other}: {listed(found['pred'])}, matched by {found['matched_by']}."
        origin *= found["pred"] != [found["against"]]
        if (impossible := found.get("impossible")) is None:  # a stored report may lack the key
            headline = f"{own} is {found['verdict']} than {other}."
            if found["verdict"] == "unclear":
                headline = f"These rows do not show that either of {own} and {other} is better."
            losses = self._report.log_loss, found["log_loss"]
            return f"{headline} {self._difference(found, losses)}{origin}"
        headline = impossible_headline(impossible, own, other, "row", "the true class")
        if (rest := impossible["rest"]) is not None:
            headline += f" {self._difference(rest, rest['losses'])}"
        return f"{headline} To compare them on every row, pass --clip.{origin}"

    @property
    def ranking(self) -> Section | None:
        """The table of every model, best first."""
        if self._report.ranking is None:
            return None
        rows = [
            [
                printable(model["name"]),
                self.unit.show(model["log_loss"]),
                f"{model['accuracy']:.1%}",
                self.unit.show(model["difference"]) if place else "",
                self._range(model["difference_interval"]) if place else "",
                "yes" if model["could_be_best"] else "no",
            ]
            for place, model in enumerate(self._report.ranking)
        ]
        heading = ["Model", "Log loss", "Accuracy", "Behind by", "Interval", "Could be best"]
        remark = f"in {self.unit.name}, with 95% intervals that hold all at once"
        return Section("Ranking", heading, rows, remark, (0,))

    def shown_groups(self, most: int) -> list[dict[str, Any]]:
        """Groups with printable names: numbers and dates in order, or else the worst first."""
        found = self._report.by_group or []
        if not self._presentation.is_curve:
            found = sorted(found, key=lambda group: (group["small"], -group["log_loss"]))
        names = (printable(group["group"] or "(missing)", _NAME_WIDTH) for group in found[:most])
        return [group | {"group": name} for group, name in zip(found, names, strict=False)]

    def groups(self, most: int) -> Section | None:
        """The table of the groups of --by, up to a limit."""
        if (found := self._report.by_group) is None:
            return None
        heading = ["Group", "Rows", "Log loss", "95% interval", "Baseline", "Miscalibration"]
        heading += ["Best"] * bool(self._report.ranking)
        title = f"Groups of {quoted(self._report.columns['by'])}{self._for_model}"
        shown, noun = (
            self.shown_groups(most),
            "cluster" if self._report.columns["cluster"] else "row",
        )
        order = "first" if self._presentation.is_curve else "worst"
        remarks = [f"the {order} {most:,} of {len(found):,}"] * (len(found) > most)
        if any(group["small"] for group in shown):
            remarks.append(f"small is under {counted(ENOUGH_UNITS, noun)}")
        return Section(title, heading, list(map(self._group, shown)), "; ".join(remarks), (0, 6))

    def sections(self, most_classes: int, most_rows: int) -> list[Section]:
        """The tables that have any rows, with the worst classes and rows up to these limits."""
        found = self._summary(), self._split(), self._classes(most_classes), self._worst(most_rows)
        return [section for section in found if section is not None and section.rows]

    @property
    def _id_name(self) -> str:
        return "id" if self._report.columns["id"] else self._presentation.place

    @property
    def _for_model(self) -> str:
        return f", for {self.name}" if self._report.ranking else ""

    def _headline(self, models: list[dict[str, Any]]) -> str:
        best, *close = (model["name"] for model in models if model["could_be_best"])
        text = f"{quoted(best)} is the best of the {len(models)} models."
        if close:
            text = (
                f"{quoted(best)} has the lowest loss, but the best could also be {listed(close)}."
            )
        if infinite := [model["name"] for model in models if model["log_loss"] == math.inf]:
            text += (
                f" The loss of {listed(infinite)} is infinite: the true class has probability 0 in "
                "some row. To rank by every row, pass --clip 1e-15."
            )
        return text

    def _group(self, group: dict[str, Any]) -> list[str]:
        parts, show = group["decomposition"], self.unit.show
        cells = [
            group["group"] + " (small)" * group["small"],
            f"{group['rows']:,}",
            show(group["log_loss"]),
            self._range(group["log_loss_interval"]),
            show(group["baseline_log_loss"]),
            show(parts["miscalibration"]) if parts else "",
        ]
        if group["ranking"]:
            best, *close = (model["name"] for model in group["ranking"] if model["could_be_best"])
            cells.append(printable(best, _NAME_WIDTH) + f", or {len(close)} more" * bool(close))
        return cells

    def _range(self, interval: list[float] | None) -> str:
        return " to ".join(map(self.unit.show, interval or []))

    def _loss(self, nats: float) -> str:
        return self.unit.show(nats) + f" {self.unit.name}" * math.isfinite(nats)

    def _difference(self, found: dict[str, Any], losses: Sequence[float]) -> str:
        text = f"Their losses are {self.unit.show(losses[0])} and {self._loss(losses[1])}"
        if math.isfinite(found["difference"]):
            text += f", a difference of {self.unit.show(found['difference'])}"
        interval = self._interval(found["difference_interval"])
        return f"{text} ({interval})." if interval else f"{text}."

    def _interval(self, interval: list[float] | None) -> str:
        if interval is None:
            return ""
        units = ", by cluster" if self._report.columns["cluster"] else ""
        return f"95% interval {self._range(interval)}{units}"

    def _summary(self) -> Section:
        report, skill, show = self._report, self._report.skill, self.unit.show
        baseline = "from class frequencies"
        if skill is not None and math.isfinite(skill):
            change = f"saves {skill:.1%} of it" if skill >= 0 else f"loses {-skill:.1%} more"
            baseline += f"; the model {change}"
        rows = [
            ["Log loss", show(report.log_loss), self._interval(report.log_loss_interval)],
            ["Baseline", show(report.baseline_log_loss), baseline],
            ["Perplexity", number(report.perplexity), ""],
            ["Accuracy", f"{report.accuracy:.2%}", ""],
            ["Brier score", number(report.brier), ""],
        ]
        return Section(f"Summary{self._for_model}, with losses in {self.unit.name}", None, rows)

    def _split(self) -> Section | None:
        if (parts := self._report.decomposition) is None:
            return None
        method, biases = "isotonic regression", " and a bias for each class"
        if (temperature := parts["temperature"]) is not None:
            method = f"a temperature of {temperature:.3g}" + biases * bool(parts.get("biases"))
        remarks = {
            "uncertainty": "the baseline",
            "discrimination": "saved by telling the classes apart",
            "miscalibration": f"what {method} would save, out of fold",
        }
        rows = [
            [name.capitalize(), self.unit.show(parts[name]), text] for name, text in remarks.items()
        ]
        if interval := parts.get("miscalibration_interval"):
            rows.append(["", "", self._interval(interval)])
        return Section("Log loss = uncertainty - discrimination + miscalibration", None, rows)

    def _classes(self, most: int) -> Section:
        found = [part for part in self._report.by_class if part["log_loss"] is not None]
        found.sort(key=lambda part: -part["log_loss"])
        rows = [
            [
                printable(part["class"], _NAME_WIDTH),
                f"{round(part['rows'], 1):,}",
                self.unit.show(part["log_loss"]),
                f"{part['accuracy']:.1%}",
            ]
            for part in found[:most]
        ]
        remark = f"the worst {most:,} of {len(found):,}" * (len(found) > most)
        heading = ["Class", "Rows", "Log loss", "Accuracy"]
        title = "Loss by class" if self.is_multilabel else "Loss by true class"
        return Section(title, heading, rows, remark, (0,))

    def _worst(self, most: int) -> Section:
        rows = [
            [
                *(printable(row[key], _NAME_WIDTH) for key in ("id", "label", "predicted")),
                number(row["probability"]),
                self.unit.show(row["loss"]),
            ]
            for row in self._report.worst_rows[:most]
        ]
        heading = [self._id_name.capitalize(), "Label", "Predicted", "P(label)", "Loss"]
        return Section("Worst rows", heading, rows, "check their labels", (0, 1, 2))
