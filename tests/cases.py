"""Rows of the kinds that break naive formulas."""

import ml_dtypes
import numpy as np

import natloss as nl

bfloat16 = ml_dtypes.bfloat16
WRAPPERS = {"logits": nl.Logits, "probs": nl.Probs, "counts": nl.Counts}

# Each side of every vector width and of the change of layout, and several chunks of a sum.
CLASS_COUNTS = [1, 2, 3, 10, 17, 65, 96, 97, 128, 1031]


def logit_pairs(classes, dtype, seed=0):
    """Named pairs of logit rows."""
    rng = np.random.default_rng([seed, classes])
    deep = 1.0 if np.dtype(dtype).itemsize == 4 else 9.5

    def normal(scale=1.0):
        return scale * rng.standard_normal(classes)

    def with_top(row, gap, column=None):
        row = row.copy()
        row[rng.integers(classes) if column is None else column] += gap
        return row

    def masked(row, mask, fill=-np.inf):
        return np.where(mask, fill, row)

    z, mask = normal(2), rng.random(classes) < 0.4
    mask[0] = False
    sure, lowest = with_top(z, 60 * deep), np.finfo(dtype).min
    last_moved = z.astype(dtype)
    last_moved[-1] = np.nextafter(last_moved[-1], dtype(np.inf))
    pairs = {
        "plain": (normal(), normal()),
        "spread": (normal(10), normal(10)),
        "very spread": (normal(60 * deep), normal(60 * deep)),
        "flat": (np.zeros(classes), with_top(np.zeros(classes), 0.01)),
        "confident": (with_top(z, 25, 0), with_top(normal(), 30, 0)),
        "very confident": (sure, sure + normal(0.3)),
        "confidently wrong": (with_top(z, 50, 0), with_top(z, 50, -1)),
        "confident and near": (sure, sure + normal(1e-3)),
        "identical": (z, z),
        "one bit apart": (z, last_moved),
        "tiny": (normal(1e-12), normal(1e-12)),
        "offset": (z + 1e4, normal() - 3e6),
        "near with an offset": (z, z + normal(1e-3) + 100),
        "masked alike": (masked(z, mask), masked(z + normal(1e-3), mask)),
        "p masked": (masked(z, mask), normal()),
        "q masked": (z, masked(normal(), mask)),
        "masked by the lowest float": (masked(z, mask, lowest), masked(normal(), mask, lowest)),
        "q masked by the lowest float": (z, masked(normal(), mask, lowest)),
        "masked by -1e9": (z - 1e9 * mask, z + normal(0.1) - 1e9 * mask),
    }
    pairs |= {f"noise {noise}": (z, z + normal(noise)) for noise in (0.5, 0.1, 1e-3, 1e-6)}
    return list(pairs), *(
        np.array(side).astype(dtype) for side in zip(*pairs.values(), strict=True)
    )


def as_kind(kind, logits):
    """The same rows as probabilities that sum to nearly 1, or as counts of any size."""
    if kind == "logits":
        return logits
    with np.errstate(all="ignore"):
        wide = logits.astype(np.float64)
        masses = np.exp(wide - wide.max(axis=-1, keepdims=True))
        scale = 1.01 / masses.sum(axis=-1, keepdims=True) if kind == "probs" else 1234.5
        return (masses * scale).astype(logits.dtype)


def assert_same_bits(a, b):
    np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def assert_close(found, expected, rtol=1e-11):
    """By relative error alone: an absolute tolerance would pass 0 for 1e-11."""
    np.testing.assert_allclose(np.asarray(found, np.float64), expected, rtol=rtol, atol=0)
