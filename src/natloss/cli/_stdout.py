"""Writes standard output in one place, so that a failure to write it can be told from others."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from natloss._reporting.refusal import Refusal


class _Collector(io.StringIO):
    """Collects text, and passes for a terminal if the stream that will get the text is one."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def isatty(self) -> bool:
        return self._stream.isatty()


@contextmanager
def printing_at_end() -> Iterator[None]:
    """Collect what is printed, and write it on leaving. Raises `Refusal` if that fails."""
    if sys.stdout is None:
        raise Refusal("standard output is closed. Send it to a file, or to /dev/null.")
    collector = _Collector(sys.stdout)
    try:
        with redirect_stdout(collector):
            yield
    finally:
        if text := collector.getvalue():
            _write(text)


def _write(text: str) -> None:
    try:
        # The line end goes apart, as an unbuffered stream reports a short write only at the next.
        print(text.removesuffix("\n"), flush=True)
    except OSError as error:
        with suppress(OSError):  # or Python would try the rest again as it exits
            sys.stdout.close()
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has seen enough
            sys.exit(1)
        problem = f"standard output cannot be written: {error.strerror}."
        raise Refusal(f"{problem} Send it elsewhere.") from None
