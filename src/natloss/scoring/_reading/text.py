"""Cuts a stream of UTF-8 into chunks of whole lines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from natloss._reporting.refusal import Refusal

LONGEST_LINE = 2**24
_NEWLINE, _QUOTE = b'\n"'


class Chunk(NamedTuple):
    """Whole lines of UTF-8, with the number of the first and how many they are."""

    data: bytes
    first_line: int
    lines: int


def chunks(source: str, blocks: Iterator[bytes], *, has_quotes: bool = False) -> Iterator[Chunk]:
    """Cut blocks of bytes at line ends. With `has_quotes`, avoid those inside quotes."""
    line, pending = 1, b""
    for block in _terminated(blocks):
        cut = block.rfind(b"\n") + 1
        if len(pending) + (block.find(b"\n") if cut else len(block)) > LONGEST_LINE:
            raise Refusal(
                f"{source}, line {line}: it is longer than the limit of {LONGEST_LINE >> 20} MiB. "
                "Give each example a line of its own."
            )
        if not cut:
            pending += block
            continue
        data, pending = b"".join([pending, memoryview(block)[:cut]]), block[cut:]
        if has_quotes and b'"' in data and (cut := _last_cut(data)) < len(data):
            data, pending = data[:cut], data[cut:] + pending
        yield (chunk := _checked_chunk(source, data, line))
        line += chunk.lines
    if pending:
        yield _checked_chunk(source, pending, line)


def _checked_chunk(source: str, data: bytes, line: int) -> Chunk:
    if (position := data.find(b"\0")) >= 0:
        line += data.count(b"\n", 0, position)
        raise Refusal(
            f"{source if line == 1 else f'{source}, line {line}'}: this is binary data, or text "
            "that is damaged. Save the predictions as CSV, Parquet, JSON Lines, .npy or .xlsx."
        )
    return Chunk(data, line, int(np.count_nonzero(np.frombuffer(data, np.uint8) == _NEWLINE)))


def _terminated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The blocks, with a line end on the last, so that a small file is one chunk."""
    block = next(blocks, b"")
    for following in blocks:
        if following:
            yield block
            block = following
    yield block if not block or block.endswith(b"\n") else block + b"\n"


def _last_cut(data: bytes) -> int:
    """The end of the last line that leaves no quote open, or of the data if none is near."""
    codes = np.frombuffer(data, np.uint8)
    if np.count_nonzero(codes == _QUOTE) % 2 == 0:
        return len(data)
    ends = np.flatnonzero(codes == _NEWLINE)
    closed = ends[np.searchsorted(np.flatnonzero(codes == _QUOTE), ends) % 2 == 0]
    is_near = len(closed) and len(data) - closed[-1] < LONGEST_LINE // 4
    return int(closed[-1]) + 1 if is_near else len(data)
