"""Makes every check that needs no weights, from the cheapest on, and cuts the text into windows."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import tee
from typing import Any, NamedTuple

import numpy as np

from natloss._reporting.display import counted
from natloss._reporting.refusal import Refusal
from natloss.lm import _alignment, _vocabulary, _windows
from natloss.lm._corpus import corpus_of
from natloss.lm._models import Source
from natloss.lm._options import EvaluationOptions
from natloss.lm._saved.reading import SavedReference
from natloss.lm._sources import is_saved_reference, source_of
from natloss.lm._texts import Document
from natloss.lm._tokenizing import Tokenizer
from natloss.lm._transformers.tokenizer import TransformersTokenizer
from natloss.lm._windows import WindowedCorpus


class Work(NamedTuple):
    """The models to measure, and what each is to read."""

    models: list[Source]
    #: One for each model. They are one object unless the models' tokenizers differ.
    texts: list[WindowedCorpus]
    reference: Source | SavedReference | None
    #: That of the first text.
    vocabulary: dict[str, int]
    #: What a reader should know of the text.
    notices: list[str]


def prepare(
    models: list[Any],
    reference: Any,
    documents: Iterable[Document] | None,
    tokenizer: Any,
    options: EvaluationOptions,
    notices: list[str],
    resources: ExitStack,
) -> Work:
    """Check `evaluate`'s models, and tokenize its documents. `resources` holds any open file."""
    labels = ["the model", *(f"against[{k}]" for k in range(len(models) - 1))]
    sources = [source_of(*pair, options) for pair in zip(models, labels, strict=True)]
    given = _wrapped(tokenizer, sources[0], options)
    if is_saved_reference(reference):
        saved = SavedReference.open(os.fspath(reference), resources)
        return _with_saved(sources, saved, documents, given, options, notices)
    assert documents is not None
    original = None if reference is None else source_of(reference, "the reference", options)
    limits = _limits([*sources, original] if original else sources)
    context, stride = _windows.context_and_stride(options, limits, notices)
    if original is None:
        first = given or sources[0].tokenizer()
    else:
        first = _vocabulary.shared_tokenizer(given, sources[0], original, notices)
        _vocabulary.require_shared(sources[1:], first.vocabulary, original.identity)

    of_text: list[str] = []
    documents, *copies = tee(documents, 1 if original else len(sources))
    corpus = corpus_of(documents, first, options, of_text)
    texts = [WindowedCorpus.of(corpus, context, stride, options.batch_size)] * len(sources)
    for k, copy in enumerate(copies, 1):
        other = corpus_of(copy, _own_or(first, sources[k], sources[0], notices), options, of_text)
        if not corpus.has_tokens_of(other):
            texts[k] = WindowedCorpus.of(other, context, stride, options.batch_size)
    if any(text is not texts[0] for text in texts):
        targets = _alignment.common_targets([text.corpus for text in texts])
        texts = list(map(WindowedCorpus.scoring, texts, targets))
        of_text.append(
            "The models' tokens differ, so their perplexities cannot be compared. Each is scored "
            "on the text that all can score."
        )
    _note_cut(texts[0], notices)
    return Work(sources, texts, original, first.vocabulary, of_text)


def _with_saved(
    sources: list[Source],
    saved: SavedReference,
    documents: Iterable[Document] | None,
    given: Tokenizer | None,
    options: EvaluationOptions,
    notices: list[str],
) -> Work:
    text = saved.text_for(options, documents)
    for name, limit in _limits(sources).items():
        if limit < max(window.length for window in text.windows):
            raise Refusal(
                f"{saved.name} was saved with a context of {text.context:,}, but {name} reads at "
                f"most {limit:,} tokens. Save it again with a lower --context."
            )
    if given is not None:
        identity = sources[0].identity
        _vocabulary.require_same(given.vocabulary, identity, saved.vocabulary, saved.identity)
    _vocabulary.require_shared(sources[given is not None :], saved.vocabulary, saved.identity)
    _note_cut(text, notices)
    return Work(sources, [text] * len(sources), saved, saved.vocabulary, saved.notices)


def _wrapped(tokenizer: Any, model: Source, options: EvaluationOptions) -> Tokenizer | None:
    if tokenizer is None:
        return None
    if not hasattr(tokenizer, "get_vocab"):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}. "
            "Load one with AutoTokenizer.from_pretrained."
        )
    return TransformersTokenizer(tokenizer, model.identity.name, options.forces_start)


def _own_or(lent: Tokenizer, source: Source, lender: Source, notices: list[str]) -> Tokenizer:
    """A model's own tokenizer, or that of the `lender` if it has none or came from there."""
    if source.origin == lender.origin:
        return lent
    if (own := source.tokenizer_if_any()) is None:
        notices.append(_vocabulary.borrowing_notice(source, lender))
    return own or lent


def _limits(sources: list[Source]) -> dict[str, int]:
    return {each.identity.name: each.longest_context for each in sources if each.longest_context}


def _note_cut(text: WindowedCorpus, notices: list[str]) -> None:
    if text.corpus.is_cut:
        tokens = counted(int(np.count_nonzero(text.corpus.is_target)), "token")
        notices.append(f"Only the first {tokens} are scored.")
