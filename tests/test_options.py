"""Rules 4 to 6: uncounted rows, weights and means, and types."""

import dataclasses
import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import assert_close, assert_same_bits, bfloat16
from marks import thorough_if

import natloss as nl

pytestmark = pytest.mark.usefixtures("every_backend")

rng = np.random.default_rng(0)
P, Q = nl.softmax(rng.standard_normal((2, 4, 6, 5)))
Y = rng.integers(5, size=(4, 6))

MEASURES = {
    "cross_entropy": lambda **options: nl.cross_entropy(P, Q, **options),
    "entropy": lambda **options: nl.entropy(P, **options),
    "kl_divergence": lambda **options: nl.kl_divergence(P, Q, **options),
    "js_divergence": lambda **options: nl.js_divergence(P, Q, **options),
    "decompose": lambda **options: nl.decompose(P, Q, **options).entropy,
    "log_likelihood": lambda **options: nl.log_likelihood(Y, Q, **options),
    "binary_cross_entropy": lambda **options: nl.binary_cross_entropy(
        P[..., 0], Q[..., 0], **options
    ),
    "binary_entropy": lambda **options: nl.binary_entropy(P[..., 0], **options),
    "binary_kl_divergence": lambda **options: nl.binary_kl_divergence(
        P[..., 0], Q[..., 0], **options
    ),
}


@pytest.mark.parametrize("weight", [rng.random((4, 6)), np.float32(rng.random((4, 1))), Y > 1])
@pytest.mark.parametrize("name", MEASURES)
def test_weights_reductions_and_base(name, weight):
    measure = MEASURES[name]
    weighted = measure() * weight / math.log(10)
    assert_close(measure(sample_weight=weight, base=10), weighted)
    assert_close(measure(sample_weight=weight, base=10, reduction="sum"), weighted.sum())
    total = np.broadcast_to(weight, Y.shape).sum(dtype=float)
    assert_close(measure(sample_weight=weight, base=10, reduction="mean"), weighted.sum() / total)
    assert_close(measure(reduction="mean"), measure().mean())
    assert_close(measure(sample_weight=-np.ones((1, 1)), reduction="sum"), -measure().sum())
    assert np.isnan(measure(sample_weight=np.zeros((1, 1)), reduction="mean"))


@pytest.mark.parametrize("classes", [3, 110, 2**18 + 3])
@thorough_if(lambda classes: classes > 2**18)
def test_a_row_of_weight_zero_may_hold_anything(classes):
    q = np.full((4, classes), 1 / classes)
    q[1], q[2], q[3] = np.nan, -3, np.inf
    weight = [2, 0, 0, 0]
    for p in (nl.Labels([0, 0, 10**9, -1]), nl.Labels([0, 0.5, 1, 1], smoothing=0.1), nl.Probs(q)):
        for forecast in (nl.Probs(q), nl.Logits(q, softcap=3.0)):
            loss, gradient = nl.cross_entropy_and_grad(p, forecast, sample_weight=weight)
            assert_close(loss, [2 * math.log(classes), 0, 0, 0])
            assert not gradient[1:].any()
            assert not nl.kl_divergence(p, forecast, sample_weight=weight)[1:].any()


def test_a_class_of_weight_zero_is_not_counted():
    q = nl.Logits([[np.nan, 0], [0, 0]])
    loss, gradient = nl.cross_entropy_and_grad([0, 1], q, class_weight=[0, 3], reduction="mean")
    assert_close(loss, math.log(2))
    assert_close(gradient, [[0, 0], [0.5, -0.5]])
    assert_close(nl.cross_entropy([0.5, 0.5], [0, 1], class_weight=[0, 1]), 0)


def test_class_weights_enter_the_denominator_as_p_weighs_them():
    class_weight, weight = np.arange(1.0, 6), rng.random(Y.shape)
    smoothed = 0.7 * np.eye(5)[Y] + 0.3 / 5
    for p, rows in ((P, P), (Y, np.eye(5)[Y]), (nl.Labels(Y, smoothing=0.3), smoothed)):
        terms = weight[..., None] * rows * class_weight
        mean = nl.cross_entropy(
            p, Q, class_weight=class_weight, sample_weight=weight, reduction="mean"
        )
        assert_close(mean, -(terms * np.log(Q)).sum() / terms.sum())


def test_weights_too_small_for_float32_still_make_a_mean():
    q = nl.Logits(np.float32([[2, 0], [0, 2]]))
    found = nl.cross_entropy_and_grad([0, 0], q, sample_weight=[1e-60, 3e-60], reduction="mean")
    expected = nl.cross_entropy_and_grad([0, 0], q, sample_weight=[1, 3], reduction="mean")
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-6)


def test_sums_over_rows_are_made_in_float64():
    q = nl.Logits(np.broadcast_to(np.float32([0.1, 0]), (20_000_000, 2)))
    assert nl.entropy(q, reduction="mean") == nl.entropy(q[0])


def test_perplexity():
    weight = rng.random(Y.shape)
    mean = nl.cross_entropy(Y, Q, sample_weight=weight, reduction="mean")
    assert_close(nl.perplexity(Y, Q, sample_weight=weight), np.exp(mean))
    assert nl.perplexity(0, nl.Logits([0, 1000])) == np.inf
    assert_same_bits(nl.perplexity(0, nl.Logits(np.float32([0, 100]))), np.float32(np.inf))


