"""Data for the classifier's tests, and its objective written out plainly."""

import pickle
from functools import cache

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import datasets
from sklearn.preprocessing import scale

TIGHT = {"tol": 1e-10, "max_iter": 10_000}
#: scikit-learn 1.6's own L-BFGS passes options that SciPy has since deprecated.
with_peer_s_lbfgs = pytest.mark.filterwarnings("ignore:.*`iprint`:DeprecationWarning:sklearn")


@cache
def load(name, standardised=True):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X = scale(X) if standardised else X
    X.flags.writeable = y.flags.writeable = False
    return X, y


def made_up(rows=200, width=6, classes=4, seed=0):
    """Features of unlike scales, off centre and half 0, with labels that they partly explain."""
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((rows, width)) + 0.5) * (rng.random((rows, width)) < 0.5)
    logits = X @ rng.standard_normal((width, classes)) * (6 / width) ** 0.5
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    y[:classes] = range(classes)
    return X * np.geomspace(0.5, 4, width), y


def objective(model, X, y, weight=None):
    logits = X.astype(float) @ model.coef_.T.astype(float) + model.intercept_
    if logits.shape[1] == 1:
        logits = np.hstack([0 * logits, logits])
    weight = np.ones(len(y)) if weight is None else weight
    losses = -log_softmax(logits, axis=1)[np.arange(len(y)), y]
    return (weight @ losses + (model.coef_.astype(float) ** 2).sum() / (2 * model.C)) / weight.sum()


def assert_same_model(found, expected, tolerance=1e-5):
    for name in ("coef_", "intercept_"):
        own, wanted = getattr(found, name), getattr(expected, name)
        assert own.shape == wanted.shape
        np.testing.assert_allclose(own, wanted, rtol=0, atol=tolerance)


def state_of(model):
    return {name: pickle.dumps(value) for name, value in vars(model).items()}
