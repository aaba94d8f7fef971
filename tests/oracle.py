"""Every measure from its definition, in mpmath, with enough digits for any cancellation."""

from collections import Counter
from functools import cache, lru_cache

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.prec = 1200  # a float64 result of 1e-302 from terms near 1 still has 200 good bits

BOUND = {4: 1e-5, 8: 1e-12}
FLOOR = {4: 1e-30, 8: 1e-290}


def exact(number):
    return mp.mpf(float(number))


@cache
def _exp(x):
    # mpmath is slow on a huge argument, and no float can tell such a result from this one.
    return mp.exp(x if x == mp.ninf else max(x, -100_000))


@cache
def _log(x):
    return mp.log(x)


# Each back end's turn at a test comes soon after the last one's, and asks for the same rows.
_recent = lru_cache(512)


def Row(kind, scores):  # noqa: N802
    return _Row(
        kind, tuple(score if isinstance(score, mp.mpf) else float(score) for score in scores)
    )


@_recent
class _Row:
    """A distribution, as each class's probability and its logarithm."""

    def __init__(self, kind, scores):
        scores = [score if isinstance(score, mp.mpf) else exact(score) for score in scores]
        if kind == "logits":
            top = max(scores)
            logs, masses = [z - top for z in scores], [_exp(z - top) for z in scores]
        else:
            top, masses, logs = 0, scores, [_log(mass) for mass in scores]
        self.total = mp.fsum(masses)
        log_total = mp.log(self.total)
        self.scores, self.kind, self.logsumexp = scores, kind, top + log_total
        self.probs = [mass / self.total for mass in masses]
        self.logs = [log - log_total for log in logs]


def label_row(label, classes, smoothing=0.0):
    share = exact(smoothing) / classes
    masses = [share + (1 - exact(smoothing)) * (k == label) for k in range(classes)]
    return Row("smoothed labels" if smoothing else "probs", masses)


def binary_row(kind, score):
    """Class 0, then class 1."""
    score = exact(score)
    if kind != "logits":
        return Row("probs", [1 - score, score])
    return Row("logits", [-score, mp.zero] if score > 0 else [mp.zero, score])


def _weights(p, class_weight):
    return [1] * len(p.probs) if class_weight is None else [exact(w) for w in class_weight]


def cross_entropy(p, q, class_weight=None, z_loss=0.0):
    terms = zip(_weights(p, class_weight), p.probs, q.logs, strict=True)
    loss = -mp.fsum(w * mass * log for w, mass, log in terms if w and mass)
    return loss + z_loss * q.logsumexp**2 if z_loss else loss


def entropy(p):
    return cross_entropy(p, p)


@_recent
def kl_divergence(p, q):
    terms = zip(p.probs, p.logs, q.logs, strict=True)
    return mp.fsum(mass * (own - other) for mass, own, other in terms if mass)


@_recent
def js_divergence(p, q, beta=0.5):
    beta, total = exact(beta), mp.zero
    for (a, b), count in Counter(zip(p.probs, q.probs, strict=True)).items():
        mixture = beta * a + (1 - beta) * b
        for weight, mass in ((beta, a), (1 - beta, b)):
            total += count * weight * mass * mp.log(mass / mixture) if mass else 0
    return total


def expectation_terms(values, p):
    return [mass * exact(value) for value, mass in zip(values, p.probs, strict=True) if mass]


def gradient_terms(p, q, class_weight=None, z_loss=0.0):
    """For each class, the two terms whose difference is cross-entropy's derivative by q's score."""
    pulls = [w * mass for w, mass in zip(_weights(p, class_weight), p.probs, strict=True)]
    share = mp.fsum(pulls)
    if q.kind == "logits":
        push = share + 2 * z_loss * q.logsumexp
        return [(push * mass, pull) for mass, pull in zip(q.probs, pulls, strict=True)]
    return [
        (0, 0) if pull and not score else (share / q.total, pull / score if pull else 0)
        for score, pull in zip(q.scores, pulls, strict=True)
    ]


def gradient_through(row, slopes, sizes=None):
    """A gradient by the row's scores, from the derivative by each probability, and its scale.

    The scale is the largest term before cancellation. `sizes` are the slopes' own terms, where
    they have several. An infinite slope at a probability of 0 gives 0, by convention.
    """
    sizes = sizes or [abs(slope) for slope in slopes]
    counted = [k for k, mass in enumerate(row.probs) if mass]
    mean, mean_size = (mp.fsum(row.probs[k] * of[k] for k in counted) for of in (slopes, sizes))
    factors = row.probs if row.kind == "logits" else [1 / row.total] * len(slopes)
    pairs = [
        (factor * (slope - mean), factor * max(size, mean_size)) if mp.isfinite(slope) else (0, 0)
        for factor, slope, size in zip(factors, slopes, sizes, strict=True)
    ]
    return [true for true, _ in pairs], max(size for _, size in pairs)


def error(found, true, scale=None):
    """As a share of the promised bound: relative to the true value, or to `scale`."""
    size = np.asarray(found).dtype.itemsize
    largest = float(np.finfo(f"f{size}").max)
    found = float(found)
    if np.isinf(found):
        overflows = abs(true) >= largest * (1 - BOUND[size]) and (true > 0) == (found > 0)
        return 0.0 if overflows else np.inf
    if np.isnan(found) or mp.isinf(true):
        return np.inf
    scale = max(abs(true if scale is None else scale), FLOOR[size])
    return float(abs(found - true) / scale / BOUND[size])


def assert_exact(found, true, scale=None, note=""):
    assert error(found, true, scale) <= 1, f"{found!r} is not {mp.nstr(mp.mpf(true), 18)} {note}"
