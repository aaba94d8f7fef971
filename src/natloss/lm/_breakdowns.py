"""A report's figures by model, by group, by document and by position in the window."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate
from natloss._reporting.ranking import rank
from natloss.lm import _alignment
from natloss.lm._corpus import Corpus
from natloss.lm._figures import Sample

if TYPE_CHECKING:
    from natloss._reporting.groups import Groups

_MEANS = ("cross_entropy", "entropy", "accuracy", "kl", "top_agreement", "reference_cross_entropy")
_POSITION_BINS = 16


class Ranker:
    """Ranks the models of some samples by mean KL or, without a `reference`, by bits per byte."""

    def __init__(self, samples: list[Sample], reference: str | None) -> None:
        self._reference = reference
        corpora = [] if reference else [sample.run.text.corpus for sample in samples]
        self._places = list(map(_alignment.places, corpora))

    def ranking(self, samples: list[Sample]) -> list[dict[str, Any]]:
        """The report's `ranking`, for these models on the same part of the text."""
        clusters, models = samples[0].clusters, []
        for sample in samples:
            source = sample.run.source
            figures = sample.figures(self._reference)
            models.append({"name": source.identity.name, "size": source.size, **figures})
        if self._reference:
            weights = clusters.sums(np.ones(len(samples[0].positions)))
            parts = [clusters.sums(sample.values("kl")) for sample in samples]
        else:
            weights = np.maximum(clusters.sums(samples[0].sizes), 1e-100)
            parts = list(self._bits(samples, weights.sum()))
        # A model that gives NaN, as a damaged file does, could not be the best.
        parts = [np.where(np.isnan(part), np.inf, part) for part in parts]

        def difference(own: int, other: int) -> Estimate:
            with np.errstate(all="ignore"):
                return intervals.estimate((parts[own] - parts[other]) / weights, weights, None)

        return rank(models, [float(part.sum() / weights.sum()) for part in parts], difference)

    def _bits(self, samples: list[Sample], size: float) -> Iterator[Array]:
        """Each model's bits in each of the first's clusters, scaled to a text of `size` bytes."""
        edges = self._places[0][samples[0].positions[samples[0].clusters.edges]]
        for sample, places in zip(samples, self._places, strict=True):
            members = np.searchsorted(edges[1:], places[sample.positions], "right")
            nats = np.bincount(members, sample.values("cross_entropy"), len(edges))
            # Templates may differ by a space or so.
            yield nats / math.log(2) * size / max(sample.sizes.sum(), 1e-100)


def groups_of(corpus: Corpus, by: str | None) -> Groups | None:
    """The groups of `--by`, each with the numbers of its documents. Refuses too many."""
    if by is None:
        return None
    from natloss._reporting import groups  # noqa: PLC0415 - polars is slow to import

    found, numbers = groups.split(corpus.groups, by), np.array(corpus.numbers)
    return found._replace(rows=[numbers[rows] for rows in found.rows])


def by_group(
    samples: list[Sample], groups: Groups, reference: str | None, ranker: Ranker | None
) -> list[dict[str, Any]]:
    """The report's `by_group`. A group with no token scored is left out."""
    found, splits = [], (_split(sample, groups) for sample in samples)
    for name, *positions in zip(groups.names, *splits, strict=True):
        if all(map(len, positions)):
            parts = [Sample(s.run, at) for s, at in zip(samples, positions, strict=True)]
            figures = parts[0].figures(reference)
            figures["small"] = figures["documents"] < intervals.ENOUGH_UNITS
            found.append({"group": name, **figures, "ranking": ranker and ranker.ranking(parts)})
    return found


def _split(sample: Sample, groups: Groups) -> list[Array]:
    """The positions of a sample's tokens in each group."""
    codes = {n: code for code, numbers in enumerate(groups.rows) for n in numbers.tolist()}
    numbers = sample.run.text.corpus.numbers
    members = np.repeat([codes[numbers[k]] for k in sample.documents], sample.lengths)
    stops = np.bincount(members, minlength=len(groups.names)).cumsum()
    return np.split(sample.positions[members.argsort(kind="stable")], stops[:-1])


def by_document(samples: list[Sample]) -> dict[str, list[Any]]:
    """The columns of `Report.by_document`, with a row for each model and document."""
    table: dict[str, list[Any]] = {}
    for sample in samples:
        corpus, lengths = sample.run.text.corpus, sample.lengths
        edges = lengths.cumsum() - lengths
        keys = _MEANS if len(sample.run.measures.kl) else _MEANS[:3]
        sums = {key: np.add.reduceat(sample.values(key), edges, dtype=float) for key in keys}
        sizes = np.add.reduceat(sample.sizes, edges)
        with np.errstate(all="ignore"):
            bits = sums["cross_entropy"] / math.log(2) / sizes
        columns = {
            "name": [sample.run.source.identity.name] * len(lengths),
            "document": [corpus.names[k] for k in sample.documents],
            "group": [corpus.groups[k] for k in sample.documents],
            "tokens": lengths.tolist(),
            "bytes": sizes.tolist(),
            "bits_per_byte": bits.tolist(),
            **{key: (total / lengths).tolist() for key, total in sums.items()},
        }
        for key, column in columns.items():
            table.setdefault(key, []).extend(column)
    return table


def by_position(sample: Sample) -> dict[str, Any]:
    """A model's mean loss and any KL, in bins of the number of tokens that it had read."""
    text, at = sample.run.text, sample.positions
    starts, firsts, _ = np.array(text.windows).T
    read = at - starts[np.searchsorted(firsts, at, "right") - 1]
    bins = (read - read.min()) * _POSITION_BINS // (np.ptp(read) + 1)
    members = np.unique(bins, return_inverse=True)[1]
    keys = ["cross_entropy", *["kl"] * len(sample.run.measures.kl)]
    series = {"position": read} | {key: sample.values(key) for key in keys}
    means = {
        k: (np.bincount(members, v) / np.bincount(members)).tolist() for k, v in series.items()
    }
    return {"name": sample.run.source.identity.name, **means}
