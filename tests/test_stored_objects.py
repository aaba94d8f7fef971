"""Wrappers, results, scorers and loss modules that were pickled by a release still load whole.

`pickles/*_1.pickle` hold what the functions below made at commit 9a3ab87, under NumPy 2.0 and
torch 2.8 so that every supported version can read them. `wrappers_2.pickle` is of the format
that keeps the names of every axis. Never write them again: a new format gets files of its own.
"""

import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy.special import log_softmax, logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import natloss as nl
import natloss.torch
from natloss.sklearn import log_loss, neg_log_loss

FEATURES = np.array([[1.0, 0.5], [-1.0, 2.0], [0.25, 0.0], [2.0, -1.5]])
WEIGHT, BIAS = np.array([[1.0, -1.0], [0.5, 2.0], [0.0, 1.0]]), np.array([0.5, 0.0, -1.0])
Z, Y = FEATURES @ WEIGHT.T + BIAS, np.array([2, 0, 1, 0])
LOG_Q, ONE_HOT = log_softmax(Z, axis=1), np.eye(3)[Y]
Q, TEMPERED = np.exp(LOG_Q), log_softmax(3 * np.tanh(Z / 3) / 2, axis=1)
CLASSES, OPTIONS = ["pear", "apple", "fig"], {"temperature": 2.0, "softcap": 3.0}


def in_pandas(array):
    """The axis of size 3 is the classes'."""
    axes = [pd.Index(CLASSES, dtype=object) if size == 3 else None for size in array.shape]
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array, *axes)


CONTAINERS = {
    "numpy": np.array,
    "pandas": in_pandas,
    "torch": torch.tensor,
    "list": np.ndarray.tolist,
}
#: How to make each wrapper from a container, and its log-probabilities.
SCORES = {
    "probs": (lambda c: nl.Probs(c(Q)), LOG_Q),
    "probs of one row": (lambda c: nl.Probs(c(Q[0])), LOG_Q[0]),
    "probs on axis 0": (lambda c: nl.Probs(c(Q.T), axis=0), LOG_Q),
    "counts": (lambda c: nl.Counts(c(7 * Q)), LOG_Q),
    "counts on axis 0": (lambda c: nl.Counts(c(7 * Q.T), axis=0), LOG_Q),
    "logits": (lambda c: nl.Logits(c(Z)), LOG_Q),
    "logits with options": (lambda c: nl.Logits(c(Z.T), axis=0, **OPTIONS), TEMPERED),
    "linear": (lambda c: nl.Linear(c(FEATURES), c(WEIGHT)), log_softmax(Z - BIAS, axis=1)),
    "linear with options": (
        lambda c: nl.Linear(c(FEATURES), c(WEIGHT), c(BIAS), round_logits=True, **OPTIONS),
        TEMPERED,
    ),
}
#: The same for labels, with their probabilities.
LABELS = {
    "labels": (lambda c: nl.Labels(c(Y)), ONE_HOT),
    "labels with options": (
        lambda c: nl.Labels(c(Y), classes=3, smoothing=0.3, ignore=1),
        (0.7 * ONE_HOT + 0.1) * (Y != 1)[:, None],
    ),
    "named labels": (
        lambda c: nl.Labels(
            c(np.array(CLASSES)[Y]) if c is not torch.tensor else [CLASSES[y] for y in Y],
            classes=CLASSES,
            ignore="apple",
        ),
        ONE_HOT * (Y != 1)[:, None],
    ),
}


def named_rows():
    """Wrappers of pandas objects that name their rows too, which format 1 did not keep."""
    rows = pd.Index(["r1", "r2", "r3", "r4"], dtype=object)
    return {
        "labels": nl.Labels(pd.Series(Y, rows)),
        "probs": nl.Probs(in_pandas(Q).set_axis(rows)),
        "logits": nl.Logits(in_pandas(Z).set_axis(rows).T, axis=0),
        "linear": nl.Linear(pd.DataFrame(FEATURES, rows), in_pandas(WEIGHT), in_pandas(BIAS)),
    }


def wrappers():
    return {(name, "named rows"): wrapper for name, wrapper in named_rows().items()} | {
        (name, sort): make(container)
        for name, (make, _) in (SCORES | LABELS).items()
        for sort, container in CONTAINERS.items()
    }


def results():
    tensors = torch.tensor(Y), nl.Logits(torch.tensor(Z))
    return {
        ("decomposition", "numpy"): nl.decompose(Q[::-1], nl.Logits(Z)),
        ("decomposition", "torch"): nl.decompose(Q[::-1], tensors[1]),
        ("summary", "numpy"): nl.summarize(Y, nl.Logits(Z)),
        ("summary", "torch"): nl.summarize(*tensors),
        ("gradient", "numpy"): nl.cross_entropy_and_grad(Y, nl.Linear(FEATURES, WEIGHT, BIAS))[1],
    }


def scorers():
    return {
        "plain": neg_log_loss,
        "weighted": neg_log_loss.set_score_request(sample_weight=True),
        "unweighted": neg_log_loss.set_score_request(sample_weight=False),
    }


def loss_modules(nn=natloss.torch):
    weight = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
    return {
        "cross-entropy": nn.CrossEntropyLoss(),
        "cross-entropy with options": nn.CrossEntropyLoss(
            weight, ignore_index=1, reduction="sum", label_smoothing=0.25
        ),
        "binary": nn.BCEWithLogitsLoss(),
        "binary with options": nn.BCEWithLogitsLoss(
            weight, reduction="none", pos_weight=3 - weight
        ),
    }


