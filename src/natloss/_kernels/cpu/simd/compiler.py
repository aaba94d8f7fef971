"""Turns a function on `Value`s into a Numba function that releases the GIL, cached on disk."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from natloss._kernels import forks
from natloss._kernels.cpu.simd import disk_cache, target
from natloss._kernels.cpu.simd.memory import Array
from natloss._kernels.cpu.simd.value import I64, Value, emitting


class Kernel(partial[int]):
    """Takes its arguments as one tuple."""

    #: The Numba function that holds its code, and gives the address of that.
    code: Any


def array_type(dtype: str, axes: int, *, written: bool = False) -> Any:
    return types.Array(getattr(types, dtype), axes, "A", readonly=not written, aligned=False)


def compile_kernel(name: str, emit: Callable[..., Value], arguments: Sequence[Any]) -> Kernel:
    """Compile `emit(*arguments)`, which returns an integer. The name must identify its code."""
    packed = types.Tuple(arguments)
    with forks.held_off():
        code = _jit(_entry_point(_kernel, name, _locating(emit, packed)), (types.none,))
        kernel = Kernel(_caller(packed), code(None))
    kernel.code = code
    return kernel


@cache
def _caller(packed: Any) -> Any:
    """Unpacking Python's arrays is a third of what there is to compile, so kernels share it."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        arguments = cgutils.alloca_once_value(builder, given[1])
        function = builder.inttoptr(given[0], ir.FunctionType(I64, [arguments.type]).as_pointer())
        return builder.call(function, [arguments])

    body = intrinsic(lambda _, address, arguments: (types.int64(address, arguments), generate))
    return _jit(_entry_point(_call, str(packed), body), (types.int64, packed))


def _locating(emit: Callable[..., Value], packed: Any) -> Any:
    """An intrinsic that emits the kernel as a function of its own, and gives its address."""

    def generate(context: Any, outer: Any, signature: Any, given: Any) -> Any:
        kind = ir.FunctionType(I64, [context.get_value_type(packed).as_pointer()])
        function = ir.Function(outer.module, kind, "kernel")
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        parts = cgutils.unpack_tuple(builder, builder.load(function.args[0]))
        with emitting(builder):
            arguments = [
                Array.from_numba(context.make_array(kind)(context, builder, part))
                if isinstance(kind, types.Array)
                else Value(part)
                for kind, part in zip(packed, parts, strict=True)
            ]
            start = builder.append_basic_block("start")  # the entry is for what `held` adds
            builder.branch(start)
            builder.position_at_end(start)
            builder.ret(emit(*arguments).ir)
        return outer.ptrtoint(function, I64)

    return intrinsic(lambda _, nothing: (types.int64(nothing), generate))


def _jit(function: FunctionType, signature: Any) -> Any:
    """Not by `njit`, which under NUMBA_DISABLE_JIT returns a function that Python cannot run."""
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True}
    dispatcher = CPUDispatcher(function, targetoptions=options)
    dispatcher._cache = disk_cache.cache_for(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _kernel(nothing: None) -> Any:
    return body(nothing)  # type: ignore[name-defined]  # noqa: F821


def _call(address: int, arguments: Any) -> Any:
    return body(address, arguments)  # type: ignore[name-defined]  # noqa: F821


def _entry_point(template: Callable[..., Any], name: str, body: Any) -> FunctionType:
    """A copy of the template that has a cache file of its own.

    Numba never finds a closure in its cache, so the body is a global. It watches only this file
    for edits, so the function's name carries a digest of the kernels' source.
    """
    identity = f"{name} {target.vector_bytes()} {_source_digest()}"
    function = FunctionType(template.__code__, {"__name__": __name__, "body": body})
    function.__qualname__ = template.__name__ + hashlib.sha256(identity.encode()).hexdigest()[:24]
    return function


@cache
def _source_digest() -> str:
    """Of the CPU back end and the modules that all back ends share."""
    digest, cpu = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
