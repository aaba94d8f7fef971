"""Prints what `natloss calibrate` has fitted, or applied."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from natloss._reporting.display import Section, counted, number, printable
from natloss.cli._score import following
from natloss.cli._terminal import Terminal
from natloss.scoring._calibration.calibrator import Calibrator
from natloss.scoring._calibration.command import watched_calibrate
from natloss.scoring._opening import Repeated

_METHODS = {
    "none": "no change",
    "temperature": "a temperature",
    "temperature_and_biases": "a temperature with class biases",
    "logistic": "a logistic map",
    "isotonic": "an isotonic map",
}


def run(*, as_json: bool, save: Path | None, output: Path | None, **options: Any) -> None:
    options["cluster"] = Repeated(options["cluster"] or ())
    with following("Calibrating") as watch:
        calibrator = watched_calibrate(watch, save=save, output=output, **options)
    if as_json:
        print(json.dumps(calibrator.to_dict(), indent=2, allow_nan=False))
        return
    terminal = Terminal()
    if options["use"] is None:
        _print_fit(terminal, options["predictions"], calibrator)
    if save is not None:
        terminal.say(f"Saved the calibrator as {printable(save)}.")
    if output is not None:
        are_logits = (
            calibrator.columns["logits"] if options["logits"] is None else options["logits"]
        )
        change = (
            "Its logits are now probabilities" if are_logits else "Only the predictions are new"
        )
        terminal.say(f"Wrote {printable(output)}. {change}.")
    elif save is None:
        terminal.say("Nothing was written. To keep the calibrator, pass --save FILE.")


def _print_fit(terminal: Terminal, source: str, found: Calibrator) -> None:
    size = f"{counted(found.rows, 'row')}, {len(found.classes):,} classes"
    terminal.say(f"{printable(source)}: {size}", "bold")
    rows = [
        [_METHODS[method].capitalize(), number(loss), "chosen" * (method == found.method)]
        for method, loss in found.held_out_losses.items()
    ]
    held_out = f"{counted(found.held_out_rows, 'row')}, each held out of its fit"
    terminal.sections([Section("Log loss in nats", None, rows, held_out)])
    terminal.say(f"\n{_verdict(found)}", "bold")
    if found.floor:
        terminal.say(f"Each probability first counts as at least {found.floor:.2g}.")
    terminal.notes(list(map(printable, found.notices)))


def _verdict(found: Calibrator) -> str:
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
