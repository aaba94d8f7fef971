"""The weighted mean and variance of each feature, found without copying the features."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np
from scipy import sparse

from natloss._kernels import threads
from natloss._kernels.cpu import column_powers
from natloss._kernels.protocol import Array
from natloss._kernels.thread_count import get_num_threads
from natloss.sklearn._features import working_type

_DENSE_BLOCK, _SPARSE_BLOCK, _SMALLEST_SHARE = 2**19, 2**20, 2**21
# Column-major features are read a cache line at a time.
_FEWEST_ROWS = 16


class Moments(NamedTuple):
    """The size of some rows, and their features' mean and variance. Pickles hold the fields."""

    rows: int
    weight: float
    #: The mean square of the rows' weights, over the square of their mean.
    unevenness: float
    mean: Array
    variance: Array

    def joined(self, other: Moments) -> Moments:
        """The moments of both sets of rows together."""
        rows, weight = self.rows + other.rows, self.weight + other.weight
        squares = (
            part.unevenness / part.rows * (part.weight / weight) ** 2 for part in (self, other)
        )
        share, shift = other.weight / weight, other.mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * other.variance
        return Moments(rows, weight, rows * sum(squares), self.mean + share * shift, variance)


def moments_of(features: Any, weight: Array | None) -> Moments:
    """The moments of weighted rows. It refuses NaN and infinity, which spares a pass for that."""
    rows, width = features.shape
    total = float(rows if weight is None else weight.sum())
    shares = np.full(rows, 1 / rows) if weight is None else weight / total
    if sparse.issparse(features):
        origin, (first, second) = np.zeros(width), _sparse_sums(features, shares)
    else:
        # Measured from one of the rows, a small spread survives a large mean.
        origin = features[int(shares.argmax())].astype(np.float64)
        first, second = _dense_sums(features, shares, origin)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(second + origin**2)
    if not is_finite.all():
        _refuse_column(features, int(is_finite.argmin()))
    variance = np.maximum(second - first**2, 0)
    return Moments(rows, total, float(rows * (shares @ shares)), origin + first, variance)


def _refuse_column(features: Any, column: int) -> NoReturn:
    values = features[:, [column]]
    values = (values.toarray() if sparse.issparse(values) else values).ravel()
    if (is_finite := np.isfinite(values)).all():
        raise ValueError(f"feature {column} of X is too large to square: scale it down.")
    row = int(is_finite.argmin())
    found = "NaN" if np.isnan(values[row]) else "infinity"
    raise ValueError(
        f"Input X contains {found}, in row {row} of feature {column}. Drop such rows, or fill "
        "them in with an imputer from sklearn.impute."
    )


def _dense_sums(features: Array, shares: Array, origin: Array) -> Array:
    (rows, width), dtype = features.shape, working_type(features)
    step = max(_DENSE_BLOCK // width, _FEWEST_ROWS)
    workers = max(min(get_num_threads(), features.size // _SMALLEST_SHARE), 1)
    sums = np.zeros((workers, 2, width))

    def work(worker: int) -> None:
        for start in range(worker * step, rows, workers * step):
            block = np.ascontiguousarray(features[start : start + step], dtype)
            column_powers.add_powers(block, shares[start : start + step], origin, sums[worker])

    threads.for_each(work, workers)
    with np.errstate(all="ignore"):
        total: Array = sums.sum(axis=0)
    return total


def _sparse_sums(features: Any, shares: Array) -> Array:
    (rows, width), starts = features.shape, features.indptr
    step = max(rows * max(_SPARSE_BLOCK, width) // max(int(starts[-1]), 1), 1)
    sums = np.zeros((2, width))
    for start in range(0, rows, step):
        edges = starts[start : start + step + 1]
        values, columns = (part[edges[0] : edges[-1]] for part in (features.data, features.indices))
        terms = np.repeat(shares[start : start + step], np.diff(edges))
        for power in range(2):
            with np.errstate(all="ignore"):
                terms *= values
                sums[power] += np.bincount(columns, terms, width)
    return sums
