"""What an evaluation needs of a model, whichever library runs it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from natloss._distributions import Scores
from natloss.lm._tokenizing import Tokenizer
from natloss.lm._windows import Batch

CAUSAL_ONLY = "Give one that predicts the next token, such as GPT-2 or Llama."
#: Whole logits are handed on so many rows at a time. It is llama.cpp's own default.
ROWS_AT_ONCE = 512


class Identity(NamedTuple):
    """What is known of a model before its weights are loaded."""

    name: str
    #: The rows of its head, if its configuration says.
    classes: int | None
    is_gguf: bool
    is_quantised: bool


class Predictor(Protocol):
    """A loaded model."""

    name: str
    classes: int
    #: Whether a window's predictions depend on the others in its batch.
    mixes_rows: bool
    #: Where to put a saved reference's head, to compare with this model.
    device: torch.device

    def predictions(self, batch: Batch) -> Iterator[Scores]:
        """The distribution of each target, in pieces. A piece is valid until the next is made."""


class Source(Protocol):
    """A model as it was given. Its weights, which are slow to load, come last."""

    identity: Identity
    #: The name or path that it is loaded from, or "".
    origin: str
    #: The most tokens that it reads at once, if it says.
    longest_context: int | None
    #: The bytes of its weights on disk, once it has been loaded. None if it was given in memory.
    size: int | None

    def tokenizer(self) -> Tokenizer:
        """Its own tokenizer. Raises `Refusal` if it has none."""

    def tokenizer_if_any(self) -> Tokenizer | None:
        """Its own tokenizer, or None. One that is there but damaged raises `Refusal`."""

    def loaded(self, context: int, notices: list[str]) -> AbstractContextManager[Predictor]:
        """Load the weights for the length of a block."""


def is_out_of_memory(error: Exception) -> bool:
    """Whether an error is for lack of memory. On the CPU, torch's is a plain `RuntimeError`."""
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or "can't allocate memory" in str(error)
