"""The classifier's minibatch solver, and `partial_fit`."""

import math
import pickle

import numpy as np
import pytest
from classification import TIGHT, assert_same_model, load, made_up, objective, state_of
from marks import thorough_if
from scipy import sparse, special
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

import natloss as nl
from natloss.sklearn import SoftmaxClassifier

SETS = {
    **{name: lambda name=name: load(name) for name in ("digits", "iris", "wine", "breast_cancer")},
    "separable": lambda: datasets.make_blobs(1000, 20, centers=8, random_state=0),
    "many classes": lambda: made_up(3000, 20, 40),
    "wide": lambda: made_up(100, 500, 3),
    "imbalanced": lambda: datasets.make_classification(3000, weights=[0.98], random_state=0),
}


def excess(model, X, y, weight=None):
    best = SoftmaxClassifier(C=model.C, **TIGHT).fit(X, y, weight)
    return objective(model, X, y, weight) / objective(best, X, y, weight) - 1


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("seed", [0, 1])
def test_the_default_comes_within_5_percent(name, seed):
    X, y = SETS[name]()
    X = scale(X)
    assert excess(SoftmaxClassifier(solver="sgd", random_state=seed).fit(X, y), X, y) < 0.05


@pytest.mark.parametrize(
    "options", [{"C": 1e-5}, {"C": math.inf}, {"batch_size": 3}, {"batch_size": 10**6}], ids=str
)
def test_the_step_suits_any_penalty_and_batch(options):
    X, y = made_up()
    model = SoftmaxClassifier(solver="sgd", random_state=0, **options).fit(X + 100, y)
    assert excess(model, X + 100, y) < 0.01


def test_uneven_weights_and_a_wild_row_that_has_none():
    X, y = made_up(1000)
    weight = np.random.default_rng(0).lognormal(sigma=1.5, size=len(y))
    X[0], weight[0] = 1e9, 0
    model = SoftmaxClassifier(solver="sgd", random_state=0).fit(X, y, weight)
    assert excess(model, X, y, weight) < 0.01


def test_soft_smoothed_and_weighted_targets():
    X, y = made_up(600)
    counts = nl.Counts(np.random.default_rng(0).poisson(0.3 + 3 * np.eye(4)[y]))
    options = {"label_smoothing": 0.1, "class_weight": {2: 3}}
    best = SoftmaxClassifier(**options, **TIGHT).fit(X, counts)
    model = SoftmaxClassifier(solver="sgd", random_state=0, **options).fit(X, counts)
    assert_same_model(model, best, 0.03)


def one_feature_matters(rows=3000):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, 4))
    return X, (3 * X[:, 0] + rng.logistic(size=rows) > 0) * 1


def with_outlier(X, y):
    X[y.argmax(), 0] = 9999
    return X


@pytest.mark.parametrize(
    "spoil",
    [
        with_outlier,
        lambda X, y: scale(X + 30 * X[:, 1:2]),
        lambda X, y: (40.75 + 0.01 * X).astype(np.float32),
    ],
    ids=["an outlier", "nearly collinear", "a small spread in float32"],
)
def test_features_whose_variance_misleads(spoil):
    X, y = one_feature_matters()
    X = spoil(X, y)
    assert excess(SoftmaxClassifier(solver="sgd", C=100, random_state=0).fit(X, y), X, y) < 0.01


def test_a_step_too_small_to_move_warns():
    with pytest.warns(ConvergenceWarning, match="stalled short of the minimum"):
        SoftmaxClassifier(solver="sgd", learning_rate=1e-7).fit(*load("iris"))


def test_a_stream_can_drop_its_intercept():
    model = SoftmaxClassifier().partial_fit(*load("iris", standardised=False), classes=range(3))
    assert not model.set_params(fit_intercept=False).partial_fit(*load("iris")).intercept_.any()


def test_the_seed_fixes_the_shuffle():
    X, y = made_up()
    a, b, c = (SoftmaxClassifier(solver="sgd", random_state=n).fit(X, y) for n in (0, 0, 1))
    assert a.loss_curve_ == b.loss_curve_ != c.loss_curve_


def test_a_given_step_is_the_textbook_method():
    X, y = made_up()
    model = SoftmaxClassifier(learning_rate=0.1, batch_size=len(y), C=0.5)
    coef, intercept = np.zeros((4, 6)), np.zeros(4)
    for calls in (1, 2, 3):
        model.partial_fit(X, y, classes=range(4))
        errors = special.softmax(X @ coef.T + intercept, axis=1) - np.eye(4)[y]
        coef -= 0.1 * (errors.T @ X / len(y) + coef / (0.5 * calls * len(y)))
        intercept -= 0.1 * errors.mean(axis=0)
    np.testing.assert_allclose(model.coef_, coef, rtol=1e-10)
    np.testing.assert_allclose(model.intercept_, intercept, rtol=1e-10)
    assert len(model.loss_curve_) == model.n_iter_[0] == 3


def test_a_step_of_our_own_that_diverges_is_taken_back(monkeypatch):
    monkeypatch.setattr("natloss.sklearn._step_size.SafeStep.in_fit", 300.0)
    X, y = made_up()
    model = SoftmaxClassifier(solver="sgd", random_state=0).fit(X, y)
    assert excess(model, X, y) < 0.05


@pytest.mark.parametrize(
    ("classes", "chunk", "rows", "bound"),
    [(2, 1, 1500, 0.1), (4, 10, 4000, 0.05), (4, 500, 20_000, 0.02)],
)
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
@thorough_if(lambda chunk, hold: chunk != 500 or hold is not np.asarray)
def test_one_pass_over_a_stream_of_unscaled_chunks(classes, chunk, rows, bound, hold):
    X, y = made_up(rows, classes=classes)
    X = X * np.geomspace(0.1, 1000, 6)
    model, held = SoftmaxClassifier(random_state=0), hold(X)
    for start in range(0, rows, chunk):
        some = slice(start, start + chunk)
        model.partial_fit(held[some], y[some], classes=range(classes))
    assert excess(model, X, y) < bound


@pytest.mark.parametrize("learning_rate", ["auto", 0.01])
@thorough_if(lambda learning_rate: learning_rate != "auto")
def test_weights_count_across_chunks_of_one_row(learning_rate):
    model = SoftmaxClassifier(class_weight={1: 3}, learning_rate=learning_rate)
    for row in range(1500):
        model.partial_fit([[0.0]], [row % 2], classes=[0, 1], sample_weight=[1 + 2 * (row % 2)])
    assert model.predict_proba([[0.0]])[0, 1] == pytest.approx(0.9, abs=0.07)


def test_a_stream_goes_on_after_a_fit_and_after_a_pickle():
    X, y = made_up(4000)
    model = SoftmaxClassifier(random_state=0).fit(X[:2000], y[:2000])
    model.partial_fit(X[2000:3000], y[2000:3000])
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        each.partial_fit(X[3000:], nl.Probs(np.eye(4)[y[3000:]]))
    assert_same_model(copy, model, 0)
    assert excess(model, X, y) < 0.05


def test_a_fit_forgets_the_stream():
    X, y = made_up()
    model = SoftmaxClassifier(random_state=0).partial_fit(X[:, :3], y, classes=range(9))
    assert state_of(model.fit(X, y)) == state_of(SoftmaxClassifier(random_state=0).fit(X, y))
