"""Finds the likeliest classes of each row, their log-probabilities, and that of all the others."""

from __future__ import annotations

import math

import numpy as np

from natloss._engine import faults, linear, top_k
from natloss._engine.plans import BackendName, plan_for
from natloss._engine.top_k import listing
from natloss._engine.top_k.gathering import gather
from natloss._kernels import arrays, threads
from natloss._kernels.protocol import FLOAT64, AnyArray, Operands, Options, Spec, Unlisted


def select(spec: Spec, given: Operands, k: int, backend_name: BackendName) -> list[AnyArray]:
    """The `log_probs`, `indices` and `rest` of a call's q, which is a back end's own array."""
    xp, device, count = arrays.namespace(given.q), given.q.device, math.prod(given.batch)
    normalise = plan_for(top_k.gathered_spec(spec), backend_name)
    wide = normalise.backend.empty_like(xp.empty(0, device=device), FLOAT64).dtype
    dtype = xp.float64 if spec.in_float64 else xp.float32
    log_probs, rest = (xp.empty(size, dtype=dtype, device=device) for size in ((count, k), count))
    indices, bad_rows = xp.empty((count, k), dtype=xp.int64, device=device), list[int]()

    @np.errstate(all="ignore")
    def select_block(positions: AnyArray, operands: Operands, kernels: Unlisted | None) -> None:
        names, counted = None, xp.ones(operands.batch, dtype=xp.bool, device=device)
        if spec.q == "top_k":
            names, logits, is_bad = listing.read(operands.q, operands.classes or 0)
            operands = operands._replace(q=xp.where(is_bad[:, None], math.nan, logits))
            bad_rows.extend(positions[is_bad][:1].tolist() if arrays.is_on_host(logits) else ())
        classes = _likeliest(operands.q if names is None else operands.q[:, :-1], k)
        scores = gather(normalise.spec.q, kernels, operands, "q", classes, counted, wide).scores
        outcomes, out = Operands(operands.batch, k + 1, Options(), q=scores), xp.empty_like(scores)
        if (bad_row := normalise.values(outcomes._replace(threads=1), out).bad_row) is not None:
            bad_rows.append(int(positions[bad_row]))
        row, out = xp.arange(len(out), device=device)[:, None], xp.asarray(out, dtype=dtype)
        order = row, (-scores[:, :k]).argsort(stable=True)
        log_probs[positions], rest[positions] = out[order], out[:, k]
        indices[positions] = (classes if names is None else names[row, classes])[order]

    def select_rows(positions: AnyArray, operands: Operands) -> None:
        kernels, blocks = top_k.kernels_and_blocks(
            spec, operands._replace(threads=1), normalise.backend
        )

        def take(number: int) -> None:
            block = blocks[number]
            some = positions[block.first_row : block.first_row + block.rows]
            select_block(some, top_k.flattened(operands, block), kernels)

        threads.for_each(take, blocks.count, operands.threads if xp is np else 1)

    if given.has_head():
        linear.Loop(given, spec.dtype, ()).run(lambda b: select_rows(b.positions, b.operands))
    else:
        select_rows(xp.arange(count, device=device), given)
    if bad_rows:
        raise ValueError(faults.explain(spec, given, min(bad_rows)))
    shape = (*given.batch, k)
    return [log_probs.reshape(shape), indices.reshape(shape), rest.reshape(given.batch)]


def _likeliest(scores: AnyArray, k: int) -> AnyArray:
    """The columns of each row's k highest scores, in rising order."""
    if arrays.is_tensor(scores):
        scores = scores if scores.is_floating_point() else scores.long()
        return scores.topk(k, sorted=False).indices.sort().values
    scores = scores.astype(np.float32) if scores.itemsize == 2 else scores
    return np.sort(np.argpartition(scores, -k)[:, -k:])
