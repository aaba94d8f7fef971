"""Puts a report together from the models' runs, with notices of what went wrong in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from natloss._reporting.display import counted
from natloss._reporting.refusal import Refusal
from natloss.lm import _breakdowns
from natloss.lm._excerpts import Excerpts
from natloss.lm._figures import Sample
from natloss.lm._measuring import Run
from natloss.lm._models import Identity
from natloss.lm._report import Report

if TYPE_CHECKING:
    from natloss._reporting.groups import Groups

# Rounding to half precision leaves a mean KL well below this.
_KL_OF_A_FAULT = 0.01


def report_of(
    runs: list[Run],
    failures: dict[int, str],
    reference: Identity | None,
    groups: Groups | None,
    presentation: dict[str, Any],
    notices: list[str],
) -> Report:
    """The report on the runs that finished or, if none did, on as much as Ctrl-C left of one.

    `failures` says why runs failed, by their indices. It completes `presentation`.
    """
    shown = [run for run in runs if run.is_finished] or [_interrupted(runs, failures)]
    samples = [Sample(run, np.flatnonzero(run.measures.is_scored)) for run in shown]
    name, first = reference and reference.name, samples[0]
    ranker = _breakdowns.Ranker(samples, name) if len(runs) > 1 and shown[0].is_finished else None
    text, excerpts = shown[0].text, Excerpts(shown[0].text.corpus, shown[0].measures)
    notices = [*_omissions(runs, shown, failures), *notices]
    for sample in samples:
        notices += _faults(sample, reference)
    presentation = presentation | excerpts.for_page()
    presentation |= {
        "names": [shown[0].source.identity.name, *([name] if name else [])],
        "context": text.context,
        "stride": text.stride,
        "unit": first.clusters.kind,
        "has_chats": bool(text.corpus.is_markup.any()),
        "has_failures": bool(failures),
        "positions": list(map(_breakdowns.by_position, samples)),
        "documents": _breakdowns.by_document(samples),
    }
    return Report(
        **first.figures(name),
        worst_passages=excerpts.worst_passages() if name else None,
        partial=not all(run.is_finished for run in runs),
        notices=list(dict.fromkeys(notices + first.clusters.notices)),
        start_token=text.corpus.start_token,
        ranking=ranker.ranking(samples) if ranker else None,
        by_group=groups and _breakdowns.by_group(samples, groups, name, ranker),
        _presentation=presentation,
    )


def _interrupted(runs: list[Run], failures: dict[int, str]) -> Run:
    """The run that Ctrl-C stopped part of the way. Raises if there is nothing to report."""
    if len(failures) == len(runs):
        raise Refusal(f"Every model failed. The first: {failures[0]}")
    for index, run in enumerate(runs):
        if index not in failures and run.measures.is_scored.any():
            return run
    raise KeyboardInterrupt


def _omissions(runs: list[Run], shown: list[Run], failures: dict[int, str]) -> Iterator[str]:
    """Notices of the work that was not done."""
    if not shown[0].is_finished:
        done, total = shown[0].measures.is_scored.sum(), int(shown[0].text.corpus.is_target.sum())
        yield f"Stopped after {done:,} of {counted(total, 'token')}."
    unfinished = []
    for index, run in enumerate(runs):
        if index in failures:
            yield f"{run.source.identity.name} failed, and is left out: {failures[index]}"
        elif not run.is_finished and run is not shown[0]:
            unfinished.append(run.source.identity.name)
    if unfinished:
        yield f"Stopped before the end of {', '.join(unfinished)}, which the report leaves out."


def _faults(sample: Sample, reference: Identity | None) -> Iterator[str]:
    """Notices of a loss that is not finite, and of a GGUF file that was converted wrongly."""
    source, text, measures = sample.run
    models = [source.identity, *([reference] if reference else [])]
    for model, is_bad in zip(models, ~np.isfinite(measures.loss) & measures.is_scored, strict=True):
        if is_bad.any():
            fix = "If it overflowed in float16, pass --dtype bfloat16 or float32."
            yield (
                f"The loss of {model.name} is not finite at {counted(int(is_bad.sum()), 'token')}, "
                f"first at {text.corpus.describe(int(is_bad.argmax()))}. "
                + ("The file may be damaged." if model.is_gguf else fix)
            )
    if reference is None or any(model.is_quantised for model in models):
        return
    converted, other = models if models[0].is_gguf else models[::-1]
    if converted.is_gguf and (kl := sample.values("kl").mean()) > _KL_OF_A_FAULT:
        yield (
            f"{converted.name} is not quantised, yet its mean KL with {other.name} is {kl:.2g} "
            "nats, far more than rounding explains. If the two are one model, it was converted "
            "wrongly, and so is every file made from it. Compare its settings, such as "
            "rope.freq_base, with the original's config.json."
        )
