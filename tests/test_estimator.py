"""The classifier among scikit-learn's tools, and what it does when things go wrong."""

import inspect
import io
import math
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from classification import assert_same_model, load, made_up, state_of
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import natloss as nl
import natloss.sklearn
from natloss.sklearn import SoftmaxClassifier, neg_log_loss

ROOT = Path(__file__).parents[1]
X, Y = made_up()


def expected_failures(estimator):
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    reason = "repeated rows fall into other batches"
    return dict.fromkeys(names, reason) if estimator.solver == "sgd" else {}


CHECKS = parametrize_with_checks(
    [SoftmaxClassifier(), SoftmaxClassifier(solver="sgd")],
    expected_failed_checks=expected_failures,
)


# scikit-learn 1.6 gives the cases as a generator, which pytest has deprecated.
@pytest.mark.parametrize(CHECKS.args[0], list(CHECKS.args[1]), **CHECKS.kwargs)
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline_in_two_jobs():
    pipeline = make_pipeline(StandardScaler(), SoftmaxClassifier())
    grid = {"softmaxclassifier__C": [1e-4, 1.0]}
    searches = [GridSearchCV(pipeline, grid, scoring=neg_log_loss, n_jobs=n) for n in (1, 2)]
    alone, shared = (search.fit(*load("wine", standardised=False)) for search in searches)
    assert shared.best_params_ == {"softmaxclassifier__C": 1.0}
    assert shared.best_score_ == pytest.approx(alone.best_score_) and -0.2 < shared.best_score_ < 0
    assert pickle.loads(pickle.dumps(shared)).best_score_ == shared.best_score_


@pytest.mark.parametrize("name", ["iris", "breast_cancer"])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibration(name, method):
    model = CalibratedClassifierCV(SoftmaxClassifier(), method=method).fit(*load(name))
    assert model.score(*load(name)) > 0.9


@pytest.mark.parametrize("wrap", [nl.Counts, lambda c: nl.Probs(c / c.sum(1, keepdims=True))])
def test_soft_targets_can_be_split(wrap):
    counts = np.random.default_rng(0).poisson(0.3, (len(Y), 4)) + 2 * np.eye(4, dtype=int)[Y]
    y, model = wrap(counts), make_pipeline(StandardScaler(), SoftmaxClassifier())
    by_hand = [
        neg_log_loss(clone(model).fit(X[train], wrap(counts[train])), X[test], wrap(counts[test]))
        for train, test in KFold(5).split(X)
    ]
    np.testing.assert_allclose(cross_val_score(model, X, y, scoring=neg_log_loss), by_hand)
    search = GridSearchCV(SoftmaxClassifier(), {"C": [1e-6, 1.0]}).fit(X, y)
    assert search.best_params_ == {"C": 1.0}
    assert [type(part) for part in train_test_split(y)] == [type(y)] * 2


def test_the_scorer_is_given_weights():
    weight, options = np.random.default_rng(0).random(len(Y)), {"cv": 3, "refit": False}
    scoring = {"own": neg_log_loss, "peer": "neg_log_loss"}
    search = GridSearchCV(SoftmaxClassifier(), {"C": [1.0]}, scoring=scoring, **options)
    results = search.fit(X, Y, sample_weight=weight).cv_results_
    assert results["mean_test_own"] == pytest.approx(results["mean_test_peer"])
    with sklearn.config_context(enable_metadata_routing=True):
        model = SoftmaxClassifier().set_fit_request(sample_weight=True)
        own, peer = (
            cross_val_score(
                model,
                X,
                Y,
                cv=3,
                params={"sample_weight": weight},
                scoring=scorer.set_score_request(sample_weight=True),
            )
            for scorer in (neg_log_loss, get_scorer("neg_log_loss"))
        )
    assert own == pytest.approx(peer)


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_own = (module, name) == ("natloss.sklearn", "SoftmaxClassifier")
        assert is_own or module.partition(".")[0] == "numpy", (module, name)
        return super().find_class(module, name)


