"""Picks stretches of the text to show: a sample, and the passages where two models differ most."""

from __future__ import annotations

from itertools import islice, pairwise
from typing import Any

import numpy as np

from natloss.lm._corpus import Corpus
from natloss.lm._measuring import TokenMeasures

_PASSAGES = 10
# A passage leads up to the token that moved most, as that is what the models had read.
_BEFORE, _AFTER = 16, 4
_SAMPLED_TOKENS, _SAMPLED_DOCUMENTS = 2000, 5


class Excerpts:
    """The text that a report shows, valued by KL or, without a reference, by surprisal."""

    def __init__(self, corpus: Corpus, measures: TokenMeasures) -> None:
        self._corpus, self._is_scored = corpus, measures.is_scored
        self._values = (measures.kl if len(measures.kl) else measures.loss)[0]
        self._peaks = self._find_peaks() if len(measures.kl) else []

    def worst_passages(self) -> list[dict[str, Any]]:
        """The tokens of highest KL with the text around them, as the report lists them."""
        return list(map(self._describe, self._peaks))

    def for_page(self) -> dict[str, list[dict[str, Any]]]:
        """The start of the first few documents and the worst passages, token by token."""
        spans = pairwise(self._corpus.starts)
        begun = (range(start, stop) for start, stop in spans if self._is_scored[start:stop].any())
        chosen = list(islice(begun, _SAMPLED_DOCUMENTS))
        return {
            "sample": [self._valued(self._head(s, _SAMPLED_TOKENS // len(chosen))) for s in chosen],
            "passages": [self._valued(self._around(peak)) for peak in self._peaks],
        }

    def _head(self, span: range, most: int) -> range:
        """A document's first scored tokens, with the end of any prompt that is before them."""
        scored = np.flatnonzero(self._is_scored[span.start : span.stop])
        start = max(int(scored[0]) - most // 4, 0)
        return span[start : scored[scored < start + most][-1] + 1]

    def _find_peaks(self) -> list[int]:
        """The tokens of highest KL, but none that is close to a higher one."""
        kl = np.where(self._is_scored & ~np.isnan(self._values), self._values, 0)
        peaks: list[int] = []
        while len(peaks) < _PASSAGES and kl[peak := int(kl.argmax())] > 0:
            peaks.append(peak)
            kl[self._around(peak, _BEFORE + _AFTER, _BEFORE + _AFTER)] = 0
        return peaks

    def _around(self, peak: int, before: int = _BEFORE, after: int = _AFTER) -> range:
        start, stop = self._corpus.starts[self._corpus.document_at(peak) :][:2]
        return range(max(peak - before, start), min(peak + after + 1, stop))

    def _describe(self, peak: int) -> dict[str, Any]:
        corpus, passage = self._corpus, self._around(peak)
        document = corpus.document_at(peak)
        return {
            "document": corpus.names[document],
            "position": peak - int(corpus.starts[document]),
            "kl": float(self._values[peak]),
            "before": corpus.text_of(passage.start, peak),
            "token": corpus.text_of(peak, peak + 1),
            "after": corpus.text_of(peak + 1, passage.stop),
        }

    def _valued(self, span: range) -> dict[str, Any]:
        """Each token's text and value. Those that share a character, or have none, are summed."""
        corpus, tokens, value = self._corpus, [], None
        for position in span:
            if self._is_scored[position]:
                value = (value or 0.0) + float(self._values[position])
            if text := corpus.text_of(position, position + 1):
                tokens.append((text, value))
                value = None
        return {"document": corpus.names[corpus.document_at(span.start)], "tokens": tokens}
