"""Hands out logits a block at a time, so that several measures share a `Linear`'s product."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from natloss import _engine
from natloss._distributions import Logits, Scores
from natloss._kernels.protocol import FLOAT32, FLOAT64, Array, Operands, Options


def for_each_block(
    by_name: Mapping[str, Scores], visit: Callable[[Array, list[Logits]], None]
) -> None:
    """Call `visit` with each block's row numbers and each side's logits, from any thread.

    There are one or two sides, which are `Logits` or `Linear` of tensors, with the
    same rows along one axis. They may differ in their classes. No gradient is recorded.
    """
    sides, named = list(by_name.values()), dict[str, Any]()
    if len({side._array.device for side in sides}) > 1:
        places = ", but ".join(f"{name} is on {s._array.device}" for name, s in by_name.items())
        raise ValueError(f"{places}. Move one of them with .to(device).")
    for name, side in zip(("p", "q")[-len(sides) :], sides, strict=True):
        named[name] = side._array
        if side._head is not None:
            named[f"{name}_weight"], named[f"{name}_bias"] = side._head[:2]
    operands = Operands((len(sides[0]),), max(side.shape[-1] for side in sides), Options(), **named)

    def visit_logits(rows: Array, blocks: list[Any]) -> None:
        pairs = zip(sides, blocks, strict=True)
        visit(rows, [Logits(z, temperature=s._temperature, softcap=s._softcap) for s, z in pairs])

    is_wide = any(side._float_size == 8 for side in sides)
    _engine.visit_logits(operands, FLOAT64 if is_wide else FLOAT32, visit_logits)