@pytest.mark.parametrize("y", [Y, nl.Probs(np.eye(4)[Y])], ids=["labels", "soft"])
def test_a_pickle_holds_only_plain_attributes(y):
    model = SoftmaxClassifier(verbose=1, label_smoothing=0.1).fit(sparse.csr_array(X), y)
    for _ in range(2):
        assert_same_model(PlainUnpickler(io.BytesIO(pickle.dumps(model))).load(), model, 0)
        model.partial_fit(X, y)


def stored(version):
    return pickle.loads((ROOT / f"tests/pickles/softmax_classifier_{version}.pickle").read_bytes())


def named_iris():
    """Features whose names are not strings, and soft targets with named columns."""
    features, y = load("iris", standardised=False)
    targets = pd.DataFrame(np.eye(3)[y], columns=["setosa", "versicolor", "virginica"])
    return pd.DataFrame(features, columns=[10, 20, 30, 40]), targets


def test_a_pickle_of_the_second_format_keeps_its_names():
    """It was fitted to `named_iris`, and then given it once more by `partial_fit`."""
    model, (frame, targets) = stored(2), named_iris()
    fresh = SoftmaxClassifier(C=2.0, random_state=0).fit(frame, nl.Probs(targets))
    assert {*vars(model), *model.get_params()} == vars(fresh).keys()
    assert model.get_params() == fresh.get_params()
    assert_same_model(model, fresh.partial_fit(frame, nl.Probs(targets)), 1e-3)
    assert model.partial_fit(frame, nl.Probs(targets)).score(frame, nl.Probs(targets)) > 0.95
    with pytest.raises(ValueError, match=r"features are \[10, 20, 30, 40\]"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"classes are \['setosa'"):
        model.score(frame, nl.Probs(targets.iloc[:, ::-1]))


def test_a_pickle_of_the_first_format_opens_whole():
    """It was fitted to iris's even rows, and then given those rows once more by `partial_fit`."""
    model = stored(1)
    features, y = load("iris", standardised=False)
    frame = pd.DataFrame(features, columns=model.feature_names_in_)
    names = np.array(["setosa", "versicolor", "virginica"])[y]
    assert model.get_params() == SoftmaxClassifier(C=2.0, random_state=0).get_params()
    assert model.score(frame, names) > 0.95 and len(model.loss_curve_) == model.n_iter_[0] > 5
    at_the_time = [[0.002705481996, 0.443326059953, 0.553968458051]]
    np.testing.assert_allclose(model.predict_proba(frame[70:71]), at_the_time, rtol=1e-9)
    before = model.coef_
    assert model.partial_fit(frame[1::2], names[1::2]).score(frame, names) > 0.95
    assert 0 < np.abs(model.coef_ - before).max() < 0.5
    assert clone(model).fit(frame, names).score(frame, names) > 0.95


def changed(array, index, value):
    array = array.astype(object if value is None else type(value))
    array[index] = value
    return array


ONE_HOT = np.eye(4)[Y]
BAD_DATA = {
    "X contains NaN": (changed(X, (3, 2), math.nan), Y),
    "X contains infinity": (sparse.csr_array(changed(X, (3, 2), math.inf)), Y),
    "feature 2 of X is too large": (changed(X, (3, 2), 1e200), Y),
    "0 sample": (X[:0], Y[:0]),
    "inconsistent numbers of samples": (X, Y[1:]),
    "missing label, in row 7": (X, changed(Y, 7, math.nan)),
    "missing label, in row 8": (X, changed(Y, 8, None)),
    "continuous, as it holds 0.5": (X, changed(Y, 7, 0.5)),
    "Wrap soft targets": (X, ONE_HOT),
    "requires y to be passed": (X, None),
    r"Probs\(natloss.softmax": (X, nl.Logits(ONE_HOT)),
    "without the Labels wrapper": (X, nl.Labels(Y)),
    "one row for each of the 200": (X, nl.Probs(ONE_HOT[1:])),
    "row 0 of y sums to 2": (X, nl.Probs(2 * ONE_HOT)),
    "row 5 of y has a negative": (X, nl.Counts(changed(ONE_HOT, (5, 1), -1.0))),
    "row 6 of y contains NaN": (X, nl.Counts(changed(ONE_HOT, (6, 1), math.nan))),
    "no count in any row": (X, nl.Counts(0 * ONE_HOT)),
    "Negative values in sample_weight": (X, Y, changed(np.ones(200), 4, -1.0)),
    "sample_weight contains NaN": (X, Y, changed(np.ones(200), 4, math.nan)),
    "at least one non-zero": (X, Y, np.zeros(200)),
    "there are 200 rows": (X, Y, np.ones(3)),
}


