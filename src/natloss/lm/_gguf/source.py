"""A GGUF file, checked before its weights are loaded."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import llama_cpp as llama

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.lm._gguf.library import Model
from natloss.lm._gguf.predictor import GgufPredictor
from natloss.lm._gguf.tokenizer import GgufTokenizer
from natloss.lm._models import CAUSAL_ONLY, Identity
from natloss.lm._options import EvaluationOptions

# The values of `general.file_type` for float32, float16 and bfloat16.
_UNQUANTISED = ("0", "1", "32")
_FIRST_PART = re.compile(r"(.*)-00001(-of-(\d{5})\.gguf)", re.DOTALL)


class GgufSource:
    """A `Source` for a GGUF file, or for the first part of one that is split."""

    def __init__(self, path: str, options: EvaluationOptions) -> None:
        self.origin, self._options = path, options
        if not os.path.isfile(path):
            raise Refusal(f"{printable(path)} is not a file. Check the path, or download it first.")
        model = Model(path, vocab_only=True)
        kind = model.metadata("general.architecture")
        if (
            llama.llama_vocab_type(model.vocab) == llama.LLAMA_VOCAB_TYPE_NONE
            or model.metadata(f"{kind}.attention.causal") == "false"
            or llama.llama_model_has_encoder(model.pointer)
        ):
            raise Refusal(
                f"{model.name} is a {printable(kind)} model, not a causal language model. "
                + CAUSAL_ONLY
            )
        limit = model.metadata(f"{kind}.context_length")
        self.longest_context = (int(limit) or None) if limit.isdecimal() else None
        is_quantised = model.metadata("general.file_type") not in _UNQUANTISED
        self.identity = Identity(model.name, model.classes, True, is_quantised)
        self.size: int | None = _size_of(path)

    def tokenizer(self) -> GgufTokenizer:
        return GgufTokenizer(self.origin, self._options.forces_start)

    tokenizer_if_any = tokenizer

    @contextmanager
    def loaded(self, context: int, notices: list[str]) -> Iterator[GgufPredictor]:
        device = self._options.device
        if device is not None and device.type != "cpu" and not llama.llama_supports_gpu_offload():
            notices.append(
                "This build of llama-cpp-python has no GPU, so GGUF files ran on the CPU."
            )
            device = None
        with ExitStack() as resources:
            yield GgufPredictor(self.origin, context, device, resources)


def _size_of(path: str) -> int:
    """The bytes of a file or, for the first part of a split one, of all its parts."""
    if (split := _FIRST_PART.fullmatch(path)) is None:
        return os.path.getsize(path)
    parts = (f"{split[1]}-{k + 1:05}{split[2]}" for k in range(int(split[3])))
    return sum(map(os.path.getsize, filter(os.path.isfile, parts)))
