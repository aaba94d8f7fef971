"""Draws pairs of rows, of any kind and type, from the whole range of floats."""

import ml_dtypes
import numpy as np
from cases import as_kind
from hypothesis import strategies as st

# Around 1, where float32's and float64's `exp` underflow, and anywhere.
_LOGIT_RANGES = (4, 32, 128, 1024)
#: How often a class is repeated. The last takes a row past the change of layout.
_REPEATS = [1] * 28 + [2, 3, 7, 100]


def working_type(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def scores(kind, dtype):
    width = 8 * working_type(dtype).itemsize
    if kind == "logits":
        return st.one_of(
            *(st.floats(-size, size, width=width) for size in _LOGIT_RANGES),
            st.floats(allow_nan=False, allow_infinity=False, width=width),
            st.just(-np.inf),
        )
    fractions = st.floats(0, 1, width=width)
    if kind == "probs":
        return fractions
    return fractions | st.floats(0, allow_infinity=False, width=width)


def _stored(values, dtype):
    """A finite value stays finite."""
    values, largest = np.asarray(values, np.float64), float(ml_dtypes.finfo(dtype).max)
    return np.where(np.isinf(values), values, values.clip(-largest, largest)).astype(dtype)


@st.composite
def _partner(draw, row, kind):
    """Each entry is new, or the row's own, or a few floats or a little noise away from it."""
    partner, noise = row.copy(), 2.0 ** -draw(st.integers(0, 8 * row.itemsize))
    for column, own in enumerate(row):
        steps = draw(st.sampled_from([0, 1, -1, 3, "noise", "noise", "new", "new"]))
        if steps == "new":
            moved = draw(scores(kind, row.dtype))
        elif steps == "noise":
            change = noise * draw(st.floats(-1, 1))
            moved = float(own) + change if kind == "logits" else float(own) * (1 + change)
        else:
            moved = float(own) + steps * float(np.spacing(own))
        is_valid = 0 <= moved <= 1 if kind == "probs" else moved >= 0 or kind == "logits"
        partner[column] = _stored(moved, row.dtype) if is_valid and moved < np.inf else own
    return partner


def _rewritten(row, source, kind):
    """The same distribution, but for rounding."""
    wide = row.astype(np.float64)
    if source == "logits" or kind == "counts":
        return as_kind(kind, row) if source == "logits" else row
    shares = wide / wide.max()
    return _stored(np.log(wide) if kind == "logits" else shares / shares.sum(), row.dtype)


@st.composite
def pairs_of_rows(draw, p_kind, q_kind, dtype):
    """Unlike kinds are written from one source, so that they too can nearly agree."""
    source = draw(st.sampled_from(["logits", "counts"]))
    if p_kind == q_kind == "logits":
        source = "logits"
    with np.errstate(all="ignore"):
        p = _stored(draw(st.lists(scores(source, dtype), min_size=1, max_size=5)), dtype)
        q = draw(_partner(p, source))
        if source == "logits":
            offset = draw(st.just(0.0) | st.floats(-1e4, 1e4))
            q = _stored(q.astype(np.float64) + offset, dtype)
        for row in (p, q):
            row[0] = 1 if row.max() == (-np.inf if source == "logits" else 0) else row[0]
        repeats = [draw(st.sampled_from(_REPEATS)) for _ in p]
        p, q = np.repeat(p, repeats), np.repeat(q, repeats)
        return _rewritten(p, source, p_kind), _rewritten(q, source, q_kind)


@st.composite
def pairs_of_forecasts(draw, p_kind, q_kind, dtype):
    """For the element-wise measures, which take a logit of +inf too."""

    def rewritten(score, kind):
        wide = score.astype(np.float64)
        if kind == source:
            return score
        odds, chance = np.log(wide) - np.log1p(-wide), np.exp(-np.logaddexp(0, -wide))
        return _stored(odds if kind == "logits" else chance, dtype)

    source = draw(st.sampled_from([p_kind, q_kind]))
    with np.errstate(all="ignore"):
        p = _stored([draw(scores(source, dtype))], dtype)
        q = draw(_partner(p, source))
        if source == "logits" and draw(st.booleans()):
            p, q = -p, -q
        return rewritten(p, p_kind), rewritten(q, q_kind)
