"""Writes and reads a safetensors file as a stream, with a checksum as its last tensor.

The safetensors library needs every tensor in memory to write, and maps the whole file to read.
"""

from __future__ import annotations

import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_LENGTH_BYTES, _CHECKSUM_BYTES, _READ_AT_ONCE = 8, 4, 2**18
# The format's own limit.
_LONGEST_HEADER = 10**8


class Stream(NamedTuple):
    """A tensor that comes some rows at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterable[Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Stream:
        return cls(tensor.dtype, tuple(tensor.shape), [tensor])

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


def write(file: IO[bytes], tensors: dict[str, Stream], metadata: dict[str, str]) -> None:
    """Write some tensors, and then the CRC-32 of all that is before it, as the tensor "crc32"."""
    # With the widest types first, every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = checksum = 0
    for name, stream in [*ordered, ("crc32", Stream(torch.uint8, (_CHECKSUM_BYTES,), []))]:
        span = [offset, offset := offset + stream.size]
        header[name] = {"dtype": _CODES[stream.dtype], "shape": stream.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    pieces = (_bytes_of(piece.detach().cpu()) for _, stream in ordered for piece in stream.pieces)
    for data in chain([len(text).to_bytes(_LENGTH_BYTES, "little"), text], pieces):
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
    file.flush()


class Reader:
    """An open safetensors file. Whatever is wrong with it raises `ValueError`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        file.seek(0)
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        self._start = _LENGTH_BYTES + length
        if length > _LONGEST_HEADER or self._start > self.size:
            raise ValueError("it has no whole header")
        self._entries: dict[str, Any] = dict(json.loads(file.read(length)))
        self.metadata: dict[str, str] = dict(self._entries.pop("__metadata__", None) or {})

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str) -> list[int]:
        return list(self._entries[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        return _TYPES[self._entries[name]["dtype"]]

    def verify(self) -> None:
        """Check the file's length, and then read all of it against its checksum."""
        expected = self._start + self._entries["crc32"]["data_offsets"][1]
        if self.size != expected:
            raise ValueError(f"it has {self.size:,} bytes, not {expected:,}")
        checksum = 0
        for data in self._blocks(self.size - _CHECKSUM_BYTES):
            checksum = zlib.crc32(data, checksum)
        if self._file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
            raise ValueError("its checksum does not match")

    def read(self, name: str, start: int = 0, count: int | None = None) -> Tensor:
        """A tensor, or `count` of its rows from `start` on."""
        rows, *rest = self.shape(name)
        shape = (rows if count is None else count, *rest)
        return self.read_into(torch.empty(shape, dtype=self.dtype(name)), name, start)

    def read_into(self, tensor: Tensor, name: str, start: int) -> Tensor:
        """Fill a contiguous tensor with rows of a stored one, from `start` on, and return it."""
        skipped = start * math.prod(tensor.shape[1:]) * tensor.itemsize
        self._file.seek(self._start + self._entries[name]["data_offsets"][0] + skipped)
        if self._file.readinto(_bytes_of(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"it ends inside {name}")
        return tensor

    def _blocks(self, stop: int) -> Iterator[bytes]:
        self._file.seek(0)
        for start in range(0, stop, _READ_AT_ONCE):
            yield self._file.read(min(_READ_AT_ONCE, stop - start))


def _bytes_of(tensor: Tensor) -> Any:
    """A tensor's memory, which is a view if it is contiguous."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()
