"""The gradient by a shard's logits. Given the joined rows, it needs nothing from other ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, where

from natloss._engine.sharded import figures
from natloss._engine.sharded.figures import Task
from natloss._engine.sharded.joining import Joined, Shards
from natloss._engine.sharded.pieces import Piece
from natloss._kernels.measures import Side
from natloss._kernels.portable.elementary import weighted


class Gradient:
    """`upstream` has a column, or None, for each result, and then for the rows' shares in a mean.

    By q's logits, every measure here has the gradient of
    push·logsumexp - pull·Σ class_weight·p·logits - label_pull·log q[label] + spread·H(q).
    """

    def __init__(
        self, task: Task, joined: Joined, shard: int, upstream: Sequence[Tensor | None], bad: Tensor
    ) -> None:
        self._task, self._joined, self._own = task, joined, slice(shard, shard + 1)
        used = [part for part in upstream if part is not None]
        self.active = (torch.cat(used, 1) != 0).any(1, keepdim=True)
        self._undefined = joined.undefined | bad
        *results, self._by_share = upstream
        of = dict(zip(task.spec.facts.joined_as, results, strict=True))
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
            if z_loss := task.operands.options.z_loss:
                self._push = self._push + loss * (2 * z_loss * joined.q.logsumexp)
            if task.has_labels:
                self._pull = loss * (task.smoothing / (task.operands.classes or 1))
                self._label_pull = loss * joined.label_share

    def write(self, piece: Piece) -> None:
        """Write a piece's gradients. q's is last, as the last may overwrite its side's scores."""
        is_masses = piece.p_kind not in (None, "logits")
        piece = piece.with_logits_for_masses()
        if "p" in piece.outs:
            self._store(piece, "p", self._by_p(piece, is_masses=is_masses))
        if "q" not in piece.outs:
            return
        at_label = self._at_label(piece) if self._task.has_labels else None
        if self._task.has_soft_p or self._task.smoothing:
            self._store(piece, "q", self._by_q_with_pull(piece))
        else:
            self._run_kernel(piece)
        if at_label is not None:
            (column, is_here), out = self._task.label_in(piece), piece.out("q")
            out.scatter_(1, column, where(is_here, at_label.to(out.dtype), out.gather(1, column)))

    def _finished(self, piece: Piece, values: Tensor) -> Tensor:
        """Put zeros in the rows that do not count and NaN in undefined ones, in place."""
        values.masked_fill_(self._undefined[piece.rows], math.nan)
        return values.masked_fill_(~self.active[piece.rows], 0)

    def _store(self, piece: Piece, side: Side, gradient: Tensor) -> None:
        piece.out(side).copy_(self._finished(piece, piece.by_scores(side, gradient)))

    def _at(self, piece: Piece, by_shard: Tensor) -> Tensor:
        return by_shard[piece.rows, self._own]

    def _run_kernel(self, piece: Piece) -> None:
        """The shard's own logsumexp and entropy, each with the factor that the chain rule gives."""
        q, rows = self._joined.q, piece.rows
        factors = [self._push[rows] + self._label_pull[rows]]
        if self._spread is not None:
            own_entropy, spread = (
                self._at(piece, self._joined.figures["q_entropy"]),
                self._spread[rows],
            )
            excess = own_entropy - self._at(piece, q.log_mass) - q.entropy[rows]
            factors = [torch.zeros_like(spread), spread, factors[0] + spread * excess]
        mass = self._at(piece, q.mass.value)
        upstream = [self._finished(piece, weighted(factor, mass)) for factor in factors]
        if self._spread is None:
            piece.run("logsumexp", factors=upstream)
        else:
            any_label = torch.zeros_like(mass, dtype=torch.int64)
            piece.run("summarize", "labels", any_label, factors=upstream)

    def _at_label(self, piece: Piece) -> Tensor:
        """The gradient at each label. It is found apart, as 1 - q[label] may be tiny."""
        task, rows, log_prob = self._task, piece.rows, self._joined.log_prob[piece.rows]
        column, push, pull = task.label_in(piece)[0], self._push[rows], self._pull[rows]
        if self._spread is not None:
            push = push - self._spread[rows] * (log_prob + self._joined.q.entropy[rows])
        if task.class_weight is not None:
            pull = pull * task.class_weight[column]
        entry = weighted(push, log_prob.exp()) + self._label_pull[rows] * log_prob.expm1() - pull
        return self._finished(
            piece, piece.by_scores("q", entry, piece.given("q").gather(1, column))
        )

    def _by_q_with_pull(self, piece: Piece) -> Tensor:
        """The gradient by q against a soft p. Identical rows give exactly 0."""
        joined, rows, weights = self._joined, piece.rows, self._task.class_weight
        gradient = self._times(piece, "q", joined.q, self._push[rows] + self._label_pull[rows])
        pulls = self._pull[rows].to(piece.dtype)
        if self._task.has_soft_p:
            pulls = self._times(piece, "p", joined.p, self._pull[rows])
        return gradient.sub_(pulls if weights is None else pulls * weights.to(piece.dtype))

    def _times(self, piece: Piece, side: Side, shards: Shards, factor: Tensor) -> Tensor:
        """The side's probabilities, times a factor for each row."""
        top, log_of_top = self._top(piece, shards)
        masses = (piece.logits(side) - top.to(piece.dtype)).exp_()
        return masses.mul_((factor * log_of_top.exp()).to(piece.dtype))

    def _logs(self, piece: Piece, side: Side, shards: Shards) -> Tensor:
        top, log_of_top = self._top(piece, shards)
        return (piece.logits(side) - top).add_(log_of_top)

    def _top(self, piece: Piece, shards: Shards) -> tuple[Tensor, Tensor]:
        """The shard's top logit, or 0 if it is masked, and that class's log-probability."""
        top = self._at(piece, shards.tops)
        log = self._at(piece, shards.log_mass) - self._at(piece, shards.surprisals)
        return where(top == -math.inf, 0, top), log

    def _by_p(self, piece: Piece, *, is_masses: bool) -> Tensor:
        """Each derivative by a probability, less its mean: times p by logits, over the sum else."""
        joined, rows, log_p = self._joined, piece.rows, self._logs(piece, "p", self._joined.p)
        weights, terms = self._task.class_weight, []
        cross, own, kl = self._of_p
        if cross is not None:
            surprisals = weighted(-self._logs(piece, "q", joined.q), weights)
            terms.append((cross, surprisals - joined.cross_entropy[rows]))
        if own is not None:
            terms.append((own, -log_p - joined.p.entropy[rows]))
        if kl is not None:
            high, low, past = (
                self._at(piece, joined.figures[name])
                for name in ("centre_high", "centre_low", "past_centre")
            )
            shift = past - self._at(piece, joined.log_ratio) - joined.kl[rows]
            terms.append((kl, shift - figures.differences(self._task, piece, high, low)))
        if self._by_share is not None and weights is not None:
            terms.append((self._by_share, weights - joined.soft_share[rows]))
        is_possible, slopes = log_p > -math.inf, torch.zeros_like(log_p)
        for factor, term in terms:
            slopes += weighted(where(is_possible | term.isfinite(), term, 0), factor[rows])
        if is_masses:
            return slopes.mul_((-joined.p.logsumexp[rows]).exp())
        root = log_p.mul_(0.5).exp_()  # a probability that underflows may still weigh a huge slope
        return slopes.mul_(root).mul_(root)
