"""A calibrator's fit in words, which the terminal and a notebook both lay out."""

from __future__ import annotations

from typing import Any, NamedTuple

from natloss._reporting.display import Section, counted, number, printable

_METHODS = {
    "none": "no change",
    "temperature": "a temperature",
    "temperature_and_biases": "a temperature with class biases",
    "logistic": "a logistic map",
    "isotonic": "an isotonic map",
}


class Wording(NamedTuple):
    """The sentences and the table of one fit."""

    title: str
    losses: Section
    verdict: str
    notices: list[str]

    @classmethod
    def of(cls, found: Any) -> Wording:
        """The wording of a `Calibrator`."""
        rows = [
            [_METHODS[method].capitalize(), number(loss), "chosen" * (method == found.method)]
            for method, loss in found.held_out_losses.items()
        ]
        held_out = f"{counted(found.held_out_rows, 'row')}, each held out of its fit"
        floor = [f"Each probability first counts as at least {found.floor:.2g}."]
        return cls(
            f"{counted(found.rows, 'row')}, {len(found.classes):,} classes",
            Section("Log loss in nats", None, rows, held_out),
            _verdict(found),
            [*map(printable, found.notices), *floor * bool(found.floor)],
        )


def _verdict(found: Any) -> str:
    if found.method == "none":
        return "No map did better than the predictions as they are."
    text = _METHODS[found.method].capitalize()
    text += f" (T = {found.temperature:.3g})" if found.temperature else ""
    text += f" saves {number(found.saving)} nats"
    if found.saving_interval is None:
        return f"{text}."
    low, high = found.saving_interval
    chance = " That may be chance." * (low <= 0)
    return f"{text} (95% interval {number(low)} to {number(high)}).{chance}"
