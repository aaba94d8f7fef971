"""The few numbers for each row that a shard of the classes tells the others.

Each describes the shard as a distribution of its own, so the ordinary kernels find it. A shard's
logsumexp travels in two parts, its top logit and the surprisal of that class: rounded to one
number, it would lose the loss of a confident row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, where

from natloss._engine.sharded.pieces import Piece
from natloss._engine.tensors.conversion import as_tensor
from natloss._kernels.measures import Side
from natloss._kernels.portable.elementary import two_sum
from natloss._kernels.protocol import LABELS, SIDES, Operands, Spec

#: By name: float64, with a row for each of the call's and a column for each shard.
Figures = dict[str, Tensor]


class Task(NamedTuple):
    """A call as one rank sees it."""

    spec: Spec
    #: This rank's rows and classes, with the number and weights of all classes.
    operands: Operands
    #: This rank's classes.
    classes: range
    label: Tensor

    @property
    def has_labels(self) -> bool:
        return self.spec.p in LABELS

    @property
    def has_soft_p(self) -> bool:
        return self.spec.p not in (None, *LABELS)

    @property
    def smoothing(self) -> float:
        return self.operands.options.smoothing

    @property
    def class_weight(self) -> Tensor | None:
        """The weights of this rank's classes."""
        weights: Tensor | None = self.operands.class_weight
        return None if weights is None else weights[self.classes.start : self.classes.stop]

    def label_in(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Each label's column, or any column, and whether this shard holds it."""
        column = self.label[piece.rows] - self.classes.start
        inside = column.clamp(0, len(self.classes) - 1)
        return inside, inside == column


def blank(task: Task) -> dict[str, float]:
    """The figures that the call needs, as they are in a shard with no classes."""
    results, found = task.spec.facts.joined_as, {"q_top": -math.inf, "q_surprisal": 0.0}
    if "q_entropy" in results:
        found["q_entropy"] = 0
    if task.spec.facts.gives_top_class:
        found["top_class"] = 0
    if task.has_labels:
        found["label_logit"] = -math.inf
    if task.smoothing or (task.has_soft_p and "cross_entropy" in results):
        found |= {"cross_entropy": 0, "share": 0}
    if task.has_soft_p:
        found |= {"p_top": -math.inf, "p_surprisal": 0}
        if "kl" in results:
            found |= {"kl": 0, "centre_high": 0, "centre_low": 0, "past_centre": 0}
        if "p_entropy" in results:
            found["p_entropy"] = 0
        if task.spec.p != "logits":
            found["p_lowest"] = 0
    return found


def of_piece(task: Task, piece: Piece) -> Tensor:
    """A piece's figures: a column for each of `blank`'s names."""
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
    if p.dtype == torch.float32 and all(map(task.operands.head, SIDES)):
        # Their products have rounded away far more than float64 will.
        return q.sub_(p).sub_(centre_high + centre_low)
    high, low = two_sum(q, -p.double())
    return (high - centre_high).add_(low.nan_to_num_(0)).sub_(centre_low)


def _logit_at(piece: Piece, side: Side, column: Tensor) -> Tensor:
    return piece.logits(side, piece.given(side).gather(1, column)).double()


def _add_side(found: Figures, piece: Piece, side: Side, *, with_entropy: bool) -> Tensor:
    """Add a side's own figures, and give its top class.

    A NaN counts as the top, which tells its row from a masked one.
    """
    column = as_tensor(piece.operands.array(side).argmax(1))[:, None]
    found[f"{side}_top"] = top = _logit_at(piece, side, column)
    if with_entropy:
        log_prob, entropy, _, top_class = piece.run("summarize", "labels", column, q=side)
        found |= {f"{side}_entropy": entropy, "top_class": top_class}
    else:
        (log_prob,) = piece.run("log_likelihood", "labels", column, q=side)
    found[f"{side}_surprisal"] = where(top == -math.inf, 0, -log_prob)
    return column


def _add_cross_entropy(found: Figures, task: Task, piece: Piece) -> None:
    """Add the loss against p's part of the shard, or the uniform part of smoothed labels."""
    weights, share = task.class_weight, torch.ones_like(found["q_top"])
    any_label = None if task.has_soft_p else torch.zeros_like(share, dtype=torch.int64)
    (loss,) = piece.run(
        "cross_entropy", piece.p_kind or "smoothed", any_label, class_weight=weights
    )
    if weights is not None and task.has_soft_p:
        share = _expectation(piece, weights.double().expand(len(share), -1))
    elif weights is not None:
        share *= weights.double().mean()
    part = 1 if task.has_soft_p else len(task.classes) / (task.operands.classes or 1)
    found["cross_entropy"] = where(found["q_top"] == -math.inf, 0, loss * part)
    found["share"] = share * part


def _add_divergence(found: Figures, task: Task, piece: Piece, p_top_class: Tensor) -> None:
    """The shard's KL, and q's logsumexp less p's, as a centre in two parts and what is past it.

    Where the rows are close, that difference is found directly, as KL plus the mean under p of the
    differences of logits. Centred on one of these, it keeps its digits however small it is.
    """
    (kl,) = piece.run("kl_divergence", piece.p_kind)
    p_top, q_top, q_logit = found["p_top"], found["q_top"], _logit_at(piece, "q", p_top_class)
    is_close = kl < 1
    high, low = two_sum(where(is_close, q_logit, q_top), -p_top)
    low = where(is_close, low, low + (found["q_surprisal"] - found["p_surprisal"]))
    mean = _expectation(piece, differences(task, piece, high, low))
    found["kl"] = where(q_top == -math.inf, math.inf, kl)
    found |= {"centre_high": high, "centre_low": low, "past_centre": where(is_close, mean + kl, 0)}


def _expectation(piece: Piece, values: Tensor) -> Tensor:
    return piece.run("expectation", "values", values, q="p")[0]
