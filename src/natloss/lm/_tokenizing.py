"""Turns a text into tokens, and finds the byte at which each one ends.

A tokenizer needs hundreds of bytes for each token that it is given at once. So a long text goes
through it in overlapping pieces, which are joined where they agree.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal

# In characters.
_PIECE, _OVERLAP = 2**15, 2**11
_ID, _START, _STOP = range(3)
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Tokenizer:
    """Wraps a transformers tokenizer. `forces_start` gives a start token to one that adds none."""

    def __init__(self, tokenizer: Any, forces_start: bool = False) -> None:
        self._tokenizer, self._forces_start = tokenizer, forces_start
        self.has_offsets = bool(getattr(tokenizer, "is_fast", False))
        self._special: tuple[list[int], list[int]] | None = None

    @property
    def start_tokens(self) -> list[int]:
        """The special tokens that go before a text. Known once one has been encoded."""
        return self._special[0] if self._special else []

    def encode(self, text: str, most: float) -> tuple[Array, Array]:
        """The ids of at most `most` tokens, with the special ones, and the byte where each ends."""
        before, after = self._special_tokens(text[:_PIECE])
        size, count = len(text.encode()), len(before)
        ids, ends = [np.array(before, np.int32)], [np.zeros(count, np.int64)]
        runs = self._with_exact_ends(text) if self.has_offsets else self._with_rough_ends(text)
        for some, their_ends in runs:
            ids.append(some.astype(np.int32))
            ends.append(their_ends)
            if (count := count + len(some)) > most:
                break
        else:
            ends[-1][-1:] = size  # with any white space that the tokenizer dropped
            ids.append(np.array(after, np.int32))
            ends.append(np.full(len(after), size))
        kept = slice(int(min(most, count + len(after))))
        return np.concatenate(ids)[kept], np.maximum.accumulate(np.concatenate(ends)[kept])

    def _special_tokens(self, sample: str) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text, found from the first sample with a token."""
        if self._special is None and (bare := self._ids(sample)):
            whole = self._tokenizer(sample, verbose=False)["input_ids"]
            start = next(k for k in range(len(whole)) if whole[k : k + len(bare)] == bare)
            before = [self._forced_start()] if self._forces_start and not start else whole[:start]
            self._special = before, whole[start + len(bare) :]
        return self._special or ([], [])

    def _forced_start(self) -> int:
        """The start token or else the end token, which in training parts one text from the next."""
        for token in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise Refusal(
            "The tokenizer has neither a start token nor an end token to begin a window with. "
            "Leave out --start-token."
        )

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def _with_rough_ends(self, text: str) -> Iterator[tuple[Array, Array]]:
        """A text's ids and end bytes, with the bytes shared out by each token's own length."""
        ids = np.array(self._ids(text), np.int64)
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
