"""Turns a text or a chat into tokens, whichever library the tokenizer is from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.lm import _chats
from natloss.lm._chats import Chat

# The characters from which a tokenizer's special tokens are found out.
_SAMPLE = 2**10


class Encoded(NamedTuple):
    """One document as text and as tokens. The arrays are as in a `Corpus`."""

    text: bytes
    ids: Array
    #: The byte at which each token ends.
    ends: Array
    is_target: Array
    is_markup: Array

    def up_to(self, count: int) -> Encoded:
        """The document as far as the last of its first `count` targets."""
        stop = np.flatnonzero(self.is_target)[count - 1] + 1
        return Encoded(self.text[: self.ends[stop - 1]], *(array[:stop] for array in self[1:]))


class Tokenizer(ABC):
    """The tokenizer of the model `name`. `forces_start` gives a start token if it adds none."""

    start: int | None
    end: int | None
    unknown: int | None
    has_template: bool
    #: Whether it knows the byte at which each token ends.
    has_offsets = True
    #: Whether its library adds the start token to a chat whose template has none.
    starts_chats = False

    def __init__(self, name: str, forces_start: bool) -> None:
        self.name, self._forces_start = name, forces_start
        self._special: tuple[list[int], list[int]] | None = None

    @property
    @abstractmethod
    def vocabulary(self) -> dict[str, int]:
        """Each token's id, by its spelling."""

    @abstractmethod
    def is_special(self, token: int) -> bool:
        """Whether a token is a marker, such as the end of a turn, and not ordinary text."""

    @abstractmethod
    def render(self, chat: Chat) -> str:
        """The text that the chat template makes of a chat."""

    @abstractmethod
    def ids(self, text: str, *, add_special: bool = False) -> list[int]:
        """A text's tokens."""

    @abstractmethod
    def runs(self, text: str) -> Iterator[tuple[Array, Array]]:
        """A text's tokens and the byte at which each ends, some at a time."""

    @property
    def start_tokens(self) -> list[int]:
        """The special tokens that go before a text. Known once one has been encoded."""
        return self._special[0] if self._special else []

    def encode(self, text: str, most: float) -> Encoded:
        """At most `most` tokens of a text, with the special ones. All but the first are targets."""
        ids, ends = self._encode(text, most, *self._special_tokens(text))
        is_target = np.arange(len(ids)) > 0
        return Encoded(text.encode(), ids, ends, is_target, np.zeros_like(is_target))

    def encode_chat(self, chat: Chat, name: str) -> Encoded:
        """The tokens of the chat `name`. The targets are its answers, each with its end of turn."""
        text, spans = self._rendered(chat, name)
        before = self._special_tokens(text)[0]
        ids, ends = self._encode(text, math.inf, [], [])
        if (self._forces_start or self.starts_chats) and ids[: len(before)].tolist() != before:
            ids, ends = np.insert(ids, 0, before), np.insert(ends, 0, [0] * len(before))
        data, begins = text.encode(), np.r_[0, ends[:-1]]
        is_target, is_markup = np.zeros(len(ids), bool), np.ones(len(ids), bool)
        for start, stop in spans:
            first = np.searchsorted(ends, start, "right")
            after = np.searchsorted(begins, stop) if stop > start else first
            is_target[first:after], is_markup[first:after] = True, False
            # The end of the turn is a special token that follows, past any white space.
            closing = np.searchsorted(ends, len(data) - len(data[stop:].lstrip()), "right")
            if closing < len(ids) and self.is_special(int(ids[closing])):
                is_target[first : closing + 1] = True
        is_target[:1] = False
        return Encoded(data, ids, ends, is_target, is_markup)

    def _rendered(self, chat: Chat, name: str) -> tuple[str, list[tuple[int, int]]]:
        if not self.has_template:
            raise Refusal(
                f"{name} is a chat, but {self.name} has no chat template. Use an instruction-tuned "
                "model, give its tokenizer a chat_template, or put plain text in the field 'text'."
            )
        if not self.has_offsets:
            raise Refusal(
                f"The tokenizer of {self.name} gives no offsets, which finding the answers of "
                f"{name} takes. Use a fast tokenizer."
            )
        try:
            return _chats.rendered(chat, self.render) if chat.answers else ("", [])
        except Exception as error:  # a template may raise anything
            raise Refusal(
                f"The chat template of {self.name} fails on {name}: "
                f"{printable(error, 200).rstrip('.')}. Give turns in a form that it takes."
            ) from error

    def _encode(
        self, text: str, most: float, before: list[int], after: list[int]
    ) -> tuple[Array, Array]:
        size, count = len(text.encode()), len(before)
        ids, ends = [np.array(before, np.int32)], [np.zeros(count, np.int64)]
        for some, their_ends in self.runs(text):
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

    def _special_tokens(self, text: str) -> tuple[list[int], list[int]]:
        """The special tokens before and after a text, found from the first text with a token."""
        if self._special is None and (bare := self.ids(sample := text.strip()[:_SAMPLE])):
            whole = self.ids(sample, add_special=True)
            start = next(k for k in range(len(whole)) if whole[k : k + len(bare)] == bare)
            before = [self._forced_start()] if self._forces_start and not start else whole[:start]
            self._special = before, whole[start + len(bare) :]
        return self._special or ([], [])

    def _forced_start(self) -> int:
        """The start token or else the end token, which in training parts one text from the next."""
        for token in (self.start, self.end):
            if token is not None:
                return int(token)
        raise Refusal(
            "The tokenizer has neither a start token nor an end token to begin a window with. "
            "Leave out --start-token."
        )
