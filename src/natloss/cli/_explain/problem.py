"""Works out what the arguments of `natloss explain` mean, and refuses those that mean nothing."""

from __future__ import annotations

import math
import re
import shlex
from dataclasses import dataclass, replace

import numpy as np

import natloss as nl
from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting.display import counted, printable, quoted
from natloss._reporting.refusal import Refusal
from natloss.cli._explain import matching, parsing
from natloss.cli._explain.parsing import Numbers


@dataclass(frozen=True)
class Request:
    """The arguments, as typed."""

    lists: tuple[str, ...]
    observed: str | None
    logits: bool
    binary: bool
    #: The flags that do not change how the lists are read.
    flags: tuple[str, ...]

    def command(self) -> str:
        """The command line that makes this request."""
        words = ["natloss", "explain"]
        if self.observed is not None:
            words += ["--observed", ",".join(parsing.items(self.observed))]
        words += [*self.lists, *["--logits"] * self.logits, *["--binary"] * self.binary]
        return printable(shlex.join([*words, *self.flags]))


@dataclass(frozen=True)
class Problem:
    """The distributions to explain, over the outcomes in `names`."""

    names: list[str]
    #: The truth, or the sample's frequencies.
    p: nl.Probs | nl.Logits
    #: One distribution, or a row for each observation.
    q: nl.Probs | nl.Logits | None
    #: The values of the side that was given as logits.
    logits: Array | None
    #: Each observation's position in `names`.
    sample: Array | None
    #: Sentences that say how the arguments were read.
    notes: list[str]

    @property
    def has_q_for_each(self) -> bool:
        return self.q is not None and len(self.q.shape) == 2

    @property
    def truth(self) -> nl.Probs | nl.Logits | nl.Labels:
        """What q is measured against: p or, if each observation has its own q, the sample."""
        return nl.Labels(self.sample) if self.sample is not None and self.has_q_for_each else self.p

    def probabilities(self, side: nl.Probs | nl.Logits) -> Array:
        """Each outcome's probability under one distribution."""
        return np.asarray(nl.pmf(nl.Labels(np.arange(len(self.names))), side))


def read(request: Request) -> Problem:
    """The problem that a request states. Raises `Refusal` if it states none."""
    notes = [
        f"{text} is too small for a float, and was read as 0. Give logarithms with --logits."
        for text in re.findall(r"[\d.]+[eE]-\d{3,}", " ".join(request.lists))
        if not request.logits and parsing.value_of(text) == 0
    ]
    if request.observed is not None:
        return _of_sample(request, parsing.outcomes(request.observed), notes)
    if not request.lists:
        raise Refusal("give probabilities, as in 1,0 0.8,0.2, or a sample, as in --observed H,T,H.")
    first = parsing.items(request.lists[0])
    is_sample = len(first) == 1 or request.binary
    if len(request.lists) == 2 and is_sample and all(map(parsing.could_be_outcome, first)):
        meant = replace(request, observed=request.lists[0], lists=request.lists[1:])
        notes.append(f"P was read as the outcome that happened, as in `{meant.command()}`.")
        return _of_sample(meant, parsing.outcomes(request.lists[0]), notes)
    if len(request.lists) > 2:
        raise Refusal(
            f"there are {len(request.lists)} lists. Give P, or P and Q, each with commas."
        )
    return _of_lists(request, notes)


def _of_lists(request: Request, notes: list[str]) -> Problem:
    """The problem of P alone, or of P and Q."""
    sides = {
        side: parsing.numbers(side, text) for side, text in zip("PQ", request.lists, strict=False)
    }
    last = list(sides)[-1]
    is_logits = {side: request.logits and side == last for side in sides}
    if all(len(given.values) == 1 for given in sides.values()):
        if last == "Q" and not request.logits and sides["P"].values[0] + sides["Q"].values[0] == 1:
            notes.append(f"For one list, leave no space: {printable(','.join(request.lists))}.")
        name = next((given.names[0] for given in sides.values() if given.names), None)
        for side, given in sides.items():
            yes = given.names[0] if given.names else name or "1"
            names = [f"not {yes}" if name else "0", yes]
            sides[side] = _yes_or_no(side, names, given.values[0], is_logits[side])
            notes.append(_lone_note(side, names, is_logits[side]))
    elif request.binary:
        raise Refusal("--binary takes outcomes and their forecasts, as in 1,0,1 0.9,0.2,0.6.")
    for side, given in sides.items():
        _check(side, given.values, is_logits[side], notes)
    p, q = sides["P"], sides[last]
    names = q.names or p.names or _numbered(p)
    if p.names and q.names:
        p = matching.in_order(p, names, "Q")
    elif len(p.values) != len(q.values):
        sizes = f"P has {counted(len(p.values), 'outcome')} and Q has {len(q.values)}"
        raise Refusal(f"{sizes}. Give both as many.")
    values = np.array(q.values)
    wrapped = nl.Logits(values) if request.logits else nl.Probs(values)
    logits = values if request.logits else None
    if last == "P":
        return Problem(names, wrapped, None, logits, None, notes)
    return Problem(names, nl.Probs(p.values), wrapped, logits, None, notes)


