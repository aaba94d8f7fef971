"""Each rank holds some classes of its rows. One exchange of figures gives all of them the rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, where

from natloss._engine import faults
from natloss._engine.rows import broadcast
from natloss._engine.sharded import collectives, figures, pieces, weighing
from natloss._engine.sharded.figures import Task
from natloss._engine.sharded.gradients import Gradient
from natloss._engine.sharded.joining import Joined
from natloss._engine.sharded.layout import Layout
from natloss._engine.tensors import eager, execution
from natloss._kernels.measures import MEASURES
from natloss._kernels.protocol import DIFFERENTIABLE, SIDES, SUM_TOLERANCE, Operands, Spec

_Tensors = Sequence[Tensor | None]


def evaluate(spec: Spec, layout: Layout) -> list[Tensor]:
    _refuse_unsupported(spec)
    arrays = layout.local_arrays()
    with collectives.raising_together(layout.mesh, layout.shape):
        operands = layout.local_operands(arrays)
        rows = weighing.weigh(spec, operands)
    task = Task(spec, operands, layout.ranges[-1], rows.label)
    *results, soft_share, top_class = _Rows.apply(*_scores(task), _Shard(task, layout, rows))
    unit = operands.options.unit
    results = [where(rows.counted, result, 0) * rows.weight / unit + 0 for result in results]
    if spec.reduction == "none":
        results = [result.reshape(operands.batch) for result in results]
    else:
        share = soft_share if task.has_soft_p else rows.share
        count = weighing.denominator(rows.weight, share) if spec.reduction == "mean" else None
        results = weighing.over_ranks(layout, [result.sum() for result in results], count)
    results = [result.to(execution.working_type(spec)) for result in results]
    return results if top_class is None else [*results, top_class.reshape(operands.batch)]


def _refuse_unsupported(spec: Spec) -> None:
    joined_as = spec.facts.joined_as
    if not joined_as:
        what, fix = spec.measure, "Redistribute the classes to Replicate."
        if what in MEASURES["summarize"].joined_as:
            fix = "Use summarize, which gives it too."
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


def _scores(task: Task) -> _Tensors:
    """The tensors of the distributions other than labels, with a row for each of the call's."""
    operands = task.operands._replace(p=None) if task.has_labels else task.operands
    return broadcast(task.spec, operands).arrays()[: len(DIFFERENTIABLE)]


class _Shard:
    """This rank's classes, forward and backward."""

    def __init__(self, task: Task, layout: Layout, rows: weighing.Weighing) -> None:
        self.task, self._layout, self._rows = task, layout, rows

    def _operands(self, tensors: _Tensors) -> Operands:
        """What the pieces are cut from. Weights are applied after joining."""
        whole = self.task.operands
        return whole._replace(classes=len(self.task.classes)).with_arrays(tensors)

    def forward(self, tensors: _Tensors) -> tuple[Tensor | None, ...]:
        """Each result in float64 and unweighted, the soft share, and any top class."""
        task, rows, layout = self.task, self._rows, self._layout
        blank, found = figures.blank(task), []

        def measure(piece: pieces.Piece) -> None:
            found.append((piece.rows, figures.of_piece(task, piece)))

        pieces.visit_all(task.spec, self._operands(tensors), rows.counted, measure)
        own = torch.cat([torch.full_like(rows.weight, value) for value in blank.values()], 1)
        for positions, columns in found:
            own[positions] = columns
        # Ranks that share rows must agree on these. Those of FSDP2, for one, would not.
        check = where(rows.counted, rows.label, -1) + layout.shape[-1]
        shards = collectives.gathered(torch.cat([own, check], 1), layout.mesh, layout.class_dims)
        *columns_by_name, checks = shards.permute(2, 1, 0).contiguous()
        self._joined = joined = Joined(task, dict(zip(blank, columns_by_name, strict=True)))
        with collectives.raising_together(layout.mesh, layout.shape):
            self._bad = rows.bad | self._disagreements(checks) | self._bad_masses()
        is_nan = joined.undefined | self._bad
        results = [where(is_nan, math.nan, result) for result in joined.results()]
        top_class = None
        if task.spec.facts.gives_top_class:
            top_class = where(rows.counted & ~is_nan, joined.top_class, -1).long()
        return *results, joined.soft_share.clone(), top_class

    def backward(
        self, tensors: _Tensors, upstream: _Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        layout, spec, operands = self._layout, self.task.spec, self._operands(tensors)
        upstream = [
            None if part is None else where(self._rows.counted, part, 0) for part in upstream
        ]
        gradient = Gradient(self.task, self._joined, layout.class_shard, upstream, self._bad)
        found = pieces.visit_all(spec, operands, gradient.active, gradient.write, wanted)
        for side in SIDES:
            if side in found and operands.head(side):
                by_features = found[side].to(execution.working_type(spec))
                found[side] = collectives.add_up(by_features, layout.mesh, layout.class_dims)
        return execution.in_own_types(found, operands)

    def _disagreements(self, checks: Tensor) -> Tensor:
        differs = (checks != checks[:, :1]).any(1, keepdim=True)
        if (row := weighing.first_of_marked(differs)) is not None:
            place = faults.place_of(self.task.operands, row, "the batch")
            raise ValueError(
                f"{place} has another label or weight "
                "on a rank that holds its other classes. Give those ranks the same rows. An FSDP2 "
                "parameter only looks like a shard of the classes: use the gathered weight."
            )
        return differs

    def _bad_masses(self) -> Tensor:
        spec, joined, counted = self.task.spec, self._joined, self._rows.counted
        if "p_lowest" not in joined.figures:
            return torch.zeros_like(counted)
        lowest = joined.figures["p_lowest"].amin(1, keepdim=True)
        total = where(joined.p.top == -math.inf, 0, joined.p.logsumexp.exp())
        bad = counted & ((lowest < 0) | ((total - 1).abs() > SUM_TOLERANCE) & (spec.p == "probs"))
        if (row := weighing.first_of_marked(bad)) is not None:
            place = faults.place_of(self.task.operands, row, spec.p_name)
            if lowest[row] < 0:
                raise ValueError(faults.negative_mass(place, spec.p, f"{lowest[row].item():.6g}"))
            raise ValueError(faults.wrong_sum(place, total[row].item()))
        return bad


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        *tensors, ctx.shard = arguments
        *results, share, top_class = ctx.shard.forward(tensors)
        ctx.wanted = list(compress(DIFFERENTIABLE, ctx.needs_input_grad))
        eager.save(ctx, tensors)
        moves_share = any(name.startswith("p") for name in ctx.wanted)
        if ctx.shard.task.class_weight is None or not moves_share:
            ctx.mark_non_differentiable(share)
        return *results, share, top_class

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        collectives.refuse_second_derivative()
        found = {}
        if any(part is not None for part in upstream):
            found = ctx.shard.backward(eager.restore(ctx), upstream[:-1], ctx.wanted)
        return *map(found.get, DIFFERENTIABLE), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(execution.FORWARD_MODE)
