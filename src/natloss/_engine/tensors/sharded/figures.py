"""The few numbers for each row that a shard of the classes tells the others.

Each describes the shard as a distribution of its own, so the ordinary kernels find it. A shard's
logsumexp travels in two parts, its top logit and the surprisal of that class: rounded to one
number, it would lose the loss of a confident row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, where

from natloss._engine.tensors import execution
from natloss._engine.tensors.sharded.pieces import Piece
from natloss._kernels.portable.elementary import two_sum
from natloss._kernels.protocol import Job, Operand, Side

#: By name: float64, with a row for each of the job's and a column for each shard.
Figures = dict[str, Tensor]


class Task(NamedTuple):
    """What a rank's pieces need to know of the job."""

    job: Job
    #: This rank's.
    classes: range
    label: Tensor

    @property
    def has_labels(self) -> bool:
        return self.job.p is not None and self.job.p.is_labels

    @property
    def has_soft_p(self) -> bool:
        return self.job.p is not None and not self.job.p.is_labels

    @property
    def smoothing(self) -> float:
        return 0.0 if self.job.p is None else self.job.p.smoothing

    @property
    def class_weight(self) -> Tensor | None:
        """This rank's."""
        weights: Tensor | None = self.job.class_weight
        return None if weights is None else weights[self.classes.start : self.classes.stop]

    def label_in(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Each label's column, or any column, and whether this shard holds it."""
        column = self.label[piece.rows] - self.classes.start
        inside = column.clamp(0, len(self.classes) - 1)
        return inside, inside == column


def blank(task: Task) -> dict[str, float]:
    """The figures that the job needs, as they are in a shard with no classes."""
    measure, found = task.job.measure, {"q_top": -math.inf, "q_surprisal": 0.0}
    if measure in ("entropy", "summarize"):
        found["q_entropy"] = 0
    if measure == "summarize":
        found["top_class"] = 0
    if task.has_labels:
        found["label_logit"] = -math.inf
    if task.smoothing or (task.has_soft_p and measure != "kl_divergence"):
        found |= {"cross_entropy": 0, "share": 0}
    if task.has_soft_p:
        found |= {"p_top": -math.inf, "p_surprisal": 0}
        if measure != "cross_entropy":
            found |= {"kl": 0, "centre_high": 0, "centre_low": 0, "past_centre": 0}
        if measure == "decompose":
            found["p_entropy"] = 0
        if task.job.side("p").kind != "logits":
            found["p_lowest"] = 0
    return found


def of_piece(task: Task, piece: Piece) -> Tensor:
    """A column for each of `blank`'s names."""
    names, found = blank(task), {}
    if "p_lowest" in names:
        found["p_lowest"] = piece.given("p").double().amin(1, keepdim=True)
    piece = piece.with_logits_for_masses()
    _add_side(found, piece, "q", with_entropy="q_entropy" in names)
    if "top_class" in names:
        found["top_class"] += task.classes.start
    if task.has_labels:
        column, is_here = task.label_in(piece)
        found["label_logit"] = where(is_here, _logit_at(piece, "q", column), -math.inf)
    if "cross_entropy" in names:
        _add_cross_entropy(found, task, piece)
    if task.has_soft_p:
        p_top_class = _add_side(found, piece, "p", with_entropy="p_entropy" in names)
        if "kl" in names:
            _add_divergence(found, task, piece, p_top_class)
    return torch.cat([found[name] for name in names], 1)


def differences(task: Task, piece: Piece, centre_high: Tensor, centre_low: Tensor) -> Tensor:
    """q's logits less p's and the centre. No offset between the rows costs them any digits."""
    p, q = piece.logits("p"), piece.logits("q").double()
    if p.dtype == torch.float32 and task.job.side("p").head and task.job.side("q").head:
        # Their products have rounded away far more than float64 will.
        return q.sub_(p).sub_(centre_high + centre_low)
    high, low = two_sum(q, -p.double())
    return (high - centre_high).add_(low.nan_to_num_(0)).sub_(centre_low)


def _logit_at(piece: Piece, side: Side, column: Tensor) -> Tensor:
    return piece.logits(side, piece.given(side).gather(1, column)).double()


def _add_side(found: Figures, piece: Piece, side: Side, *, with_entropy: bool) -> Tensor:
    """It gives the top class. A NaN counts as the top, which tells its row from a masked one."""
    column = execution.as_tensor(piece.job.side(side).array.argmax(1))[:, None]
    found[f"{side}_top"] = top = _logit_at(piece, side, column)
    if with_entropy:
        log_prob, entropy, _, top_class = piece.run("summarize", piece.labels(column), side)
        found |= {f"{side}_entropy": entropy, "top_class": top_class}
    else:
        (log_prob,) = piece.run("log_likelihood", piece.labels(column), side)
    found[f"{side}_surprisal"] = where(top == -math.inf, 0, -log_prob)
    return column


def _add_cross_entropy(found: Figures, task: Task, piece: Piece) -> None:
    """Against p's part of the shard, or under smoothing, against the uniform part of the labels."""
    weights, share = task.class_weight, torch.ones_like(found["q_top"])
    p = piece.job.p or piece.labels(torch.zeros_like(share, dtype=torch.int64), smoothing=1.0)
    native = None if weights is None else piece.native(weights)
    (loss,) = piece.run("cross_entropy", p, "q", class_weight=native)
    if weights is not None and task.has_soft_p:
        share = _expectation(piece, weights.double().expand(len(share), -1))
    elif weights is not None:
        share *= weights.double().mean()
    part = 1 if task.has_soft_p else len(task.classes) / (task.job.classes or 1)
    found["cross_entropy"] = where(found["q_top"] == -math.inf, 0, loss * part)
    found["share"] = share * part


def _add_divergence(found: Figures, task: Task, piece: Piece, p_top_class: Tensor) -> None:
    """The shard's KL, and q's logsumexp less p's, as a centre in two parts and what is past it.

    Where the rows are close, that difference is found directly, as KL plus the mean under p of the
    differences of logits. Centred on one of these, it keeps its digits however small it is.
    """
    (kl,) = piece.run("kl_divergence", piece.job.p, "q")
    p_top, q_top, q_logit = found["p_top"], found["q_top"], _logit_at(piece, "q", p_top_class)
    is_close = kl < 1
    high, low = two_sum(where(is_close, q_logit, q_top), -p_top)
    low = where(is_close, low, low + (found["q_surprisal"] - found["p_surprisal"]))
    mean = _expectation(piece, differences(task, piece, high, low))
    found["kl"] = where(q_top == -math.inf, math.inf, kl)
    found |= {"centre_high": high, "centre_low": low, "past_centre": where(is_close, mean + kl, 0)}


def _expectation(piece: Piece, values: Tensor) -> Tensor:
    outcomes = Operand("values", "values", piece.native(values))
    return piece.run("expectation", outcomes, "p", dtype=np.dtype(np.float64))[0]
