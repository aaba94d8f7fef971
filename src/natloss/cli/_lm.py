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
from natloss.lm._evaluation import is_worse, watched_evaluation
from natloss.lm._ranks import joining_ranks
from natloss.lm._sources import is_gguf, is_saved_reference
from natloss.lm._wording import Wording

_MOST_PASSAGES, _MOST_GROUPS = 5, 30
# Where standard error is a log, it gets a line this often.
_SECONDS_BETWEEN_LINES = 60
_WORSE, _FAILED, _INTERRUPTED = 1, 2, 130


def run(*, texts: list[Path] | None, as_json: bool, **options: Any) -> None:
    """Evaluate some models with the command's options, and print the report."""
    if not texts and not is_saved_reference(options["reference"]):
        if sys.stdin is None or sys.stdin.isatty():
            raise Refusal("There is no text to score. Name a file after the model, or pipe one in.")
        texts = [Path("-")]
    with joining_ranks() as ranks:
        is_watched = ranks.own == 0 and sys.stderr.isatty()
        if _uses_transformers(options):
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
    if options["fail_if_worse"] and is_worse(report):
        sys.exit(_WORSE)


def _uses_transformers(options: dict[str, Any]) -> bool:
    models, reference = [options["model"], *(options["against"] or ())], options["reference"]
    if reference is not None and not is_saved_reference(reference):
        models.append(reference)
    return not all(map(is_gguf, models))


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
    if words.standings.ranking:
        tables, verdict = [words.standings.table()], words.standings.verdict
    else:
        tables, verdict = words.summaries() + words.passages(_MOST_PASSAGES), words.verdict or ""
    terminal.sections(tables + words.standings.group_tables(_MOST_GROUPS))
    if verdict:
        terminal.say(f"\n{verdict}", "bold")
    terminal.notes(words.notices)