def test_summary_of_ties_and_ignored_rows():
    summary = nl.summarize(nl.Labels([0, 7], ignore=7), nl.Counts([[1, 3, 3, 1], [-1, 0, 0, 0]]))
    assert summary.top_class.tolist() == [1, -1]
    assert_close(summary.logsumexp, [math.log(8), 0])
    assert_close(summary.log_prob, [-math.log(8), 0])
    assert summary.entropy[1] == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        summary.entropy = 0


def test_an_impossible_outcome_adds_nothing_to_an_expectation():
    assert nl.expectation([2, np.inf, np.nan], [1, 0, 0]) == 2
    assert nl.expectation([2, np.inf], nl.Logits([0, -1e6])) == np.inf
    assert np.isnan(nl.expectation([2, np.nan], [0.5, 0.5]))


@pytest.mark.parametrize(
    ("p_type", "q_type", "working"),
    [
        (np.float32, np.float32, np.float32),
        (np.float16, bfloat16, np.float32),
        (np.float64, np.float16, np.float64),
        (np.float32, np.float64, np.float64),
        (list, np.float32, np.float32),
        (np.int64, np.float16, np.float32),
        (np.float32, list, np.float32),
        (np.float32, np.uint8, np.float32),
        (list, list, np.float64),
        (bool, np.int32, np.float64),
        (">f4", ">f4", np.float32),
    ],
)
def test_the_working_type(p_type, q_type, working):
    p, q = (
        row if t is list else np.array(row, t) for row, t in (([1, 0], p_type), ([2, 0], q_type))
    )
    loss, gradient = nl.cross_entropy_and_grad(p, nl.Logits(q))
    assert type(loss) is working
    assert_close(loss, 0.126928011043, 1e-6)
    assert gradient.dtype == (working if q_type in (list, np.uint8, np.int32) else q_type)
    assert type(nl.kl_divergence(p, nl.Logits(q), reduction="mean")) is working
    assert nl.binary_cross_entropy(p, nl.Logits(q)).dtype == working


def test_large_integer_counts_keep_their_digits_in_a_divergence():
    counts = nl.Counts(np.array([2**30 + 1, 2**30 - 1]))
    assert_close(nl.kl_divergence(counts, np.float32([0.5, 0.5])), 2.0**-61, 1e-6)


def test_a_list_of_counts_keeps_its_range_beside_float32():
    loss, gradient = nl.cross_entropy_and_grad(nl.Counts([1e50, 3e50]), np.float32([0.5, 0.5]))
    assert_same_bits(loss, np.float32(math.log(2)))
    assert_same_bits(gradient, np.float32([0.5, -0.5]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_low_temperature_leaves_a_finite_mask_finite(dtype):
    z = np.array([2, 0, np.finfo(dtype).min], dtype)
    expected = nl.kl_divergence(nl.Logits(z[:2]), nl.Logits(z[:2], temperature=0.7))
    assert_close(nl.kl_divergence(nl.Logits(z), nl.Logits(z, temperature=0.7)), expected, 1e-6)


def test_data_frames_are_read_as_arrays():
    expected = nl.cross_entropy(Y[0], Q[0])
    for library in (pd, pl):
        assert_same_bits(nl.cross_entropy(library.Series(Y[0]), library.DataFrame(Q[0])), expected)
    with_gap = pd.DataFrame([[1, None], [1, 1]], dtype="Float32")
    assert_same_bits(nl.entropy(nl.Counts(with_gap)), np.float32([np.nan, math.log(2)]))
    nullable = pd.DataFrame(Q[0]).astype("Float64")
    assert_same_bits(nl.cross_entropy(pd.Series(Y[0], dtype="Int64"), nullable), expected)


@pytest.mark.parametrize(
    ("y", "classes", "ignore"),
    [
        (np.array([True, False, True]), None, None),
        (np.array([1, 0, 1], np.int8), 2, 1000),
        (np.array([1, 0, 1], ">i4"), None, 2.5),
        (np.array([1, 0, 1], np.uint64), None, -1),
        (np.array([1, 0, 1], np.float16), None, 10**6),
        (np.array([-1, 7, -1]), [7, -1], None),
        (np.array(["b", "a", "b"]), np.array(["a", "b"]), "c"),
        ([1, "a", 1], ["a", 1], None),
        (pd.Series(["b", "a", "b"], dtype="category"), pd.Index(["a", "b"]), pd.NA),
        (pl.Series(["b", "a", "b"]), ("a", "b"), None),
        (np.array([5, 3, 5], "M8[ns]"), np.array([3, 5], "M8[ns]"), None),
    ],
)
def test_labels_of_any_type(y, classes, ignore):
    found = nl.pmf(nl.Labels(y, classes=classes, ignore=ignore), [0.25, 0.75])
    assert found.tolist() == [0.75, 0.25, 0.75]


def test_missing_names_can_be_ignored():
    for y, ignore in (
        (pd.Series(["b", None]), np.nan),
        (pd.Series(["b", None], dtype="string"), pd.NA),
        (pd.Series(["b", None], dtype="string"), np.nan),
        (pl.Series(["b", None]), np.array(np.nan)),
    ):
        assert nl.pmf(nl.Labels(y, classes=["a", "b"], ignore=ignore), [0.25, 0.75]).tolist() == [
            0.75,
            0,
        ]
    named_too = nl.Labels(["b", "a"], classes=["a", "b"], ignore="a")
    assert nl.pmf(named_too, [0.25, 0.75]).tolist() == [0.75, 0]
