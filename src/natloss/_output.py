"""Writes results: whole or not at all, and never over an input."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from natloss._display import printable
from natloss._refusal import Refusal


def check_destination(path: Path, inputs: Iterable[Any] = ()) -> None:
    """Before the work starts. "-" among the inputs is standard input."""
    name = printable(path)
    if not os.path.isdir(path.parent):
        raise Refusal(f"{name}: its folder does not exist. Create that, or write elsewhere.")
    if not os.path.exists(path):
        return
    if not path.is_file():
        raise Refusal(f"{name} is not an ordinary file. Give the output another name.")
    for source in inputs:
        if isinstance(source, str | os.PathLike):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(0) if source == "-" else os.stat(source)):
                    raise Refusal(f"{name} is one of the inputs. Give the output another name.")


def write(path: Path, content: bytes) -> None:
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".natloss-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(content)
        partial.replace(real)
    except OSError as error:
        problem = f"{printable(path)} cannot be written: {error.strerror}."
        raise Refusal(f"{problem} Write elsewhere.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def as_json(value: Any) -> Any:
    """Strict JSON has no number for what is not finite, so that becomes a string."""
    if isinstance(value, dict):
        return {key: as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
