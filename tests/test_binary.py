import itertools

import numpy as np
import oracle
import pytest
from cases import WRAPPERS, assert_close, assert_same_bits, bfloat16
from oracle import assert_exact, binary_row
from test_accuracy import assert_divergence

import natloss as nl

pytestmark = pytest.mark.usefixtures("every_backend")

SIZES = [0, 1e-14, 1e-3, 0.4, 1, 1.001, 5, 17, 17.001, 60, 100, 650, 1e30, np.inf]
SCORES = {
    "logits": [*SIZES, *(-size for size in SIZES[1:])],
    "probs": [0, 1e-44, 1e-29, 1e-10, 1.001e-10, 0.1, 0.3, 0.3000001, 0.5, 0.7, 0.999, 1 - 1e-7, 1],
}


def check_binary(p_kind, p_scores, q_kind, q_scores):
    p, q = WRAPPERS[p_kind](p_scores), WRAPPERS[q_kind](q_scores)
    loss, weighted = nl.binary_cross_entropy(p, q), nl.binary_cross_entropy(p, q, pos_weight=3)
    kl, entropy, surprisal = nl.binary_kl_divergence(p, q), nl.binary_entropy(p), nl.surprisal(q)
    for index, pair in enumerate(zip(p_scores, q_scores, strict=True)):
        a, b, note = binary_row(p_kind, pair[0]), binary_row(q_kind, pair[1]), repr(pair)
        assert_exact(loss[index], oracle.cross_entropy(a, b), note=note)
        assert_exact(weighted[index], oracle.cross_entropy(a, b, [1, 3]), note=note)
        assert_divergence(kl[index], oracle.kl_divergence(a, b), a, b, note)
        assert_exact(entropy[index], oracle.entropy(a), note=note)
        assert_exact(surprisal[index], -b.logs[1], note=note)


@pytest.mark.parametrize("q_kind", SCORES)
@pytest.mark.parametrize("p_kind", SCORES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
@pytest.mark.also_on_gpu(dtype=[np.float32, bfloat16], q_kind=["logits"])
def test_binary_measures_are_exact(dtype, p_kind, q_kind):
    p, q = np.array(list(itertools.product(SCORES[p_kind], SCORES[q_kind]))).T.astype(dtype)
    check_binary(p_kind, p, q_kind, q)


@pytest.mark.parametrize("smoothing", [0.0, 1e-9, 0.2, 1.0])
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.also_on_gpu(dtype=[np.float32], kind=["logits"])
def test_binary_labels_are_exact(dtype, kind, smoothing):
    labels, scores = np.array(list(itertools.product([0, 1], SCORES[kind]))).T.astype(dtype)
    p, q = nl.Labels(labels, smoothing=smoothing), WRAPPERS[kind](scores)
    loss, kl = nl.binary_cross_entropy(p, q, pos_weight=2), nl.binary_kl_divergence(p, q)
    for index, entropy in enumerate(nl.binary_entropy(p)):
        a, b = oracle.label_row(labels[index], 2, smoothing), binary_row(kind, scores[index])
        assert_exact(loss[index], oracle.cross_entropy(a, b, [1, 2]))
        assert_divergence(kl[index], oracle.kl_divergence(a, b), a, b, scores[index])
        assert_exact(entropy, oracle.entropy(a))


def test_missing_targets_are_not_counted():
    q = nl.Logits([2.0, np.nan, 2.0])
    for p in (
        nl.Labels([1, -1, 0], ignore=-1),
        nl.Labels([1, np.nan, 0], ignore=np.nan),
        nl.Labels(["yes", "?", "no"], classes=["no", "yes"], ignore="?"),
    ):
        assert_close(nl.binary_cross_entropy(p, q), [0.126928011043, 0, 2.126928011043])
        assert_close(nl.binary_cross_entropy(p, q, reduction="mean"), 1.126928011043)


def test_pos_weight_follows_the_last_axis_and_stays_out_of_the_denominator():
    p, q = np.array([[1, 1], [1, 0]]), np.full((2, 2), 0.5)
    assert_close(nl.binary_cross_entropy(p, q, pos_weight=[2, 5], base=2), [[2, 5], [2, 1]])
    for truth in (p, nl.Labels(p)):
        mean = nl.binary_cross_entropy(truth, q, pos_weight=[2, 5], base=2, reduction="mean")
        assert_close(mean, 2.5)


def test_a_pos_weight_of_zero_drops_an_impossible_class_1():
    assert nl.binary_cross_entropy(1, 0.0, pos_weight=0) == 0


def test_nan_stays_in_its_element():
    p, q = np.array([np.nan, 0, 1, 0.5]), np.array([0.5, np.nan, np.nan, 0.5])
    for measure, forecast in itertools.product(
        (nl.binary_cross_entropy, nl.binary_kl_divergence), (q, nl.Logits(q))
    ):
        assert np.isnan(measure(p, forecast)).tolist() == [True, True, True, False]
    assert np.isnan(nl.surprisal(p)).tolist() == [True, False, False, False]
    assert np.isnan(nl.binary_entropy(p)).tolist() == [True, False, False, False]


def test_temperature_and_cap_apply_to_log_odds():
    z = np.array([-np.inf, -4, 0.5, 9, np.inf])
    plain = np.where(np.isinf(z), z, 3 * np.tanh(z / 3)) / 2
    found = nl.surprisal(nl.Logits(z, temperature=2, softcap=3))
    assert_close(found, np.logaddexp(0, -plain), 1e-13)


def test_blocks_and_strides_change_nothing():
    rng = np.random.default_rng(0)
    z, y = rng.standard_normal((700, 900), np.float32), rng.integers(2, size=(700, 900))
    weight = rng.random(700)
    expected = nl.binary_cross_entropy(
        y.T.astype(np.float32), nl.Logits(z.T.copy()), pos_weight=weight
    )
    plain = np.where(y.T, weight * np.logaddexp(0, -z.T.astype(float)), np.logaddexp(0, z.T))
    assert_close(expected, plain, 1e-6)
    for truth in (y.T, y.T == 1, nl.Labels(y.T)):
        assert_same_bits(
            nl.binary_cross_entropy(truth, nl.Logits(z.T), pos_weight=weight), expected
        )
