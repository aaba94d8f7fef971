"""Tells what kind of model was given. Each kind's library is imported only if it is needed."""
# ruff: noqa: PLC0415

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from natloss._reporting import extras
from natloss._reporting.display import printable
from natloss.lm._models import Source
from natloss.lm._options import EvaluationOptions


def source_of(given: Any, label: str, options: EvaluationOptions) -> Source:
    """Check a model, without loading its weights. `label` names one that is given in memory."""
    if is_gguf(given):
        extras.require("llama_cpp", needed_by=printable(os.fspath(given)))
        from natloss.lm._gguf.source import GgufSource

        return GgufSource(os.fspath(given), options)
    from natloss.lm._transformers.source import TransformersSource

    return TransformersSource(given, label, options)


def is_saved_reference(given: Any) -> bool:
    """Whether a reference is a file of predictions, and not a model."""
    return _is_file(given, ".safetensors") and not is_gguf(given)


def is_gguf(given: Any) -> bool:
    """Whether a model is given as a GGUF file."""
    if not _is_file(given, ".gguf"):
        return False
    # Ollama, for one, stores them under a hash.
    with suppress(OSError), open(given, "rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return str(os.fspath(given)).lower().endswith(".gguf")


def _is_file(given: Any, suffix: str) -> bool:
    """Whether a model is given as a file, or by a name with this suffix that is not a folder's."""
    if not isinstance(given, str | os.PathLike) or os.path.isdir(given):
        return False
    return os.path.isfile(given) or os.fspath(given).lower().endswith(suffix)
