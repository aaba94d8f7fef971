"""Writes results: whole or not at all, and never over an input."""

from __future__ import annotations

import math
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from natloss._reporting.display import printable
from natloss._reporting.refusal import Refusal


def check_destination(path: Path, inputs: Iterable[Any] = ()) -> None:
    """Refuse an output path that cannot be written, or that is one of the inputs ("-" is stdin)."""
    if (name := printable(path)) == "-":
        raise Refusal("An output cannot go to -, which is standard input. Give it a file's name.")
    if not os.path.isdir(path.parent):
        raise Refusal(f"{name}: its folder does not exist. Create that, or write elsewhere.")
    if os.path.exists(path) and not path.is_file():
        raise Refusal(f"{name} is not an ordinary file. Give the output another name.")
    if not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
        raise Refusal(f"{name} cannot be written: its folder is read-only. Write elsewhere.")
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(0) if source == "-" else os.stat(source)):
                    raise Refusal(f"{name} is one of the inputs. Give the output another name.")


def write(path: Path, content: bytes) -> None:
    """Create or replace a file in one step. A link is followed, and permissions are kept."""
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty file, which replaces `path`, as in `write`, if the block succeeds."""
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".natloss-{secrets.token_hex(8)}")
    try:
        with explaining_failure(path):
            old = real.stat() if real.exists() else None
            # What replaces a private file must not be readable on the way.
            partial.touch(0o666 if old is None else 0o600, exist_ok=False)
            yield partial
            if old is not None:
                _copy_permissions(old, partial)
            partial.replace(real)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turn an `OSError` in a block that writes to `path` into a refusal."""
    try:
        yield
    except OSError as error:
        problem = f"{printable(path)} cannot be written: {error.strerror}."
        raise Refusal(f"{problem} Write elsewhere.") from None


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    """Give a file the owner, group and mode of another, as far as the system allows."""
    if sys.platform != "win32":
        for owner, group in ((old.st_uid, -1), (-1, old.st_gid)):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(old.st_mode))


def as_json(value: Any) -> Any:
    """A copy for strict JSON, in which a number that is not finite is a string."""
    if isinstance(value, dict):
        return {key: as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
