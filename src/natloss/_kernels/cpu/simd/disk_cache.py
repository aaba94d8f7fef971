"""Numba's cache, in which anything that is wrong with an entry makes it a miss.

Numba runs whatever machine code an entry holds. That may have been damaged, or belong to another
processor: two machines that fill a shared folder at once both write the same file.
"""

from __future__ import annotations

import hashlib
import pickle
from contextlib import suppress
from types import FunctionType
from typing import Any

import numba
from numba.core import caching, serialize


def cache_for(function: FunctionType) -> Any:
    try:
        return _Cache(function)
    except (RuntimeError, OSError):  # no writable folder
        return caching.NullCache()


def _checksum(entry: bytes, codegen: Any) -> bytes:
    made_for = repr((numba.__version__, codegen.magic_tuple()))
    return hashlib.sha256(made_for.encode() + entry).digest()


class _CheckedEntries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        entry = serialize.dumps(super().reduce(compiled))
        return entry, _checksum(entry, compiled.codegen)

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        entry, checksum = stored
        if checksum != _checksum(entry, context.codegen()):
            return None
        return super().rebuild(context, pickle.loads(entry))


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CheckedEntries

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The base class would first import all that Numba can compile, which no kernel calls.
            return self._load_overload(signature, context)
        except Exception:  # noqa: BLE001 - a damaged pickle may raise anything
            with suppress(OSError):
                self.flush()  # saving would read a damaged index again
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(signature, compiled)
