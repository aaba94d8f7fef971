"""Lines up one text as several tokenizers have cut it, so that their losses can be paired."""

from __future__ import annotations

from functools import reduce

import numpy as np

from natloss._kernels.protocol import Array
from natloss._reporting.refusal import Refusal
from natloss.lm._corpus import Corpus

# More bytes than any document has.
_DOCUMENT_BYTES = 2**36


def places(corpus: Corpus) -> Array:
    """Where each token starts, as a number that rises through the text under any tokenizer."""
    sizes, lengths = corpus.bytes_at(np.arange(len(corpus.ids))), np.diff(corpus.starts)
    before = sizes.cumsum() - sizes
    origins = np.array(corpus.numbers, np.int64) * _DOCUMENT_BYTES - before[corpus.starts[:-1]]
    found: Array = before + origins.repeat(lengths)
    return found


def common_targets(corpora: list[Corpus]) -> list[Array]:
    """For each corpus, the targets that lie in the text that all of them score.

    One tokenizer may leave a document's first word unscored, where another adds a start token. And
    each reaches `max_tokens` at a place of its own.
    """
    starts = list(map(places, corpora))
    stops = [s + c.bytes_at(np.arange(len(s))) for s, c in zip(starts, corpora, strict=True)]
    spans = list(zip(corpora, starts, stops, strict=True))
    edges = [np.union1d(start[c.is_target], stop[c.is_target]) for c, start, stop in spans]
    common = reduce(np.intersect1d, edges)
    lasts = [stop[-1] for corpus, _, stop in spans if corpus.is_cut]
    end = common[common <= min(lasts)].max(initial=0) if lasts else np.inf
    # Each document counts from the first edge that all share, if there is one more.
    _, firsts, counts = np.unique(common // _DOCUMENT_BYTES, return_index=True, return_counts=True)
    lows = common[firsts[(counts > 1) & (common[firsts] < end)]]
    if not len(lows):
        raise Refusal("The tokenizers have no stretch of this text in common. Give a longer one.")
    targets = []
    for corpus, start, stop in spans:
        low = lows[np.searchsorted(lows, start, "right") - 1]
        is_inside = (low <= start) & (low // _DOCUMENT_BYTES == start // _DOCUMENT_BYTES)
        targets.append(corpus.is_target & is_inside & (start < end) & (stop <= end))
    return targets