@pytest.mark.parametrize("words", BAD_DATA)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_bad_data_is_named_and_changes_nothing(words, method, is_fitted):
    model = SoftmaxClassifier().fit(X, Y) if is_fitted else SoftmaxClassifier()
    before, data = (
        state_of(model),
        dict(zip(["X", "y", "sample_weight"], BAD_DATA[words], strict=False)),
    )
    if method == "partial_fit":
        data["classes"] = range(4)
    with pytest.raises((ValueError, TypeError), match=words):
        getattr(model, method)(**data)
    assert state_of(model) == before


BAD_CALLS = {
    "only one class: 'a'": lambda model: model.fit(X, ["a"] * 200),
    "X has 5 features, but SoftmaxClassifier is expecting 6": lambda m: m.partial_fit(X[:, 1:], Y),
    "X has 3 features": lambda model: model.predict(X[:, :3]),
    r"values \[4\] not belonging to the classes": lambda model: model.partial_fit(X, Y + 1),
    "not the same as on the last call": lambda model: model.partial_fit(X, Y, classes=range(5)),
    "5 columns, but the model has 4": lambda model: model.partial_fit(X, nl.Probs(np.eye(5)[Y])),
    "Mix of label input types": lambda model: model.score(X, Y.astype(str)),
}
BAD_SETTINGS = {
    "SGD diverged: learning_rate=10000": ({"learning_rate": 1e4}, "partial_fit"),
    r"diverged: learning_rate=1e\+300": ({"learning_rate": 1e300, "solver": "sgd"}, "fit"),
    "diverged: learning_rate=500": ({"learning_rate": 500, "solver": "sgd", "C": math.inf}, "fit"),
    "'balanced' is not supported for partial_fit": ({"class_weight": "balanced"}, "partial_fit"),
    r"keys \['1'\] are not classes": ({"class_weight": {"1": 2}}, "fit"),
    r"class_weight\[1\] is -2": ({"class_weight": {1: -2}}, "fit"),
    "every row with a weight of zero": ({"class_weight": dict.fromkeys(range(4), 0)}, "fit"),
    "beyond the range of floats": ({"C": 1e-320}, "fit"),
}


@pytest.mark.parametrize("words", [*BAD_CALLS, *BAD_SETTINGS])
def test_a_bad_call_leaves_the_model_as_it_was(words):
    model = SoftmaxClassifier().partial_fit(X, Y, classes=range(4))
    settings, method = BAD_SETTINGS.get(words, ({}, ""))
    before = state_of(model.set_params(**settings))
    with pytest.raises(ValueError, match=words):
        getattr(model, method)(X, Y) if method else BAD_CALLS[words](model)
    assert state_of(model) == before


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_targets_that_go_bad_during_a_fit_are_named(solver, monkeypatch):
    targets = ONE_HOT.copy()
    monkeypatch.setattr("natloss.sklearn._progress.Progress.record", lambda *_: targets.fill(1))
    with pytest.raises(ValueError, match="y is no longer a distribution"):
        SoftmaxClassifier(solver=solver).fit(X, nl.Probs(targets))


def test_the_first_partial_fit_needs_the_classes():
    model = SoftmaxClassifier()
    with pytest.raises(ValueError, match="classes must be passed on the first call"):
        model.partial_fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_warm_start_needs_the_same_shape():
    model = SoftmaxClassifier(warm_start=True).fit(X, Y)
    with pytest.raises(ValueError, match="2 classes, but the last fit had 4"):
        model.fit(X, Y % 2)
    with pytest.raises(ValueError, match="X has 5 features"):
        model.fit(X[:, 1:], Y)


@pytest.mark.parametrize("name", SoftmaxClassifier().get_params())
@pytest.mark.parametrize("value", [-1, math.nan, "other", [1]], ids=str)
def test_every_parameter_is_checked(name, value):
    value = 0.5 if (name, value) == ("n_jobs", -1) else value
    with pytest.raises(ValueError, match=f"The '{name}' parameter of SoftmaxClassifier must be"):
        SoftmaxClassifier(**{name: value}).fit(X, Y)


