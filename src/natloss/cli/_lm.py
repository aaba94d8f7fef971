"""Prints what `natloss lm` finds."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from natloss._reporting.progress import Show, progress_bar
from natloss._reporting.refusal import Refusal
from natloss.cli._terminal import Terminal
from natloss.lm._evaluation import Watch, watched_evaluation
from natloss.lm._ranks import share_of_launch
from natloss.lm._report import Report
from natloss.lm._wording import Wording

_MOST_PASSAGES = 5
# Where standard error is a log, it gets a line this often.
_SECONDS_BETWEEN_LINES = 60
_INTERRUPTED = 130


def run(*, texts: list[Path] | None, as_json: bool, **options: Any) -> None:
    if not texts and sys.stdin.isatty():
        raise Refusal("There is no text to score. Name a file after the model, or pipe one in.")
    with share_of_launch() as share:
        is_watched = share.rank == 0 and sys.stderr.isatty()
        _quieten_libraries(shows_downloads=is_watched)
        with progress_bar("Scoring", shown=is_watched, transient=True) as show:
            watch = _watching(show if is_watched or share.rank else _as_lines())
            report = watched_evaluation(
                watch, share, texts=texts or [Path("-")], tokenizer=None, **options
            )
    if report is None:
        return
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        _print(report)
    if report.partial:
        sys.exit(_INTERRUPTED)


def _quieten_libraries(*, shows_downloads: bool) -> None:
    """Turn off Hugging Face's warnings, whose causes are harmless here or refused in one line."""
    from huggingface_hub import logging as hub_logging  # noqa: PLC0415 - `lm` has checked for it
    from transformers import logging  # noqa: PLC0415

    logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    if not shows_downloads:
        logging.disable_progress_bar()


def _watching(show: Show) -> Watch:
    return lambda passed, total: show(passed / total, f"{passed:,} of {total:,} tokens")


def _as_lines() -> Show:
    last = time.monotonic()

    def show(share: float | None, remark: str) -> None:
        nonlocal last
        if share and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"natloss: scored {remark}", file=sys.stderr)
            last = time.monotonic()

    return show


def _print(report: Report) -> None:
    words, terminal = Wording(report), Terminal()
    terminal.say(words.title, "bold")
    terminal.say(words.method)
    terminal.sections(words.summaries() + words.passages(_MOST_PASSAGES))
    if words.verdict is not None:
        terminal.say(f"\n{words.verdict}", "bold")
    terminal.notes(words.notices)
