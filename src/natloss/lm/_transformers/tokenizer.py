"""A transformers tokenizer, with the byte at which each token ends.

A tokenizer needs hundreds of bytes for each token that it is given at once. So a long text goes
through it in overlapping pieces, which are joined where they agree.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss.lm._chats import Chat
from natloss.lm._tokenizing import Tokenizer

# In characters.
_PIECE, _OVERLAP = 2**15, 2**11
_ID, _START, _STOP = range(3)
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class TransformersTokenizer(Tokenizer):
    """Wraps a transformers tokenizer."""

    def __init__(self, tokenizer: Any, name: str, forces_start: bool = False) -> None:
        super().__init__(name, forces_start)
        self._tokenizer = tokenizer
        self.has_offsets = bool(getattr(tokenizer, "is_fast", False))
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
        self.start, self.end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.unknown = getattr(tokenizer, "unk_token_id", None)

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def is_special(self, token: int) -> bool:
        return token in self._added

    @cached_property
    def _added(self) -> set[int]:
        return {*self._tokenizer.get_added_vocab().values(), *self._tokenizer.all_special_ids}

    def render(self, chat: Chat) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(chat.messages, tools=chat.tools, tokenize=False))

    def ids(self, text: str, *, add_special: bool = False) -> list[int]:
        found = self._tokenizer(text, add_special_tokens=add_special, verbose=False)
        return list(found["input_ids"])

    def runs(self, text: str) -> Iterator[tuple[Array, Array]]:
        return self._with_exact_ends(text) if self.has_offsets else self._with_rough_ends(text)

    def _with_rough_ends(self, text: str) -> Iterator[tuple[Array, Array]]:
        """A text's ids and end bytes, with the bytes shared out by each token's own length."""
        ids = np.array(self.ids(text), np.int64)
        distinct, which = np.unique(ids, return_inverse=True)
        sizes = [max(len(self._tokenizer.decode([token]).encode()), 1) for token in distinct]
        ends = np.array(sizes, np.int64)[which].cumsum()
        yield ids, ends * len(text.encode()) // ends.max(initial=1)

    def _with_exact_ends(self, text: str) -> Iterator[tuple[Array, Array]]:
        """A text's ids and end bytes, a piece at a time, from the tokenizer's offsets."""
        position = passed = 0  # in characters, and in bytes
        for tokens in self._pieces(text):
            stops = np.maximum(tokens[:, _STOP], position)
            stop = int(stops.max(initial=position))
            codes = np.frombuffer(text[position:stop].encode("utf-32-le"), np.uint32)
            widths = np.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right")
            offsets = passed + np.concatenate([[0], widths.cumsum()])
            ends = offsets[stops - position]
            # A token that stops inside a character has the offsets of all of it.
            for k in np.flatnonzero(tokens[1:, _START] < tokens[:-1, _STOP]):
                ends[k] = min(ends[k], (ends[k - 1] if k else passed) + self._size(tokens[k, _ID]))
            yield tokens[:, _ID], ends
            position, passed = stop, int(offsets[-1])

    def _size(self, token: int) -> int:
        """The bytes of a token that splits a character. Its spelling has a letter for each."""
        spelling = self._tokenizer.convert_ids_to_tokens(int(token))
        return 1 if _ONE_BYTE.fullmatch(spelling) else len(spelling.replace("▁", ""))

    def _pieces(self, text: str) -> Iterator[Array]:
        """A text's tokens, a piece at a time, in rows as from `_tokens`."""
        start, seam, stop = 0, 0, _PIECE
        tokens = self._tokens(text, start, stop)
        while stop < len(text):
            # From a token's start, so that a long run of digits or spaces is cut as before.
            restart = int(_starting(tokens, seam, stop - _OVERLAP)[:, _START].max(initial=seam))
            following = self._tokens(text, restart, stop - _OVERLAP + _PIECE)
            middle = stop - _OVERLAP * 3 // 4, stop - _OVERLAP // 4
            common = _starting(tokens, *middle)
            if len(common) and np.array_equal(common, _starting(following, *middle)):
                yield _starting(tokens, seam, middle[0])
                start, seam, stop, tokens = restart, middle[0], stop - _OVERLAP + _PIECE, following
            else:
                stop += stop - start
                tokens = self._tokens(text, start, stop)
        yield _starting(tokens, seam, len(text) + 1)

    def _tokens(self, text: str, start: int, stop: int) -> Array:
        """Tokenize a stretch of the text. A token's row has its id, and the characters it spans."""
        found = self._tokenizer(
            text[start:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        spans = np.array(found["offset_mapping"], np.int64).reshape(-1, 2) + start
        return np.column_stack([np.array(found["input_ids"], np.int64), spans])


def _starting(tokens: Array, low: int, high: int) -> Array:
    found: Array = tokens[(tokens[:, _START] >= low) & (tokens[:, _START] < high)]
    return found
