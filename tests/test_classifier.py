"""What the classifier finds: the minimum of `LogisticRegression`'s objective."""

import enum
import math
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from classification import TIGHT, assert_same_model, load, made_up, objective, with_peer_s_lbfgs
from marks import thorough_if
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

import natloss as nl
from natloss._kernels.cpu import scheduling
from natloss.sklearn import SoftmaxClassifier

# scikit-learn 1.10 prefers alpha = 1 / C, which earlier releases do not have.
pytestmark = pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
by_classes = pytest.mark.parametrize("classes", [2, 4])


def fitted(X, y, sample_weight=None, **options):
    return SoftmaxClassifier(**TIGHT, **options).fit(X, y, sample_weight)


def reference(X, y, sample_weight=None, **options):
    model = LogisticRegression(solver="newton-cg", tol=1e-11, **options)
    return model.fit(X, y, sample_weight)


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer"])
@with_peer_s_lbfgs
def test_coefficients_are_scikit_learn_s(name):
    X, y = load(name)
    own, peer = fitted(X, y), LogisticRegression(**TIGHT).fit(X, y)
    assert_same_model(own, peer, 1e-4)
    for method in ("predict_proba", "decision_function"):
        np.testing.assert_allclose(getattr(own, method)(X), getattr(peer, method)(X), atol=2e-3)
    np.testing.assert_array_equal(own.predict(X), peer.predict(X))
    assert own.score(X, y) == peer.score(X, y)
    public = {name for name in vars(peer) if name.endswith("_")} - {"solver_"}  # new in 1.10
    assert {name for name in vars(own) if name.endswith("_")} == public | {"loss_curve_"}
    for name in public:
        own_value, value = np.asarray(getattr(own, name)), np.asarray(getattr(peer, name))
        assert (own_value.shape, own_value.dtype) == (value.shape, value.dtype)


@pytest.mark.parametrize(
    ("classes", "options", "C"),
    [
        (4, LogisticRegression().get_params(), 1),
        (4, {"n_jobs": -1, "solver": "saga", "penalty": "l2", "l1_ratio": None, "C": 3}, 3),
        (4, {"multi_class": "multinomial", "intercept_scaling": 5}, 1),
        (2, {"multi_class": "ovr"}, 1),
        (4, {"penalty": None, "C": 3}, math.inf),
        (4, {"alpha": 4, "C": "deprecated", "dual": "deprecated", "solver": "auto"}, 0.25),
        (4, {"alpha": 0}, math.inf),
    ],
)
def test_logistic_regression_s_other_arguments_keep_the_objective(classes, options, C):
    X, y = made_up(classes=classes)
    assert_same_model(SoftmaxClassifier(**options | TIGHT).fit(X, y), fitted(X, y, C=C), 0)


