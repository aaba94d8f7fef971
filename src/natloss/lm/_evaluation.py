"""Runs an evaluation: every check, from the cheapest on, and then the long work."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from natloss._reporting import extras, output
from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.lm import _corpus, _figures, _texts, _vocabulary, _windows
from natloss.lm._loading import ModelSource, is_out_of_memory
from natloss.lm._measuring import TokenMeasures, measure
from natloss.lm._options import EvaluationOptions
from natloss.lm._predictor import Predictor
from natloss.lm._ranks import Ranks
from natloss.lm._report import Report
from natloss.transformers._probe import in_evaluation_mode

#: Takes the number of tokens that have been passed, and of all to be scored.
Watch = Callable[[int, int], None]


def evaluate(
    model: Any,
    texts: Any,
    *,
    tokenizer: Any = None,
    reference: Any = None,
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

    After Ctrl-C it returns the result so far, with `partial` set.

    Args:
        model: A transformers model, or a Hugging Face name or folder.
        texts: A document or a list of them. Each is a string, a record such as a data set's row,
            or the `Path` of a text or JSON Lines file.
        tokenizer: By default, the one from where the model was loaded.
        reference: Another model with the same vocabulary, to compare with.
        context: The tokens in a window. By default the model's limit, up to 2048.
        stride: From one window's start to the next. By default half the context.
        start_token: "auto" begins every window with the start token, if the tokenizer adds one.
            "every-window" does so even if it adds none. "first-window" leaves it to the
            tokenizer, so that only a document's first window can have one.
        max_tokens: Score only so many.
        batch_size: Windows in one call of the model. By default, as many as fill 1024 positions.
        device: For a model given by name. By default a GPU, if there is one.
        dtype: For a model given by name. By default float32 on a CPU, and elsewhere as stored.
        field: Where a record holds its text, if not in "text".
        bits: Show the page in bits. The report's own figures stay in nats.
        html: A file to write the page to.
        trust_remote_code: Let a model given by name run code of its own.
    """
    report = watched_evaluation(lambda passed, total: None, Ranks(), **locals())
    assert report is not None
    return report


def watched_evaluation(
    watch: Watch,
    ranks: Ranks,
    *,
    model: Any,
    texts: Any,
    tokenizer: Any,
    reference: Any,
    field: str | None,
    bits: bool,
    html: Any,
    **given: Any,
) -> Report | None:
    """Run `evaluate` with a progress callback, shared among ranks. Only the first has a report."""
    options, files, notices = EvaluationOptions(**given), _texts.sources_of(texts), list[str]()
    paths = _texts.paths_among(files)
    if html is not None and ranks.own == 0:
        output.check_destination(Path(html), paths)
        extras.require("jinja2", needed_by="--html")
    if "-" in paths and ranks.size > 1:
        raise Refusal("Every rank must read the text, so it cannot be standard input. Give a file.")
    sources = [ModelSource(model, "model", options)]
    sources += [] if reference is None else [ModelSource(reference, "reference", options)]
    limits = {source.name: limit for source in sources if (limit := source.longest_context)}
    context, stride = _windows.context_and_stride(options, limits, notices)
    tokenizer = _vocabulary.tokenizer_for(tokenizer, sources, notices)
    corpus = _corpus.corpus_of(_texts.read(files, field, notices), tokenizer, options, notices)
    if len(corpus.opening) > context - stride:
        raise Refusal(
            f"Every window begins with the tokenizer's {len(corpus.opening)} start tokens, but "
            f"windows overlap by only {context - stride}. Lower --stride, or raise --context."
        )

    with ExitStack() as restoring, torch.no_grad(), _explaining_limits(context):
        predictors = []
        for source in sources:
            restoring.enter_context(in_evaluation_mode(loaded := source.model(notices)))
            predictors.append(Predictor(loaded, source.name, context, notices))
        shared = _vocabulary.shared_classes(tokenizer, corpus, predictors, notices)
        windows = _windows.windows_of(corpus.starts, context, stride)
        mixes_rows = any(predictor.mixes_rows for predictor in predictors)
        batches = _windows.batches_of(windows, options.batch_size or (1 if mixes_rows else None))
        measures = TokenMeasures.blank(len(sources), len(corpus.ids))
        try:
            for batch in islice(batches, ranks.own, None, ranks.size):
                watch(batch[0].first - corpus.document_at(batch[0].first) - 1, corpus.to_score)
                measure(batch, corpus, predictors, shared, measures)
        except KeyboardInterrupt:
            if ranks.size == 1 and not measures.is_scored.any():
                raise

    ranks.gather(measures)
    if ranks.own:
        return None
    if not measures.is_scored.any():
        raise KeyboardInterrupt
    names = [source.name for source in sources]
    presentation = {"names": names, "context": context, "stride": stride, "bits": bits}
    report = _figures.report_of(corpus, measures, presentation, notices)
    if html is not None:
        try:
            output.write(Path(html), report.to_html().encode())
        except Refusal as failure:  # which must not cost the result of hours
            report.notices.append(str(failure))
    return report


@contextmanager
def _explaining_limits(context: int) -> Iterator[None]:
    """Turn an error for lack of memory or of positions into a refusal that names the flag."""
    try:
        yield
    except (RuntimeError, IndexError, MemoryError) as error:
        if is_out_of_memory(error):
            fix = "Lower --context or --batch-size, or pass --dtype bfloat16."
            raise Refusal(f"The device ran out of memory. {fix}") from error
        # Some models keep positions for padding or for a learned prefix.
        if re.search("index.* out of (bounds|range)", str(error)):
            raise Refusal(
                f"A model ran past one of its tables in a window of up to {context:,} tokens "
                f"({printable(error, 100)}). Try a lower --context."
            ) from error
        raise
