"""Variables, branches and loops that act when the kernel runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from natloss._kernels.cpu.simd.value import I64, Value, builder, constant


def integer(number: Value | int) -> Value:
    return number if isinstance(number, Value) else constant(number, I64)


class Variable:
    """A value that outlives the branch or loop which sets it."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once(builder(), initial.ir.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._slot))

    def set(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


@contextmanager
def when(condition: Value, *, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.ir, likely=likely):
        yield


def either(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with builder().if_else(condition.ir) as (if_true, if_false):
        with if_true:
            then()
        with if_false:
            otherwise()


@contextmanager
def each(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for index in range(start, stop, step)`, with a positive step."""
    index, body = Variable(integer(start)), builder().append_basic_block("loop")
    with leavable() as end:
        builder().branch(body)
        builder().position_at_end(body)
        current = index.get()
        end.take_if(current >= stop)
        yield current
        index.set(Value(builder().add(current.ir, integer(step).ir, flags=["nsw"])))
        builder().branch(body).set_metadata("llvm.loop", _as_written())
        builder().position_at_end(builder().append_basic_block("unreached"))


def _as_written() -> Any:
    """Keeps LLVM from unrolling a loop, which costs time to compile and gains none to run."""
    module = builder().module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    loop.operands = (loop, hint)  # a loop's node starts with itself
    return loop


def each_piece(width: Value, widest: int) -> Iterator[tuple[Value, int]]:
    """The start and length of pieces that cover a row without masks, which AVX2 stores slowly.

    The lengths halve from `widest`, a power of two, and the caller's loop is emitted for each.
    """
    done = integer(0)
    for lanes in (widest >> halvings for halvings in range(widest.bit_length())):
        with each(done, width & -lanes, lanes) as start:
            yield start, lanes
        done = width & -lanes


class Exit:
    """The end of a `leavable` block."""

    def __init__(self) -> None:
        self.block = builder().append_basic_block("exit")

    def take_if(self, condition: Value) -> None:
        rest = builder().append_basic_block("stay")
        builder().cbranch(condition.ir, self.block, rest)
        builder().position_at_end(rest)


@contextmanager
def leavable() -> Iterator[Exit]:
    """A block that can be left early, as by `break`."""
    end = Exit()
    yield end
    builder().branch(end.block)
    builder().position_at_end(end.block)
