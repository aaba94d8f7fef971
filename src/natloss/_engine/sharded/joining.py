"""Whole rows from their shards' statistics, by the chain rule, in float64.

With P and Q the masses of the shards under p and q, and s marking a shard's own value:
H = Σ Q·(H_s - log Q), and KL = Σ P·KL_s + KL(P‖Q). No term is negative, so nothing cancels.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor, where

from natloss._engine.sharded.local_call import LocalCall
from natloss._engine.sharded.statistics import LOGSUMEXP_DIFFERENCE, Statistics
from natloss._kernels.measures import Side
from natloss._kernels.portable.elementary import Mass, exp_excess, row_sum, weighted
from natloss._kernels.portable.rows import LogitRows


class ShardMasses:
    """One side's distribution over the shards, with a column for each shard."""

    def __init__(self, statistics: Statistics, side: Side) -> None:
        self._statistics, self._side = statistics, side
        self.tops, self.surprisals = statistics[f"{side}_top"], statistics[f"{side}_surprisal"]
        self.top = self.tops.amax(1, keepdim=True)
        shards = LogitRows((self.tops - self.top) + self.surprisals)
        self.top_surprisal = shards.logsumexp
        self.logsumexp = self.top + self.top_surprisal
        self.log_mass = 2 * shards.half_log - shards.top_surprisal
        self.mass = Mass(self.log_mass.exp(), self.tops > -math.inf, (self.log_mass / 2).exp())

    @cached_property
    def entropy(self) -> Tensor:
        return row_sum(self.mass.times(self._statistics[f"{self._side}_entropy"] - self.log_mass))


class JoinedRows:
    """The quantities of whole rows that `Measure.joined_as` can name, each as a column."""

    def __init__(self, call: LocalCall, statistics: Statistics) -> None:
        self.call, self.statistics, self.q = call, statistics, ShardMasses(statistics, "q")
        #: The rows whose results are NaN.
        self.undefined = ~self.q.top.isfinite()
        if call.has_soft_p:
            self.p = ShardMasses(statistics, "p")
            self.undefined |= ~self.p.top.isfinite()

    def results(self) -> list[Tensor]:
        """Each output of the measure that is a float."""
        results = [getattr(self, name) for name in self.call.spec.facts.joined_as]
        if z_loss := self.call.operands.options.z_loss:
            results[0] = results[0] + z_loss * self.logsumexp * self.logsumexp
        return results

    @property
    def q_entropy(self) -> Tensor:
        return self.q.entropy

    @property
    def p_entropy(self) -> Tensor:
        return self.p.entropy if self.call.has_soft_p else torch.zeros_like(self.q.top)

    @property
    def logsumexp(self) -> Tensor:
        return self.q.logsumexp

    @property
    def prob(self) -> Tensor:
        return self.log_prob.exp()

    @property
    def top_class(self) -> Tensor:
        tied = where(self.q.tops == self.q.top, self.statistics["top_class"], math.inf)
        return tied.amin(1, keepdim=True)

    @cached_property
    def log_prob(self) -> Tensor:
        logit = self.statistics["label_logit"].amax(1, keepdim=True)
        return (logit - self.q.top) - self.q.top_surprisal

    @cached_property
    def label_share(self) -> Tensor:
        """The class weight of each label, times what smoothing leaves it."""
        call, weights = self.call, self.call.operands.class_weight
        share = torch.full_like(self.q.top, 1 - call.smoothing)
        return share if weights is None else share * weights[call.label]

    @cached_property
    def soft_share(self) -> Tensor:
        """Each row's Σ p·class_weight, without the part of any label."""
        call, top = self.call, self.q.top
        if call.operands.class_weight is not None and "share" in self.statistics:
            return self._over_p(self.statistics["share"])
        return top.new_full(top.shape, 1 if call.has_soft_p else call.smoothing)

    @cached_property
    def cross_entropy(self) -> Tensor:
        parts = []
        if self.call.has_labels:
            parts.append(weighted(-self.log_prob, self.label_share))
        if "share" in self.statistics:
            between = weighted(-self.q.log_mass, self.statistics["share"])
            parts.append(self._over_p(self.statistics["cross_entropy"] + between))
        return sum(parts[1:], parts[0])

    @cached_property
    def kl(self) -> Tensor:
        if self.call.has_labels:
            return self.cross_entropy
        p, q, log = self.p.mass, self.q.mass, self.log_ratio
        far = q.value - p.value - p.times(log)
        between = where(log.abs() < 1, p.value * exp_excess(log), far)
        return row_sum(p.times(self.statistics["kl"]) + between)

    @cached_property
    def log_ratio(self) -> Tensor:
        """Each shard's log(Q / P). A small one comes from differences that were found directly."""
        p, q = self.p, self.q
        plain, heaviest = q.log_mass - p.log_mass, p.log_mass.argmax(1, keepdim=True)
        high, low, past = (self.statistics[name] for name in LOGSUMEXP_DIFFERENCE)
        step = ((high - high.gather(1, heaviest)) + low) - low.gather(1, heaviest)
        step = step + (past - past.gather(1, heaviest))
        rough = plain.gather(1, heaviest)
        is_near = (step.abs() < 1) & (rough.abs() < 1) & p.mass.possible & q.mass.possible
        far = (q.log_mass - rough).exp() - p.mass.value
        surplus = row_sum(where(is_near, p.mass.value * step.expm1(), far))
        return where(is_near, step - surplus.log1p(), plain)

    def _over_p(self, by_shard: Tensor) -> Tensor:
        """Sum a value for each shard, weighted by the part of p that is not on a label."""
        if self.call.has_soft_p:
            return row_sum(self.p.mass.times(by_shard))
        return self.call.smoothing * row_sum(by_shard)
