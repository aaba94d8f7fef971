"""Picks stretches of the text to show: a sample, and the passages where two models differ most."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from natloss.lm._corpus import Corpus
from natloss.lm._measuring import Tally
from natloss.lm._report_data import Excerpt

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


def peaks(corpus: Corpus, tally: Tally) -> list[int]:
    """The tokens of highest KL, but none that is close to a higher one."""
    kl = np.where(tally.is_scored & ~np.isnan(tally.kl), tally.kl, 0)
    found: list[int] = []
    while len(found) < _PASSAGES and kl[peak := int(kl.argmax())] > 0:
        found.append(peak)
        near = around(corpus, peak, after=_BEFORE + _AFTER, before=_BEFORE + _AFTER)
        kl[near.start : near.stop] = 0
    return found


def around(corpus: Corpus, peak: int, before: int = _BEFORE, after: int = _AFTER) -> range:
    start, stop = corpus.starts[corpus.document_at(peak) :][:2]
    return range(max(peak - before, start), min(peak + after + 1, stop))


def described(corpus: Corpus, tally: Tally, peak: int) -> dict[str, Any]:
    document, passage = corpus.document_at(peak), around(corpus, peak)
    return {
        "document": corpus.names[document],
        "position": peak - int(corpus.starts[document]),
        "kl": float(tally.kl[peak]),
        "before": _text(corpus, passage.start, peak),
        "token": _text(corpus, peak, peak + 1),
        "after": _text(corpus, peak + 1, passage.stop),
    }


def shaded(corpus: Corpus, tally: Tally, span: range) -> Excerpt:
    """Each token's text and value. Those that share a character, or have no text, are summed."""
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
