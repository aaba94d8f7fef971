"""The statistics of a shard of the classes: the few numbers for each row that it tells the others.

Each describes the shard as a distribution of its own, so the ordinary kernels find it. A shard's
logsumexp travels in two parts, its top logit and the surprisal of that class: rounded to one
number, it would lose the loss of a confident row.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, where

from natloss._engine.sharded.local_call import LocalCall
from natloss._engine.sharded.pieces import Piece
from natloss._engine.tensors.conversion import as_tensor
from natloss._kernels.measures import Side
from natloss._kernels.portable.elementary import two_sum
from natloss._kernels.protocol import SIDES

#: Each statistic by name, in float64, with the call's rows and a column for each shard.
Statistics = dict[str, Tensor]
#: The statistics whose sum is q's logsumexp less p's, within a shard.
LOGSUMEXP_DIFFERENCE = ("centre_high", "centre_low", "past_centre")


def of_no_classes(call: LocalCall) -> dict[str, float]:
    """The statistics that a call needs, with their values in a shard that has no classes."""
    results, found = call.spec.facts.joined_as, {"q_top": -math.inf, "q_surprisal": 0.0}
    if "q_entropy" in results:
        found["q_entropy"] = 0
    if call.spec.facts.gives_top_class:
        found["top_class"] = 0
    if call.has_labels:
        found["label_logit"] = -math.inf
    if call.smoothing or (call.has_soft_p and "cross_entropy" in results):
        found |= {"cross_entropy": 0, "share": 0}
    if call.has_soft_p:
        found |= {"p_top": -math.inf, "p_surprisal": 0}
        if "kl" in results:
            found |= dict.fromkeys(("kl", *LOGSUMEXP_DIFFERENCE), 0)
        if "p_entropy" in results:
            found["p_entropy"] = 0
        if call.spec.p != "logits":
            found["p_lowest"] = 0
    return found


def of_piece(call: LocalCall, piece: Piece) -> Tensor:
    """A piece's statistics, as a column for each name in `of_no_classes`."""
    names, found = of_no_classes(call), {}
    if "p_lowest" in names:
        found["p_lowest"] = piece.scores("p").double().amin(1, keepdim=True)
        piece = piece.with_log_of_p()
    _add_side(found, piece, "q", with_entropy="q_entropy" in names)
    if "top_class" in names:
        found["top_class"] += call.classes.start
    if call.has_labels:
        column, is_here = call.label_columns(piece.rows)
        found["label_logit"] = where(is_here, piece.logits("q", column).double(), -math.inf)
    if "cross_entropy" in names:
        _add_cross_entropy(found, call, piece)
    if call.has_soft_p:
        p_top_class = _add_side(found, piece, "p", with_entropy="p_entropy" in names)
        if "kl" in names:
            _add_divergence(found, call, piece, p_top_class)
    return torch.cat([found[name] for name in names], 1)


def differences(call: LocalCall, piece: Piece, centre_high: Tensor, centre_low: Tensor) -> Tensor:
    """q's logits minus p's, minus a centre given in two parts, without losing digits."""
    p, q = piece.logits("p"), piece.logits("q").double()
    if p.dtype == torch.float32 and all(map(call.operands.head, SIDES)):
        # Their products have rounded away far more than float64 will.
        return q.sub_(p).sub_(centre_high + centre_low)
    high, low = two_sum(q, -p.double())
    return (high - centre_high).add_(low.nan_to_num_(0)).sub_(centre_low)


def _add_side(found: Statistics, piece: Piece, side: Side, *, with_entropy: bool) -> Tensor:
    """Add a side's own statistics, and give its top class.

    A NaN counts as the top, which tells its row from a masked one.
    """
    column = as_tensor(piece.operands.array(side).argmax(1))[:, None]
    found[f"{side}_top"] = top = piece.logits(side, column).double()
    if with_entropy:
        log_prob, entropy, _, top_class = piece.run("summarize", "labels", column, q=side)
        found |= {f"{side}_entropy": entropy, "top_class": top_class}
    else:
        (log_prob,) = piece.run("log_likelihood", "labels", column, q=side)
    found[f"{side}_surprisal"] = where(top == -math.inf, 0, -log_prob)
    return column


def _add_cross_entropy(found: Statistics, call: LocalCall, piece: Piece) -> None:
    """Add the loss against p's part of the shard, or the uniform part of smoothed labels."""
    weights, share = call.class_weight, torch.ones_like(found["q_top"])
    if call.has_soft_p:
        (loss,), part = piece.run("cross_entropy", "logits", class_weight=weights), 1.0
        if weights is not None:
            share = _expectation(piece, weights.double().expand(len(share), -1))
    else:
        any_label = torch.zeros_like(share, dtype=torch.int64)
        (loss,) = piece.run("cross_entropy", "smoothed", any_label, class_weight=weights)
        part = len(call.classes) / call.sharding.shape[-1]
        if weights is not None:
            share *= weights.double().mean()
    found["cross_entropy"] = where(found["q_top"] == -math.inf, 0, loss * part)
    found["share"] = share * part


def _add_divergence(found: Statistics, call: LocalCall, piece: Piece, p_top_class: Tensor) -> None:
    """Add the shard's KL, and q's logsumexp less p's, as a two-part centre and what is past it.

    Where the rows are close, that difference is found directly, as KL plus the mean under p of the
    differences of logits. Centred on one of these, it keeps its digits however small it is.
    """
    (kl,) = piece.run("kl_divergence", "logits")
    p_top, q_top, is_close = found["p_top"], found["q_top"], kl < 1
    q_logit = piece.logits("q", p_top_class).double()
    high, low = two_sum(where(is_close, q_logit, q_top), -p_top)
    low = where(is_close, low, low + (found["q_surprisal"] - found["p_surprisal"]))
    mean = _expectation(piece, differences(call, piece, high, low))
    found["kl"] = where(q_top == -math.inf, math.inf, kl)
    found |= zip(LOGSUMEXP_DIFFERENCE, (high, low, where(is_close, mean + kl, 0)), strict=True)


def _expectation(piece: Piece, values: Tensor) -> Tensor:
    return piece.run("expectation", "values", values, q="p")[0]
