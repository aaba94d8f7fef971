"""Prints the working: each table, and the sums that follow from it."""

from __future__ import annotations

import decimal
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

import natloss as nl
from natloss._kernels.protocol import Array
from natloss._reporting.display import Unit, counted, listed, number, printable
from natloss.cli._explain.fitting import PLAIN_STEPS, Descent
from natloss.cli._explain.problem import Problem
from natloss.cli._terminal import Terminal

_show = partial(number, decimals=6)
_MOST_OBSERVATIONS, _MOST_TERMS, _MOST_FITTED = 20, 6, 3
_SHOWN_STEPS = (0, 1, 2, 5, 10, 20, 50, 100, 200, PLAIN_STEPS)
_FREQUENCIES = "This is the entropy of the sample's frequencies p:\n"
_GROUPED = "Grouped by outcome, that is the cross-entropy from the sample's frequencies p:\n"
_ONE_HOT = (
    "That is the mean cross-entropy from each observation's one-hot p to its own q.\n"
    "A one-hot p has no entropy, so all of it is KL.\n"
)


class Working:
    """Prints the steps of one problem."""

    def __init__(self, problem: Problem, unit: Unit) -> None:
        self._problem, self._unit, self._terminal = problem, unit, Terminal()
        self._names = [printable(name) for name in problem.names]
        self._say = self._terminal.say

    def print(self, descent: Descent | None) -> None:
        problem = self._problem
        if problem.notes:
            self._say("\n".join(problem.notes) + "\n")
        if problem.logits is not None and not problem.has_q_for_each:
            self._softmax(problem.logits, "p" if problem.q is None else "q")
        if problem.sample is not None and problem.q is not None:
            self._likelihood(problem.sample, problem.q)
        if problem.has_q_for_each:
            self._say(_ONE_HOT)
            self._split()
        elif problem.q is not None or descent is None:
            if problem.sample is not None:
                self._say(_FREQUENCIES if problem.q is None else _GROUPED)
            self._outcomes()
            self._split()
        if descent is not None:
            if problem.q is not None:
                self._say()
            self._descent(descent)

    def _softmax(self, z: Array, name: str) -> None:
        with np.errstate(all="ignore"):
            shifted = z - z.max()
            masses = np.exp(shifted)
        columns = {"logit z": z, "z - max": shifted, "exp(z - max)": masses}
        self._table(columns | {f"softmax {name}": nl.softmax(z)})
        steps = f"{_show(z.max())} + ln {_show(masses.sum())} = {_show(nl.logsumexp(z))}"
        self._say(f"\nlog-sum-exp = max + ln Σ exp(z - max) = {steps}")
        self._say(f"-ln {name} = log-sum-exp - z\n")

    def _likelihood(self, sample: Array, q: nl.Probs | nl.Logits) -> None:
        """Print each observation's probability, their product, its logarithm and the mean."""
        count, unit = len(sample), self._unit
        if self._problem.has_q_for_each and len(self._names) == 2 and 0 in sample:
            no, yes = self._names
            self._say(f"Where {no} happened, its probability is 1 - q({yes}).\n")
        logs = nl.log_likelihood(nl.Labels(sample), q)
        total = float(nl.log_likelihood(nl.Labels(sample), q, reduction="sum"))
        rows = [
            [self._names[outcome], _from_log(log), _show(unit.convert(log))]
            for outcome, log in zip(sample, logs[:_MOST_OBSERVATIONS].tolist(), strict=False)
        ]
        heading = ["observed", "probability", "logarithm" + " (base 2)" * (unit.base == 2)]
        self._terminal.table(heading, rows)
        if count > len(rows):
            self._say(f"  and {count - len(rows):,} more")
        product = _chain([row[1] for row in rows], " × ", count)
        terms = _chain([row[2] for row in rows], " + ", count).replace("+ -", "- ")
        self._say(f"\nlikelihood = {product}{_from_log(total)}")
        self._say(f"log-likelihood = {terms}{_show(unit.convert(total))}")
        loss = unit.convert(-total)
        self._say(
            f"negative mean = {_show(loss)} / {count} = {_show(loss / count)} {unit.name}\n", "bold"
        )
        if len(impossible := np.unique(sample[logs == -math.inf])):
            names = listed(self._problem.names[outcome] for outcome in impossible)
            self._say(f"q gave probability 0 to {names}, which happened: the loss is infinite.\n")

    def _outcomes(self) -> None:
        """Print each outcome's part of the entropy, or of the cross-entropy and the KL."""
        problem, base = self._problem, self._unit.base
        outcomes, p = np.arange(len(self._names)), problem.probabilities(problem.p)
        own = surprisals = nl.cross_entropy(nl.Labels(outcomes), problem.p, base=base)
        columns = {"p": p}
        if problem.q is not None:
            columns["q"] = problem.probabilities(problem.q)
            surprisals = nl.cross_entropy(nl.Labels(outcomes), problem.q, base=base)
        columns[f"surprisal = -log {list(columns)[-1]}"] = surprisals
        columns["contribution = p × surprisal"] = p * np.where(p > 0, surprisals, 0)
        if problem.q is not None:
            # Surprisals that agree to the last digits differ only by their rounding.
            differs = (p > 0) & ~np.isclose(surprisals, own, rtol=1e-15, atol=0)
            columns["KL term"] = p * np.subtract(surprisals, own, out=0 * p, where=differs)
        self._table(columns)
        self._say()

    def _split(self) -> None:
        problem, (unit, base) = self._problem, self._unit
        if problem.q is None:
            self._say(f"H(p) = {_show(nl.entropy(problem.p, base=base))} {unit}", "bold")
            return
        total, entropy, kl = map(
            _show, nl.decompose(problem.truth, problem.q, reduction="mean", base=base)
        )
        self._say(f"H(p, q) = H(p) + KL(p‖q)\n{total} = {entropy} + {kl} {unit}", "bold")

    def _descent(self, descent: Descent) -> None:
        sample, unit, last = self._problem.sample, self._unit, len(descent.losses) - 1
        self._say("From equal logits z, each step subtracts the gradient q - p from z.")
        if last > PLAIN_STEPS:
            self._say(
                f"That is slow for rare outcomes, so after step {PLAIN_STEPS} each one's gradient "
                "is divided by max(p, q)."
            )
        steps = [*(step for step in _SHOWN_STEPS if step < last), last]
        shown = [self._names[outcome] for outcome in descent.followed[:_MOST_FITTED]]
        heading = [f"{kind}({name})" for kind in ("q", "grad") for name in shown]
        histories = [history[:, :_MOST_FITTED] for history in (descent.q, descent.gradients)]
        table = np.column_stack([unit.convert(descent.losses), *histories])
        rows = [[str(step), *(f"{x:z.6f}" for x in table[step])] for step in steps]
        self._say()
        self._terminal.table(["step", "loss", *heading], rows)
        if len(shown) < len(self._names):
            self._say(f"  (the {len(shown)} likeliest of {len(self._names):,} outcomes)")
        self._say()
        z = descent.logits
        self._table({"p": descent.p, "logit z": z, "fitted q": nl.softmax(z)})
        if not descent.p.all():
            self._say("\nWhere p is 0, q only approaches it: no finite logit gives 0.")
        entropy = f"{_show(nl.entropy(descent.p, base=unit.base))} {unit.name}"
        self._say(
            f"\nAfter {counted(last, 'step')}, q is p and the loss is H(p) = {entropy}.", "bold"
        )
        if sample is not None and descent.p.max() < 1:
            best = _from_log(-len(sample) * float(nl.entropy(descent.p)))
            self._say(f"No single q gives this sample a likelihood above {best}.")

    def _table(self, columns: dict[str, Array]) -> None:
        rows = [
            [name, *map(_show, row)]
            for name, *row in zip(self._names, *columns.values(), strict=True)
        ]
        self._terminal.table(["outcome", *columns], rows)


def _chain(terms: Sequence[str], operator: str, count: int) -> str:
    """The first few of `count` terms joined by an operator, and "=". Nothing for a lone term."""
    shown = [*terms[:_MOST_TERMS], *["..."] * (count > _MOST_TERMS)]
    return f"{operator.join(shown)} = " if count > 1 else ""


def _from_log(log: float) -> str:
    """Write the probability that has this natural logarithm, even if no float can hold it."""
    if log > -700 or log == -math.inf:
        return f"{math.exp(log):.6g}"
    if log < -1e8:  # the logarithm's own rounding would show in the digits
        return f"exp({log:.6g})"
    return f"{decimal.Decimal(log).exp(decimal.Context(6, Emin=decimal.MIN_EMIN)):g}"
