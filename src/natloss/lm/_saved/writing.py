"""Runs a model over a text, and writes its predictions with all that is needed to use them."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from natloss._distributions import Scores
from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal
from natloss.lm._saved import tensor_file
from natloss.lm._saved.tensor_file import Stream
from natloss.lm._windows import WindowedCorpus

FORMAT, VERSION = "natloss reference", 1
#: The fields of a `Corpus` that are stored as tensors, and in the description.
ARRAYS = ("ids", "offsets", "starts", "is_target", "is_markup")
DESCRIBED = ("names", "groups", "numbers", "digests", "is_cut", "opening", "start_token")

_HEAD_ROWS_AT_ONCE = 4096


def save(
    file: IO[bytes],
    folder: Path,
    text: WindowedCorpus,
    predictions: Iterator[Scores],
    description: dict[str, Any],
) -> None:
    """Write the prediction of each of a text's targets to an open file, which is in `folder`.

    `description` has the model's `identity` and `vocabulary`, the `by` field and the `notices`.
    """
    corpus, first = text.corpus, next(predictions)
    description = description | {name: getattr(corpus, name) for name in DESCRIBED}
    description |= {"context": text.context, "stride": text.stride, "batch_size": text.batch_size}
    description |= {"temperature": first._temperature, "softcap": first._softcap}
    arrays = {name: getattr(corpus, name) for name in ARRAYS}
    arrays["windows"] = np.array(text.windows, np.int64)
    arrays["text"] = np.frombuffer(bytearray(corpus.text), np.uint8)
    arrays["description"] = np.frombuffer(bytearray(json.dumps(description).encode()), np.uint8)
    tensors = {name: Stream.of(torch.from_numpy(array)) for name, array in arrays.items()}

    shape = int(corpus.is_target.sum()), first._array.shape[1]
    rows = Stream(first._array.dtype, shape, (each._array for each in chain([first], predictions)))
    if first._head is None:
        tensors["logits"] = rows
    else:
        tensors |= {"hidden_states": rows, "head.weight": _narrowest(first._head.weight)}
        if first._head.bias is not None:
            tensors["head.bias"] = Stream.of(first._head.bias)
    name = description["identity"]["name"]
    _require_room(folder, name, sum(each.size for each in tensors.values()), "logits" in tensors)
    metadata = {"format": FORMAT, "version": str(VERSION), "model": name}
    tensor_file.write(file, tensors, metadata)


def _narrowest(weight: Tensor) -> Stream:
    """A head's weight, in half precision if that loses nothing, as when it was loaded from such."""
    parts = weight.split(_HEAD_ROWS_AT_ONCE)
    for dtype in (torch.bfloat16, torch.float16) if weight.itemsize > 2 else ():
        if all(torch.equal(part.to(dtype).to(weight.dtype), part) for part in parts):
            return Stream(dtype, tuple(weight.shape), (part.to(dtype) for part in parts))
    return Stream(weight.dtype, tuple(weight.shape), parts)


def _require_room(folder: Path, name: str, size: int, is_whole: bool) -> None:
    """Refuse a file that would not fit on its disk, and announce the size of whole logits."""
    place, free = printable(folder), shutil.disk_usage(folder).free
    if size > free:
        raise Refusal(
            f"The predictions of {name} take {decimal(size)}, but {place} has {decimal(free)} "
            "free. Lower --max-tokens, or give --save-reference a file on another disk."
        )
    if is_whole:
        logging.getLogger("natloss").warning(
            "natloss: the head of %s cannot be separated, so its whole logits are stored: %s in %s",
            *(name, decimal(size), place),
        )
