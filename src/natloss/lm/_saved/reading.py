"""Opens a saved reference, checks it against what was asked for, and gives its predictions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import torch

from natloss._distributions import Linear, Logits, Scores
from natloss._reporting.display import counted, printable, quoted
from natloss._reporting.refusal import Refusal
from natloss._reporting.text import damaged
from natloss.lm._corpus import Corpus
from natloss.lm._models import ROWS_AT_ONCE, Identity
from natloss.lm._options import EvaluationOptions
from natloss.lm._saved.tensor_file import Reader
from natloss.lm._saved.writing import ARRAYS, DESCRIBED, FORMAT, VERSION
from natloss.lm._texts import Document
from natloss.lm._windows import Batch, Window, WindowedCorpus

_MALFORMED = (ValueError, KeyError, TypeError, IndexError, RuntimeError, OSError)
_AGAIN = "or save the reference again"


class SavedReference:
    """The contents of a file from `writing.save`. The predictions stay on disk."""

    def __init__(self, reader: Reader, name: str) -> None:
        self.reader, self.name = reader, name
        self.description = found = json.loads(reader.read("description").numpy().tobytes())
        self.identity = Identity(**found["identity"])._replace(name=name)
        self.vocabulary: dict[str, int] = found["vocabulary"]
        fields = {key: found[key] for key in DESCRIBED}
        fields |= {key: reader.read(key).numpy() for key in ARRAYS}
        corpus = Corpus(text=reader.read("text").numpy().tobytes(), **fields)
        windows = list(map(Window._make, reader.read("windows").tolist()))
        sizes = found["context"], found["stride"], found["batch_size"]
        self.text = WindowedCorpus(corpus, *sizes, windows)
        dtype = str(reader.dtype("logits" if "logits" in reader else "hidden_states"))
        origin = f"{found['identity']['name']}, in {dtype.removeprefix('torch.')}"
        self.notices: list[str] = [f"{name} was saved from {origin}.", *found["notices"]]

    @classmethod
    def open(cls, path: str, resources: ExitStack) -> SavedReference:
        """Open a file until `resources` close. All of it is read once, to find any damage."""
        name = printable(path)
        try:
            file: IO[bytes] = resources.enter_context(open(path, "rb"))  # noqa: SIM115
        except OSError as error:
            raise Refusal(f"{name} cannot be read: {error.strerror}. Check the path.") from None
        try:
            reader = Reader(file)
            _require_format(reader.metadata, name)
            reader.verify()
            return cls(reader, name)
        except Refusal:
            raise
        except _MALFORMED as error:
            if not path.lower().endswith(".safetensors") and not is_reference_file(Path(path)):
                raise _of_another_kind(name) from None
            raise damaged(name, "saved reference", error) from None

    def text_for(
        self, options: EvaluationOptions, documents: Iterable[Document] | None
    ) -> WindowedCorpus:
        """The text and windows to score. Refuses options or documents that ask for others."""
        text, corpus = self.text, self.text.corpus
        self._require_options(options)
        if documents is not None:
            groups = self._groups_of(documents)
            corpus = replace(corpus, groups=[groups[number] for number in corpus.numbers])
        elif (by := options.by) not in (None, self.description["by"]):
            raise Refusal(
                f"{self.name} does not hold the field {quoted(by)}. Give the text too, {_AGAIN} "
                "with this --by."
            )
        text = text._replace(batch_size=options.batch_size or text.batch_size)
        if options.max_tokens is None or options.max_tokens >= corpus.is_target.sum():
            return text._replace(corpus=corpus)
        is_target = corpus.is_target & (corpus.is_target.cumsum() <= options.max_tokens)
        return text._replace(corpus=replace(corpus, is_cut=True)).scoring(is_target)

    def _require_options(self, options: EvaluationOptions) -> None:
        text, corpus = self.text, self.text.corpus
        pairs = {
            "--context": (options.context, text.context),
            "--stride": (options.stride, text.stride),
        }
        if corpus.is_cut and (options.max_tokens or 0) > (tokens := int(corpus.is_target.sum())):
            pairs["--max-tokens"] = options.max_tokens, tokens
        for flag, (asked, saved) in pairs.items():
            if asked not in (None, saved):
                raise Refusal(
                    f"{flag} is {asked:,}, but {self.name} was saved with {saved:,}. Leave it "
                    f"out, {_AGAIN}."
                )
        if options.start_token != "auto" and options.forces_start != bool(corpus.opening):
            raise Refusal(
                f"--start-token is {options.start_token}, but that of {self.name} is "
                f"{corpus.start_token}. Leave it out, {_AGAIN}."
            )

    def _groups_of(self, documents: Iterable[Document]) -> list[str | None]:
        """Each document's group. Refuses documents that are not the ones that were saved."""
        corpus, groups, rest = self.text.corpus, [], iter(documents)
        problem = None
        for digest, document in zip(corpus.digests, rest, strict=False):
            groups.append(document.group)
            if document.digest != digest:
                problem = f"{document.name} differs"
                break
        else:
            if len(groups) < len(corpus.digests) or (not corpus.is_cut and next(rest, None)):
                problem = f"it was made from {counted(len(corpus.digests), 'document')}"
        if problem:
            raise Refusal(
                f"{self.name} is of another text: {problem}. Leave out the text, which the file "
                f"holds, {_AGAIN}."
            )
        return groups


