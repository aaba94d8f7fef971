"""Prints the steps of `natloss explain`."""

from __future__ import annotations

import io
import math
import re
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import natloss as nl
from natloss._kernels.protocol import SUM_TOLERANCE, Array
from natloss._reporting import extras, output
from natloss._reporting.display import Unit, number, printable, quoted
from natloss._reporting.refusal import Refusal
from natloss.cli._terminal import Terminal

_show = partial(number, decimals=6)


def run(p_text: str, q_text: str | None, *, logits: bool, bits: bool, plot: Path | None) -> None:
    """Print the working for an entropy or, with Q, a cross-entropy."""
    unit, terminal = Unit.of(bits), Terminal()
    name = "P" if q_text is None else "Q"
    given = _read("P", p_text, is_logits=logits and q_text is None)
    predicted = given if q_text is None else _read("Q", q_text, is_logits=logits)
    if len(given) != len(predicted):
        raise Refusal(f"P has {len(given)} outcomes and Q has {len(predicted)}. Give both as many.")
    q = nl.Logits(predicted) if logits else nl.Probs(predicted)
    p = q if q_text is None else nl.Probs(given)
    if plot is not None:
        _draw(plot, p, q, unit)

    if logits:
        _print_softmax(terminal, predicted, name.lower())
    for label, values in {"P": given, name: predicted}.items():
        if not (logits and label == name) and abs(values.sum() - 1) > 1e-9:
            terminal.say(f"{label} sums to {values.sum():.6g}, and is divided by that.\n")
    outcomes = nl.Labels(np.arange(len(given)))
    shares, surprisals = nl.pmf(outcomes, p), nl.cross_entropy(outcomes, q, base=unit.base)
    columns = {"p": shares} | ({} if q_text is None else {"q": nl.pmf(outcomes, q)})
    columns[f"surprisal = -log {name.lower()}"] = surprisals
    columns["contribution = p × surprisal"] = shares * np.where(shares > 0, surprisals, 0)
    _print_columns(terminal, columns)

    total, entropy, kl = map(_show, nl.decompose(p, q, base=unit.base))
    if q_text is None:
        terminal.say(f"\nH(p) = {entropy} {unit.name}", "bold")
    else:
        terminal.say(f"\nH(p, q) = H(p) + KL(p‖q)\n{total} = {entropy} + {kl} {unit.name}", "bold")


def _read(name: str, text: str, *, is_logits: bool) -> Array:
    """Parse a list of probabilities or logits as typed, and refuse one that is neither."""
    if text.startswith("--"):
        raise Refusal(f"there is no option {quoted(text)}. See natloss explain --help.")
    values = np.array(
        [_number(name, part) for part in re.split(r"\s*,\s*|\s+", text.strip("[]() "))]
    )
    if is_logits:
        if not math.isfinite(values.max()):
            raise Refusal(f"{name} has a logit of +inf, or only -inf. Give finite logits.")
        return values
    fix = "If these are logits, pass --logits, which applies to the last list."
    if values.min() < 0:
        raise Refusal(f"{name} holds {values.min():.6g}, which is not a probability. {fix}")
    if abs((total := sum(values.tolist())) - 1) > SUM_TOLERANCE:
        raise Refusal(f"{name} sums to {total:.6g}, not 1. Give every outcome's probability. {fix}")
    return values


def _number(name: str, text: str) -> float:
    try:
        value = float(Fraction(text)) if "/" in text else float(text.removesuffix("%"))
    except (ValueError, ArithmeticError):
        value = math.nan
    if math.isnan(value):
        raise Refusal(f"{quoted(text)} in {name} is not a number. Write it as 0.2,0.8 or 1/5,4/5.")
    return value / 100 if text.endswith("%") else value


def _print_softmax(terminal: Terminal, z: Array, name: str) -> None:
    with np.errstate(all="ignore"):
        shifted = z - z.max()
        masses = np.exp(shifted)
    _print_columns(
        terminal,
        {
            "logit z": z,
            "z - max": shifted,
            "exp(z - max)": masses,
            f"softmax {name}": nl.softmax(z),
        },
    )
    steps = f"{_show(z.max())} + ln {_show(masses.sum())} = {_show(nl.logsumexp(z))}"
    terminal.say(f"\nlog-sum-exp = max + ln Σ exp(z - max) = {steps}")
    terminal.say(f"-ln {name} = log-sum-exp - z\n")


def _print_columns(terminal: Terminal, columns: dict[str, Array]) -> None:
    rows = [[str(n), *map(_show, row)] for n, row in enumerate(zip(*columns.values(), strict=True))]
    terminal.table(["outcome", *columns], rows)


def _draw(path: Path, p: Any, q: Any, unit: Unit) -> None:
    """Write a picture of the two distributions, beside the parts of their cross-entropy."""
    output.check_destination(path)
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise Refusal(f"{printable(path)}: end the name in .png, .svg or .pdf.")
    extras.require("matplotlib", needed_by="--plot")
    from matplotlib.figure import Figure  # noqa: PLC0415

    from natloss import plot  # noqa: PLC0415

    figure, image = Figure(figsize=(8, 3.6), layout="constrained"), io.BytesIO()
    bars, split = figure.subplots(1, 2, width_ratios=[3, 2])
    outcomes = np.arange(p.shape[0])
    for offset, name, each in [(0, "p", p)] if p is q else [(-0.2, "p", p), (0.2, "q", q)]:
        bars.bar(
            outcomes + offset,
            nl.pmf(nl.Labels(outcomes), each),
            0.4,
            label=name,
            color="C0" if name == "p" else "C2",
        )
    bars.set(xlabel="outcome", ylabel="probability", xticks=outcomes[:: len(outcomes) // 20 + 1])
    bars.legend(frameon=False)
    plot.decomposition(p, q, base=unit.base, ax=split)
    figure.savefig(image, format=kind, dpi=150)
    output.write(path, image.getvalue())
