"""Each rank holds some classes of its rows. One exchange of figures gives all of them the rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, where

from natloss._engine import faults, jobs
from natloss._engine.tensors import eager, execution
from natloss._engine.tensors.adoption import adopt
from natloss._engine.tensors.call import Call, Tensors, first_of, job_of
from natloss._engine.tensors.sharded import collectives, figures, pieces, weighing
from natloss._engine.tensors.sharded.figures import Task
from natloss._engine.tensors.sharded.gradients import Gradient
from natloss._engine.tensors.sharded.joining import Joined
from natloss._engine.tensors.sharded.layout import Layout
from natloss._kernels.protocol import SUM_TOLERANCE, Job

_MEASURES = (
    *("cross_entropy", "entropy", "kl_divergence", "decompose"),
    *("summarize", "log_likelihood", "pmf"),
)


def evaluate(whole: Job, layout: Layout) -> list[Tensor]:
    _refuse_unsupported(whole)
    arrays = layout.local_arrays()
    with collectives.raising_together(layout.mesh, layout.shape):
        call, parts = adopt(layout.local_job(arrays))
        job = job_of(call, parts)
        rows = weighing.weigh(job, first_of(parts).device)
    shard = _Shard(job, call, layout, rows)
    *results, soft_share, top_class = _Rows.apply(shard, *_scores(job, parts))
    results = [where(rows.counted, result, 0) * rows.weight / job.unit + 0 for result in results]
    if job.reduction == "none":
        results = [result.reshape(job.batch) for result in results]
    else:
        share = soft_share if shard.task.has_soft_p else rows.share
        count = weighing.denominator(rows.weight, share) if job.reduction == "mean" else None
        results = weighing.over_ranks(layout, [result.sum() for result in results], count)
    results = [result.to(execution.working_type(call)) for result in results]
    return results if top_class is None else [*results, top_class.reshape(job.batch)]


def _refuse_unsupported(job: Job) -> None:
    p, fix = job.p, "Redistribute the classes to Replicate."
    if job.measure not in _MEASURES:
        what: str = job.measure
        if job.measure == "logsumexp":
            fix = "Use summarize, which gives it too."
    elif job.side("q").kind != "logits":
        what, fix = f"probabilities or counts as {job.side('q').name}", "Pass Logits or Linear."
    elif p is not None and p.kind == "one_hot":
        what, fix = "one-hot rows as y", "Pass the labels themselves."
    elif p is not None and p.kind == "values":
        what, fix = "a drop-in's soft target", "Use natloss.cross_entropy, with it in Probs."
    elif p is not None and p.smoothing and job.measure != "cross_entropy":
        what, fix = f"{job.measure} of smoothed labels", "Use cross_entropy."
    else:
        return
    raise NotImplementedError(f"with the classes sharded, natloss does not support {what}. {fix}")


def _scores(job: Job, parts: Tensors) -> Tensors:
    """The tensors of the distributions other than labels, with a row for each of the job's."""
    scores = list(parts[: jobs.DIFFERENTIABLE])
    if job.p is not None and job.p.is_labels:
        scores[0] = None
    for _, side in jobs.SIDES:
        if (tensor := scores[side.start]) is not None:
            scores[side.start] = tensor.expand(*job.batch, tensor.shape[-1])
    return [*scores, None, None]


class _Shard:
    """This rank's classes, forward and backward."""

    def __init__(self, job: Job, call: Call, layout: Layout, rows: weighing.Weighing) -> None:
        self.task, self._layout, self._rows = Task(job, layout.ranges[-1], rows.label), layout, rows
        # What the pieces' kernels see: weights, the base and z_loss are applied after joining.
        self._call = call._replace(
            classes=len(self.task.classes), z_loss=0.0, unit=1.0, reduction="none"
        )

    def forward(self, tensors: Tensors) -> tuple[Tensor | None, ...]:
        """Each result in float64 and unweighted, the soft share, and any top class."""
        task, rows, layout = self.task, self._rows, self._layout
        blank, found = figures.blank(task), []

        def measure(piece: pieces.Piece) -> None:
            found.append((piece.rows, figures.of_piece(task, piece)))

        pieces.visit_all(self._call, tensors, rows.counted, measure)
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
        if task.job.measure == "summarize":
            top_class = where(rows.counted & ~is_nan, joined.top_class, -1).long()
        return *results, joined.soft_share.clone(), top_class

    def backward(
        self, tensors: Tensors, upstream: Tensors, wanted: list[bool]
    ) -> execution.Gradients:
        layout = self._layout
        upstream = [
            None if part is None else where(self._rows.counted, part, 0) for part in upstream
        ]
        gradient = Gradient(self.task, self._joined, layout.class_shard, upstream, self._bad)
        found = pieces.visit_all(self._call, tensors, gradient.active, gradient.write, wanted)
        for _, side in jobs.SIDES:
            by_features, weight = found[side.start], tensors[side][1]
            if by_features is not None and weight is not None:
                by_features = by_features.to(execution.working_type(self._call))
                found[side.start] = collectives.add_up(by_features, layout.mesh, layout.class_dims)
        return execution.in_own_types(found, tensors)

    def _disagreements(self, checks: Tensor) -> Tensor:
        differs = (checks != checks[:, :1]).any(1, keepdim=True)
        if (row := weighing.first_of_marked(differs)) is not None:
            raise ValueError(
                f"{faults.place_of(self.task.job, row, 'the batch')} has another label or weight "
                "on a rank that holds its other classes. Give those ranks the same rows. An FSDP2 "
                "parameter only looks like a shard of the classes: use the gathered weight."
            )
        return differs

    def _bad_masses(self) -> Tensor:
        job, joined, counted = self.task.job, self._joined, self._rows.counted
        if "p_lowest" not in joined.figures:
            return torch.zeros_like(counted)
        p, lowest = job.side("p"), joined.figures["p_lowest"].amin(1, keepdim=True)
        total = where(joined.p.top == -math.inf, 0, joined.p.logsumexp.exp())
        bad = counted & ((lowest < 0) | ((total - 1).abs() > SUM_TOLERANCE) & (p.kind == "probs"))
        if (row := weighing.first_of_marked(bad)) is not None:
            place = faults.place_of(job, row, p.name)
            if lowest[row] < 0:
                raise ValueError(faults.negative_mass(place, p.kind, f"{lowest[row].item():.6g}"))
            raise ValueError(faults.wrong_sum(place, total[row].item()))
        return bad


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: _Shard, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        *results, share, top_class = shard.forward(tensors)
        ctx.shard = shard
        ctx.save_for_backward(*eager.savable(ctx, tensors))
        ctx.set_materialize_grads(False)
        if shard.task.job.class_weight is None or not any(ctx.needs_input_grad[1:][jobs.P_PARTS]):
            ctx.mark_non_differentiable(share)
        return *results, share, top_class

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        collectives.refuse_second_derivative()
        if all(part is None for part in upstream):
            return (None,) * (1 + jobs.ARRAYS)
        tensors = [ctx.unsaved.get(place, saved) for place, saved in enumerate(ctx.saved_tensors)]
        wanted = list(ctx.needs_input_grad[1 : 1 + jobs.DIFFERENTIABLE])
        return None, *ctx.shard.backward(tensors, upstream[:-1], wanted), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(execution.FORWARD_MODE)
