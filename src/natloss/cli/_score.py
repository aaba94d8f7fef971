"""Prints what `natloss score` finds."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from natloss._reporting.display import counted
from natloss._reporting.progress import progress_bar
from natloss._reporting.refusal import Refusal
from natloss.cli._terminal import Terminal
from natloss.scoring._opening import Repeated
from natloss.scoring._passes import Watch
from natloss.scoring._report import Report
from natloss.scoring._scoring import is_worse, watched_score
from natloss.scoring._wording import Wording

# So that the report fits one screen. The JSON and the page have more.
_MOST_CLASSES, _MOST_ROWS, _MOST_GROUPS = 10, 5, 30


def run(*, as_json: bool, by: list[str] | None, against: list[str] | None, **options: Any) -> None:
    if by and len(by) > 1:
        raise Refusal("--by takes one column. Run the command once for each.")
    options |= {"by": by[0] if by else None, "against": Repeated(against or ())}
    options["cluster"] = Repeated(options["cluster"] or ())
    with following("Scoring") as watch:
        report = watched_score(watch, **options)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        _print(report)
    if options["fail_if_worse"] and is_worse(report):
        sys.exit(1)


@contextmanager
def following(title: str) -> Iterator[Watch]:
    """On a terminal, show the progress of reading. Yields the callback that updates it."""
    with progress_bar(title, shown=sys.stderr.isatty(), transient=True) as show:
        yield lambda table, rows: show(
            table.progress(), f"{counted(rows, 'row')} of {table.source}"
        )


def _print(report: Report) -> None:
    words, terminal = Wording(report), Terminal()
    terminal.say(words.title, "bold")
    terminal.say(words.columns)
    last = filter(None, [words.groups(_MOST_GROUPS), words.ranking])
    terminal.sections([*words.sections(_MOST_CLASSES, _MOST_ROWS), *last])
    for text, style in ((words.impossible, "red"), (words.verdict, "bold")):
        if text is not None:
            terminal.say(f"\n{text}", style)
    terminal.notes(words.notices)
