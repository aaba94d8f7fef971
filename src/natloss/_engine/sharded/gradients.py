"""The gradient by a shard's logits. Given the joined rows, it needs nothing from other ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, where

from natloss._engine.sharded.joining import JoinedRows
from natloss._engine.sharded.pieces import Piece
from natloss._engine.sharded.statistics import LOGSUMEXP_DIFFERENCE, differences
from natloss._engine.tensors.conversion import as_tensor
from natloss._kernels.measures import Side
from natloss._kernels.portable.elementary import weighted


class ShardGradient:
    """Writes the gradients of joined rows by this rank's scores, a piece at a time.

    `upstream` has a column, or None, for each result, and then for the rows' `soft_share`.
    By q's logits, every measure here has the gradient of
    push·logsumexp - pull·Σ class_weight·p·logits - label_pull·log q[label] + spread·H(q).
    """

    def __init__(self, joined: JoinedRows, upstream: Sequence[Tensor | None]) -> None:
        call = self._call = joined.call
        self._joined, self._shard = joined, call.sharding.class_shard
        upstream = [None if part is None else where(call.counted, part, 0) for part in upstream]
        used = [part for part in upstream if part is not None]
        #: The rows that have a gradient.
        self.active = (torch.cat(used, 1) != 0).any(1, keepdim=True)
        *results, self._by_share = upstream
        of = dict(zip(call.spec.facts.joined_as, results, strict=True))
        zero = torch.zeros_like(joined.q.top)
        factor = {name: zero if part is None else part for name, part in of.items()}
        self._spread, self._push = of.get("q_entropy"), factor.get("logsumexp", zero)
        self._pull = self._label_pull = zero
        #: What multiplies cross-entropy, p's entropy and KL.
        self._of_p = of.get("cross_entropy"), of.get("p_entropy"), of.get("kl")
        if "log_prob" in of:
            self._label_pull = -factor["log_prob"]
        elif "prob" in of:
            self._label_pull = -factor["prob"] * joined.prob
        elif "cross_entropy" in of or "kl" in of:
            self._pull = loss = factor.get("cross_entropy", zero) + factor.get("kl", zero)
            self._push = loss * joined.soft_share
            if z_loss := call.operands.options.z_loss:
                self._push = self._push + loss * (2 * z_loss * joined.q.logsumexp)
            if call.has_labels:
                self._pull = loss * (call.smoothing / call.sharding.shape[-1])
                self._label_pull = loss * joined.label_share

    def write(self, piece: Piece) -> None:
        """Write a piece's gradients. q's is last, as the last may overwrite its side's scores."""
        is_masses = self._call.spec.p in ("probs", "counts")
        piece = piece.with_log_of_p() if is_masses else piece
        if "p" in piece.outs:
            self._store(piece, "p", self._by_p(piece, is_masses=is_masses))
        if "q" not in piece.outs:
            return
        at_label = self._at_label(piece) if self._call.has_labels else None
        if self._call.has_soft_p or self._call.smoothing:
            self._store(piece, "q", self._by_q_with_pull(piece))
        else:
            self._run_kernel(piece)
        if at_label is not None:
            column, is_here = self._call.label_columns(piece.rows)
            out = as_tensor(piece.outs["q"])
            out.scatter_(1, column, where(is_here, at_label.to(out.dtype), out.gather(1, column)))

    def _finished(self, piece: Piece, values: Tensor) -> Tensor:
        """Put zeros in the rows that do not count and NaN in undefined ones, in place."""
        values.masked_fill_(self._joined.undefined[piece.rows], math.nan)
        return values.masked_fill_(~self.active[piece.rows], 0)

    def _store(self, piece: Piece, side: Side, gradient: Tensor) -> None:
        as_tensor(piece.outs[side]).copy_(self._finished(piece, piece.by_scores(side, gradient)))

    def _own(self, piece: Piece, by_shard: Tensor) -> Tensor:
        """This shard's column of a matrix that has one for each shard, at a piece's rows."""
        return by_shard[piece.rows, self._shard, None]

    def _run_kernel(self, piece: Piece) -> None:
        """Write q's gradient with the kernel for the shard's own logsumexp and entropy."""
        q, rows = self._joined.q, piece.rows
        factors = [self._push[rows] + self._label_pull[rows]]
        if self._spread is not None:
            spread = self._spread[rows]
            own_entropy = self._own(piece, self._joined.statistics["q_entropy"])
            excess = own_entropy - self._own(piece, q.log_mass) - q.entropy[rows]
            factors = [torch.zeros_like(spread), spread, factors[0] + spread * excess]
        mass = self._own(piece, q.mass.value)
        upstream = [self._finished(piece, weighted(factor, mass)) for factor in factors]
        if self._spread is None:
            piece.run("logsumexp", factors=upstream)
        else:
            any_label = torch.zeros_like(mass, dtype=torch.int64)
            piece.run("summarize", "labels", any_label, factors=upstream)

    def _at_label(self, piece: Piece) -> Tensor:
        """The gradient at each label. It is found apart, as 1 - q[label] may be tiny."""
        call, rows, log_prob = self._call, piece.rows, self._joined.log_prob[piece.rows]
        column, push, pull = call.label_columns(rows)[0], self._push[rows], self._pull[rows]
        if self._spread is not None:
            push = push - self._spread[rows] * (log_prob + self._joined.q.entropy[rows])
        if call.class_weight is not None:
            pull = pull * call.class_weight[column]
        entry = weighted(push, log_prob.exp()) + self._label_pull[rows] * log_prob.expm1() - pull
        return self._finished(piece, piece.by_scores("q", entry, column))

    def _by_q_with_pull(self, piece: Piece) -> Tensor:
        """The gradient by q against a soft p. Identical rows give exactly 0."""
        rows, weights = piece.rows, self._call.class_weight
        gradient = self._scaled_masses(piece, "q", self._push[rows] + self._label_pull[rows])
        pulls = self._pull[rows].to(piece.dtype)
        if self._call.has_soft_p:
            pulls = self._scaled_masses(piece, "p", self._pull[rows])
        return gradient.sub_(pulls if weights is None else pulls * weights.to(piece.dtype))

    def _scaled_masses(self, piece: Piece, side: Side, factor: Tensor) -> Tensor:
        """The side's probabilities, times a factor for each row."""
        top, log_of_top = self._top(piece, side)
        masses = (piece.logits(side) - top.to(piece.dtype)).exp_()
        return masses.mul_((factor * log_of_top.exp()).to(piece.dtype))

    def _log_masses(self, piece: Piece, side: Side) -> Tensor:
        top, log_of_top = self._top(piece, side)
        return (piece.logits(side) - top).add_(log_of_top)

    def _top(self, piece: Piece, side: Side) -> tuple[Tensor, Tensor]:
        """The shard's top logit, or 0 if it is masked, and that class's log-probability."""
        shards = self._joined.p if side == "p" else self._joined.q
        top = self._own(piece, shards.tops)
        log = self._own(piece, shards.log_mass) - self._own(piece, shards.surprisals)
        return where(top == -math.inf, 0, top), log

    def _by_p(self, piece: Piece, *, is_masses: bool) -> Tensor:
        """The gradient by p's logits, or with `is_masses`, by its probabilities or counts."""
        joined, rows, log_p = self._joined, piece.rows, self._log_masses(piece, "p")
        weights, terms = self._call.class_weight, []
        cross, own, kl = self._of_p
        if cross is not None:
            surprisals = weighted(-self._log_masses(piece, "q"), weights)
            terms.append((cross, surprisals - joined.cross_entropy[rows]))
        if own is not None:
            terms.append((own, -log_p - joined.p.entropy[rows]))
        if kl is not None:
            high, low, past = (self._own(piece, joined.statistics[n]) for n in LOGSUMEXP_DIFFERENCE)
            shift = past - self._own(piece, joined.log_ratio) - joined.kl[rows]
            terms.append((kl, shift - differences(self._call, piece, high, low)))
        if self._by_share is not None and weights is not None:
            terms.append((self._by_share, weights - joined.soft_share[rows]))
        is_possible, slopes = log_p > -math.inf, torch.zeros_like(log_p)
        for factor, term in terms:
            slopes += weighted(where(is_possible | term.isfinite(), term, 0), factor[rows])
        if is_masses:
            return slopes.mul_((-joined.p.logsumexp[rows]).exp())
        root = log_p.mul_(0.5).exp_()  # a probability that underflows may still weigh a huge slope
        return slopes.mul_(root).mul_(root)
