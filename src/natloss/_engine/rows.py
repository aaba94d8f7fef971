"""The arrays of a call that have an entry for each row: broadcasting them, and picking rows."""

from __future__ import annotations

import math
from collections.abc import Callable

from natloss._kernels import arrays
from natloss._kernels.protocol import CLASS_NUMBERS, AnyArray, Operands, Shape, Spec

#: Picks rows from an array that has been given a first axis of size 1, so that it has at least one.
Index = tuple[AnyArray, ...]


def broadcast(spec: Spec, operands: Operands) -> Operands:
    """The operands with every array in the batch's shape, as views."""
    batch, changed = operands.batch, {}
    if operands.sample_weight is not None and operands.sample_weight.shape != batch:
        changed["sample_weight"] = arrays.broadcast_to(operands.sample_weight, batch)
    if operands.classes is None:
        if operands.class_weight is not None and operands.class_weight.shape != batch:
            changed["class_weight"] = arrays.broadcast_to(operands.class_weight, batch)
    else:
        p, q = operands.p, operands.q
        if p is not None and spec.p not in CLASS_NUMBERS and p.shape[:-1] != batch:
            changed["p"] = arrays.broadcast_to(p, (*batch, p.shape[-1]))
        if q is not None and q.shape[:-1] != batch:
            changed["q"] = arrays.broadcast_to(q, (*batch, q.shape[-1]))
    return operands._replace(**changed) if changed else operands


def changed(operands: Operands, batch: Shape, change: Callable[[AnyArray], AnyArray]) -> Operands:
    """Apply `change` to each array that has an entry for every row, giving a new batch shape."""
    names = ["p", "q", "sample_weight"] + ["class_weight"] * (operands.classes is None)
    found = {name: change(a) for name in names if (a := operands.array(name)) is not None}
    return operands._replace(batch=batch, **found)


def split_batch(operands: Operands) -> tuple[Shape, Shape]:
    """The shape of a head's rows, and of the elements in each, which only a binary measure has."""
    batch = operands.batch
    return (batch, ()) if operands.classes else (batch[:-1], batch[-1:])


def index_of(operands: Operands, positions: AnyArray) -> Index:
    """Where some of a head's rows lie, given their positions in the flattened batch."""
    index: Index = ()
    for size in reversed(split_batch(operands)[0]):
        index, positions = (positions % size, *index), positions // size
    return (positions, *index)


def take(operands: Operands, index: Index, count: int) -> Operands:
    """Gather the `count` rows of a head that an index picks, as operands of their own."""
    return changed(operands, (count, *split_batch(operands)[1]), lambda array: array[None][index])


def in_whole_batch(operands: Operands, positions: AnyArray, bad_row: int) -> int:
    """Convert a bad row's position among the rows at `positions` to its position in the batch."""
    width = math.prod(split_batch(operands)[1])
    return int(positions[bad_row // width]) * width + bad_row % width
