"""Turns a function on `Value`s into a Numba function that releases the GIL, cached on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from natloss._kernels import forks
from natloss._kernels.cpu.simd import disk_cache, target
from natloss._kernels.cpu.simd.memory import Array
from natloss._kernels.cpu.simd.value import Value, emitting

Kernel = Callable[[tuple[Any, ...]], int]


def array_type(dtype: str, axes: int, *, written: bool = False) -> Any:
    return types.Array(getattr(types, dtype), axes, "A", readonly=not written, aligned=False)


def compile_kernel(name: str, emit: Callable[..., Value], arguments: Sequence[Any]) -> Kernel:
    """Compile `emit(*arguments)`, which returns an integer. The name must identify its code."""
    with forks.held_off():
        return _jit(_entry_point(name, _as_intrinsic(emit)), (types.Tuple(arguments),))


def _jit(function: FunctionType, signature: Any) -> Kernel:
    """Not by `njit`, which under NUMBA_DISABLE_JIT returns a function that Python cannot run."""
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True}
    dispatcher = CPUDispatcher(function, targetoptions=options)
    dispatcher._cache = disk_cache.cache_for(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    kernel: Kernel = dispatcher
    return kernel


def _as_intrinsic(emit: Callable[..., Value]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        with emitting(builder):
            arguments = [
                Array.from_numba(context.make_array(kind)(context, builder, argument))
                if isinstance(kind, types.Array)
                else Value(argument)
                for kind, argument in zip(
                    signature.args[0], cgutils.unpack_tuple(builder, packed[0]), strict=True
                )
            ]
            return emit(*arguments).ir

    def body(typing_context: Any, arguments: Any) -> Any:
        return types.int64(arguments), generate

    return intrinsic(body)


def _template(arguments: Any) -> Any:
    return body(arguments)  # type: ignore[name-defined]  # noqa: F821


def _entry_point(name: str, body: Any) -> FunctionType:
    """A copy of `_template` that has a cache file of its own.

    Numba never finds a closure in its cache, so the body is a global. It watches only this file
    for edits, so the function's name carries a digest of the kernels' source.
    """
    identity = f"{name} {target.vector_bytes()} {_source_digest()}"
    function = FunctionType(_template.__code__, {"__name__": __name__, "body": body})
    function.__qualname__ = f"kernel_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    return function


@cache
def _source_digest() -> str:
    """Of the CPU back end and the modules that all back ends share."""
    digest, cpu = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
