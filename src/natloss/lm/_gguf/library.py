"""Loads a GGUF file into llama.cpp, whose errors become refusals."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

import llama_cpp as llama

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal

_ERROR_LEVEL = 4
# llama.cpp's first message of each level since `listen`.
_LOG: dict[int, bytes] = {}
# A function written in Python would swallow a Ctrl-C that came while llama.cpp was at work.
_KEEP_FIRST = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)(_LOG.setdefault)


class Model:
    """A `llama_model`, made with these fields of `llama_model_params`. `close` frees it."""

    def __init__(self, path: str, **fields: Any) -> None:
        self.name = printable(path)
        listen()
        llama.llama_backend_init()
        parameters = with_fields(llama.llama_model_default_params(), **fields)
        self.pointer = llama.llama_model_load_from_file(
            path.encode(errors="surrogateescape"), parameters
        )
        if not self.pointer:
            raise failure(
                f"{self.name} cannot be loaded",
                "Check that it is a whole GGUF file of a language model, that it fits in memory, "
                "and that llama-cpp-python is new enough for it.",
            )
        self.close = weakref.finalize(self, llama.llama_model_free, self.pointer)
        self.vocab = llama.llama_model_get_vocab(self.pointer)
        self.classes: int = llama.llama_vocab_n_tokens(self.vocab)

    def metadata(self, key: str) -> str:
        """The value of a key of the file, as text. It is empty if the key is missing."""
        size = llama.llama_model_meta_val_str(self.pointer, key.encode(), None, 0)
        value = ctypes.create_string_buffer(max(size, 0) + 1)
        llama.llama_model_meta_val_str(self.pointer, key.encode(), value, len(value))
        return value.value.decode(errors="replace")


def with_fields(parameters: Any, **fields: Any) -> Any:
    """Set some fields of one of llama.cpp's structures."""
    for name, value in fields.items():
        setattr(parameters, name, value)
    return parameters


def listen() -> None:
    """Take llama.cpp's log off standard error, and forget what it has said so far."""
    _LOG.clear()
    llama.llama_log_set(ctypes.cast(_KEEP_FIRST, llama.llama_log_callback), None)


def failure(problem: str, fix: str) -> Refusal:
    """A refusal that gives llama.cpp's own reason, without the name of the function that failed."""
    reason = _LOG.get(_ERROR_LEVEL, b"no reason").decode(errors="replace").split(": ", 1)[-1]
    return Refusal(f"{problem} (llama.cpp: {printable(reason.strip(), 240)}). {fix}")
