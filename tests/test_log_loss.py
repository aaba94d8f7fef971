"""The drop-ins for scikit-learn's log loss: the same, but for the documented differences."""

import inspect
import math
import pickle
from contextlib import nullcontext
from importlib.util import find_spec

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import torch
from classification import made_up, with_peer_s_lbfgs
from scipy import sparse
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import natloss as nl
from natloss.sklearn import SoftmaxClassifier, log_loss, neg_log_loss

RNG = np.random.default_rng(0)
P, Y, WEIGHT = RNG.dirichlet(np.ones(4), 50), RNG.integers(4, size=50), RNG.normal(2, 1.5, 50)
NAMES = np.array(["ant", "bee", "cat", "dog"])
CALLS = {
    "integers": (Y, P),
    "text": (NAMES[Y], P),
    "lists": (NAMES[Y].tolist(), P.tolist()),
    "floats": (Y * 2.0 - 1, P),
    "a column of labels": (Y[:, None], P),
    "one-hot": (np.eye(4)[Y], P),
    "several labels a row": (P > 0.3, P),
    "two one-hot columns": (np.eye(2)[Y % 2], P[:, 0]),
    "binary": (Y % 2, P[:, 0]),
    "binary text": (NAMES[Y % 2], P[:, :1]),
    "booleans": (Y > 1, np.column_stack([1 - P[:, 0], P[:, 0]])),
    "pandas": (pd.Series(NAMES[Y], dtype="category"), pd.DataFrame(P)),
    "polars": (pl.Series(NAMES[Y]), pl.DataFrame(P)),
    "tensors": (torch.tensor(Y), torch.tensor(P)),
    "column-major": (Y, np.asfortranarray(P)),
    "big-endian": (Y, P.astype(">f8")),
}


@pytest.mark.parametrize("case", CALLS)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "signed weights"])
def test_it_gives_scikit_learn_s_value(case, normalize, weight):
    options = {"normalize": normalize, "sample_weight": weight}
    found = log_loss(*CALLS[case], **options)
    expected = metrics.log_loss(*map(np.asarray, CALLS[case]), **options)
    assert type(found) is float and found == pytest.approx(expected, rel=1e-12)


def test_the_signature_is_scikit_learn_s_and_eps():
    own, peer = (
        [(part.name, part.kind, part.default) for part in inspect.signature(f).parameters.values()]
        for f in (log_loss, metrics.log_loss)
    )
    if peer[1][0] == "y_pred":  # before scikit-learn 1.9 renamed it
        peer = [peer[0], ("y_proba", peer[1][1], None), *peer[2:], own[-2]]
    assert own == [*peer, ("eps", inspect.Parameter.KEYWORD_ONLY, None)]
    assert log_loss(Y, y_pred=P) == log_loss(y_true=Y, y_proba=P)


def test_a_sparse_indicator():
    assert log_loss(sparse.csr_matrix(np.eye(4)[Y]), P) == log_loss(Y, P)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_probabilities_are_summed_in_float64(dtype):
    narrow = P.astype(dtype)
    expected = -np.log(narrow[np.arange(50), Y].astype(float)).mean()
    assert log_loss(Y, narrow) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("y_true", "y_proba", "labels", "expected"),
    [
        (
            ["pear", "apple"],
            [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]],
            ["pear", "apple", "fig"],
            0.433750283852,
        ),
        ([0, 1, 1], [0.1, 0.8, 0.9], [1, 0], -math.log(0.1 * 0.2 * 0.1) / 3),
    ],
)
def test_unsorted_labels_name_the_columns_with_a_warning(y_true, y_proba, labels, expected):
    with pytest.warns(UserWarning, match="differs from scikit-learn's") as caught:
        assert log_loss(y_true, y_proba, labels=labels) == pytest.approx(expected)
    assert [warning.filename for warning in caught] == [__file__]
    peer = metrics.log_loss(y_true, y_proba, labels=sorted(labels))
    advice = [line.strip() for line in str(caught[0].message).splitlines() if line[0] == " "]
    for code, wanted in zip(advice, (expected, peer), strict=True):
        exec(code, {"np": np}, given := {"y_proba": y_proba, "labels": labels})
        for function in (log_loss, metrics.log_loss):
            assert function(y_true, given["y_proba"], labels=given["labels"]) == pytest.approx(
                wanted
            )