def is_reference_file(path: Path) -> bool:
    """Whether a file begins as a saved reference does, of any version, whole or not."""
    with suppress(OSError), path.open("rb") as file:
        return FORMAT.encode() in file.read(64)
    return False


def _of_another_kind(name: str) -> Refusal:
    return Refusal(
        f"{name} is not a saved reference. Make one with --save-reference or, if it holds a "
        "model's weights, name its folder."
    )


def _require_format(metadata: dict[str, str], name: str) -> None:
    if metadata.get("format") != FORMAT:
        raise _of_another_kind(name)
    if (version := metadata["version"]) != str(VERSION):
        raise Refusal(
            f"{name} has format version {quoted(version)}, and this natloss reads {VERSION}. "
            f"Upgrade natloss, {_AGAIN}."
        )


class SavedPredictor:
    """A `Predictor` that reads a saved reference. Its head, if it has one, is put on `device`."""

    mixes_rows = False

    def __init__(self, saved: SavedReference, device: torch.device) -> None:
        self.name, self.device, self._reader = saved.name, device, saved.reader
        self._positions = np.flatnonzero(saved.text.corpus.is_target)
        self._tail = {key: saved.description[key] for key in ("temperature", "softcap")}
        if "logits" in (reader := saved.reader):
            self.classes = reader.shape("logits")[1]
            # Fresh memory for each piece would cost more than reading it.
            self._piece = torch.empty(ROWS_AT_ONCE, self.classes, dtype=reader.dtype("logits"))
            return
        self.classes = reader.shape("head.weight")[0]
        # The weight may have been stored in a narrower type than the model held it in.
        dtype = torch.promote_types(reader.dtype("head.weight"), reader.dtype("hidden_states"))
        self._weight = reader.read("head.weight").to(device).to(dtype)
        self._bias = reader.read("head.bias").to(device) if "head.bias" in reader else None

    def predictions(self, batch: Batch) -> Iterator[Scores]:
        first, count = int(self._positions.searchsorted(batch.positions[0])), len(batch.positions)
        if "hidden_states" in self._reader:
            features = self._reader.read("hidden_states", first, count).to(self.device)
            yield Linear(features, self._weight, self._bias, **self._tail)
            return
        for done in range(0, count, ROWS_AT_ONCE):
            yield Logits(
                self._reader.read_into(self._piece[: count - done], "logits", first + done)
            )
