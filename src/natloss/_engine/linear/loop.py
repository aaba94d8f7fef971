"""The one loop that serves `Linear`: a block of logits at a time, from product to gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from natloss._engine import rows
from natloss._engine.counting import Counted
from natloss._engine.linear.layers import Layer, RowGradient
from natloss._engine.plans import algebra_for, backend_for
from natloss._kernels.measures import Side
from natloss._kernels.protocol import SIDES, AnyArray, Head, Operands, Schedule


class Block(NamedTuple):
    """Some rows of a call, with logits in place of each head."""

    worker: int
    #: Where its rows lie in the flattened batch, and in the batch itself.
    positions: AnyArray
    place: rows.Index
    operands: Operands
    #: Where to write each wanted gradient by the logits. The last may be those very logits.
    outs: dict[Side, AnyArray]


class Loop:
    """Each worker takes a fixed run of blocks, so the order of all additions is fixed too.

    Args:
        operands: Broadcast to the batch.
        wanted: The arrays whose gradients are to be made, in the working type `dtype`.
        counted: The rows to visit, if not all.
        given: The operands before they were broadcast, which the gradients are shaped like.
        in_halves: A half-precision weight's gradient may come in two: see `half_layers`.
    """

    def __init__(
        self,
        operands: Operands,
        dtype: np.dtype[Any],
        wanted: Collection[str],
        counted: Counted | None = None,
        given: Operands | None = None,
        *,
        in_halves: bool = False,
    ) -> None:
        self.operands, self._algebra = operands, algebra_for(operands.q)
        batch, given = rows.split_batch(operands)[0], given or operands
        self._counted = counted or Counted(self._algebra.positions(math.prod(batch), operands.q))
        self._by_row = {
            side: RowGradient(self._algebra, given.array(side), batch, dtype)
            for side in SIDES
            if side in wanted
        }
        count = len(self._counted.positions)
        is_shared = any(gradient.is_shared for gradient in self._by_row.values())
        self._in_ranges = not is_shared and batch == (count,)
        self._differentiated = [side for side in SIDES if any(name[0] == side for name in wanted)]

        heads = {side: head for side in SIDES if (head := operands.head(side))}
        self._schedule = self._algebra.schedule(operands, dtype, count, in_order=is_shared)
        types = {side: self._layer_type(operands.array(side), heads[side], dtype) for side in heads}
        most_rows = self._schedule.most_rows
        asked = [
            types[s].block_rows(heads[s], most_rows) for s in self._differentiated if s in heads
        ]
        self._blocks = _cut(count, self._schedule._replace(most_rows=min([most_rows, *asked])))
        size = max((block.stop - block.start for run in self._blocks for block in run), default=0)

        #: For each worker: its heads, and room for the gradient of any other side.
        self._layers: list[dict[Side, Layer]] = []
        self._outs: list[dict[Side, AnyArray]] = []
        for _ in self._blocks:
            layers, outs = {}, {}
            for side, head in heads.items():
                parts = [part for part in ("weight", "bias") if f"{side}_{part}" in wanted]
                by_features = self._by_row.get(side)
                layers[side] = types[side](
                    self._algebra, head, dtype, size, by_features, parts, in_halves
                )
            for side in self._differentiated:
                if side in layers:
                    # Every gradient but the last needs its own room, as the next reads the scores.
                    layers[side].reserve_gradient(may_overwrite=side == self._differentiated[-1])
                else:
                    outs[side] = self._algebra.zeros(
                        (size, operands.logits_per_row), dtype, operands.q
                    )
            self._layers.append(layers)
            self._outs.append(outs)
        self._has_run = self._has_failed = False

    @property
    def workers(self) -> int:
        return len(self._blocks)

    def run(self, visit: Callable[[Block], bool | None]) -> dict[str, AnyArray]:
        """Visit each block, perhaps on several threads, and give the gradients by name.

        A worker stops when `visit` gives False. Weights and biases may be changed in place between
        runs, which reuse the memory of their gradients.
        """
        assert not (self._has_run and self._by_row)
        self._algebra.run_workers(self.operands, self._schedule, lambda k: self._work(k, visit))
        self._has_run = True
        gradients = self._gradients_of(0)
        with np.errstate(all="ignore"):
            for worker in range(1, self.workers):
                for name, gradient in self._gradients_of(worker).items():
                    gradients[name] += gradient
        return gradients | {side: gradient.total for side, gradient in self._by_row.items()}

    def _layer_type(self, features: AnyArray, head: Head, dtype: np.dtype[Any]) -> type[Layer]:
        has_torch = self.operands.product is not None and self._schedule.workers == 1
        if dtype.itemsize == 4 and (has_torch or backend_for(features) == "triton"):
            from natloss._engine.linear import half_layers  # noqa: PLC0415 - it imports torch

            return half_layers.layer_type(features, head.weight)
        return Layer

    def _work(self, worker: int, visit: Callable[[Block], bool | None]) -> None:
        layers = self._layers[worker]
        try:
            for gradient in self._gradients_of(worker).values() if self._has_run else ():
                gradient[...] = 0
            for some in self._blocks[worker]:
                if self._has_failed or visit(block := self._forward(worker, some)) is False:
                    return
                for side, gradient in block.outs.items():
                    pass_on = layers[side].backward if side in layers else self._by_row[side].add
                    pass_on(block.place, gradient)
            for layer in layers.values():
                layer.finish()
        except BaseException:
            self._has_failed = True  # or Ctrl-C would wait for the other workers' whole runs
            raise

    def _forward(self, worker: int, some: slice) -> Block:
        """Make a block's logits."""
        (positions, mask, _), layers = self._counted, self._layers[worker]
        positions, count = positions[some], some.stop - some.start
        if self._in_ranges:  # views, which sparse features need too
            index: rows.Index = (0, some)
            part = rows.changed(self.operands, (count, *self.operands.batch[1:]), itemgetter(some))
        else:
            index = rows.index_of(self.operands, positions)
            part = rows.take(self.operands, index, count)
        changes: dict[str, Any] = {"threads": self._schedule.threads_each}
        for side, layer in layers.items():
            features = part.array(side)
            if mask is not None:
                features = self._algebra.zero_rows(features, mask[some])
            changes |= {side: layer.forward(features), f"{side}_weight": None, f"{side}_bias": None}
        outs = {
            side: layers[side].room_for_gradient(count)
            if side in layers
            else self._outs[worker][side][:count]
            for side in self._differentiated
        }
        return Block(worker, positions, index, part._replace(**changes), outs)

    def _gradients_of(self, worker: int) -> dict[str, AnyArray]:
        """A worker's part of the gradients by weights and biases."""
        return {
            f"{side}_{part}": gradient
            for side, layer in self._layers[worker].items()
            for part, gradient in layer.gradients.items()
        }


def _cut(count: int, schedule: Schedule) -> list[list[slice]]:
    """Each worker's blocks: of nearly equal size, so that none is too small for a fast product."""
    workers = schedule.workers
    each = math.ceil(count / (schedule.most_rows * workers))
    edges = [count * k // max(each * workers, 1) for k in range(each * workers + 1)]
    runs = [edges[worker * each : (worker + 1) * each + 1] for worker in range(workers)]
    return [[slice(a, b) for a, b in pairwise(run) if a < b] for run in runs]
