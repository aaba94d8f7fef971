"""What a model says of the classes that were observed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from natloss import _engine
from natloss._distributions import pairing
from natloss._distributions.options import call_of
from natloss._kernels.protocol import Reduction
from natloss._measures.arguments import Distribution, Observed


@dataclass(frozen=True, eq=False)
class Summary:
    """What `summarize` gives for each row. An ignored row has 0 in the first three fields."""

    #: log q[y]
    log_prob: Any
    #: H(q)
    entropy: Any
    #: Of the logits after cap and temperature; for probabilities and counts, the log of their sum.
    logsumexp: Any
    #: The likeliest class, the first on a tie. -1 in an ignored or NaN row.
    top_class: Any


def log_likelihood(
    y: Observed,
    q: Distribution,
    *,
    sample_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    base: float | None = None,
) -> Any:
    """log q[y] for each observation; with `reduction="sum"`, a data set's log-likelihood.

    Args:
        y: Labels of shape (...), or one-hot rows wrapped in `Probs`.
        q: Distributions of shape (..., classes), or one of shape (classes,) for all labels.
        sample_weight: A weight for each row, with as many axes as the result.
        reduction: "none" gives shape (...); "sum" and "mean" give one number.
        base: Of the logarithm. None gives nats, and 2 bits.

    >>> print(log_likelihood([0, 1, 1], [0.5, 0.5], reduction="sum", base=2).round(12))
    -3.0
    """
    pair = pairing.of_observed("log_likelihood", y, q)
    return _engine.evaluate(*call_of("log_likelihood", pair, sample_weight, reduction, base))[0]


def pmf(y: Observed, q: Distribution) -> Any:
    """q[y], the probability of each observation. The arguments are those of `log_likelihood`.

    >>> print(pmf(nl.Probs([1, 0, 0]), [0.1, 0.3, 0.6]))
    0.1
    """
    return _engine.evaluate(*call_of("pmf", pairing.of_observed("pmf", y, q)))[0]


def summarize(y: Observed, q: Distribution) -> Summary:
    """Each row's `log_prob`, `entropy`, `logsumexp` and `top_class`, from one sweep of memory.

    The arguments are those of `log_likelihood`. The result is a frozen dataclass. `logsumexp` is
    of the logits after any cap and temperature, or else the logarithm of the row's sum.
    `top_class` is the first on a tie, and -1 in an ignored or NaN row.

    >>> summary = summarize([0, 0], nl.Logits([[2.0, 0.0], [0.0, 2.0]]))
    >>> summary.log_prob.round(6), summary.top_class
    (array([-0.126928, -2.126928]), array([0, 1]))
    """
    return Summary(*_engine.evaluate(*call_of("summarize", pairing.of_observed("summarize", y, q))))
