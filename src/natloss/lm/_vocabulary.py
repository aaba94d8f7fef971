"""Chooses the tokenizer, and checks that the models' heads speak of its tokens."""

from __future__ import annotations

import math

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal
from natloss.lm._corpus import Corpus
from natloss.lm._models import Identity, Predictor, Source
from natloss.lm._tokenizing import Tokenizer

_ONE_VOCABULARY = "KL needs one vocabulary: leave out --reference, and rank them with --against."


def shared_tokenizer(
    given: Tokenizer | None, model: Source, reference: Source, notices: list[str]
) -> Tokenizer:
    """The tokenizer for a model and its reference. Two that differ are refused."""
    if reference.origin == model.origin:
        return given or model.tokenizer()
    own, other = given or model.tokenizer_if_any(), reference.tokenizer_if_any()
    if own is None or other is None:
        if given is None:
            lacking, lender = (model, reference) if own is None else (reference, model)
            notices.append(borrowing_notice(lacking, lender))
        return own or other or model.tokenizer()  # which says why there is none
    require_same(own.vocabulary, model.identity, other.vocabulary, reference.identity)
    # A GGUF file's is a conversion of the original's.
    return other if model.identity.is_gguf and given is None else own


def borrowing_notice(lacking: Source, lender: Source) -> str:
    """Say that a model without a tokenizer uses another's."""
    names = lacking.identity.name, lender.identity.name
    return f"No tokenizer came with {names[0]}, so that of {names[1]} is used."


def require_shared(models: list[Source], vocabulary: dict[str, int], reference: Identity) -> None:
    """Refuse any model whose tokenizer, if it has one, lacks the reference's vocabulary."""
    for model in models:
        if own := model.tokenizer_if_any():
            require_same(own.vocabulary, model.identity, vocabulary, reference)


def require_same(
    own: dict[str, int], model: Identity, other: dict[str, int], reference: Identity
) -> None:
    """Refuse two vocabularies that differ in a token that either head can predict."""
    if own == other:
        return
    classes = max(each.classes or math.inf for each in (model, reference))
    # Conversion to GGUF spells the spaces of an added token plainly.
    first, second = (
        {(token, text.replace("▁", " ")): text for text, token in each.items() if token < classes}
        for each in (own, other)
    )
    if differing := first.keys() ^ second.keys():
        text = (first | second)[min(differing)]
        places = [f"token {each[text]:,}" if text in each else "missing" for each in (own, other)]
        raise Refusal(
            f"The vocabularies differ: {quoted(text)} is {places[0]} in {model.name}, and "
            f"{places[1]} in {reference.name}. {_ONE_VOCABULARY}"
        )


def require_known(corpus: Corpus, predictor: Predictor) -> None:
    """Refuse a text with a token that a model's head lacks."""
    if corpus.ids.max() >= predictor.classes:
        position = int((corpus.ids >= predictor.classes).argmax())
        raise Refusal(
            f"The id of {corpus.describe(position)} is {corpus.ids[position]:,}, but "
            f"{predictor.name} knows only {predictor.classes:,} tokens. Use its own tokenizer."
        )


def shared_classes(
    vocabulary: dict[str, int], predictors: list[Predictor], notices: list[str]
) -> int:
    """The number of classes that KL is taken over. A head that lacks real tokens is refused."""
    classes = [predictor.classes for predictor in predictors]
    if len(set(classes)) == 1:
        return classes[0]
    sizes, tokens = " and ".join(f"{each:,}" for each in classes), max(vocabulary.values()) + 1
    if min(classes) < tokens:
        raise Refusal(
            f"The vocabularies differ: the heads have {sizes} rows, for {tokens:,} tokens. "
            + _ONE_VOCABULARY
        )
    notices.append(
        f"The heads differ in their padding, with {sizes} rows. Each loss uses its whole head. KL "
        f"uses the {tokens:,} shared tokens, renormalised."
    )
    return tokens
