"""Prints what `natloss calibrate` has fitted, or applied."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from natloss._reporting.display import printable
from natloss.cli._score import following
from natloss.cli._terminal import Terminal
from natloss.scoring._calibration.calibrator import Calibrator
from natloss.scoring._calibration.command import watched_calibrate
from natloss.scoring._calibration.wording import Wording
from natloss.scoring._opening import Repeated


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
    words = Wording.of(found)
    terminal.say(f"{printable(source)}: {words.title}", "bold")
    terminal.sections([words.losses])
    terminal.say(f"\n{words.verdict}", "bold")
    terminal.notes(words.notices)
