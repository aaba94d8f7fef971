"""Inputs that other libraries have got wrong, with results from high-precision arithmetic."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import assert_close, assert_same_bits, bfloat16

import natloss as nl

pytestmark = pytest.mark.usefixtures("every_backend")

A = 0.126928011043  # the loss of logits [2, 0] for class 0
MASKED = nl.Logits([2, 0, -np.inf])


def single(*values):
    return np.array(values, np.float32)


def test_masked_class_with_a_soft_target():
    loss, gradient = nl.cross_entropy_and_grad([0.75, 0.25, 0], MASKED)
    assert_close(loss, 0.626928011043)
    assert_close(gradient, [0.130797077978, -0.130797077978, 0])


def test_masked_class_with_smoothing():
    assert_close(nl.cross_entropy(nl.Labels(0), MASKED), A)
    assert nl.cross_entropy(nl.Labels(0, smoothing=0.3), MASKED) == np.inf


def test_masked_class_in_entropy():
    assert_close(nl.entropy(MASKED), 0.365333855087)


def test_masked_on_both_sides():
    assert_close(nl.kl_divergence(MASKED, nl.Logits([0, 0, -np.inf])), 0.327813325473)


def test_zeros():
    assert_close(nl.kl_divergence([0.25, 0.75, 0], [0.5, 0.5, 0]), 0.130812035941)
    assert nl.kl_divergence([0.25, 0.75, 0], [0, 0.5, 0.5]) == np.inf


@pytest.mark.also_on_gpu
def test_underflowing_p():
    def kl(p, q):
        return nl.kl_divergence(nl.Logits(single(*p)), nl.Logits(single(*q)))

    assert_close(kl([0, -110], [0, 0]), math.log(2), 1e-6)
    assert_close(kl([0, -80], [-20, 0]), 20.0000000021, 1e-6)
    assert kl([0, -1e6], [0, -np.inf]) == np.inf


def test_ignored_row_holds_junk():
    q = nl.Logits([[2, 0], [np.nan, np.nan]])
    loss, gradient = nl.cross_entropy_and_grad(
        nl.Labels([0, -100], ignore=-100), q, reduction="mean"
    )
    assert_close(loss, A)
    assert gradient[1].tolist() == [0, 0]
    smoothed = nl.Labels([0, -100], ignore=-100, smoothing=0.2)
    assert_close(nl.cross_entropy(smoothed, q, reduction="mean"), 0.326928011043)


@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_counted(rows):
    y, q = nl.Labels(np.full(rows, -1), ignore=-1), nl.Logits(np.ones((rows, 7)))
    assert nl.cross_entropy(y, q, reduction="sum") == 0
    loss, gradient = nl.cross_entropy_and_grad(y, q, reduction="mean")
    assert np.isnan(loss)
    assert_same_bits(gradient, np.zeros((rows, 7)))


@pytest.mark.parametrize("p", [[0, 1], [[1, 0], [0, 1]]])
def test_class_weights(p):
    loss = nl.cross_entropy(p, nl.Logits([[2, 0], [2, 0]]), class_weight=[1, 3], reduction="mean")
    assert_close(loss, 1.62692801104)


def test_kl_order_and_mean():
    assert_close(nl.kl_divergence([[0.9, 0.1]], [[0.5, 0.5]], reduction="mean"), 0.368064207168)


@pytest.mark.also_on_gpu
def test_confident():
    assert_close(nl.cross_entropy(0, nl.Logits(single(25, 0, 0))), 2.77758877295e-11, 1e-6)
    assert_close(nl.entropy(nl.Logits(single(25, 0, 0))), 7.22173080958e-10, 1e-6)
    assert_close(nl.cross_entropy(0, nl.Logits([50, 0])), 1.92874984796e-22)
    assert_close(nl.cross_entropy(0, single(1, 1e-10)), 1e-10, 1e-6)


@pytest.mark.also_on_gpu
def test_large_offset():
    assert_close(nl.cross_entropy(0, nl.Logits(single(3e8, 3e8, 3e8))), math.log(3), 1e-6)


def test_near_equal():
    p, q = single(0.5 + 2**-12, 0.5 - 2**-12), single(0.5, 0.5)
    assert_close(nl.kl_divergence(p, q), 1.19209294288e-7, 1e-6)
    assert_close(nl.js_divergence(p, q), 2.98023244601e-8, 1e-6)


def test_half_precision_sum():
    q = nl.Logits(np.zeros((100_000, 4), np.float16))
    assert_close(nl.cross_entropy(np.zeros(100_000, int), q, reduction="mean"), math.log(4), 1e-6)


@pytest.mark.also_on_gpu
def test_coarse_result():
    loss = nl.cross_entropy(7, nl.Logits((np.arange(1000) == 7).astype(bfloat16)))
    assert loss.dtype == np.float32
    assert_close(loss, 5.90947208625, 1e-6)


def test_narrow_labels():
    y, q = np.array([0, 255], np.uint8), nl.Logits([[2, 0], [2, 0]])
    assert_close(nl.cross_entropy(nl.Labels(y, ignore=255), q, reduction="mean"), A)
    with pytest.raises(ValueError, match="label 255 in row 1"):
        nl.cross_entropy(nl.Labels(y, ignore=-1), q)


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_label_out_of_range(label):
    with pytest.raises(ValueError, match=f"label {label} in row 1 of p"):
        nl.cross_entropy(nl.Labels([0, label]), nl.Logits(np.zeros((2, 3))))


def test_strides():
    rng = np.random.default_rng(0)
    z, y = rng.standard_normal((5, 9)).T, rng.integers(5, size=18)[::2]
    weight = np.broadcast_to(3.0, 9)
    found = nl.cross_entropy_and_grad(y, nl.Logits(z), sample_weight=weight)
    expected = nl.cross_entropy_and_grad(y.copy(), nl.Logits(z.copy()), sample_weight=weight.copy())
    for a, b in zip(found, expected, strict=True):
        assert_same_bits(a, b)


def test_input_reused():
    z = np.array([[2.0, 0.0]])
    _, gradient = nl.cross_entropy_and_grad([0], nl.Logits(z))
    assert_close(gradient + 2 * z, [[3.880797077978, 0.119202922022]])
    assert z.tolist() == [[2, 0]]


def test_per_row_upstream_gradient():
    _, gradient = nl.cross_entropy_and_grad([0, 0], nl.Logits([[2, 0]] * 2), sample_weight=[0, 3])
    assert_close(gradient, [[0, 0], [-0.357608766066, 0.357608766066]])


@pytest.mark.large
def test_past_two_to_the_31_elements():
    z, y = np.zeros((16_385, 131_072), np.float16), np.full(16_385, 131_071)
    z[-1, -1] = 20
    loss, gradient = nl.cross_entropy_and_grad(y, nl.Logits(z))
    assert_close(loss[-1], 2.70121e-4, 1e-5)
    assert_close(loss[:-1], 17 * math.log(2), 1e-6)
    assert_close(gradient[-1, -1], -2.70085e-4, 1e-3)


@pytest.mark.large
@pytest.mark.parametrize("every_backend", ["numpy"], indirect=True)  # the other copies a whole row
def test_one_row_past_two_to_the_31_classes():
    z = np.zeros(2**31 + 10, np.float16)
    z[-2] = 20
    summary = nl.summarize(2**31 + 8, nl.Logits(z))
    assert summary.top_class == 2**31 + 8
    assert_close(summary.log_prob, -math.log1p((2**31 + 9) * math.exp(-20)), 1e-6)


def test_infinite_log_odds():
    loss = nl.binary_cross_entropy([0, 1, 0], nl.Logits([-np.inf, np.inf, np.inf]))
    assert loss.tolist() == [0, 0, np.inf]


def test_hidden_clamp():
    assert_close(nl.binary_cross_entropy(1, 1e-60), 138.15510558)


def test_pos_weight():
    assert nl.binary_cross_entropy(1, nl.Logits(-200), pos_weight=3) == 600


def test_column_against_vector():
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(2, 1\)"):
        nl.binary_cross_entropy([1, 0], nl.Logits([[2], [-2]]))


@pytest.mark.parametrize(("p", "words"), [([0.2, 0.2], "sums to 0.4"), ([1.5, -0.5], "negative")])
def test_not_a_distribution(p, words):
    with pytest.raises(ValueError, match=words):
        nl.entropy(p)


def test_named_classes():
    y = nl.Labels(["pear", "apple"], classes=["pear", "apple", "fig"])
    loss = nl.cross_entropy(y, [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]], reduction="mean")
    assert_close(loss, 0.433750283852)


def test_histograms_out_of_order():
    p, q = pd.Series({"a": 90, "b": 10}), pd.Series({"b": 90, "a": 10})
    with pytest.raises(ValueError, match="align"):
        nl.kl_divergence(nl.Counts(p), nl.Counts(q))
    assert_close(nl.kl_divergence(*map(nl.Counts, p.align(q))), 0.8 * math.log(9))


def test_named_columns_out_of_order():
    p, q = pl.DataFrame({"a": [0.9], "b": [0.1]}), pl.DataFrame({"b": [0.1], "a": [0.9]})
    with pytest.raises(ValueError, match="label their classes differently"):
        nl.kl_divergence(p, q)
    with pytest.raises(ValueError, match="q has them in another order"):
        nl.cross_entropy(nl.Labels(["a"], classes=["a", "b"]), q)


def test_rows_out_of_order():
    p, q = pd.Series([1, 0], ["r2", "r1"]), pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], ["r1", "r2"])
    with pytest.raises(ValueError, match=r"p\.align\(q"):
        nl.cross_entropy(p, q)
    assert_close(nl.cross_entropy(*p.align(q, axis=0), reduction="mean"), 0.231017729798)
