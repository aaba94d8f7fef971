"""Makes a `TopK` of a distribution."""

from __future__ import annotations

import operator

from natloss import _engine
from natloss._distributions import TopK, pairing
from natloss._distributions.options import call_of
from natloss._measures.arguments import Distribution


def top_k(q: Distribution, k: int) -> TopK:
    """The k likeliest classes of each row, likeliest first, with the exact mass of the rest.

    The result has the attributes `log_probs`, `indices` and `rest`, and no gradient. Which of
    several tied classes it lists is not specified.

    >>> teacher = top_k([0.1, 0.6, 0.05, 0.25], 2)
    >>> teacher.indices, np.exp(teacher.log_probs).round(12), np.exp(teacher.rest).round(12)
    (array([1, 3]), array([0.6 , 0.25]), np.float64(0.15))
    """
    scores = pairing.as_scores(q, "q")
    pair = pairing.of_one(scores, "q")
    if isinstance(k, bool) or not (isinstance(k, int) or hasattr(k, "__index__")):
        raise TypeError(f"k must be an integer, not {k!r:.60}.")
    k = k if isinstance(k, int) else operator.index(k)  # under `torch.compile` it may be symbolic
    if not 1 <= k <= scores._rows_shape[-1]:
        raise ValueError(f"k must be from 1 to the {scores._rows_shape[-1]} classes of q, not {k}.")
    log_probs, indices, rest = _engine.select(*call_of("log_softmax", pair), k)
    return TopK(log_probs, indices, rest=rest)._changed(_names=scores._rows_names or None)
