"""Chooses the tokenizer, and checks that the models' heads speak of its tokens."""

from __future__ import annotations

from typing import Any

from natloss._reporting.display import quoted
from natloss._reporting.refusal import Refusal
from natloss.lm._corpus import Corpus
from natloss.lm._loading import ModelSource
from natloss.lm._predictor import Predictor

_ONE_VOCABULARY = "KL needs one vocabulary: run each model alone, and compare their bits per byte."


def tokenizer_for(given: Any, sources: list[ModelSource], notices: list[str]) -> Any:
    """The tokenizer that is given, or else the models' own. Two that differ are refused."""
    model, reference = sources[0], sources[-1]
    if given is not None and not hasattr(given, "get_vocab"):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, not {type(given).__name__}. "
            "Load one with AutoTokenizer.from_pretrained."
        )
    if reference.origin == model.origin:
        return model.tokenizer() if given is None else given
    own, other = model.tokenizer_if_any() if given is None else given, reference.tokenizer_if_any()
    if own is None and other is None:
        return model.tokenizer()  # which says why there is none
    if own is not None and other is not None:
        _require_same(own.get_vocab(), model.name, other.get_vocab(), reference.name)
    elif given is None:
        lacking, lender = (model, reference) if own is None else (reference, model)
        notices.append(f"No tokenizer came with {lacking.name}, so that of {lender.name} is used.")
    return other if own is None else own


def _require_same(own: dict[str, int], name: str, other: dict[str, int], other_name: str) -> None:
    if own == other:
        return
    token, _ = min(own.items() ^ other.items(), key=lambda pair: pair[::-1])
    first, second = (
        f"token {each[token]:,}" if token in each else "missing" for each in (own, other)
    )
    raise Refusal(
        f"The vocabularies differ: {quoted(token)} is {first} in {name}, and {second} in "
        f"{other_name}. {_ONE_VOCABULARY}"
    )


def shared_classes(
    tokenizer: Any, corpus: Corpus, predictors: list[Predictor], notices: list[str]
) -> int:
    """The number of classes that KL is taken over. A head that lacks real tokens is refused."""
    smallest = min(predictors, key=lambda predictor: predictor.classes)
    sizes = " and ".join(f"{predictor.classes:,}" for predictor in predictors)
    if corpus.ids.max() >= smallest.classes:
        position = int((corpus.ids >= smallest.classes).argmax())
        raise Refusal(
            f"The id of {corpus.describe(position)} is {corpus.ids[position]:,}, but "
            f"{smallest.name} knows only {smallest.classes:,} tokens. Use its own tokenizer."
        )
    if all(predictor.classes == smallest.classes for predictor in predictors):
        return smallest.classes
    tokens: int = max(tokenizer.get_vocab().values()) + 1
    if smallest.classes < tokens:
        raise Refusal(
            f"The vocabularies differ: the heads have {sizes} rows, for {tokens:,} tokens. "
            + _ONE_VOCABULARY
        )
    notices.append(
        f"The heads differ in their padding, with {sizes} rows. Each loss uses its whole head. KL "
        f"uses the {tokens:,} shared tokens, renormalised."
    )
    return tokens
