"""Loads and stores. A partial vector is masked, so nothing outside an array is ever touched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from natloss._kernels.cpu.simd.control import integer
from natloss._kernels.cpu.simd.value import (
    I8,
    I32,
    I64,
    Type,
    Value,
    builder,
    call,
    constant,
    lane_numbers,
    suffix,
    type_of,
    width_of,
)

CACHE_LINE = 64

_BYTES = I8.as_pointer()
_UNALIGNED = I32(1)


def first_lanes(count: Value, lanes: int) -> Value:
    return lane_numbers(I32, lanes) < count.to(I32)


@dataclass(frozen=True)
class Pointer:
    """The address of adjacent elements."""

    address: Any
    element: Type

    def plus_bytes(self, count: Value | int) -> Pointer:
        return Pointer(builder().gep(self.address, [integer(count).ir]), self.element)

    def __add__(self, count: Value | int) -> Pointer:
        return self.plus_bytes(count * (width_of(self.element) // 8))

    def _typed(self, lanes: int | None) -> Any:
        return builder().bitcast(self.address, type_of(self.element, lanes).as_pointer())

    def load(self, lanes: int | None = None, mask: Value | None = None) -> Value:
        """Lanes outside the mask read as 0."""
        if mask is None:
            return Value(builder().load(self._typed(lanes), align=1))
        zeros = ir.Constant(type_of(self.element, lanes), None)
        name = f"llvm.masked.load.{suffix(self.element, lanes)}.p0"
        return Value(call(name, zeros.type, self._typed(lanes), _UNALIGNED, mask.ir, zeros))

    def store(self, value: Value, mask: Value | None = None) -> None:
        address = self._typed(value.lanes)
        if mask is None:
            builder().store(value.ir, address, align=1)
        else:
            name = f"llvm.masked.store.{suffix(self.element, value.lanes)}.p0"
            call(name, ir.VoidType(), value.ir, address, _UNALIGNED, mask.ir)

    def gather(self, indices: Value, mask: Value) -> Value:
        """Lanes outside the mask read as 0, whatever their index."""
        lanes = indices.lanes
        start = Value(builder().ptrtoint(self.address, I64))
        numbers = start + indices * (width_of(self.element) // 8)
        addresses = builder().inttoptr(numbers.ir, type_of(self.element.as_pointer(), lanes))
        zeros = ir.Constant(type_of(self.element, lanes), None)
        name = f"llvm.masked.gather.{suffix(self.element, lanes)}.v{lanes}p0"
        return Value(call(name, zeros.type, addresses, _UNALIGNED, mask.ir, zeros))

    def prefetch(self, elements: int = 1) -> None:
        """Ask for these elements in the second-level cache. No address can fault."""
        read, second_level, data = I32(0), I32(2), I32(1)
        for offset in range(0, elements * width_of(self.element) // 8, CACHE_LINE):
            line = self.plus_bytes(offset).address
            call("llvm.prefetch.p0", ir.VoidType(), line, read, second_level, data)


@dataclass(frozen=True)
class Array:
    """A NumPy array of one or two axes, with adjacent elements on the last."""

    start: Pointer
    shape: tuple[Value, ...]
    row_bytes: Value

    @property
    def given(self) -> Value:
        """Whether it has any rows. An empty array stands for an argument that was left out."""
        return self.shape[0] > 0

    def row(self, index: Value | int) -> Pointer:
        return self.start.plus_bytes(self.row_bytes * index)


def stack_vectors(element: Type, lanes: int, count: int) -> Pointer:
    slot = cgutils.alloca_once(builder(), type_of(element, lanes), size=count)
    return Pointer(builder().bitcast(slot, _BYTES), element)


def table(numbers: Sequence[float], element: Type) -> Pointer:
    """Constants in memory, starting on a cache line."""
    module, items = builder().module, [constant(number, element).ir for number in numbers]
    content = ir.Constant(ir.ArrayType(element, len(items)), items)
    variable = cgutils.global_constant(module, module.get_unique_name("table"), content)
    variable.align = CACHE_LINE
    return Pointer(builder().bitcast(variable, _BYTES), element)
