"""The `natloss` command. Each subcommand imports what it needs, so that `--help` is quick."""
# ruff: noqa: B008, PLC0415

from __future__ import annotations

import atexit
import gc
import io
import sys
from pathlib import Path
from typing import Any

import typer
from typer import Argument, Option

from natloss import __version__
from natloss._reporting.extras import MissingExtraError
from natloss._reporting.refusal import Refusal
from natloss.cli._commas import CommaJoiningCommand
from natloss.cli._stdout import printing_at_end

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_BITS = Option(False, "--bits", help="Show bits in place of nats.")
_JSON = Option(False, "--json", help="Print one JSON object, in nats.")


def _option(metavar: str, help: str, default: str | None = None) -> Any:
    """The declaration of an option that takes a value."""
    return Option(default, metavar=metavar, help=help, show_default=False)


def main() -> None:
    """Run the command. Bad input ends it with one line on standard error, and status 2."""
    # The libraries make many objects and little garbage: looking for it costs a fifth of a second.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)
    for stream in (sys.stdout, sys.stderr):
        # A file's text may not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with printing_at_end():
            _app(prog_name="natloss")
    except (Refusal, MissingExtraError) as error:
        print(f"natloss: {error}", file=sys.stderr)
        sys.exit(2)


def _skip_last_collection() -> None:
    """Spare Python its search for garbage at exit."""
    # Triton, which torch imports if it can, would list its objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"natloss {__version__}")
        raise typer.Exit


