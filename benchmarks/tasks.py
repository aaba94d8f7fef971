"""Made-up classification tasks. Labels are drawn from a linear model, so no fit is perfect."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import scale

Task = tuple[Any, np.ndarray]


def dense(rows: int, width: int, classes: int, *, correlated: bool) -> Task:
    """Standardised features. If correlated, the variance of their k-th component goes as 1 / k."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, width), np.float32)
    if correlated:
        rotation = np.linalg.qr(rng.standard_normal((width, width)))[0]
        X = scale(X @ (rotation / np.sqrt(np.arange(1, width + 1))).T).astype(np.float32)
    return X, _labels(rng, X, classes, 2 / width**0.5)


def text(rows: int, width: int, classes: int) -> Task:
    """Tf-idf of 75 words a row, about 70 of them distinct, whose frequencies follow Zipf's law."""
    rng, words = np.random.default_rng(0), 75
    frequencies = 1 / (np.arange(width) + 10)
    columns = rng.choice(width, rows * words, p=frequencies / frequencies.sum()).astype(np.int32)
    starts = np.arange(0, len(columns) + 1, words, dtype=np.int32)
    counts = sparse.csr_array((np.ones(len(columns), np.float32), columns, starts), (rows, width))
    counts.sum_duplicates()
    X = TfidfTransformer().fit_transform(counts).astype(np.float32)
    return X, _labels(rng, X, classes, 3)


def bundled(name: str, *, standardised: bool = True) -> Task:
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scale(X) if standardised else X, y


def _labels(rng: np.random.Generator, X: Any, classes: int, spread: float) -> np.ndarray:
    logits = X @ (spread * rng.standard_normal((X.shape[1], classes), np.float32))
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