def functions():
    """A pickled `partial`, scorer or model names the module of any function that it holds."""
    return {name: getattr(nl, name) for name in nl.__all__} | {
        "sklearn.log_loss": log_loss,
        "torch.cross_entropy": natloss.torch.cross_entropy,
        "torch.binary": natloss.torch.binary_cross_entropy_with_logits,
    }


@cache
def stored(make, version=1):
    path = Path(__file__).with_name("pickles") / f"{make.__name__}_{version}.pickle"
    return pickle.loads(path.read_bytes())


def assert_close(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-12)


@pytest.mark.parametrize("sort", CONTAINERS)
@pytest.mark.parametrize("name", SCORES | LABELS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_wrapper_keeps_its_array_and_its_options(name, sort, version):
    make, values = (SCORES | LABELS)[name]
    loaded, fresh = stored(wrappers, version)[name, sort], make(CONTAINERS[sort])
    assert type(loaded) is type(fresh) and repr(loaded) == repr(fresh)
    if name in LABELS:
        p, q, expected = loaded, nl.Logits(Z), -(values * LOG_Q).sum(axis=1)
    else:
        p, q, expected = nl.Labels(Y), loaded, -(ONE_HOT * values).sum(axis=1)
    weight = CONTAINERS[sort](np.full(4, 2.0))
    assert_close(nl.cross_entropy(p, q, sample_weight=weight), 2 * expected)
    assert_close(nl.cross_entropy(*pickle.loads(pickle.dumps((p, q)))), expected)
    if values.ndim == 2:
        assert_close(nl.cross_entropy(p[1:], q[1:]), expected[1:])


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_wrapper_of_a_list_still_takes_its_partner_s_type(name, version):
    partner = Q[0].astype(np.float32)
    assert (
        nl.kl_divergence(nl.Probs(partner), stored(wrappers, version)[name, "list"]).dtype
        == np.float32
    )


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_wrapper_keeps_pandas_names_for_its_classes(name, version):
    loaded, counts = stored(wrappers, version)[name, "pandas"], pd.Series([1, 1, 1], CLASSES)
    assert_close(nl.cross_entropy(nl.Counts(counts), loaded), -SCORES[name][1].mean(axis=-1))
    with pytest.raises(ValueError, match="pear"):
        nl.cross_entropy(nl.Counts(counts[::-1]), loaded)


@pytest.mark.parametrize("name", named_rows())
def test_a_wrapper_keeps_pandas_names_for_its_rows(name):
    loaded, weight = stored(wrappers, 2)[name, "named rows"], pd.Series(2, ["r1", "r2", "r3", "r4"])
    p, q = (loaded, nl.Logits(Z)) if name == "labels" else (Y, loaded)
    assert_close(nl.cross_entropy(p, q, sample_weight=weight), -2 * (ONE_HOT * LOG_Q).sum(axis=1))
    with pytest.raises(ValueError, match="label their rows differently"):
        nl.cross_entropy(p, q, sample_weight=weight[::-1])


def test_a_result_keeps_its_type_and_its_fields():
    p, log_p, error = Q[::-1], LOG_Q[::-1], Q - ONE_HOT
    expected = {
        "decomposition": {
            "cross_entropy": -(p * LOG_Q).sum(axis=1),
            "entropy": -(p * log_p).sum(axis=1),
            "kl_divergence": (p * (log_p - LOG_Q)).sum(axis=1),
        },
        "summary": {
            "log_prob": (ONE_HOT * LOG_Q).sum(axis=1),
            "entropy": -(Q * LOG_Q).sum(axis=1),
            "logsumexp": logsumexp(Z, axis=1),
            "top_class": Z.argmax(axis=1),
        },
        "gradient": {
            "features": error @ WEIGHT,
            "weight": error.T @ FEATURES,
            "bias": error.sum(0),
        },
    }
    for (name, sort), fresh in results().items():
        loaded = stored(results)[name, sort]
        assert type(loaded) is type(fresh)
        for field, values in expected[name].items():
            assert torch.is_tensor(getattr(loaded, field)) == (sort == "torch")
            assert_close(getattr(loaded, field), values)


def test_a_scorer_scores_and_keeps_its_request_for_weights():
    X, y, weight = np.tile(FEATURES, (2, 1)), np.tile(Y, 2), np.arange(1.0, 9)
    model, everything = (
        LogisticRegression(solver="newton-cg").fit(X, y),
        [(np.arange(8), np.arange(8))],
    )
    log_probs = model.predict_log_proba(X)[np.arange(8), y]
    assert_close(stored(scorers)["plain"](model, X, y), log_probs.mean())
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=False)
        options = {"cv": everything, "params": {"sample_weight": weight}}
        found = cross_val_score(model, X, y, scoring=stored(scorers)["weighted"], **options)
        assert_close(found, np.average(log_probs, weights=weight))
        with pytest.raises(TypeError, match="not routed"):
            cross_val_score(model, X, y, scoring=stored(scorers)["unweighted"], **options)


@pytest.mark.parametrize("name", loss_modules())
def test_a_loss_module_gives_torch_s_value(name):
    loaded, peer = stored(loss_modules)[name], loss_modules(torch.nn)[name]
    assert type(loaded) is type(loss_modules()[name])
    torch.testing.assert_close(loaded.state_dict(), peer.state_dict())
    given = torch.tensor(Z), torch.tensor(ONE_HOT if "binary" in name else Y)
    assert_close(loaded(*given), peer(*given))


def test_a_public_function_is_found_again():
    assert len(stored(functions)) == 29 and stored(functions).items() <= functions().items()
