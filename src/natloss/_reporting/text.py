"""Opens a file or standard input, unpacks it, and turns its bytes into UTF-8."""

from __future__ import annotations

import codecs
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any

from xopen import xopen

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal

# Latin-1 has the five bytes that Windows-1252 lacks.
_ENCODINGS = ["utf_8", "cp1252", "latin_1"]
_NOT_ASCII = bytes(range(128, 256))


class Input:
    """The unpacked bytes of a path, or of standard input for "-"."""

    def __init__(self, path: str | os.PathLike[str], resources: ExitStack) -> None:
        is_piped = path == "-"
        self.name = "standard input" if is_piped else printable(os.fspath(path))
        try:
            file: Any = sys.stdin.buffer if is_piped else resources.enter_context(open(path, "rb"))  # noqa: SIM115
            if not is_piped:
                file.raw.name = ""  # or xopen would trust the extension over the content
            self._unpacked = xopen(file, "rb", threads=0)
        except OSError as error:
            fix = "Name the files in it." if os.path.isdir(path) else "Check the path."
            raise Refusal(f"{self.name} cannot be read: {error.strerror}. {fix}") from None
        except ImportError:  # xopen before 2.1 comes without Zstandard
            fix = "Unpack it, or run pip install --upgrade xopen."
            raise Refusal(f"{self.name} is packed by Zstandard. {fix}") from None
        #: The file as it is stored, before any unpacking.
        self.stored: IO[bytes] = file
        self.is_packed = self._unpacked is not file
        #: The stored size, or 0 if it is not known.
        self.size = os.fstat(file.fileno()).st_size if not is_piped and file.seekable() else 0

    def read(self, size: int = -1) -> bytes:
        try:
            return self._unpacked.read(size)
        except Exception as error:  # noqa: BLE001 - each unpacker has errors of its own
            raise damaged(self.name, "file", error) from None


def damaged(source: str, kind: str, cause: object) -> Refusal:
    """The refusal of a file that its reader could not finish."""
    return Refusal(
        f"{source}: this {kind} is damaged or cut short ({printable(cause, 150)}). Write or copy "
        "it again."
    )


def exact_text(source: str, data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, for a caller to whom every character counts."""
    try:
        return b"".join(_from_wide_unicode(source, iter([data]))).decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refusal(
            f"{source} is not UTF-8 text: line {line} holds the byte "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None


def as_utf8(source: str, blocks: Iterator[bytes], notices: list[str]) -> Iterator[bytes]:
    """Turn blocks of text into UTF-8. What is no Unicode counts as Windows-1252, with a notice."""
    for block in _whole_characters(_from_wide_unicode(source, blocks)):
        yield block if block.isascii() else _from_any_encoding(source, block, notices)


def _from_wide_unicode(source: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The blocks without a byte order mark, and with UTF-16 or UTF-32 turned into UTF-8."""
    first = next(blocks, b"")
    if (encoding := json.detect_encoding(first)).startswith("utf-8"):
        yield from chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
        return
    try:
        yield from (text.encode() for text in codecs.iterdecode(chain([first], blocks), encoding))
    except UnicodeError:
        raise Refusal(
            f"{source} is binary data, or text that is damaged or cut short. Save it as UTF-8."
        ) from None


def _whole_characters(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, cut only after a character of ASCII."""
    block = next(blocks, b"")
    for following in blocks:
        whole = block.rstrip(_NOT_ASCII) or block
        yield whole
        block = block[len(whole) :] + following
    yield block


def _from_any_encoding(source: str, data: bytes, notices: list[str]) -> bytes:
    from charset_normalizer import from_bytes  # noqa: PLC0415 - slow to import

    # No text is too odd to count, and with no sample to judge by, the first that fits wins.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    assert match is not None  # Latin-1 fits any bytes
    notice = f"{source} has text that is not UTF-8, which was read as Windows-1252."
    if match.encoding != "utf_8" and notice not in notices:
        notices.append(notice)
    return str(match).encode()
