"""Prints what `natloss lm` finds."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

from natloss._reporting.progress import Show, progress_bar
from natloss._reporting.ranking import is_ruled_out
from natloss._reporting.refusal import Refusal
from natloss.cli._terminal import Terminal
from natloss.lm._evaluation import watched_evaluation
from natloss.lm._ranks import joining_ranks
from natloss.lm._report import Report
from natloss.lm._sources import is_saved_reference
from natloss.lm._wording import Wording

_MOST_PASSAGES = 5
# Where standard error is a log, it gets a line this often.
_SECONDS_BETWEEN_LINES = 60
_WORSE, _FAILED, _INTERRUPTED = 1, 2, 130


def run(*, texts: list[Path] | None, as_json: bool, fail_if_worse: bool, **options: Any) -> None:
    """Evaluate some models with the command's options, and print the report."""
    if not texts and not is_saved_reference(options["reference"]):
        if sys.stdin is None or sys.stdin.isatty():
            raise Refusal("There is no text to score. Name a file after the model, or pipe one in.")
        texts = [Path("-")]
    if fail_if_worse and not options["against"] and options["reference"] is None:
        raise Refusal(
            "--fail-if-worse needs a model to compare with: give --against or --reference."
        )
    with joining_ranks() as ranks:
        is_watched = ranks.own == 0 and sys.stderr.isatty()
        _quieten_libraries(shows_downloads=is_watched)
        with progress_bar("Scoring", shown=is_watched, transient=True) as bar:
            show = bar if is_watched or ranks.own else _as_lines()

            def watch(passed: int, total: int, name: str | None) -> None:
                show(passed / total, f"{passed:,} of {total:,} tokens" + f" by {name}" * bool(name))

            report = watched_evaluation(
                watch, ranks, texts=texts or None, tokenizer=None, **options
            )
    if report is None:
        return
    words = Wording(vars(report))
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        _print(words)
    if report.partial:
        sys.exit(_FAILED if words.presentation["has_failures"] else _INTERRUPTED)
    if fail_if_worse and _is_worse(report, words.presentation["names"][0]):
        sys.exit(_WORSE)


def _is_worse(report: Report, name: str) -> bool:
    """Whether the first model is worse than the best of a ranking, or else than its reference."""
    if report.ranking:
        return is_ruled_out(report.ranking, name)
    return report.comparison is not None and report.comparison["verdict"] == "worse"


def _quieten_libraries(*, shows_downloads: bool) -> None:
    """Turn off Hugging Face's warnings, whose causes are harmless here or refused in one line."""
    from huggingface_hub import logging as hub_logging  # noqa: PLC0415 - `lm` has checked for it
    from transformers import logging  # noqa: PLC0415

    logging.set_verbosity_error()
    hub_logging.set_verbosity_error()
    if not shows_downloads:
        logging.disable_progress_bar()


def _as_lines() -> Show:
    """A progress display for a log, which prints a line now and then."""
    last = time.monotonic()

    def show(share: float | None, remark: str) -> None:
        nonlocal last
        if share and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            print(f"natloss: scored {remark}", file=sys.stderr)
            last = time.monotonic()

    return show


def _print(words: Wording) -> None:
    terminal = Terminal()
    terminal.say(words.title, "bold")
    terminal.say(words.method)
    if words.ranking:
        tables, verdict = [words.ranking_table()], words.ranking_verdict
    else:
        tables, verdict = words.summaries() + words.passages(_MOST_PASSAGES), words.verdict or ""
    terminal.sections(tables + words.group_tables())
    if verdict:
        terminal.say(f"\n{verdict}", "bold")
    terminal.notes(words.notices)
