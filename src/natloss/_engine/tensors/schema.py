"""A call as the flat arguments of an operator: its tensors, its other operands and its spec."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from natloss._kernels.arrays import is_forward_mode
from natloss._kernels.measures import MEASURES
from natloss._kernels.protocol import ARRAYS, DIFFERENTIABLE, Operands, Options, Spec

#: What `natloss::measure` can be asked to make for the backward pass.
SAVED = (*DIFFERENTIABLE, "row_totals")
#: The most results that a measure has, and of those, the most that are differentiable.
MOST_RESULTS, MOST_UPSTREAM = 4, 3
#: The arguments that `natloss::gradients` takes before a call's.
BEFORE_CALL = (*(f"Tensor? upstream_{k}" for k in range(MOST_UPSTREAM)), "Tensor? row_totals")

# Named labels have been numbered by now, so the last option is left out.
_OPTIONS = len(Options._fields) - 1
_OPTION_TYPES = ("float", "float?") * 2 + ("float", "Scalar?") + ("float",) * 3 + ("bool",) * 2
_SPEC_TYPES = ("str", "str?", "str?", "bool") + ("str",) * 4 + ("bool", "bool", "str?")


def declaration(name: str, first: Sequence[str], results: int) -> str:
    """An operator's schema, as `torch.library` takes it. `first` come before the call's own."""
    fields = (*Options._fields[:_OPTIONS], *(f"spec_{field}" for field in Spec._fields))
    arguments = [
        *first,
        *(f"Tensor? {tensor}" for tensor in ARRAYS),
        *("bool[] wanted", "SymInt[] batch", "SymInt? classes"),
        *map(" ".join, zip(_OPTION_TYPES + _SPEC_TYPES, fields, strict=True)),
    ]
    return f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})"


def packed(spec: Spec, operands: Operands, wanted: Collection[str]) -> tuple[Any, ...]:
    """Flatten a call, and the names of what is wanted of it, into an operator's arguments."""
    flags = [*(name in wanted for name in SAVED), is_forward_mode()]
    options = (*operands.options,)[:_OPTIONS]
    return *operands.arrays(), flags, operands.batch, operands.classes, *options, *spec


def unpacked(arguments: Sequence[Any]) -> tuple[Spec, Operands, tuple[str, ...]]:
    """Rebuild the spec, the operands and the wanted names from an operator's arguments."""
    tensors, (flags, batch, classes, *rest) = arguments[: len(ARRAYS)], arguments[len(ARRAYS) :]
    if is_forward_mode() and not flags[-1]:  # an operator would drop its tangents in silence
        raise NotImplementedError(
            "natloss has no forward-mode derivatives in an exported program. Use the model itself."
        )
    operands = Operands(tuple(batch), classes, Options(*rest[:_OPTIONS]), *tensors)
    return Spec(*rest[_OPTIONS:]), operands, tuple(compress(SAVED, flags))


def result_count(spec: Spec) -> int:
    """How many tensors the measure gives."""
    facts = MEASURES[spec.measure]
    return (facts.outputs or 1) + (1 if facts.gives_top_class else 0)