@_app.callback()
def _natloss(
    version: bool = Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Cross-entropy and its relatives, exactly."""


_PREDICTIONS = Argument(
    metavar="FILE",
    help="Delimited text (CSV), Parquet, JSON Lines, .npy or .xlsx, or a folder or quoted pattern "
    "of parts. - is standard input.",
)
_TRUTH = _option("FILE", "The truth, if it is not in FILE.")
_LABEL = _option("COLUMN", "The truth's column, or a pattern such as 'true_*'.")
_PRED = _option("COLUMN", "A column of predictions, or a pattern. Repeatable.")
_ID = _option("COLUMN", "Names the rows, and joins the files.")
_WEIGHT = _option("COLUMN", "Each row's importance (not its frequency).")
_CLUSTER = _option("COLUMN", "Groups the rows that are not independent. Repeatable.")
_POSITIVE = _option("CLASS", "The class that a lone probability is for.")
_LOGITS = "The predictions are logits or log-probabilities."


@_app.command("score")
def _score_command(
    predictions: str = _PREDICTIONS,
    truth: str | None = _TRUTH,
    label: str | None = _LABEL,
    pred: list[str] | None = _PRED,
    id: str | None = _ID,
    weight: str | None = _WEIGHT,
    cluster: list[str] | None = _CLUSTER,
    positive: str | None = _POSITIVE,
    logits: bool = Option(False, "--logits", help=_LOGITS),
    clip: float | None = _option("EPS", "Count probabilities as from EPS to 1 - EPS."),
    bits: bool = _BITS,
    against: list[str] | None = _option(
        "MODEL", "Another model: its file, or its column or pattern in FILE. Repeatable."
    ),
    json: bool = _JSON,
    html: Path | None = _option("FILE", "Also write a page with plots."),
    by: list[str] | None = _option(
        "COLUMN", "Also score each group. Dates and numbers are binned."
    ),
    multilabel: bool = Option(False, "--multilabel", help="Each class is its own yes or no."),
    fail_if_worse: bool = Option(
        False, "--fail-if-worse", help="Exit with status 1 if the first model is ruled out."
    ),
) -> None:
    """Score a file of predicted probabilities.

    Reports how good the model is, where it loses, and whether it is better than others.
    """
    options = dict(locals())
    from natloss.cli import _score as command

    command.run(as_json=options.pop("json"), **options)


@_app.command("calibrate")
def _calibrate_command(
    predictions: str = _PREDICTIONS,
    truth: str | None = _TRUTH,
    label: str | None = _LABEL,
    pred: list[str] | None = _PRED,
    id: str | None = _ID,
    weight: str | None = _WEIGHT,
    cluster: list[str] | None = _CLUSTER,
    positive: str | None = _POSITIVE,
    logits: bool | None = Option(
        None, "--logits/--no-logits", help=f"{_LOGITS} With --use, the default is as in the fit."
    ),
    save: Path | None = _option("FILE", "Write the calibrator, as JSON."),
    use: str | None = _option("FILE", "Take this calibrator instead of fitting one."),
    output: Path | None = _option("FILE", "Write a copy of FILE with the predictions calibrated."),
    json: bool = _JSON,
) -> None:
    """Mend a model's probabilities.

    Fits a calibrator to held-out predictions and their truth, or applies one to new predictions.
    """
    options = dict(locals())
    from natloss.cli import _calibrate as command

    command.run(as_json=options.pop("json"), **options)


@_app.command("lm")
def _lm_command(
    model: str = Argument(metavar="MODEL", help="A Hugging Face name or folder, or a GGUF file."),
    texts: list[Path] | None = Argument(
        None,
        metavar="TEXT",
        help="A text file (one document) or JSON Lines (a text or chat a line). - is standard "
        "input. A saved reference holds its own.",
        readable=False,
    ),
    reference: str | None = _option("MODEL", "The original or its saved file, to measure KL from."),
    against: list[str] | None = _option("MODEL", "Another model, to rank. Repeatable."),
    save_reference: Path | None = _option("FILE", "Save the original's predictions, for later."),
    by: str | None = _option("FIELD", "Also give the figures for each value of this field."),
    fail_if_worse: bool = Option(
        False, "--fail-if-worse", help="Exit with status 1 if MODEL is worse beyond noise."
    ),
    context: int | None = _option("N", "Tokens in a window: the model's limit, up to 2048."),
    stride: int | None = _option("N", "Tokens between windows' starts: half the context."),
    start_token: str = _option(
        "WHERE",
        "auto (every window, if the tokenizer adds one), every-window or first-window.",
        "auto",
    ),
    max_tokens: int | None = _option("N", "Score only so many."),
    batch_size: int | None = _option("N", "Windows at once: as many as fill 1024 positions."),
    device: str | None = _option("NAME", "Such as cpu or cuda:1. A GPU, if there is one."),
    dtype: str | None = _option("TYPE", "float32 (a CPU's default), bfloat16, float16 or float64."),
    field: str | None = _option("NAME", "The field of JSON Lines that holds the text or chat."),
    bits: bool = _BITS,
    json: bool = _JSON,
    html: Path | None = _option("FILE", "Also write a page with plots and the text shaded."),
    trust_remote_code: bool = Option(
        False, "--trust-remote-code", help="Let the models run code of their own."
    ),
) -> None:
    """Measure language models on text or chats.

    Reports a model's perplexity, how far it has moved from a reference, and its rank among others.
    """
    options = dict(locals())
    from natloss.cli import _lm as command

    command.run(as_json=options.pop("json"), **options)


# An unknown option is let through, as it may be a list that starts with a negative logit.
@_app.command(
    "explain",
    cls=CommaJoiningCommand,
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
def _explain_command(
    context: typer.Context,
    p: str | None = Argument(
        None,
        metavar="P",
        help="The truth's probabilities, such as 1,0,0 or cat=1/3,dog=2/3, or the outcome that "
        "happened. With --observed, leave it out.",
    ),
    q: str | None = Argument(
        None, metavar="Q", help="The prediction. With --observed, give one, or one for each."
    ),
    logits: bool = Option(False, "--logits", help="The last list, or every Q, holds logits."),
    bits: bool = _BITS,
    plot: Path | None = _option("FILE", "Also draw it, as .png, .svg or .pdf."),
    observed: list[str] | None = _option("OUTCOMES", "A sample, such as cat,cat,dog. Repeatable."),
    binary: bool = Option(False, "--binary", help="Each number of Q is a forecast of outcome 1."),
    fit: bool = Option(False, "--fit", help="Find the likeliest q by gradient descent."),
    json: bool = _JSON,
) -> None:
    """Work out an entropy, a cross-entropy or a likelihood, step by step."""
    from natloss.cli import _explain as command

    command.run(
        [text for text in (p, q, *context.args) if text is not None],
        observed=",".join(observed) if observed else None,
        logits=logits,
        binary=binary,
        fit=fit,
        bits=bits,
        as_json=json,
        plot=plot,
    )