@pytest.mark.parametrize(
    ("options", "classes", "words"),
    [
        ({"penalty": "l1", "solver": "saga"}, 4, "penalty='l1', which adds an L1"),
        ({"penalty": "elasticnet", "l1_ratio": 0.5}, 4, "penalty='elasticnet', which adds an L1"),
        ({"l1_ratio": 0.5}, 4, "l1_ratio=0.5, which adds an L1"),
        ({"solver": "liblinear"}, 2, "solver='liblinear', which penalises the intercept"),
        ({"dual": np.True_}, 2, "dual=.*liblinear"),
        ({"multi_class": "ovr"}, 3, "multi_class='ovr'.*OneVsRestClassifier"),
        ({"multi_class": "multinomial"}, 2, "multi_class='multinomial'.*doubling C"),
        ({"C": 2, "alpha": 2}, 2, "C=2.0 and alpha=2 both"),
    ],
)
def test_another_objective_is_refused_by_name(options, classes, words):
    model = clone(SoftmaxClassifier().set_params(**options))
    with pytest.raises(ValueError, match=words):
        model.fit(X, Y % classes)
    with pytest.raises(ValueError, match=words):
        model.partial_fit(X, Y % classes, classes=range(classes))
    assert vars(model) == vars(SoftmaxClassifier(**options))


@pytest.mark.parametrize("name", ["C", "label_smoothing", "tol", "max_iter", "learning_rate"])
def test_a_boolean_is_not_a_number(name):
    with pytest.raises(ValueError, match=f"The '{name}' parameter"):
        SoftmaxClassifier(**{name: True}).fit(X, Y)


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_running_out_of_iterations_warns_and_keeps_the_fit(solver):
    with pytest.warns(ConvergenceWarning, match="after 2 iteration.*Increase max_iter") as caught:
        model = SoftmaxClassifier(solver=solver, max_iter=2, random_state=0).fit(X, Y)
    assert caught[0].filename == __file__
    assert model.n_iter_[0] == 2 and model.score(X, Y) > 0.4


def test_a_line_search_that_fails_far_from_the_minimum_warns(monkeypatch):
    def uphill(self, parameters, original=natloss.sklearn._objective.Objective.with_gradient):
        value, gradient = original(self, parameters)
        return value + 1e-3 * parameters[:-1].any(), -gradient

    monkeypatch.setattr("natloss.sklearn._objective.Objective.with_gradient", uphill)
    with pytest.warns(ConvergenceWarning, match="Rounding hides"):
        SoftmaxClassifier().fit(X, Y)


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_only_verbose_shows_progress(solver, capsys):
    SoftmaxClassifier(solver=solver).fit(X, Y)
    assert capsys.readouterr() == ("", "")
    model = SoftmaxClassifier(solver=solver, verbose=1).fit(X, Y)
    out, err = capsys.readouterr()
    assert (
        not out and f"{model.n_iter_[0]} of at most 1000, loss {model.loss_curve_[-1]:.6g}" in err
    )


@pytest.mark.parametrize("solver", ["lbfgs", "sgd"])
def test_ctrl_c_ends_a_fit_and_keeps_the_last_one(solver, monkeypatch, two_threads):
    model, calls = SoftmaxClassifier(solver=solver).fit(X, Y), []
    before, algebra = state_of(model), nl._kernels.cpu.algebra

    def multiply(*matrices, add, original=algebra.multiply):
        calls.append(None)
        if len(calls) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        original(*matrices, add=add)

    monkeypatch.setattr(algebra, "multiply", multiply)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(*made_up(20_000, 50, 30))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert state_of(model) == before and len(calls) < 50


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['sklearn'] = None; import natloss.sklearn"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stderr.strip().endswith(
        "needs scikit-learn: install natloss with its sklearn extra. In a clone, that is "
        "pip install '.[sklearn]'"
    )


def test_every_public_name_is_listed():
    assert {name for name in dir(natloss.sklearn) if name[0] != "_"} == {*natloss.sklearn.__all__}