def _of_sample(request: Request, words: list[str], notes: list[str]) -> Problem:
    """The problem of the sample `words`, with any Q that the request gives for it."""
    seen, logits = list(dict.fromkeys(words)), None
    q: nl.Probs | nl.Logits | None = None
    if request.lists:
        rows = _forecasts(request, words, notes)
        if len(rows) not in (1, len(words)):
            sizes = f"{len(rows)} forecasts for {counted(len(words), 'observation')}"
            raise Refusal(f"there are {sizes}. Give one Q for all, or one for each.")
        names = rows[0].names or _numbered(rows[0])
        values = np.array([matching.in_order(row, names, "the first Q").values for row in rows])
        values = values[0] if len(rows) == 1 else values
        q, logits = (nl.Logits(values), values) if request.logits else (nl.Probs(values), None)
    elif request.binary:
        names = matching.no_and_yes(seen)
    else:
        names = sorted(seen, key=float) if all(map(str.isdecimal, seen)) else seen
        if len(words) == 1:
            notes.append(f"{quoted(words[0])} was read as one outcome. Put commas between several.")
        if len(set(map(matching.plain, seen))) < len(seen):
            notes.append("Outcomes that differ only in spelling, as H and h do, are counted apart.")
    sample = np.array(matching.positions(words, names, "Q"))
    frequencies = np.bincount(sample, minlength=len(names)) / len(sample)
    return Problem(names, nl.Probs(frequencies), q, logits, sample, notes)


def _forecasts(request: Request, words: list[str], notes: list[str]) -> list[Numbers]:
    """Each Q that is given for the sample `words`."""
    seen = list(dict.fromkeys(words))
    rows = [parsing.numbers("Q", text) for text in parsing.rows(request.lists)]
    if request.binary or all(len(row.values) == 1 for row in rows):
        named = {name for row in rows for name in row.names}
        if len(named) > 1:
            raise Refusal("yes-or-no forecasts must all be for one outcome. Name only that one.")
        names = matching.no_and_yes(seen, *named)
        if not request.binary or names != ["0", "1"]:
            notes.append(_lone_note("Q", names, request.logits))
        return [_yes_or_no("Q", names, x, request.logits) for row in rows for x in row.values]
    for number, row in enumerate(rows, 1):
        side = "Q" if len(rows) == 1 else f"Q number {number}"
        _check(side, row.values, request.logits, notes)
        if len(row.values) != len(rows[0].values):
            raise Refusal(f"{side} and the first have unequal lengths. List every outcome in each.")
    if rows[0].names:
        return rows
    if "0" not in seen:
        notes.append("Q's outcomes have no names, so they are numbered from 0.")
    elif len(rows) == 1 and set(seen) <= {"0", "1"} and len(rows[0].values) == len(words):
        notes.append("Q was read as one distribution. For yes-or-no forecasts, add --binary.")
    return rows


def _yes_or_no(side: str, names: list[str], value: float, is_logit: bool) -> Numbers:
    """The two-outcome list for one probability, or one log-odds, of the second outcome."""
    if is_logit:
        return Numbers(names, [0, value] if value < math.inf else [-math.inf, 0])
    if not 0 <= value <= 1:
        raise Refusal(f"{side} holds {value:.12g}, which is not a probability.")
    return Numbers(names, [1 - value, value])


def _lone_note(side: str, names: list[str], is_logit: bool) -> str:
    no, yes = map(printable, names)
    kind = "log-odds" if is_logit else "probability"
    return f"{side} was read as the {kind} of outcome {yes}, against outcome {no}."


def _check(side: str, values: list[float], is_logits: bool, notes: list[str]) -> None:
    """Refuse a list that is not a distribution, and note one that is only nearly so."""
    if is_logits:
        if not math.isfinite(max(values)):
            raise Refusal(f"{side} has a logit of +inf, or only -inf. Give finite logits.")
    elif min(values) < 0:
        raise Refusal(f"{side} holds {min(values):.6g}, which is not a probability.")
    elif abs((total := sum(values)) - 1) > SUM_TOLERANCE:
        raise Refusal(f"{side} sums to {total:.6g}, not 1. Give every outcome's probability.")
    elif abs(total - 1) > 1e-9:
        notes.append(f"{side} sums to {total:.6g}, and is divided by that.")


def _numbered(given: Numbers) -> list[str]:
    return [str(position) for position in range(len(given.values))]
