"""Cross-entropy and its relatives, exactly and at the speed of memory.

>>> import natloss as nl
>>> print(nl.cross_entropy([1, 0, 0], [0.1, 0.3, 0.6]).round(6))
2.302585
"""

from natloss._distributions import Counts, Labels, Linear, Logits, Probs, TopK
from natloss._kernels.thread_count import get_num_threads, set_num_threads
from natloss._measures.arrays import log_softmax, logsumexp, one_hot, softmax
from natloss._measures.binary import (
    binary_cross_entropy,
    binary_entropy,
    binary_kl_divergence,
    surprisal,
)
from natloss._measures.information import (
    decompose,
    entropy,
    expectation,
    js_divergence,
    kl_divergence,
)
from natloss._measures.likelihood import log_likelihood, pmf, summarize
from natloss._measures.loss import cross_entropy, cross_entropy_and_grad, perplexity
from natloss._measures.selection import top_k

__version__ = "0.1.0"

__all__ = [
    "Counts",
    "Labels",
    "Linear",
    "Logits",
    "Probs",
    "TopK",
    "binary_cross_entropy",
    "binary_entropy",
    "binary_kl_divergence",
    "cross_entropy",
    "cross_entropy_and_grad",
    "decompose",
    "entropy",
    "expectation",
    "get_num_threads",
    "js_divergence",
    "kl_divergence",
    "log_likelihood",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "perplexity",
    "pmf",
    "set_num_threads",
    "softmax",
    "summarize",
    "surprisal",
    "top_k",
]
