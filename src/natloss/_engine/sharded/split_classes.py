"""Each rank holds some classes of its rows. One exchange of statistics joins the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, where

from natloss._engine import faults, rows
from natloss._engine.sharded import collectives, pieces, statistics
from natloss._engine.sharded.gradients import ShardGradient
from natloss._engine.sharded.joining import JoinedRows
from natloss._engine.sharded.local_call import LocalCall, first_marked_row
from natloss._engine.sharded.sharding import Sharding
from natloss._engine.tensors import conversion, eager, execution, means
from natloss._kernels.measures import MEASURES
from natloss._kernels.protocol import DIFFERENTIABLE, SIDES, SUM_TOLERANCE, Operands, Spec


def evaluate(spec: Spec, sharding: Sharding) -> list[Tensor]:
    """Each output of the measure: for this rank's rows, or reduced over those of all ranks."""
    _refuse_unsupported(spec)
    arrays = sharding.local_arrays()
    with collectives.raising_together(sharding.mesh, sharding.shape):
        call = LocalCall(spec, sharding, sharding.local_operands(arrays))
    operands = call.operands._replace(p=None) if call.has_labels else call.operands
    scores = rows.broadcast(spec, operands).arrays()[: len(DIFFERENTIABLE)]
    *results, soft_share, top_class = _Join.apply(*scores, call)
    unit = operands.options.unit
    results = [where(call.counted, result, 0) * call.weight / unit + 0 for result in results]
    if spec.reduction == "none":
        results = [result.to(conversion.working_type(spec)) for result in results]
        return [part.reshape(operands.batch) for part in (*results, top_class) if part is not None]
    share = soft_share if call.has_soft_p else call.share_by_label()
    count = means.denominator(call.weight, share) if spec.reduction == "mean" else None
    return sharding.reduced([result.sum() for result in results], count)


def _refuse_unsupported(spec: Spec) -> None:
    """Refuse a measure or a kind of argument whose shards of the classes cannot be joined."""
    joined_as = spec.facts.joined_as
    if not joined_as:
        what, fix = spec.measure, "Redistribute the classes to Replicate."
        if what in MEASURES["summarize"].joined_as:
            fix = "Use summarize, which gives it too."
    elif "top_k" in (spec.p, spec.q):
        what, fix = "a TopK", "Redistribute the classes to Replicate."
    elif spec.q != "logits":
        what, fix = f"probabilities or counts as {spec.q_name}", "Pass Logits or Linear."
    elif spec.p == "one_hot":
        what, fix = "one-hot rows as y", "Pass the labels themselves."
    elif spec.p == "values":
        what, fix = "a drop-in's soft target", "Use natloss.cross_entropy, with it in Probs."
    elif spec.p == "smoothed" and "kl" in joined_as:
        what, fix = f"{spec.measure} of smoothed labels", "Use cross_entropy."
    else:
        return
    raise NotImplementedError(f"with the classes sharded, natloss does not support {what}. {fix}")


class _Join(torch.autograd.Function):
    """Measures whole rows from this rank's classes. It takes the score tensors, then the call.

    It gives columns: each output in float64 and unweighted, `soft_share`, and any top class.
    """

    jvp = staticmethod(collectives.refuse_higher_order)

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        *scores, call = arguments
        ctx.joined = joined = _exchange(call, _as_operands(call, scores))
        ctx.wanted = list(compress(DIFFERENTIABLE, ctx.needs_input_grad))
        eager.save(ctx, scores)
        share, top_class = joined.soft_share.clone(), None
        if call.class_weight is None or not any(name.startswith("p") for name in ctx.wanted):
            ctx.mark_non_differentiable(share)
        if call.spec.facts.gives_top_class:
            top_class = where(call.counted & ~joined.undefined, joined.top_class, -1).long()
        results = [where(joined.undefined, math.nan, result) for result in joined.results()]
        return *results, share, top_class

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        collectives.refuse_create_graph()
        if all(part is None for part in upstream):
            return (None,) * len(ctx.needs_input_grad)
        call, gradient = ctx.joined.call, ShardGradient(ctx.joined, upstream[:-1])
        operands, sharding = _as_operands(call, eager.restore(ctx)), call.sharding
        found = pieces.visit_all(call.spec, operands, gradient.active, gradient.write, ctx.wanted)
        for side in SIDES:
            if side in found and operands.head(side):
                by_features = found[side].to(conversion.working_type(call.spec))
                found[side] = collectives.add_up(by_features, sharding.mesh, sharding.class_dims)
        return *map(execution.in_own_types(found, operands).get, DIFFERENTIABLE), None


def _as_operands(call: LocalCall, scores: Sequence[Any]) -> Operands:
    """This rank's scores as the operands of a call on its classes alone, without weights."""
    return Operands(call.operands.batch, len(call.classes), call.operands.options, *scores)


def _exchange(call: LocalCall, operands: Operands) -> JoinedRows:
    """Measure this rank's classes, and join their statistics with those of the other ranks."""
    sharding, blank = call.sharding, statistics.of_no_classes(call)
    own, found = torch.cat([torch.full_like(call.weight, value) for value in blank.values()], 1), []

    def measure(piece: pieces.Piece) -> None:
        found.append((piece.rows, statistics.of_piece(call, piece)))

    pieces.visit_all(call.spec, operands, call.counted, measure)
    for positions, columns in found:
        own[positions] = columns
    # Ranks that share rows must agree on these. Those of FSDP2, for one, would not.
    check = where(call.counted, call.label, -1) + sharding.shape[-1]
    shards = collectives.gathered(torch.cat([own, check], 1), sharding.mesh, sharding.class_dims)
    *columns_by_name, checks = shards.permute(2, 1, 0).contiguous()
    joined = JoinedRows(call, dict(zip(blank, columns_by_name, strict=True)))
    with collectives.raising_together(sharding.mesh, sharding.shape):
        joined.undefined |= call.bad | _disputed_rows(call, checks) | _rows_of_bad_masses(joined)
    return joined


def _disputed_rows(call: LocalCall, checks: Tensor) -> Tensor:
    """Mark the rows whose label or weight differs among ranks. On the CPU, refuse them."""
    differs = (checks != checks[:, :1]).any(1, keepdim=True)
    if (row := first_marked_row(differs)) is not None:
        raise ValueError(
            f"{faults.place_of(call.operands, row, 'the batch')} has another label or weight "
            "on a rank that holds its other classes. Give those ranks the same rows. An FSDP2 "
            "parameter only looks like a shard of the classes: use the gathered weight."
        )
    return differs


def _rows_of_bad_masses(joined: JoinedRows) -> Tensor:
    """Mark the rows of p that have a negative mass or a wrong sum. On the CPU, refuse them."""
    call, spec = joined.call, joined.call.spec
    if "p_lowest" not in joined.statistics:
        return torch.zeros_like(call.counted)
    lowest = joined.statistics["p_lowest"].amin(1, keepdim=True)
    total = where(joined.p.top == -math.inf, 0, joined.p.logsumexp.exp())
    bad = call.counted & ((lowest < 0) | ((total - 1).abs() > SUM_TOLERANCE) & (spec.p == "probs"))
    if (row := first_marked_row(bad)) is not None:
        place = faults.place_of(call.operands, row, spec.p_name)
        if lowest[row] < 0:
            raise ValueError(faults.negative_mass(place, spec.p, f"{lowest[row].item():.6g}"))
        raise ValueError(faults.wrong_sum(place, total[row].item()))
    return bad
