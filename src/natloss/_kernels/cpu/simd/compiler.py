"""Turns a function on `Value`s into machine code, which Numba compiles and caches on disk."""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from natloss._kernels import forks
from natloss._kernels.arrays import address_of
from natloss._kernels.cpu.simd import disk_cache, target
from natloss._kernels.cpu.simd.memory import Array, Pointer
from natloss._kernels.cpu.simd.value import I8, I64, Value, emitting

_SIGNATURE = ir.FunctionType(I64, [I64.as_pointer()])


class Kernel:
    """Machine code that takes a pointer to its arguments, as words of eight bytes.

    An array is four words: its address, its first and last size, and the bytes from one row to the
    next. Calls release the GIL.
    """

    def __init__(self, code: Any, kinds: Sequence[Any]) -> None:
        #: The Numba function that holds the code, and gives the address of that.
        self.code = code
        #: Takes the words as bytes.
        self.on_words = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(code(None))
        self._arrays = [
            (np.dtype(kind.dtype.name), kind.ndim, kind.mutable)
            if isinstance(kind, types.Array)
            else None
            for kind in kinds
        ]
        letters = (
            "4q" if isinstance(k, types.Array) else "d" if k == types.float64 else "q"
            for k in kinds
        )
        self._pack = struct.Struct("=" + "".join(letters)).pack

    def __call__(self, arguments: Sequence[Any]) -> int:
        words = []
        for given, expected in zip(arguments, self._arrays, strict=True):
            if expected is None:
                words.append(given)
                continue
            (dtype, axes, is_written), shape = expected, given.shape
            if (
                given.dtype != dtype
                or len(shape) != axes
                or (is_written and not given.flags.writeable)
            ):
                raise TypeError(f"a kernel that takes {expected} was given {given.dtype}{shape}.")
            words += (address_of(given), shape[0], shape[-1], given.strides[0])
        status: int = self.on_words(self._pack(*words))
        return status


def array_type(dtype: str, axes: int, *, written: bool = False) -> Any:
    return types.Array(getattr(types, dtype), axes, "A", readonly=not written)


def compile_kernel(name: str, emit: Callable[..., Value], arguments: Sequence[Any]) -> Kernel:
    """Compile `emit(*arguments)`, which returns an integer. The name must identify its code."""
    with forks.held_off():
        return Kernel(_jit(_entry_point(name, _locating(emit, arguments))), arguments)


def _locating(emit: Callable[..., Value], kinds: Sequence[Any]) -> Any:
    """An intrinsic that emits the kernel as a function of its own, and gives its address."""

    def generate(context: Any, outer: Any, signature: Any, given: Any) -> Any:
        function = ir.Function(outer.module, _SIGNATURE, "kernel")
        function.linkage = "internal"
        builder = ir.IRBuilder(function.append_basic_block("entry"))
        # A caller's words need not be aligned.
        words = (builder.load(builder.gep(function.args[0], [I64(k)]), align=1) for k in count())

        def read(kind: Any) -> Array | Value:
            if not isinstance(kind, types.Array):
                return Value(builder.bitcast(next(words), context.get_value_type(kind)))
            address, *sizes, row_bytes = islice(words, 4)
            start = builder.inttoptr(address, I8.as_pointer())
            shape = tuple(map(Value, sizes[: kind.ndim]))
            return Array(Pointer(start, context.get_data_type(kind.dtype)), shape, Value(row_bytes))

        with emitting(builder):
            arguments = list(map(read, kinds))
            start = builder.append_basic_block("start")  # the entry is for what `held` adds
            builder.branch(start)
            builder.position_at_end(start)
            builder.ret(emit(*arguments).ir)
        return outer.ptrtoint(function, I64)

    return intrinsic(lambda _, nothing: (types.int64(nothing), generate))


def _jit(function: FunctionType) -> Any:
    """Compile a function. `njit` would not under NUMBA_DISABLE_JIT, and Python cannot run it."""
    options = {"nopython": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = CPUDispatcher(function, targetoptions=options)
    dispatcher._cache = disk_cache.cache_for(function)
    dispatcher.compile((types.none,))
    dispatcher.disable_compile()
    return dispatcher


def _kernel(nothing: None) -> Any:
    return body(nothing)  # type: ignore[name-defined]  # noqa: F821


def _entry_point(name: str, body: Any) -> FunctionType:
    """A copy of `_kernel` that has a cache file of its own.

    Numba never finds a closure in its cache, so the body is a global. It watches only this file
    for edits, so the function's name carries a digest of the kernels' source.
    """
    identity = f"{name} {target.vector_bytes()} {_source_digest()}"
    function = FunctionType(_kernel.__code__, {"__name__": __name__, "body": body})
    function.__qualname__ = _kernel.__name__ + hashlib.sha256(identity.encode()).hexdigest()[:24]
    return function


@cache
def _source_digest() -> str:
    """A hash of the CPU back end and the modules that all back ends share."""
    digest, cpu = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted([*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