def test_unsorted_labels_that_change_nothing_give_no_warning():
    assert log_loss([0], [[0.5, 0.2, 0.3]], labels=[0, 2, 1]) == pytest.approx(math.log(2))
    assert log_loss([1, 0], [0.5, 0.5], labels=[1, 0]) == pytest.approx(math.log(2))
    assert log_loss(np.eye(4)[Y], P, labels=[3, 2, 1, 0]) == log_loss(Y, P)
    assert log_loss(["a"], [[0.5, 0.2, 0.3]], labels=["a", 2, 1]) == pytest.approx(math.log(2))


def dispatching(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    if not find_spec("sklearn.externals.array_api_compat"):  # scikit-learn 1.6 has no copy of it
        pytest.importorskip("array_api_compat")
    return sklearn.config_context(array_api_dispatch=True)


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("y", [Y, np.eye(4)[Y]], ids=["labels", "one-hot"])
@pytest.mark.parametrize(
    "names", [["y_true"], ["y_proba"], ["sample_weight"], ["labels"], None], ids=str
)
def test_any_argument_may_be_a_tensor(names, y, dispatch, monkeypatch):
    given = {"y_true": y, "y_proba": P, "sample_weight": WEIGHT, "labels": np.arange(4)}
    for name in names or given:
        given[name] = torch.tensor(given[name], requires_grad=given[name].dtype == float)
    with dispatching(monkeypatch) if dispatch else nullcontext():
        found = log_loss(**given)
    assert found == pytest.approx(metrics.log_loss(Y, P, sample_weight=WEIGHT), rel=1e-12)


def test_the_classifier_and_the_scorer_take_tensors_under_dispatch(monkeypatch):
    arrays = *made_up(50), abs(WEIGHT)
    expected = neg_log_loss(SoftmaxClassifier().fit(*arrays), *arrays)
    with dispatching(monkeypatch):
        tensors = [torch.tensor(array) for array in arrays]
        assert neg_log_loss(SoftmaxClassifier().fit(*tensors), *tensors) == expected


def test_nothing_is_clipped():
    assert log_loss([0, 1], [[0, 1], [0, 1]]) == log_loss([0, 1], [1, 1]) == math.inf
    assert log_loss([0, 1], [[1, -0.0], [0, 1]]) == 0
    assert log_loss([0, 1], [1e-60, 1]) == pytest.approx(5e-61, rel=1e-12, abs=0)
    assert log_loss([0, 1], [0, 1e-60], normalize=False) == pytest.approx(138.15510558)
    assert log_loss([0, 1], [1, 0.5], sample_weight=[0, 1]) == pytest.approx(math.log(2))


@pytest.mark.parametrize("proba", [[1.0, 0.0, 0.0, 1.0], [[0, 1], [1, 0], [1, 0], [0, 1]]])
def test_eps_clips_both_ends(proba):
    y, eps = [0, 1, 0, 1], np.finfo(float).eps
    assert log_loss(y, proba, eps=eps) == pytest.approx(metrics.log_loss(y, proba), rel=1e-12)
    assert log_loss(y, proba, eps=0.1) == pytest.approx(-math.log(0.1 * 0.9) / 2)
    assert log_loss(y, proba, eps=1e-300) == pytest.approx(150 * math.log(10))


def test_rows_are_taken_as_given_with_a_warning(monkeypatch, two_threads):
    monkeypatch.setattr("natloss.sklearn._log_loss._CHECKED_AT_ONCE", 20)
    for factor in (0.5, 1 + 1e-6):
        off = P.copy()
        off[-1] *= factor
        with pytest.warns(UserWarning, match="do not sum to one") as caught:
            found = log_loss(Y, off, normalize=False)
        assert found == pytest.approx(log_loss(Y, P, normalize=False) - math.log(factor), rel=1e-12)
        assert caught[0].filename == __file__


def spoiled(value):
    proba = P.copy()
    proba[33, 2] = value
    return proba


BAD = {
    "greater than 1: 1.5 in row 33, column 2": lambda: log_loss(Y, spoiled(1.5)),
    "lower than 0: -0.1 in row 33": lambda: log_loss(Y, spoiled(-0.1)),
    "contains NaN: nan in row 33": lambda: log_loss(Y, spoiled(math.nan)),
    "contains infinity": lambda: log_loss(Y, spoiled(-math.inf)),
    "inconsistent numbers of samples": lambda: log_loss(Y[1:], P),
    "only one label": lambda: log_loss([1, 1], [0.5, 0.5]),
    "different number of classes: 3 vs 4": lambda: log_loss(Y % 3, P),
    "different number of classes: 4 vs 2": lambda: log_loss(Y, P[:, 0]),
    "classes: 5 vs 4. y_true has 5 columns": lambda: log_loss(np.eye(5)[Y], P),
    "classes in labels is different": lambda: log_loss(Y, P, labels=range(5)),
    r"values \[3\] not belonging to the labels": lambda: log_loss(Y, P, labels=[0, 1, 2, 4]),
    "a class twice": lambda: log_loss(Y, P, labels=[0, 1, 2, 2]),
    "at least two labels": lambda: log_loss([0], [0.5], labels=[0]),
    "a set has none": lambda: log_loss(Y, P, labels={0, 1, 2, 3}),
    "must hold only 0 and 1": lambda: log_loss(P, P),
    "continuous": lambda: log_loss(P[:, 0], P[:, 0]),
    "For Probs, use natloss.cross_entropy": lambda: log_loss(nl.Probs(P), P),
    "0 sample": lambda: log_loss([], []),
    "there are 50 rows": lambda: log_loss(Y, P, sample_weight=[1, 2]),
    "sum to zero": lambda: log_loss([0, 1], [0.5, 0.5], sample_weight=[1, -1]),
    "eps must be from 0 to 0.5": lambda: log_loss(Y, P, eps=0.6),
    "normalize must be": lambda: log_loss(Y, P, normalize="yes"),
    "both y_pred and y_proba": lambda: log_loss(Y, P, y_pred=P),
    "needs y_proba": lambda: log_loss(Y),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_named(words, monkeypatch):
    monkeypatch.setattr("natloss.sklearn._log_loss._CHECKED_AT_ONCE", 20)
    with pytest.raises((ValueError, TypeError), match=words):
        BAD[words]()


@pytest.mark.parametrize("model", [LogisticRegression, SoftmaxClassifier])
@pytest.mark.parametrize("classes", [2, 4])
@with_peer_s_lbfgs
def test_the_scorer_is_scikit_learn_s(model, classes):
    X, y = made_up(50, classes=classes)
    fitted, peer = model().fit(X, NAMES[y]), metrics.get_scorer("neg_log_loss")
    for weight in (None, abs(WEIGHT)):
        expected = pytest.approx(peer(fitted, X, NAMES[y], sample_weight=weight), rel=1e-12)
        assert neg_log_loss(fitted, X, NAMES[y], sample_weight=weight) == expected
        assert neg_log_loss(fitted, X, nl.Probs(np.eye(classes)[y]), weight) == expected
    first = -math.log(fitted.predict_proba(X[:1])[0, 0])
    assert pickle.loads(pickle.dumps(neg_log_loss))(fitted, X[:1], ["ant"]) == pytest.approx(-first)


@pytest.mark.filterwarnings("ignore:The y_pr(ob|ed) values|Stochastic Optimizer")
@pytest.mark.parametrize("model", [KNeighborsClassifier(40), MLPClassifier(3, max_iter=5)])
def test_the_scorer_takes_several_labels_a_row(model):
    y = (P > 0.25).astype(int)
    expected = metrics.get_scorer("neg_log_loss")(model.fit(P, y), P, y)
    assert neg_log_loss(model, P, y) == pytest.approx(expected)


def test_the_scorer_takes_one_hot_rows_for_our_classifier_too():
    X, y = made_up(50)
    model = SoftmaxClassifier().fit(X, y)
    assert neg_log_loss(model, X, np.eye(4)[y]) == pytest.approx(neg_log_loss(model, X, y))


def test_the_scorer_counts_votes():
    X, y = made_up(50)
    model, counts = SoftmaxClassifier().fit(X, y), RNG.poisson(0.3, (50, 4))
    expected = (counts * model.predict_log_proba(X)).sum() / counts.sum()
    assert neg_log_loss(model, X, nl.Counts(counts)) == pytest.approx(expected)


def test_the_scorer_stays_finite_where_our_probabilities_underflow():
    X, y = made_up()
    model = make_pipeline(SoftmaxClassifier()).fit(X, y)
    assert log_loss(y, model.predict_proba(1e3 * X)) == math.inf
    expected = model.predict_log_proba(1e3 * X)[np.arange(len(y)), y].mean()
    assert neg_log_loss(model, 1e3 * X, y) == pytest.approx(expected)
