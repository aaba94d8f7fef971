"""Measures a call that has a `TopK`: both sides become k + 1 outcomes, for the ordinary kernels.

Those few are worked in float64. The code is the same for NumPy's arrays and torch's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from natloss._engine import rows
from natloss._engine.top_k.outcomes import Outcomes, Run, listing_side, whole_side
from natloss._kernels import arrays, threads
from natloss._kernels.blocks import Block, Blocks
from natloss._kernels.measures import Side
from natloss._kernels.protocol import AnyArray, Backend, Operands, Result, Spec, Unlisted, Upstream

# On the CPU and on an accelerator, the most elements of a block that plain operators work on.
_PLAIN_BLOCKS = 2**18, 2**24
# Kernels make no temporary arrays, and so take blocks this many times as large, or more.
_KERNEL_BLOCKS = 16


class Passes(NamedTuple):
    """The passes of a spec that has a `TopK`."""

    spec: Spec
    backend: Backend
    #: Runs the passes of `gathered_spec(spec)`.
    run_gathered: Run

    def run(
        self,
        operands: Operands,
        outs: Mapping[Side, AnyArray],
        upstream: Upstream,
        with_values: bool,
    ) -> Result:
        """Do what `Plan.run` does, a block at a time."""
        spec, xp, device = self.spec, arrays.namespace(operands.q), operands.q.device
        wide = operands.array(listing_side(spec)).dtype
        out = _Gradient(next(iter(outs.values())), operands, wide) if outs else None
        kernels, blocks = kernels_and_blocks(spec, operands, self.backend, out)
        by_row = _empty_rows(spec, operands) if with_values and spec.reduction == "none" else []
        sums = xp.zeros((blocks.count, spec.outputs + 1), dtype=wide, device=device)
        bad_rows = []

        def run_block(number: int) -> None:
            block = blocks[number]
            factors = tuple(part[block.selector].reshape(block.rows) for part in upstream.rows)
            some = Outcomes(spec, flattened(operands, block), factors, kernels, self.run_gathered)
            values = some.values() if with_values else ()
            if out is not None:
                some.write_gradient(upstream.scale, room := out.room(block))
                out.store(block, room)
            if some.bad_row is not None:
                bad_rows.append(block.first_row + some.bad_row)
            elif by_row:
                for whole, part in zip(by_row, values, strict=True):
                    whole[block.first_row : block.first_row + block.rows] = part
            elif values:
                weight = xp.where(xp.isnan(some.weight), 0, some.weight)
                sums[number] = xp.stack([column.sum() for column in (*values, weight)])

        # Kernels share a block among threads themselves.
        is_serial = xp is not np or kernels or (out is not None and out.is_shared)
        quietly = np.errstate(all="ignore")(run_block)
        threads.for_each(quietly, blocks.count, 1 if is_serial else operands.threads)
        with np.errstate(all="ignore"):
            if out is not None:
                out.finish()
            *totals, denominator = sums.sum(0).tolist() if xp is np else sums.sum(0)
        results = tuple(whole.reshape(operands.batch) for whole in by_row)
        results = tuple(part[()] for part in results) if xp is np else results
        return Result(results, totals, denominator, min(bad_rows, default=None))


def gathered_spec(spec: Spec) -> Spec:
    """The spec of the same measure on the k + 1 outcomes, by row."""
    p, q = ("logits" if kind == "top_k" else kind for kind in (spec.p, spec.q))
    return Spec(spec.measure, p, q, in_float64=True)


def kernels_and_blocks(
    spec: Spec, operands: Operands, backend: Backend, out: _Gradient | None = None
) -> tuple[Unlisted | None, Blocks]:
    """The kernels that gather a call's whole side, if any can, and blocks that suit the choice."""
    side, options, kernels = whole_side(spec), operands.options, None
    is_plain = side and spec.kind(side) == "logits" and options.softcap(side) is None
    if side and is_plain and (out is None or out.has_even_rows):
        matrices = [operands.array(side), *([] if out is None else [out.array])]
        kernels = backend.unlisted_kernels(matrices, options.temperature(side), operands.threads)
    size, scores = _PLAIN_BLOCKS[not arrays.is_on_host(operands.q)], operands.array(side or "q")
    most_rows = size * (_KERNEL_BLOCKS if kernels else 1) // scores.shape[-1]
    if kernels and side and listing_side(spec) != side and _has_even_rows(scores):
        most_rows = max(most_rows, size // operands.array(listing_side(spec)).shape[-1])
    return kernels, Blocks(operands.batch, max(most_rows, 1))


def _has_even_rows(array: AnyArray) -> bool:
    """Whether any block of its rows is a matrix, without a copy."""
    is_contiguous = array.is_contiguous() if arrays.is_tensor(array) else array.flags.c_contiguous
    return bool(array.ndim == 2 or is_contiguous)


def flattened(operands: Operands, block: Block) -> Operands:
    """A block of broadcast operands, with its rows along one axis."""
    axes = len(operands.batch)
    return rows.changed(
        operands, (block.rows,), lambda a: a[block.selector].reshape(block.rows, *a.shape[axes:])
    )


def _empty_rows(spec: Spec, operands: Operands) -> list[AnyArray]:
    xp, count = arrays.namespace(operands.q), math.prod(operands.batch)
    types = [xp.float64 if spec.in_float64 else xp.float32] * spec.outputs
    types += [xp.int64] * spec.facts.gives_top_class
    return [xp.empty(count, dtype=dtype, device=operands.q.device) for dtype in types]


class _Gradient:
    """Receives a gradient a block at a time. It may have any strides, or be shared by rows."""

    def __init__(self, array: AnyArray, operands: Operands, wide: AnyArray) -> None:
        self.array, self._xp, self._wide = array, arrays.namespace(array), wide
        self._shape = (*operands.batch, array.shape[-1])
        self.is_shared = array.shape != self._shape
        self.has_even_rows = not self.is_shared and _has_even_rows(array)
        self._sum = self._xp.zeros_like(array, dtype=wide) if self.is_shared else None

    def room(self, block: Block) -> AnyArray:
        """A matrix for a block's gradient."""
        shape = block.rows, self._shape[-1]
        if self.has_even_rows:
            return self.array[block.selector].reshape(shape)
        return self._xp.empty(shape, dtype=self._wide, device=self.array.device)

    def store(self, block: Block, room: AnyArray) -> None:
        """Take in what has been written to `room(block)`."""
        if self.has_even_rows:
            return
        part = room.reshape(arrays.broadcast_to(self.array, self._shape)[block.selector].shape)
        if self._sum is None:
            self.array[block.selector] = part
            return
        shared = tuple(axis for axis, size in enumerate(self.array.shape[:-1]) if size == 1)
        self._sum[block.selector_for(self.array.shape)] += part.sum(axis=shared, keepdims=True)

    def finish(self) -> None:
        if self._sum is not None:
            self.array[...] = self._sum
