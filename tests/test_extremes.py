"""The same bound, on whatever floats Hypothesis can find."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marks import thorough_if
from test_accuracy import check_one_distribution, check_two_distributions
from test_binary import check_binary

pytestmark = pytest.mark.usefixtures("every_backend")


def scores(kind, dtype):
    width = 8 * np.dtype(dtype).itemsize
    if kind == "logits":
        return st.one_of(
            st.floats(-4, 4, width=width),
            st.floats(-1024, 1024, width=width),
            st.floats(allow_nan=False, allow_infinity=False, width=width),
            st.just(-np.inf),
        )
    return st.floats(0, 1, width=width) | st.floats(0, allow_infinity=False, width=width)


@st.composite
def pairs_of_rows(draw, kind, dtype):
    """Each entry of q is new, or p's own, or a few floats away from it."""
    p = np.array(draw(st.lists(scores(kind, dtype), min_size=2, max_size=5)), dtype)
    q = p.copy()
    for column in range(len(p)):
        steps = draw(st.sampled_from([0, 0, 1, -1, 3, None]))
        if steps is None:
            q[column] = draw(scores(kind, dtype))
        elif 1e-37 < abs(p[column]) < 1e38:
            q[column] += steps * np.spacing(p[column])
    blank = -np.inf if kind == "logits" else 0
    for row in (p, q):
        row[0] = 1 if row.max() == blank else row[0]
    # Classes that cannot occur change nothing but the layout.
    padding = np.full(draw(st.sampled_from([0, 100])), blank, dtype)
    return np.concatenate([p, padding])[None], np.concatenate([q, padding])[None]


@pytest.mark.parametrize("kind", ["logits", "counts"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(data=st.data())
@thorough_if(lambda backend, kind: backend == "portable" or kind == "counts")
def test_rows_of_any_floats(dtype, kind, data):
    p, q = data.draw(pairs_of_rows(kind, dtype))
    check_one_distribution(kind, q, np.array([1]), [f"{q!r}"])
    check_two_distributions(kind, p, kind, q, [f"{p!r} {q!r}"])


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(data=st.data())
@thorough_if(lambda backend: backend == "portable")
def test_binary_forecasts_of_any_floats(dtype, kind, data):
    width = 8 * np.dtype(dtype).itemsize
    numbers = scores(kind, dtype) if kind == "logits" else st.floats(0, 1, width=width)
    p, q = dtype(data.draw(numbers)), dtype(data.draw(numbers))
    check_binary(kind, np.array([p, p]), kind, np.array([q, np.nextafter(p, dtype(0.5))]))
