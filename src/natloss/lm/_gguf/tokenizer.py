"""The tokenizer and chat template that a GGUF file holds."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from functools import cached_property

import llama_cpp as llama
import numpy as np

from natloss._kernels.protocol import Array
from natloss.lm._chats import Chat
from natloss.lm._gguf.library import Model
from natloss.lm._tokenizing import Tokenizer

_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
# How many bytes a tokenizer may drop or respell before a token is no longer looked for.
_FURTHEST_GAP = 256


class GgufTokenizer(Tokenizer):
    """llama.cpp's tokenizer for a file. It loads none of the weights."""

    starts_chats = True

    def __init__(self, path: str, forces_start: bool) -> None:
        self._model = model = Model(path, vocab_only=True)
        super().__init__(model.name, forces_start)
        self._template = model.metadata("tokenizer.chat_template")
        self.has_template = bool(self._template)
        start, end = llama.llama_vocab_bos(model.vocab), llama.llama_vocab_eos(model.vocab)
        self.start, self.end = (token if token >= 0 else None for token in (start, end))
        unknown = model.metadata("tokenizer.ggml.unknown_token_id")
        self.unknown = int(unknown) if unknown.isdecimal() else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        spellings = enumerate(map(self._spelling, range(self._model.classes)))
        # The converter makes up a token for each row that only pads the head.
        return {text: token for token, text in spellings if text != f"[PAD{token}]"}

    def is_special(self, token: int) -> bool:
        return bool(llama.llama_vocab_get_attr(self._model.vocab, token) & _SPECIAL)

    def render(self, chat: Chat) -> str:
        # llama.cpp's C interface only guesses at a template. This renders it as its authors did.
        from transformers.utils.chat_template_utils import render_jinja_template  # noqa: PLC0415

        start, end = ("" if k is None else self._spelling(k) for k in (self.start, self.end))
        texts, _ = render_jinja_template(
            [chat.messages],
            tools=chat.tools,
            chat_template=self._template,
            bos_token=start,
            eos_token=end,
        )
        return str(texts[0])

    def ids(self, text: str, *, add_special: bool = False) -> list[int]:
        data, room = text.encode(), len(text) + 8
        while True:
            tokens = (llama.llama_token * room)()
            count = llama.llama_tokenize(
                self._model.vocab, data, len(data), tokens, room, add_special, True
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def runs(self, text: str) -> Iterator[tuple[Array, Array]]:
        ids, data = self.ids(text), text.encode()
        pieces = {token: self._piece(token) for token in set(ids)}
        ends, end = np.empty(len(ids), np.int64), 0
        for k, token in enumerate(ids):
            ends[k] = end = _end_of(pieces[token], data, end)
        yield np.array(ids, np.int32), ends

    def _spelling(self, token: int) -> str:
        text: bytes = llama.llama_vocab_get_text(self._model.vocab, token)
        return text.decode(errors="replace")

    def _piece(self, token: int) -> bytes:
        """The bytes that a token stands for."""
        vocab = self._model.vocab
        size = -llama.llama_token_to_piece(vocab, token, None, 0, 0, True)
        piece = ctypes.create_string_buffer(size)
        llama.llama_token_to_piece(vocab, token, piece, size, 0, True)
        return piece.raw


def _end_of(piece: bytes, text: bytes, start: int) -> int:
    """Where a token's bytes end in a text. Tokenizers add and drop spaces, and respell letters."""
    for form in (piece, piece.removeprefix(b" ")):
        if text.startswith(form, start):
            return start + len(form)
    core = piece.strip()
    found = text.find(core, start, start + len(core) + _FURTHEST_GAP)
    return start if found < 0 else found + len(core)
