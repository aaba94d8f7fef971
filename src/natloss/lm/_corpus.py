"""All the documents' tokens, end to end. A token is known by its position among them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.display import counted, printable
from natloss._reporting.refusal import Refusal
from natloss.lm._options import EvaluationOptions
from natloss.lm._texts import Document
from natloss.lm._tokenizing import Tokenizer


@dataclass(frozen=True)
class Corpus:
    """The documents to score, as text and as tokens."""

    names: list[str]
    #: All the documents in UTF-8, end to end.
    text: bytes
    ids: Array
    #: The byte at which each token starts, and then where the last one ends.
    offsets: Array
    #: The position of each document's first token, and then the number of tokens.
    starts: Array
    #: The start tokens that replace the first ones of every window, where those are not scored.
    opening: list[int]
    #: Which windows begin with a start token, in the report's words.
    start_token: str

    @property
    def to_score(self) -> int:
        """The number of tokens to score, which is all but each document's first."""
        return len(self.ids) - len(self.names)

    def document_at(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position, "right")) - 1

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
    documents: Iterable[Document], tokenizer: Any, options: EvaluationOptions, notices: list[str]
) -> Corpus:
    """Tokenize documents, up to `max_tokens`. Those with nothing to score are skipped."""
    encoder = Tokenizer(tokenizer, forces_start=options.start_token == "every-window")
    left = most = options.max_tokens or math.inf
    names, text, ids, offsets = [], bytearray(), [], [np.zeros(1, np.int64)]
    skipped = []
    for name, content in documents:
        # One for the first, which is not scored, and one to see whether any are left over.
        tokens, ends = _encoded(encoder, name, content, left + 2)
        if len(tokens) < 2 or not content.strip():
            skipped.append(f"{name} {'has only one token' if content.strip() else 'is empty'}")
            continue
        is_cut = len(tokens) - 1 > left
        if is_cut:
            tokens, ends = tokens[:-1], ends[:-1]
            notices.append(f"Only the first {counted(int(most), 'token')} are scored.")
        if len(tokens) > 1:
            names.append(name)
            ids.append(tokens)
            offsets.append(np.add(ends, len(text)))
            text += content.encode()[: ends[-1]]
            left -= len(tokens) - 1
        if is_cut:
            break
    if not names:
        raise Refusal(
            f"There is nothing to score: {skipped[0] if skipped else 'there are no documents'}. "
            "Give a text of two tokens or more, as the first is not scored."
        )
    if skipped:
        notices.append(
            f"Skipped {counted(len(skipped), 'document')} with no token to score: {skipped[0]}"
            + (", for one." if len(skipped) > 1 else ".")
        )
    if not encoder.has_offsets:
        notices.append(
            "The tokenizer gives no offsets, so each token's share of its document's bytes is "
            "an estimate."
        )
    starts = np.cumsum([0, *map(len, ids)])
    joined = np.concatenate(ids), np.concatenate(offsets)
    opening = [] if options.start_token == "first-window" else encoder.start_tokens
    where = "every-window" if opening else "first-window" if encoder.start_tokens else "none"
    corpus = Corpus(names, bytes(text), *joined, starts, opening, where)
    _note_unknown_tokens(corpus, tokenizer, notices)
    return corpus


def _encoded(encoder: Tokenizer, name: str, text: str, most: float) -> tuple[Array, Array]:
    try:
        return encoder.encode(text, most)
    except Exception as error:
        if type(error) is not Exception:  # which is what the tokenizers library raises
            raise
        raise Refusal(
            f"{name} cannot be tokenized: {printable(error, 200)}. Give text that suits the model."
        ) from error


def _note_unknown_tokens(corpus: Corpus, tokenizer: Any, notices: list[str]) -> None:
    unknown = getattr(tokenizer, "unk_token_id", None)
    # GPT-2's also marks the end of a text.
    is_its_own = unknown not in (None, tokenizer.bos_token_id, tokenizer.eos_token_id)
    if is_its_own and (count := int((corpus.ids == unknown).sum())):
        notices.append(
            f"The tokenizer could not spell {counted(count, 'token')}. Each is scored as its "
            "unknown token, which flatters the bits per byte."
        )
