"""Cross-entropy and its relatives, exactly and at the speed of memory.

>>> import natloss as nl
>>> print(nl.cross_entropy([1, 0, 0], [0.1, 0.3, 0.6]).round(6))
2.302585

Every argument is a categorical distribution. One axis holds the classes. The other axes are the
*batch*, and each position in it is a *row*. A measure gives one value for each row. If any
argument is a tensor, so is the result.

Bare arrays:
    The kind is never guessed from the values. A bare array is `Probs` on its partner's axis, but an
    argument named `y` is labels, and so is a `p` of integers or booleans with one axis fewer than
    q. A `y` that could also be one-hot is refused until it is wrapped.

Shapes:
    Batch axes broadcast between two distributions. The class axis never does, and must be in the
    same place in both, counting from the end. Labels have the batch's shape, except that one
    unbatched q serves any labels. A q of one axis is one distribution: for a column of yes-or-no
    forecasts, use the binary measures.

Weights and means:
    `sample_weight` has as many axes as the result, where size 1 broadcasts. A mean refuses negative
    weights, and divides by their sum. With nothing counted it is NaN, with a gradient of 0. A row
    that is ignored or has weight 0 has the value 0 and the gradient 0, whatever it holds. Sums over
    rows are made in float64.

Types:
    The *working type* is float64 if any distribution is, and otherwise float32. Lists and integers
    take their partner's, and float64 without one. Results have the working type, and gradients
    their input's. Arrays may be float16 or bfloat16, strided, read-only or memory-mapped. They are
    never written to, and never copied whole unless a tensor beside them needs another device, byte
    order or direction. JAX's CPU arrays and the objects of pandas, Polars, xarray and pyarrow are
    read as NumPy arrays.

Named axes:
    Arguments are paired by position, and never reordered. If two of them, weights included, have
    the same names in another order, that is a `ValueError`, which ends in code to paste. If one
    has only default names, such as pandas' 0, 1, 2, it is a warning. Unrelated names pair by
    position, unless a class that both name is in two places. Two pandas objects must name their
    classes exactly alike, because `value_counts()` sorts by frequency and leaves out what it has
    not seen. Labels without `classes` are column numbers, so columns named 1 and 0 are refused.

Bad input:
    A wrong shape, type or option raises `ValueError` or `TypeError`. So does a label that is out of
    range or fractional, a negative probability or count, or a row of probabilities far from 1: the
    message names the first such row. On an accelerator, where raising would stall the stream, that
    row is NaN. So is a row anywhere that holds NaN or +inf, is wholly masked, or has no counts.

Gradients:
    Both distributions are differentiable. Labels, weights and options are not, and raise if they
    require a gradient. A wrapper built under `no_grad` detaches what it holds. A derivative by a
    probability of exactly 0 (or 1, in a binary measure) is 0 where it would be infinite. A row of
    infinite loss has no derivative by p. A row whose upstream gradient is 0 gets 0.

Wrappers:
    They are immutable, and copy no array. They have `shape` and `len`, and are indexed by rows, so
    a data set of them can be split. `np.asarray` unwraps only `Probs` and `Counts`.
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
