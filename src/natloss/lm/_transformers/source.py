"""Loads a transformers model and its tokenizer, and refuses what is no causal language model."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.models.auto import modeling_auto
from transformers.utils import find_adapter_config_file

from natloss._reporting.display import listed, printable
from natloss._reporting.refusal import Refusal
from natloss.lm._models import CAUSAL_ONLY, Identity, is_out_of_memory
from natloss.lm._options import EvaluationOptions, default_device
from natloss.lm._transformers.predictor import TransformersPredictor
from natloss.lm._transformers.tokenizer import TransformersTokenizer
from natloss.transformers._layer import language_model
from natloss.transformers._probe import in_evaluation_mode

_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DECODER_FLAGS = ("is_decoder", "causal")
_WEIGHTS = ("*model*.safetensors", "*model*.bin")


class TransformersSource:
    """A `Source` for a model given by name, or in memory under `label`."""

    def __init__(self, given: Any, label: str, options: EvaluationOptions) -> None:
        self._options = options
        if isinstance(given, str | os.PathLike):
            self._model, self.origin = None, os.fspath(given)
            self.name = printable(self.origin)
            self._config = self._read_config()
        else:
            self._model, inner = given, language_model(given)
            self._config, self.origin = inner.config, str(inner.name_or_path)
            self.name = label + f" ({printable(self.origin)})" * bool(self.origin)
            self._require_as_asked(inner)
        self._require_causal()
        text_config = self._config.get_text_config()
        limits = (getattr(text_config, name, None) for name in _LIMITS)
        self.longest_context = next((n for n in limits if isinstance(n, int) and n > 0), None)
        is_quantised = getattr(self._config, "quantization_config", None) is not None
        classes = getattr(text_config, "vocab_size", None)
        self.identity = Identity(self.name, classes, False, is_quantised)
        self.size: int | None = None

    def tokenizer_if_any(self) -> TransformersTokenizer | None:
        try:
            return self.tokenizer()
        except Refusal:
            if self._model is None and any(Path(self.origin).glob("tokenizer*")):
                raise
            return None

    def tokenizer(self) -> TransformersTokenizer:
        if not self.origin:
            raise Refusal(f"{self.name} was not loaded by name, so pass its tokenizer as well.")
        has_own = os.path.isfile(f"{self.origin}/tokenizer_config.json")
        with self._refusing("The tokenizer of"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self.origin if has_own else self._base(),
                trust_remote_code=self._options.trust_remote_code,
            )
        # Where the files are missing, transformers makes up a tokenizer with no words.
        if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
            raise Refusal(f"{self.name} has no tokenizer. Save one there with save_pretrained.")
        return TransformersTokenizer(tokenizer, self.name, self._options.forces_start)

    @contextmanager
    def loaded(self, context: int, notices: list[str]) -> Iterator[TransformersPredictor]:
        model = self._with_weights(notices)
        with in_evaluation_mode(model), torch.no_grad():
            yield TransformersPredictor(model, self.name, context, notices)

    def _with_weights(self, notices: list[str]) -> Any:
        """The model with its weights, which are loaded now if it was given by name."""
        if self._model is not None:
            return self._model
        device = self._options.device or default_device()
        dtype = self._options.dtype or (torch.float32 if device.type == "cpu" else "auto")
        with self._refusing("The model"):
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.origin,
                dtype=dtype,
                trust_remote_code=self._options.trust_remote_code,
                output_loading_info=True,
            )
            model = model if model.device == device else model.to(device)
            self.size = self._size_on_disk()
        if found["missing_keys"]:
            raise Refusal(
                f"{self.name} lacks weights of a causal language model, which would be random: "
                f"{listed(sorted(found['missing_keys']))}. {CAUSAL_ONLY}"
            )
        if unused := found["unexpected_keys"]:
            notices.append(f"{self.name} has weights that go unused: {listed(sorted(unused))}.")
        return model

    def _size_on_disk(self) -> int | None:
        folder = Path(self.origin)
        if not folder.is_dir():
            if not isinstance(config := try_to_load_from_cache(self.origin, "config.json"), str):
                return None
            folder = Path(config).parent
        # A folder may hold its weights in several formats, of which the first is loaded.
        sizes = (sum(file.stat().st_size for file in folder.glob(each)) for each in _WEIGHTS)
        return next(filter(None, sizes), None)

    def _read_config(self) -> Any:
        if os.path.isfile(self.origin):
            raise Refusal(
                f"{self.name} is a file. The model comes first, as a name, a folder or a GGUF "
                "file. A saved reference goes after --reference."
            )
        with self._refusing("The model"):
            return transformers.AutoConfig.from_pretrained(
                self._base(), trust_remote_code=self._options.trust_remote_code
            )

    def _base(self) -> str:
        """The model that an adapter was trained on, or else the model itself."""
        if not os.path.isdir(self.origin) or os.path.isfile(f"{self.origin}/config.json"):
            return self.origin
        if (adapter := find_adapter_config_file(self.origin)) is None:
            raise Refusal(f"{self.name} has no config.json. Give a folder from save_pretrained.")
        return str(json.loads(Path(adapter).read_bytes())["base_model_name_or_path"])

    @contextmanager
    def _refusing(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Refusal:
            raise
        except Exception as error:  # a damaged file raises whatever its reader likes
            raise Refusal(f"{subject} {self.name} cannot be loaded: {self._why(error)}") from error

    def _why(self, error: Exception) -> str:
        if is_out_of_memory(error):
            return "it does not fit in memory. Try --dtype bfloat16, or another --device."
        if "trust_remote_code" in str(error):
            return "it needs code of its own. Read that, then pass --trust-remote-code to run it."
        said = printable(str(error).strip().partition("\n")[0] or type(error).__name__, 240)
        if os.path.isdir(self.origin) or not isinstance(error, OSError):
            return f"{said.rstrip('.')}. Check that it is a whole model, saved by transformers."
        return (
            "it is not a folder, and the Hugging Face hub did not give a model of that name. Check "
            f"the name, the connection and, for a gated model, your login. ({said})"
        )

    def _require_causal(self) -> None:
        config, kind = self._config, self._config.model_type
        is_masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        has_class = (
            self._model is not None
            or kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            or "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        )
        is_encoder = is_masked and not any(getattr(config, flag, False) for flag in _DECODER_FLAGS)
        if getattr(config, "is_encoder_decoder", False) or is_encoder or not has_class:
            raise Refusal(
                f"{self.name} is a {printable(kind)} model, not a causal language model. "
                + CAUSAL_ONLY
            )

    def _require_as_asked(self, model: Any) -> None:
        """Refuse a device or a type that would mean changing the caller's own model."""
        device, dtype = self._options.device, self._options.dtype
        is_elsewhere = device is not None and (
            device.type != model.device.type or device.index not in (None, model.device.index or 0)
        )
        if is_elsewhere or dtype not in (None, model.dtype):
            raise Refusal(
                f"{self.name} is already loaded, as {model.dtype} on {model.device}. Convert it "
                "with .to(), and leave out device and dtype."
            )
