"""Prints what `natloss score` finds."""

from __future__ import annotations

import json
import sys
from typing import Any

from natloss._reporting.display import counted
from natloss._reporting.progress import progress_bar
from natloss.cli._terminal import Terminal
from natloss.scoring._reading.table import Table
from natloss.scoring._report import Report
from natloss.scoring._scoring import watched_score
from natloss.scoring._wording import Wording

# So that the report fits one screen. The JSON and the page have more.
_MOST_CLASSES, _MOST_ROWS = 10, 5


def run(*, as_json: bool, **options: Any) -> None:
    with progress_bar("Scoring", shown=sys.stderr.isatty(), transient=True) as show:

        def watch(table: Table, rows: int) -> None:
            show(table.progress(), f"{counted(rows, 'row')} of {table.source}")

        report = watched_score(watch, **options)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        _print(report)


def _print(report: Report) -> None:
    words, terminal = Wording(report), Terminal()
    terminal.say(words.title, "bold")
    terminal.say(words.columns)
    terminal.sections(words.sections(_MOST_CLASSES, _MOST_ROWS))
    for text, style in ((words.impossible, "red"), (words.verdict, "bold")):
        if text is not None:
            terminal.say(f"\n{text}", style)
    terminal.notes(words.notices)
