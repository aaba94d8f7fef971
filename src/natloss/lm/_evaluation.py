"""`evaluate`: checks its arguments, has the work prepared and run, and reports."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from natloss._reporting import extras, output
from natloss._reporting.display import printable
from natloss._reporting.ranking import is_ruled_out
from natloss._reporting.refusal import Refusal
from natloss.lm import _assembly, _breakdowns, _texts
from natloss.lm._options import EvaluationOptions
from natloss.lm._preparation import prepare
from natloss.lm._ranks import Ranks
from natloss.lm._report import Report
from natloss.lm._running import Runner, Watch
from natloss.lm._saved.reading import is_reference_file
from natloss.lm._sources import is_saved_reference


def evaluate(
    model: Any,
    texts: Any = None,
    *,
    tokenizer: Any = None,
    reference: Any = None,
    against: Any = None,
    save_reference: str | os.PathLike[str] | None = None,
    by: str | None = None,
    fail_if_worse: bool = False,
    context: int | None = None,
    stride: int | None = None,
    start_token: str = "auto",
    max_tokens: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    field: str | None = None,
    bits: bool = False,
    html: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Measure a causal language model, as `natloss lm` does. Bad input raises `ValueError`.

    After Ctrl-C it returns the result so far, with `partial` set. A model that is already loaded
    is left as it was, so `device` and `dtype` must not ask for a change.

    Args:
        model: A transformers model, a Hugging Face name or folder, or a GGUF file.
        texts: A document or a list of them. Each is a string, a record such as a data set's row,
            or the `Path` of a text or JSON Lines file. Of a record that holds a chat, only the
            answers are scored. A saved reference has its own.
        tokenizer: By default, the one from where the model was loaded.
        reference: Another model with the same vocabulary, to compare with, or a saved one.
        against: More models, or one, to rank with the first.
        save_reference: A file to save the predictions of the reference in, or else of the model.
        by: A field of the records, for each value of which the figures are given too.
        fail_if_worse: Raise `SystemExit`, which ends a script with status 1, if the model is worse
            than the best of a ranking, or else than its reference, beyond the interval.
        context: The tokens in a window. By default the model's limit, up to 2048.
        stride: From one window's start to the next. By default half the context.
        start_token: "auto" begins every window with the start token, if the tokenizer adds one.
            "every-window" does so even if it adds none. "first-window" leaves it to the
            tokenizer, so that only a document's first window can have one.
        max_tokens: Score only so many.
        batch_size: Windows in one call of the model. By default, as many as fill 1024 positions.
        device: For a model given by name. By default a GPU, if there is one.
        dtype: For a model given by name. By default float32 on a CPU, and elsewhere as stored.
        field: Where a record holds its text or chat, if not in "text" or "messages".
        bits: Show the page in bits. The report's own figures stay in nats.
        html: A file to write the page to.
        trust_remote_code: Let a model given by name run code of its own.
    """
    report = watched_evaluation(lambda passed, total, name: None, Ranks(), **locals())
    assert report is not None
    if fail_if_worse and (report.partial or is_worse(report)):
        problem = "the comparison did not finish" if report.partial else "it is worse than another"
        raise SystemExit(f"natloss: the model did not pass, as {problem}.")
    return report


def is_worse(report: Report) -> bool:
    """Whether a report's model is ruled out by its ranking or, without one, by its reference."""
    if report.ranking:
        return is_ruled_out(report.ranking, vars(report)["_presentation"]["names"][0])
    return report.comparison is not None and report.comparison["verdict"] == "worse"


def watched_evaluation(
    watch: Watch,
    ranks: Ranks,
    *,
    model: Any,
    texts: Any,
    tokenizer: Any,
    reference: Any,
    against: Any,
    save_reference: Any,
    fail_if_worse: bool,
    field: str | None,
    bits: bool,
    html: Any,
    **given: Any,
) -> Report | None:
    """Run `evaluate` with a progress callback, shared among ranks. Only the first has a report."""
    options, notices = EvaluationOptions(**given), list[str]()
    others = against if isinstance(against, list | tuple) else [against] * (against is not None)
    models, documents, paths = [model, *others], None, []
    if fail_if_worse and not others and reference is None:
        raise Refusal(
            "--fail-if-worse needs a model to compare with. Give --against or --reference."
        )
    if texts is not None or not is_saved_reference(reference):
        paths = _texts.paths_among(files := _texts.sources_of(texts))
        documents = _texts.read(files, _texts.Fields(field, options.by), notices)
    if "-" in paths and ranks.size > 1:
        raise Refusal("Every rank must read the text, so it cannot be standard input. Give a file.")
    inputs = [*paths, *models, reference]
    if html is not None and ranks.own == 0:
        output.check_destination(Path(html), inputs)
        extras.require("jinja2", needed_by="--html")
    if save_reference is not None:
        _check_saving(Path(save_reference), models, reference, html, ranks)
        output.check_destination(Path(save_reference), inputs)

    with ExitStack() as resources:
        work = prepare(models, reference, documents, tokenizer, options, notices, resources)
        groups = _breakdowns.groups_of(work.texts[0].corpus, options.by)
        notices += work.notices
        runner = Runner(work, options, ranks, watch, notices, resources)
        if save_reference is not None:
            runner.save(Path(save_reference))
        runs = runner.run()
    if ranks.own:
        return None
    identity = work.reference.identity if work.reference else None
    presentation = {"bits": bits, "by": options.by}
    report = _assembly.report_of(runs, runner.failures, identity, groups, presentation, notices)
    if html is not None:
        try:
            output.write(Path(html), report.to_html().encode())
        except Refusal as failure:  # which must not cost the result of hours
            report.notices.append(str(failure))
    return report


def _check_saving(path: Path, models: list[Any], reference: Any, html: Any, ranks: Ranks) -> None:
    """Refuse `--save-reference` where there is no one model to save, or it would replace one."""
    name = printable(path)
    if is_saved_reference(reference):
        raise Refusal("The reference is a saved one already. Leave out --save-reference.")
    if reference is None and len(models) > 1:
        raise Refusal("With --against, name the model to save with --reference.")
    if ranks.size > 1:
        raise Refusal("--save-reference writes one file from one process. Run it without torchrun.")
    if html is not None and os.path.realpath(html) == os.path.realpath(path):
        raise Refusal(f"{name} is both the page and the saved reference. Give each its own name.")
    if path.is_file() and path.stat().st_size and not is_reference_file(path):
        raise Refusal(
            f"{name} exists, and is no saved reference: it may hold a model. Give another name."
        )
