"""All the documents' tokens, end to end. A token is known by its position among them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.display import counted, printable
from natloss._reporting.refusal import Refusal
from natloss.lm._options import EvaluationOptions
from natloss.lm._texts import Document
from natloss.lm._tokenizing import Encoded, Tokenizer


@dataclass(frozen=True)
class Corpus:
    """The documents to score, as text and as tokens."""

    names: list[str]
    #: Each document's value in the field of `--by`.
    groups: list[str | None]
    #: Each document's index among all that were read, of which some may have been skipped.
    numbers: list[int]
    #: The digest of every document that was read.
    digests: list[str]
    #: Whether `max_tokens` left some of the text out.
    is_cut: bool
    #: The start tokens that replace the first ones of every window, where those are not scored.
    opening: list[int]
    #: Which windows begin with a start token, in the report's words.
    start_token: str
    #: All the documents in UTF-8, end to end.
    text: bytes
    ids: Array
    #: The byte at which each token starts, and then where the last one ends.
    offsets: Array
    #: The position of each document's first token, and then the number of tokens.
    starts: Array
    #: Whether each token is to be scored.
    is_target: Array
    #: Whether each token is of a chat but no part of an answer, so that its bytes do not count.
    is_markup: Array

    def has_tokens_of(self, other: Corpus) -> bool:
        """Whether another corpus of the same documents is cut into the same tokens and targets."""
        pairs = (self.ids, other.ids), (self.is_target, other.is_target)
        return self.opening == other.opening and all(np.array_equal(*pair) for pair in pairs)

    def documents_at(self, positions: Array) -> Array:
        return np.searchsorted(self.starts, positions, "right") - 1

    def document_at(self, position: int) -> int:
        return int(self.documents_at(np.asarray(position)))

    def bytes_at(self, positions: Array) -> Array:
        """The number of bytes that count in each of some tokens."""
        sizes: Array = self.offsets[positions + 1] - self.offsets[positions]
        return np.where(self.is_markup[positions], 0, sizes)

    def describe(self, position: int) -> str:
        document = self.document_at(position)
        return f"token {position - self.starts[document]:,} of {self.names[document]}"

    def text_of(self, start: int, stop: int) -> str:
        """The text of a run of tokens. A character belongs to the token that completes it."""
        low, high = self._character_start(start), self._character_start(stop)
        return self.text[low:high].decode(errors="ignore")

    def _character_start(self, position: int) -> int:
        offset = int(self.offsets[position])
        while 0 < offset < len(self.text) and self.text[offset] & 0xC0 == 0x80:
            offset -= 1
        return offset


def corpus_of(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    options: EvaluationOptions,
    notices: list[str],
) -> Corpus:
    """Tokenize documents, up to `max_tokens`. Those with nothing to score are skipped."""
    left = options.max_tokens or math.inf
    kept, digests, skipped, is_cut = [], [], [], False
    for number, document in enumerate(documents):
        # One for the first, which is not scored, and one to see whether any are left over.
        encoded = _encoded(tokenizer, document, left + 2)
        if reason := _why_skipped(document, encoded):
            skipped.append(f"{document.name} {reason}")
            digests.append(document.digest)
            continue
        targets = int(encoded.is_target.sum())
        is_cut, count = targets > left, int(min(targets, left))
        if count:
            kept.append((document.name, document.group, number, encoded.up_to(count)))
            digests.append(document.digest)
            left -= count
        if is_cut:
            break
    if not kept:
        raise Refusal(
            f"There is nothing to score: {skipped[0] if skipped else 'there are no documents'}. "
            "Give a chat with an answer, or a text of two tokens or more, as the first is not "
            "scored."
        )
    if skipped:
        notices.append(
            f"Skipped {counted(len(skipped), 'document')} with no token to score: {skipped[0]}"
            + (", for one." if len(skipped) > 1 else ".")
        )
    names, groups, numbers, parts = map(list, zip(*kept, strict=True))
    texts, ids, ends, is_target, is_markup = zip(*parts, strict=True)
    before = tokenizer.start_tokens
    if not any(each[: len(before)].tolist() == before for each in ids):  # by a chat's template
        before = []
    opening = [] if options.start_token == "first-window" else before
    text_starts = np.cumsum([0, *map(len, texts[:-1])])
    corpus = Corpus(
        names,
        groups,
        numbers,
        digests,
        is_cut,
        opening,
        start_token="every-window" if opening else "first-window" if before else "none",
        text=b"".join(texts),
        ids=np.concatenate(ids),
        offsets=np.concatenate([[0], *map(np.add, ends, text_starts)]),
        starts=np.cumsum([0, *map(len, ids)]),
        is_target=np.concatenate(is_target),
        is_markup=np.concatenate(is_markup),
    )
    _note_rough_bytes(corpus, tokenizer, notices)
    return corpus


def _encoded(tokenizer: Tokenizer, document: Document, most: float) -> Encoded:
    name, content, _ = document
    try:
        if isinstance(content, str):
            return tokenizer.encode(content, most)
        return tokenizer.encode_chat(content, name)
    except Exception as error:
        if type(error) is not Exception:  # which is what the tokenizers library raises
            raise
        raise Refusal(
            f"{name} cannot be tokenized: {printable(error, 200)}. Give text that suits the model."
        ) from error


def _why_skipped(document: Document, encoded: Encoded) -> str | None:
    is_text = isinstance(document.content, str)
    if is_text and not str(document.content).strip():
        return "is empty"
    if not encoded.is_target.any():
        return "has only one token" if is_text else "has no turn of the assistant"
    return None


def _note_rough_bytes(corpus: Corpus, tokenizer: Tokenizer, notices: list[str]) -> None:
    """Note whatever makes the bits per byte less than exact."""
    if not tokenizer.has_offsets:
        notices.append(
            "The tokenizer gives no offsets, so each token's share of its document's bytes is "
            "an estimate."
        )
    # GPT-2's unknown token also marks the end of a text.
    is_its_own = tokenizer.unknown not in (None, tokenizer.start, tokenizer.end)
    if is_its_own and (count := int((corpus.ids == tokenizer.unknown).sum())):
        notices.append(
            f"The tokenizer could not spell {counted(count, 'token')}. Each is scored as its "
            "unknown token, which flatters the bits per byte."
        )