@by_classes
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.01},
        {"C": math.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {1: 5.0}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Setting penalty=None")
def test_each_option_means_what_it_does_there(classes, weighted, options):
    X, y = made_up(classes=classes)
    repeats = np.random.default_rng(1).integers(4, size=len(y)) if weighted else np.ones_like(y)
    # The peer gets repeated rows, as scikit-learn 1.6 leaves sample weights out of "balanced".
    rows = np.arange(len(y)).repeat(repeats)
    weight, peer_weight = (0.7 * repeats, np.full(len(rows), 0.7)) if weighted else (None, None)
    peer = reference(X[rows], y[rows], peer_weight, **options)
    assert_same_model(fitted(X, y, weight, **options), peer)


def test_more_features_than_rows():
    X, y = made_up(rows=30, width=400)
    assert_same_model(fitted(X, y), reference(X, y))


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "digits"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unscaled_features_converge_by_default(name, dtype):
    X, y = load(name, standardised=False)
    model = SoftmaxClassifier().fit(X.astype(dtype), y)
    best = LogisticRegression(C=1.0, solver="newton-cholesky", tol=1e-9).fit(X, y)
    assert objective(model, X, y) < 1.005 * objective(best, X, y)
    assert model.n_iter_[0] < 100


def test_an_outlier_does_not_stall_float32():
    X, y = load("wine", standardised=False)
    X = X.copy()
    X[0, 2] = 999_999
    assert objective(fitted(X.astype(np.float32), y), X, y) < 1.002 * objective(fitted(X, y), X, y)


def test_a_fit_that_starts_at_the_minimum_has_a_curve():
    assert fitted(np.zeros((4, 2)), [0, 1, 0, 1]).loss_curve_ == [pytest.approx(math.log(2))]


@pytest.mark.parametrize("factor", [1e-12, 1e12])
@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_maximum_likelihood_does_not_depend_on_units(factor, solver):
    X, y = made_up()
    model = SoftmaxClassifier(C=math.inf, solver=solver, random_state=0).fit(X * factor, y)
    best = objective(fitted(X, y, C=math.inf), X, y)
    assert objective(model, X * factor, y) == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("C", [1.0, math.inf])
@pytest.mark.parametrize("as_sparse", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_and_empty_features_get_no_weight(C, as_sparse, dtype):
    X, y = made_up()
    padded = np.column_stack([X, np.zeros(len(y)), np.full(len(y), 0.1)]).astype(dtype)
    model = fitted(sparse.csr_array(padded) if as_sparse else padded, y, C=C)
    assert np.abs(model.coef_[:, -2:]).max() < 3 * np.finfo(dtype).eps ** 0.5
    np.testing.assert_allclose(model.coef_[:, :-2], fitted(X, y, C=C).coef_, atol=2e-3)


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_the_curve_is_the_objective_after_each_iteration(solver):
    X, y = made_up()
    model = SoftmaxClassifier(solver=solver, random_state=0).fit(X, y)
    assert len(model.loss_curve_) == model.n_iter_[0] > 3
    assert min(model.loss_curve_) == pytest.approx(objective(model, X, y), rel=1e-12)
    assert solver == "sgd" or model.loss_curve_ == sorted(model.loss_curve_, reverse=True)


def test_tol_bounds_the_gradient_as_in_scikit_learn():
    X, y = load("wine", standardised=False)
    model = SoftmaxClassifier(tol=1e-3).fit(X, y)
    errors = model.predict_proba(X) - np.eye(3)[y]
    assert 1e-6 < np.abs(errors.T @ X + model.coef_).max() / len(y) <= 1e-3


@by_classes
def test_a_warm_start_goes_on_from_the_last_fit(classes):
    X, y = made_up(classes=classes)
    model = fitted(X, y, warm_start=True)
    best = model.loss_curve_[-1]
    model.set_params(tol=1e-4).fit(X, y)
    assert model.n_iter_[0] <= 1 and objective(model, X, y) == pytest.approx(best, rel=1e-12)
    for options in ({"C": 0.01}, {"fit_intercept": False}):
        model.set_params(C=0.01, **TIGHT).set_params(**options).fit(X, y)
        assert_same_model(model, reference(X, y, **{"C": 0.01} | options))


def as_file(X, folder, dtype):
    np.save(folder / "X.npy", X.astype(dtype))
    return np.load(folder / "X.npy", mmap_mode="r")


def with_long_indices(X):
    matrix = sparse.csr_array(X)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


CONTAINERS = {
    "list": lambda X, folder: X.tolist(),
    "integers": lambda X, folder: X.astype(int),
    "columns": lambda X, folder: np.asfortranarray(X),
    "strided": lambda X, folder: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X, folder: X[::-1].copy()[::-1],
    "csr": lambda X, folder: sparse.csr_matrix(X),
    "csc": lambda X, folder: sparse.csc_array(X.astype(int)),
    "long indices": lambda X, folder: with_long_indices(X),
    "pandas": lambda X, folder: pd.DataFrame(X, columns=list("abcdef")),
    "polars": lambda X, folder: pl.DataFrame(X),
    "file": lambda X, folder: as_file(X, folder, np.float64),
    "file of bytes": lambda X, folder: as_file(X, folder, np.int8),
    "file of halves": lambda X, folder: as_file(X, folder, np.float16),
}


@by_classes
@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_in_any_blocks(classes, container, tmp_path, monkeypatch, two_threads):
    X, y = made_up(classes=classes)
    X = X.round()
    monkeypatch.setattr("natloss.sklearn._sgd._MOST_DECORRELATED", 0)  # as for sparse features
    expected = fitted(X, y)
    proba = expected.predict_proba(X)
    sgd = {"solver": "sgd", "random_state": 0, "tol": 0.1}
    expected_by_sgd = SoftmaxClassifier(**sgd).fit(X, y)
    for name in ("_SMALL_BLOCK_BYTES", "_SMALLEST_SHARE"):
        monkeypatch.setattr(scheduling, name, 1)
    for name in ("_SMALL_BLOCK_ROWS", "_FEWEST_ROWS"):
        monkeypatch.setattr(scheduling, name, 37)
    for name in ("_DENSE_BLOCK", "_SPARSE_BLOCK", "_SMALLEST_SHARE"):
        monkeypatch.setattr(f"natloss.sklearn._moments.{name}", 100)
    for name in ("_BLOCK_ELEMENTS", "_FEWEST_ROWS"):
        monkeypatch.setattr(f"natloss.sklearn._prediction.{name}", 37)
    held = CONTAINERS[container](X, tmp_path)
    model = fitted(held, y)
    assert_same_model(model, expected)
    assert_same_model(SoftmaxClassifier(**sgd).fit(held, y), expected_by_sgd, 1e-9)
    np.testing.assert_allclose(model.predict_proba(held), proba, atol=1e-5)
    np.testing.assert_array_equal(model.predict(held), proba.argmax(axis=1))
    assert hasattr(model, "feature_names_in_") == (container in ("pandas", "polars"))


@by_classes
@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
def test_float32_stays_float32(classes, solver, hold):
    X, y = made_up(classes=classes)
    narrow = hold(X.astype(np.float32))
    model = SoftmaxClassifier(solver=solver, random_state=0).fit(narrow, y)
    results = [model.coef_, model.intercept_, model.decision_function(narrow)]
    results += [model.predict_proba(narrow), model.predict_log_proba(narrow)]
    assert {result.dtype for result in results} == {np.dtype(np.float32)}
    assert objective(model, X, y) == pytest.approx(objective(fitted(X, y), X, y), rel=1e-3)


Colour = enum.Enum("Colour", "BLUE GREEN RED")
LABELS = {
    "negative": np.array([-7, 0, 10**12]),
    "bytes at the limits": np.array([-128, 0, 127], np.int8),
    "huge": np.array([2**64 - 3, 2**64 - 2, 2**64 - 1], np.uint64),
    "whole floats": np.array([-1.0, 0.0, 2.0]),
    "text": np.array(["NA", "None", "nan"]),
    "bytes": np.array([b"a", b"b", b"c"]),
    "objects": np.array(["a", "b", "c"], object),
    "dates": np.array(["2020-01-01", "2020-01-02", "2021-01-01"], "datetime64[ns]"),
    "enumeration": np.array(list(Colour), object),
    "mixed": np.array(["1", 1, 2], object),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_type(kind):
    (X, y), names = made_up(rows=300, classes=3), LABELS[kind]
    X, y = X[::-1], y[::-1]
    expected = fitted(X, y)
    for given in (names[y], list(names[y]), pd.Series(names[y])):
        model = fitted(X, given)
        np.testing.assert_array_equal(model.classes_, names)
        np.testing.assert_array_equal(model.predict(X), names[expected.predict(X)])
        assert model.score(X, given) == expected.score(X, y)
    streamed = SoftmaxClassifier().partial_fit(X, names[y], classes=names[::-1])
    np.testing.assert_array_equal(streamed.classes_, names)


def test_boolean_and_categorical_labels():
    X, y = made_up(classes=2)
    assert fitted(X, y == 1).predict(X).dtype == bool
    categories = pd.Categorical(np.array(["no", "yes"])[y], categories=["yes", "unused", "no"])
    assert_same_model(fitted(X, pd.Series(categories)), fitted(X, y), 0)


@by_classes
def test_log_probabilities_are_exact_where_probabilities_round(classes):
    X, y = made_up(classes=classes)
    model, far = fitted(X, y), X * 1e3
    logits = model.decision_function(far)
    logits = np.column_stack([0 * logits, logits]) if classes == 2 else logits
    found = model.predict_log_proba(far)
    assert (model.predict_proba(far) == 0).any()
    np.testing.assert_allclose(found, special.log_softmax(logits, axis=1), rtol=1e-12, atol=1e-15)
    assert ((found < 0) & (found > -1e-20)).any()


def expanded(X, counts):
    rows, labels = np.nonzero(counts)
    repeats = counts[rows, labels]
    return np.repeat(rows, repeats), np.repeat(labels, repeats)


@by_classes
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("hold", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"class_weight": "balanced"},
        {"label_smoothing": 0.2},
        {"label_smoothing": 0.2, "class_weight": {0: 3.0}},
    ],
    ids=str,
)
def test_counts_fit_as_their_expanded_labels(classes, weighted, hold, options):
    (X, y), rng = made_up(classes=classes), np.random.default_rng(1)
    counts = rng.poisson(0.3 + np.eye(classes)[y])
    assert not counts.sum(axis=1).all()
    weight = rng.integers(3, size=len(y)) if weighted else np.ones(len(y))
    rows, labels = expanded(X, counts)
    model = fitted(hold(X), nl.Counts(counts), weight if weighted else None, **options)
    assert_same_model(model, fitted(X[rows], labels, weight[rows], **options))
    np.testing.assert_array_equal(model.classes_, range(classes))
    accuracy = model.score(X[rows], labels, weight[rows])
    assert model.score(X, nl.Counts(counts), weight) == pytest.approx(accuracy)


@by_classes
@pytest.mark.parametrize(
    "hold",
    [
        nl.Probs,
        lambda p: nl.Probs(p * 1.01),
        lambda p: nl.Probs(p.T, axis=0),
        lambda p: nl.Probs(torch.tensor(p, requires_grad=True)),
    ],
)
def test_a_student_recovers_its_teacher(classes, hold):
    X, y = made_up(classes=classes)
    teacher = fitted(X, y)
    assert_same_model(fitted(X, hold(teacher.predict_proba(X)), C=math.inf), teacher)


@by_classes
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_smoothing_is_a_fit_to_smoothed_targets(classes, fit_intercept):
    X, y = made_up(classes=classes)
    targets = nl.Probs(0.7 * np.eye(classes)[y] + 0.3 / classes)
    smoothed = fitted(X, y, label_smoothing=0.3, fit_intercept=fit_intercept)
    expected = fitted(X, targets, fit_intercept=fit_intercept)
    assert_same_model(smoothed, expected)
    assert smoothed.loss_curve_[-1] == pytest.approx(expected.loss_curve_[-1], rel=1e-10)


def test_a_class_without_weight_is_never_predicted():
    X, y = made_up()
    model = SoftmaxClassifier().fit(X, nl.Counts(np.eye(5)[y]))
    assert model.predict_proba(X)[:, 4].max() < 1e-3


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
@pytest.mark.parametrize("held", ["file", "sparse", "soft"])
@thorough_if(lambda held, solver: (held, solver) != ("file", "lbfgs"))
def test_neither_the_logits_nor_a_copy_of_the_data_is_ever_whole(
    solver, held, tmp_path, two_threads
):
    rows, width, classes = 60_000, 200, 400
    rng = np.random.default_rng(0)
    X, y = rng.integers(100, size=(rows, width), dtype=np.int8), np.arange(rows) % classes
    if held == "sparse":
        X = sparse.csr_array(X == 0, dtype=np.float64)
    else:
        X = as_file(X, tmp_path, np.int8)
    if held == "soft":
        y = nl.Counts(np.eye(classes, dtype=np.uint8)[y])
    model = SoftmaxClassifier(solver=solver, max_iter=1, class_weight="balanced", tol=0)
    with pytest.warns(UserWarning, match="converge"):
        model.fit(X[:800], y[:800])  # compiles
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="converge"):
            model.fit(X, y).predict(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * 8 * rows * min(width, classes)
