"""Runs `natloss explain`."""

from __future__ import annotations

import json
import math
import sys
from pathlib import Path
from typing import Any

import natloss as nl
from natloss._reporting import output
from natloss._reporting.display import Unit, quoted
from natloss._reporting.refusal import Refusal
from natloss.cli._explain import drawing, fitting, repairs
from natloss.cli._explain.problem import Problem, Request, read
from natloss.cli._explain.working import Working


def run(
    lists: list[str],
    *,
    observed: str | None,
    logits: bool,
    binary: bool,
    fit: bool,
    bits: bool,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Print the working for an entropy, a cross-entropy, a likelihood or a fit."""
    for text in [*lists, observed or ""]:
        if text.startswith("--"):
            problem = (
                "--observed needs outcomes before" if text is observed else "there is no option"
            )
            raise Refusal(f"{problem} {quoted(text)}. See natloss explain --help.")
    flags = ["--fit"] * fit + ["--bits"] * bits + ["--json"] * as_json
    flags += [] if plot is None else ["--plot", str(plot)]
    request = Request(tuple(lists), observed, logits, binary, tuple(flags))
    try:
        found = read(request)
    except Refusal as refusal:
        raise Refusal(" ".join([str(refusal), *repairs.suggestions(request)])) from None
    descent = fitting.descend(found.probabilities(found.p)) if fit else None
    if plot is not None:
        drawing.draw(plot, found, descent, Unit.of(bits))
    if as_json:
        sys.stderr.writelines(f"{note}\n" for note in found.notes)
        print(json.dumps(output.as_json(_figures(found, descent)), indent=2, allow_nan=False))
    else:
        Working(found, Unit.of(bits)).print(descent)


def _figures(problem: Problem, descent: fitting.Descent | None) -> dict[str, Any]:
    """What `--json` prints. The figures are those of Q or, without one, of the fit."""
    figures: dict[str, Any] = dict.fromkeys(
        ["likelihood", "log_likelihood", "cross_entropy", "entropy", "kl_divergence", "fitted"]
    )
    q = problem.q
    if descent is not None:
        fitted = nl.softmax(descent.logits).tolist()
        figures["fitted"] = dict(zip(problem.names, fitted, strict=True))
        q = nl.Logits(descent.logits) if q is None else q
    if q is None:
        return figures | {"entropy": float(nl.entropy(problem.p))}
    if problem.sample is not None:
        log = float(nl.log_likelihood(nl.Labels(problem.sample), q, reduction="sum"))
        figures |= {"likelihood": math.exp(log), "log_likelihood": log}
    parts = nl.decompose(problem.truth, q, reduction="mean")
    return figures | {name: float(value) for name, value in parts._asdict().items()}
