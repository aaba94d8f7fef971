"""Laws of information theory, which hold whatever the rows are."""

import numpy as np
import pytest
from cases import assert_close, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from marks import thorough_if

import natloss as nl

pytestmark = [
    pytest.mark.usefixtures("every_backend"),
    thorough_if(lambda backend: backend == "portable"),
]

# Multiples of 2^-10, so that sums and shifts of them are exact.
logit = st.integers(-30 * 1024, 30 * 1024).map(lambda steps: steps / 1024)
class_counts = st.sampled_from([1, 2, 3, 7, 100])
dtypes = st.sampled_from([np.float32, np.float64])


def tolerance(array):
    return 2e-5 if array.dtype == np.float32 else 2e-12  # both sides have their own error


@st.composite
def pairs_of_logits(draw):
    rows = arrays(draw(dtypes), draw(class_counts), elements=logit)
    p = draw(rows)
    return p, draw(rows | st.just(p + draw(logit)))


@st.composite
def labelled_logits(draw):
    rows, classes = draw(st.integers(1, 40)), draw(class_counts)
    labels = draw(arrays(np.int64, rows, elements=st.integers(0, classes - 1)))
    return labels, draw(arrays(draw(dtypes), (rows, classes), elements=logit))


@given(pairs_of_logits())
def test_divergences_are_positive_unless_the_rows_are_equal(pair):
    p, q = pair
    are_equal = np.ptp(q - p) == 0
    for divergence in (nl.kl_divergence, nl.js_divergence):
        found = divergence(nl.Logits(p), nl.Logits(q))
        assert found == 0 if are_equal else found > 0


@given(arrays(np.int64, class_counts, elements=st.integers(1, 10**6)), st.integers(1, 1000))
def test_proportional_counts_are_the_same_distribution(counts, factor):
    assert nl.kl_divergence(nl.Counts(counts), nl.Counts(counts * factor)) == 0
    assert nl.js_divergence(nl.Counts(counts), nl.Counts(counts * factor)) == 0


@given(pairs_of_logits())
def test_cross_entropy_is_entropy_plus_kl(pair):
    for p, q in (map(nl.Logits, pair), map(nl.softmax, pair)):
        total = nl.entropy(p) + nl.kl_divergence(p, q)
        assert_close(nl.cross_entropy(p, q), total, tolerance(total))
        parts = nl.decompose(p, q)
        assert_close(parts.cross_entropy, parts.entropy + parts.kl_divergence, tolerance(total))


@given(pairs_of_logits())
def test_js_is_symmetric_and_at_most_one_bit(pair):
    p, q = map(nl.Logits, pair)
    forward = nl.js_divergence(p, q, beta=0.25, base=2)
    assert_close(forward, nl.js_divergence(q, p, beta=0.75, base=2), tolerance(forward))
    assert forward <= 1


@given(labelled_logits())
def test_nll_is_the_cross_entropy_of_the_one_hot_row(data):
    y, z = data
    rows = nl.Probs(nl.one_hot(y, z.shape[1]))
    nll = -nl.log_likelihood(y, nl.Logits(z))
    assert_close(nl.cross_entropy(rows, nl.Logits(z)), nll, tolerance(z))
    assert_close(-nl.log_likelihood(rows, nl.Logits(z)), nll, 0)


@given(labelled_logits())
def test_a_data_sets_log_likelihood_is_the_sum_over_its_rows(data):
    y, z = data
    by_row = [
        float(nl.log_likelihood(label, nl.Logits(row))) for label, row in zip(y, z, strict=True)
    ]
    assert_close(nl.log_likelihood(y, nl.Logits(z), reduction="sum"), sum(by_row), tolerance(z))


@given(st.integers(1, 2**26), st.integers(1, 2**26))
def test_surprisal_adds_over_independent_events(a, b):
    a, b = a / 2**26, b / 2**26  # their product is exact
    assert_close(nl.surprisal(a * b), nl.surprisal(a) + nl.surprisal(b), 2e-12)


@given(labelled_logits(), st.integers(-8000, 8000))
def test_a_shift_of_the_logits_changes_nothing(data, shift):
    y, z = data
    before, after = (nl.cross_entropy_and_grad(y, nl.Logits(z + offset)) for offset in (0, shift))
    assert_same_bits(before[0], after[0])
    assert_same_bits(before[1], after[1])
    assert_same_bits(nl.entropy(nl.Logits(z)), nl.entropy(nl.Logits(z + shift)))


@given(pairs_of_logits())
def test_entropy_is_expected_surprisal(pair):
    p = nl.Logits(pair[0])
    expected = nl.expectation(-nl.log_softmax(pair[0]), p)
    assert_close(nl.entropy(p), expected, tolerance(pair[0]))
