"""Looks for cliffs: one thing at a time moves away from a base case, beside `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import natloss as nl
from benchmarks import floors, timing
from benchmarks.measures import MEASURES
from benchmarks.training import compiled, with_backward

LOSS, KL = "Cross-entropy", "KL"
#: The measure of each line in the chart, and whether its gradient is taken too.
LINES = {LOSS: (LOSS, False), "With its gradient": (LOSS, True), "KL of logits": (KL, False)}
CLASSES = [2, 3, 5, 10, 21, 50, 96, 97, 257, 1000, 4099, 50257, 151_936, 262_144]
_PIXELS = 128 * 128


class Case(NamedTuple):
    measure: str = LOSS
    has_gradient: bool = False
    classes: int = 1000
    #: By default, as many as make 2^24 elements.
    rows: int | None = None
    dtype: str = "float32"
    layout: str = "rows"
    values: str = "plain"
    threads: int = 2

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows or 2**24 // self.classes, self.classes


def _at_both_widths(**choices: list) -> dict[str, Case]:
    ((field, values),) = choices.items()
    return {
        f"{value}, {classes}": Case(classes=classes, **{field: value})
        for classes, value in product((10, 1000), values)
    }


#: The points of each panel of the chart, by their labels.
PANELS = {
    "Classes": {f"{classes:,}": Case(classes=classes) for classes in CLASSES},
    "Rows × classes": {
        f"{rows:,} × {classes:,}": Case(classes=classes, rows=rows)
        for classes, counts in (
            (10, (1, 10_000, 110_000, 4_000_000)),
            (1000, (1, 100, 1100, 65_536)),
            (262_144, (1, 5)),
        )
        for rows in counts
    },
    "Type, classes": _at_both_widths(dtype=["float16", "bfloat16", "float64"]),
    "Layout, classes": _at_both_widths(layout=["transposed", "middle axis"]),
    "Values, classes": _at_both_widths(
        values=["masked", "confident", "subnormal", "wrong", "near-equal"]
    ),
    "Threads, classes": _at_both_widths(threads=[1]),
}


def points() -> Iterator[tuple[str, str, str, Case]]:
    """Each one's panel, label and line."""
    for panel, cases in PANELS.items():
        for (label, case), (line, (measure, gradient)) in product(cases.items(), LINES.items()):
            if case.values != "near-equal" or measure == KL:
                yield panel, label, line, case._replace(measure=measure, has_gradient=gradient)


def every_measure() -> Iterator[Case]:
    for name, measure in MEASURES.items():
        yield Case(name)
        if measure.is_loss:
            yield Case(name, has_gradient=True)


def run(case: Case) -> timing.Outcome:
    before = nl.get_num_threads()
    set_threads(case.threads)
    try:
        return timing.run(contest(case), rounds=9)
    finally:
        set_threads(before)


def set_threads(count: int) -> None:
    nl.set_num_threads(count)
    torch.set_num_threads(count)


def contest(case: Case) -> timing.Contest:
    measure = MEASURES[case.measure]
    q, p, labels = _inputs(case)
    q, p = measure.q(q), labels if measure.p is None else measure.p(p)

    def call(function: Callable[..., Tensor]) -> timing.Call:
        return with_backward(function, [q], p) if case.has_gradient else partial(function, q, p)

    def peer(q: Tensor, p: Tensor) -> Tensor:
        wide = torch.promote_types(q.dtype, torch.float32)
        return measure.torch(q.to(wide), p.to(wide) if p.is_floating_point() else p)

    read = [q] if measure.p is None else [q, p]
    writes = case.has_gradient or not measure.is_loss
    return timing.Contest(
        case.measure,
        str(case),
        call(measure.natloss),
        {"torch.compile": call(compiled(peer))},
        floors.of([_bytes_of(tensor) for tensor in read], writes=writes, threads=case.threads),
        # The peer's error on confident and near-equal rows: see the accuracy table.
        absolute_tolerance=0.0 if case.values == "plain" else 5e-7,
        calls_per_round=min(max(2**24 // q.numel(), 1), 100),
    )


def _inputs(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """Two sets of logits and the labels, with the classes on axis 1."""
    torch.manual_seed(0)
    rows, classes = case.shape
    rows -= rows % _PIXELS if case.layout == "middle axis" else 0
    q, p = torch.randn(2, rows, classes)
    labels = torch.randint(classes, (rows,))
    is_label = labels[:, None] == torch.arange(classes)
    if case.values == "masked":
        # The peer's KL is NaN at -inf.
        fill = -1e9 if case.measure == KL else -torch.inf
        is_masked = (torch.rand(rows, classes) < 0.5) & ~is_label
        q, p = q.masked_fill(is_masked, fill), p.masked_fill(is_masked, fill)
    elif case.values == "near-equal":
        q = p + 1e-3 * q
    elif case.values == "wrong":
        q = q - 95 * is_label
    elif case.values != "plain":
        lead = {"confident": 25, "subnormal": 95}[case.values]
        q, p = q + lead * is_label, p + lead * is_label

    def arranged(logits: Tensor) -> Tensor:
        logits = logits.to(getattr(torch, case.dtype), copy=True)
        if case.layout == "middle axis":
            return logits.view(-1, _PIXELS, classes).mT.contiguous()
        return logits.T.contiguous().T if case.layout == "transposed" else logits

    is_grid = case.layout == "middle axis"
    return arranged(q), arranged(p), labels.view(-1, _PIXELS) if is_grid else labels


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
