"""Picks stretches of the text to show: a sample, and the passages where two models differ most."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from natloss.lm._corpus import Corpus
from natloss.lm._measuring import Tally
from natloss.lm._report import Excerpt

_PASSAGES = 10
# A passage leads up to the token that moved most, as that is what the models had read.
_BEFORE, _AFTER = 16, 4
_SAMPLED_TOKENS, _SAMPLED_DOCUMENTS = 2000, 5


def sample(corpus: Corpus, tally: Tally) -> list[range]:
    """The start of each of the first few documents."""
    spans = map(range, corpus.starts[:-1], corpus.starts[1:])
    chosen = list(islice((s for s in spans if tally.is_scored[s.start + 1]), _SAMPLED_DOCUMENTS))
    starts = [span[: _SAMPLED_TOKENS // len(chosen)] for span in chosen]
    return [s[: 1 + np.flatnonzero(tally.is_scored[s.start : s.stop])[-1]] for s in starts]


def worst_passages(corpus: Corpus, tally: Tally) -> list[range]:
    """Around the tokens of highest KL, but none around a token that an earlier passage shows."""
    kl = np.where(tally.is_scored, tally.kl, 0)
    kl[np.isnan(kl)] = 0
    found: list[range] = []
    while len(found) < _PASSAGES and kl[peak := int(kl.argmax())] > 0:
        document = corpus.document_at(peak)
        start = max(peak - _BEFORE, corpus.starts[document])
        found.append(range(start, min(peak + _AFTER + 1, corpus.starts[document + 1])))
        # Nor around one whose passage would hold this peak.
        kl[start : min(peak + _BEFORE + 1, corpus.starts[document + 1])] = 0
    return found


def described(corpus: Corpus, tally: Tally, passage: range) -> dict[str, Any]:
    document = corpus.document_at(passage.start)
    peak = passage[int(np.nanargmax(tally.kl[passage.start : passage.stop]))]
    return {
        "document": corpus.names[document],
        "position": peak - int(corpus.starts[document]),
        "kl": float(tally.kl[peak]),
        "before": _text(corpus, passage.start, peak),
        "token": _text(corpus, peak, peak + 1),
        "after": _text(corpus, peak + 1, passage.stop),
    }


def shaded(corpus: Corpus, tally: Tally, span: range) -> Excerpt:
    """Tokens that share a character, or have no text, are shown as one with their sum."""
    values = tally.kl if len(tally.kl) else tally.loss
    tokens: list[tuple[str, float | None]] = []
    value = None
    for position in span:
        if tally.is_scored[position]:
            value = (value or 0.0) + float(values[position])
        if text := _text(corpus, position, position + 1):
            tokens.append((text, value))
            value = None
    return Excerpt(document=corpus.names[corpus.document_at(span.start)], tokens=tokens)


def _text(corpus: Corpus, start: int, stop: int) -> str:
    """A character belongs to the token that completes it."""
    low, high = (_character_start(corpus.text, int(corpus.offsets[k])) for k in (start, stop))
    return corpus.text[low:high].decode(errors="ignore")


def _character_start(text: bytes, offset: int) -> int:
    while 0 < offset < len(text) and text[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset
