"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

Type = Any  # llvmlite has no annotations

BOOL, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

_FLOAT_WIDTHS = {"half": 16, "float": 32, "double": 64}
_builder: ContextVar[Any] = ContextVar("builder")


def builder() -> Any:
    return _builder.get()


@contextmanager
def emitting(into: Any) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def width_of(element: Type) -> int:
    return int(element.width) if isinstance(element, ir.IntType) else _FLOAT_WIDTHS[str(element)]


@cache
def type_of(element: Type, lanes: int | None) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


class Value:  # noqa: PLW1641 - `==` makes a mask, so there can be no hash
    """A float, integer or mask, alone or in lanes. Comparisons with NaN are false."""

    __slots__ = ("element", "ir", "lanes")

    def __init__(self, instruction: Any) -> None:
        self.ir = instruction
        is_vector = isinstance(instruction.type, ir.VectorType)
        self.lanes: int | None = instruction.type.count if is_vector else None
        self.element: Type = instruction.type.element if is_vector else instruction.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    @property
    def width(self) -> int:
        return width_of(self.element)

    @property
    def finfo(self) -> np.finfo[Any]:
        return np.finfo(f"float{self.width}")

    def like(self, number: float) -> Value:
        return constant(number, self.element, self.lanes)

    def splat(self, lanes: int | None) -> Value:
        if self.lanes == lanes:
            return self
        blank = ir.Constant(type_of(self.element, lanes), ir.Undefined)
        first = Value(builder().insert_element(blank, self.ir, I32(0)))
        return shuffle(first, first, [0] * (lanes or 1))

    def lane(self, index: Value | int) -> Value:
        position = index.ir if isinstance(index, Value) else I32(index)
        return Value(builder().extract_element(self.ir, position))

    def to(self, element: Type) -> Value:
        """Convert by value. Floats do not convert to integers: NaN would be undefined."""
        if element == self.element:
            return self
        narrows = width_of(element) < self.width
        if self.is_float:
            name = "fptrunc" if narrows else "fpext"
        elif isinstance(element, ir.IntType):
            name = "trunc" if narrows else "sext"
        else:
            name = "sitofp"
        return Value(getattr(builder(), name)(self.ir, type_of(element, self.lanes)))

    def view(self, element: Type) -> Value:
        return Value(builder().bitcast(self.ir, type_of(element, self.lanes)))

    def bits(self) -> Value:
        return self.view(ir.IntType(self.width))

    def _arithmetic(self, for_floats: str, for_integers: str, a: Number, b: Number) -> Value:
        a, b = alike(a, b)
        return Value(getattr(builder(), for_floats if self.is_float else for_integers)(a.ir, b.ir))

    def _compare(self, operator: str, other: Number) -> Value:
        a, b = alike(self, other)
        compare = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(compare(operator, a.ir, b.ir))

    def __add__(self, other: Number) -> Value:
        return self._arithmetic("fadd", "add", self, other)

    def __sub__(self, other: Number) -> Value:
        return self._arithmetic("fsub", "sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return self._arithmetic("fsub", "sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return self._arithmetic("fmul", "mul", self, other)

    def __truediv__(self, other: Number) -> Value:
        return self._arithmetic("fdiv", "", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self._arithmetic("fdiv", "", other, self)

    def __and__(self, other: Number) -> Value:
        return self._arithmetic("", "and_", self, other)

    def __or__(self, other: Number) -> Value:
        return self._arithmetic("", "or_", self, other)

    def __lshift__(self, other: Number) -> Value:
        return self._arithmetic("", "shl", self, other)

    def __rshift__(self, other: Number) -> Value:
        return self._arithmetic("", "ashr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __invert__(self) -> Value:
        return self._arithmetic("", "xor", self, -1)

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return _overloaded("llvm.fabs", self)

    def __lt__(self, other: Number) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Number) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Number) -> Value:
        return self._compare(">=", other)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use `where` or `when`")


Number = Value | float


def constant(number: float, element: Type, lanes: int | None = None) -> Value:
    is_integer = isinstance(element, ir.IntType)
    return _constant(int(number) if is_integer else float(number).hex(), element, lanes)


# llvmlite keeps each constant's text, which takes longer to make than to use.
@cache
def _constant(number: int | str, element: Type, lanes: int | None) -> Value:
    """A float comes as text, since -0 equals 0 and NaN nothing."""
    item = ir.Constant(element, float.fromhex(number) if isinstance(number, str) else number)
    return Value(ir.Constant(type_of(element, lanes), [item] * lanes) if lanes else item)


@cache
def _vector(numbers: tuple[int, ...], element: Type) -> Value:
    items = [constant(number, element).ir for number in numbers]
    return Value(ir.Constant(type_of(element, len(items)), items))


def held(number: Number, like: Value) -> Value:
    """A float for a hot loop. LLVM would fetch a constant anew on each turn, by a long address."""
    if isinstance(number, Value):
        return number
    bits = ir.IntType(like.width)
    pattern = bits(int(np.array(number, like.finfo.dtype).view(f"i{like.width // 8}")))
    with builder().goto_entry_block():
        hidden = builder().asm(ir.FunctionType(bits, [bits]), "", "=r,0", [pattern], False)
        hidden.attributes.add("readnone")
        hidden.attributes.add("nounwind")
        return Value(hidden).view(like.element).splat(like.lanes)


def lane_numbers(element: Type, lanes: int) -> Value:
    return _vector(tuple(range(lanes)), element)


def alike(*numbers: Number, lanes: int | None = None) -> list[Value]:
    """Give Python numbers the type of the values beside them, and scalars their lanes."""
    values = [number for number in numbers if isinstance(number, Value)]
    lanes = lanes or next((value.lanes for value in values if value.lanes), None)
    return [
        number.splat(lanes)
        if isinstance(number, Value)
        else constant(number, values[0].element, lanes)
        for number in numbers
    ]


def suffix(element: Type, lanes: int | None) -> str:
    """A type as the names of LLVM's overloaded intrinsics spell it."""
    letter = "i" if isinstance(element, ir.IntType) else "f"
    return f"{f'v{lanes}' if lanes else ''}{letter}{width_of(element)}"


def call(name: str, returns: Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)


def _overloaded(name: str, *numbers: Number) -> Value:
    values = alike(*numbers)
    name = f"{name}.{suffix(values[0].element, values[0].lanes)}"
    return Value(call(name, values[0].ir.type, *(value.ir for value in values)))


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    """a·b + c, fused where the processor can."""
    return _overloaded("llvm.fmuladd", a, b, c)


def fused_multiply_add(a: Number, b: Number, c: Number) -> Value:
    """a·b + c with one rounding, on any processor."""
    return _overloaded("llvm.fma", a, b, c)


def exact_product(a: Value, b: Value) -> Value:
    """A product that does not round, so `accumulated` may fuse it with no change in the result."""
    a, b = alike(a, b)
    return Value(builder().fmul(a.ir, b.ir, flags=["contract"]))


def accumulated(total: Value, term: Value) -> Value:
    return Value(builder().fadd(total.ir, term.ir, flags=["contract"]))


def where(mask: Value, if_true: Number, if_false: Number) -> Value:
    a, b = alike(if_true, if_false, lanes=mask.lanes)
    return Value(builder().select(mask.ir, a.ir, b.ir))


def at_least(x: Value, floor: Number) -> Value:
    """The larger of the two, or x if either is NaN."""
    return where(x < floor, floor, x)


def at_most(x: Value, ceiling: Number) -> Value:
    """The smaller of the two, or x if either is NaN."""
    return where(x > ceiling, ceiling, x)


def is_nan(x: Value) -> Value:
    return x != x  # noqa: PLR0124


def is_finite(x: Value) -> Value:
    return abs(x) < np.inf


def any_lane(mask: Value) -> Value:
    return Value(call(f"llvm.vector.reduce.or.{suffix(BOOL, mask.lanes)}", BOOL, mask.ir))


def first_lane(mask: Value) -> Value:
    packed = Value(builder().bitcast(mask.ir, ir.IntType(mask.lanes))).to(I64).ir
    return Value(call("llvm.cttz.i64", I64, packed, BOOL(0)))


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Pick lanes from a followed by b."""
    return Value(builder().shuffle_vector(a.ir, b.ir, _vector(tuple(lanes), I32).ir))


def halves(x: Value) -> tuple[Value, Value]:
    lanes = range(x.lanes or 0)
    return shuffle(x, x, lanes[: len(lanes) // 2]), shuffle(x, x, lanes[len(lanes) // 2 :])


def joined(*vectors: Value) -> Value:
    """One vector from a power of two of like vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(*vectors[: len(vectors) // 2]), joined(*vectors[len(vectors) // 2 :])
    return shuffle(low, high, range(2 * (low.lanes or 0)))
