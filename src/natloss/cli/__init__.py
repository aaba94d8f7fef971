"""The `natloss` command. Each subcommand imports what it needs, so that `--help` is quick."""
# ruff: noqa: PLC0415

from __future__ import annotations

import atexit
import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from natloss import __version__
from natloss._reporting.extras import MissingExtraError
from natloss._reporting.refusal import Refusal
from natloss.cli._stdout import printing_at_end

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_Bits = Annotated[bool, Option("--bits", help="Show bits in place of nats.")]
_Json = Annotated[bool, Option("--json", help="Print one JSON object, in nats.")]


def main() -> None:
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
    # Triton, which torch imports if it can, would list its objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"natloss {__version__}")
        raise typer.Exit


@_app.callback()
def _natloss(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Cross-entropy and its relatives, exactly."""


@_app.command("score")
def _score_command(
    predictions: Annotated[
        str,
        Argument(
            metavar="FILE",
            help=(
                "CSV or other delimited text, Parquet, JSON Lines, .npy or .xlsx. - is standard "
                "input."
            ),
        ),
    ],
    truth: Annotated[
        str | None, Option(metavar="FILE", help="The truth, if it is not in FILE.")
    ] = None,
    label: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The truth's column, or a pattern such as 'true_*'."),
    ] = None,
    pred: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="A column of predictions, or a pattern. Repeatable."),
    ] = None,
    id: Annotated[
        str | None, Option(metavar="COLUMN", help="Names the rows, and joins the files.")
    ] = None,
    weight: Annotated[
        str | None, Option(metavar="COLUMN", help="Each row's importance (not its frequency).")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="COLUMN", help="Groups the rows that are not independent.")
    ] = None,
    positive: Annotated[
        str | None, Option(metavar="CLASS", help="The class that a lone probability is for.")
    ] = None,
    logits: Annotated[
        bool, Option("--logits", help="The predictions are logits or log-probabilities.")
    ] = False,
    clip: Annotated[
        float | None, Option(metavar="EPS", help="Count probabilities as from EPS to 1 - EPS.")
    ] = None,
    bits: _Bits = False,
    against: Annotated[
        str | None, Option(metavar="FILE", help="Another model's predictions, to compare.")
    ] = None,
    json: _Json = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with figures.")
    ] = None,
) -> None:
    """Score a file of predicted probabilities.

    Reports how good the model is, where it loses, and whether it is better than another.
    """
    options = dict(locals())
    from natloss.cli import _score as command

    command.run(as_json=options.pop("json"), **options)


@_app.command("lm")
def _lm_command(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or folder.")],
    texts: Annotated[
        list[Path] | None,
        Argument(
            metavar="TEXT",
            help="A text file (one document) or JSON Lines (one a line). - is standard input.",
            readable=False,
        ),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="The original, to measure KL from.")
    ] = None,
    context: Annotated[
        int | None, Option(metavar="N", help="Tokens in a window: the model's limit, up to 2048.")
    ] = None,
    stride: Annotated[
        int | None, Option(metavar="N", help="Tokens between windows' starts: half the context.")
    ] = None,
    start_token: Annotated[
        str,
        Option(
            metavar="WHERE",
            help="auto (every window, if the tokenizer adds one), every-window or first-window.",
            show_default=False,
        ),
    ] = "auto",
    max_tokens: Annotated[int | None, Option(metavar="N", help="Score only so many.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Windows at once: as many as fill 1024 positions.")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Such as cpu or cuda:1. A GPU, if there is one.")
    ] = None,
    dtype: Annotated[
        str | None,
        Option(metavar="TYPE", help="float32 (a CPU's default), bfloat16, float16 or float64."),
    ] = None,
    field: Annotated[
        str | None, Option(metavar="NAME", help="The field of JSON Lines that holds the text.")
    ] = None,
    bits: _Bits = False,
    json: _Json = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a page with the text shaded.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the models run code of their own.")
    ] = False,
) -> None:
    """Measure a language model on text.

    Reports its perplexity, and how far it has moved from a reference model.
    """
    options = dict(locals())
    from natloss.cli import _lm as command

    command.run(as_json=options.pop("json"), **options)


# An unknown option is let through, as it may be a list that starts with a negative logit.
@_app.command("explain", context_settings={"ignore_unknown_options": True})
def _explain_command(
    p: Annotated[
        str, Argument(metavar="P", help="The truth's probabilities, such as 1,0,0 or 1/3,2/3.")
    ],
    q: Annotated[str | None, Argument(metavar="Q", help="The prediction's.")] = None,
    logits: Annotated[bool, Option("--logits", help="The last list holds logits.")] = False,
    bits: _Bits = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Work out an entropy or a cross-entropy, outcome by outcome."""
    from natloss.cli import _explain as command

    command.run(p, q, logits=logits, bits=bits, plot=plot)
