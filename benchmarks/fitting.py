"""`natloss.sklearn` beside scikit-learn: whole fits, their results, and the log loss."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import special
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from benchmarks import tasks, timing
from benchmarks.contests import name_of
from benchmarks.report import milliseconds
from natloss.sklearn import SoftmaxClassifier, log_loss

# BLAS's threads spin for longer than the usual pause.
_PAUSE_SECONDS = 0.3
_TIGHT = {"tol": 1e-10, "max_iter": 10_000}
_FITS: list[tuple[str, Callable[[], tasks.Task]]] = [
    ("Dense, correlated", partial(tasks.dense, 100_000, 128, 200, correlated=True)),
    ("Dense, independent", partial(tasks.dense, 100_000, 128, 200, correlated=False)),
    ("Sparse", partial(tasks.text, 100_000, 10_000, 100)),
    ("Two classes", partial(tasks.dense, 500_000, 100, 2, correlated=False)),
    ("Wide", partial(tasks.dense, 1000, 20_000, 10, correlated=False)),
    ("Digits", partial(tasks.bundled, "digits", standardised=False)),
    ("Digits, standardised", partial(tasks.bundled, "digits")),
    ("Iris, standardised", partial(tasks.bundled, "iris")),
]


def objective(model: Any, X: Any, y: np.ndarray) -> float:
    """The objective at the default C of 1, computed in float64 by neither library."""
    coef = model.coef_.astype(np.float64)
    logits = X @ coef.T + model.intercept_
    if len(coef) == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    losses = special.logsumexp(logits, axis=1) - logits[np.arange(len(y)), y]
    return float((losses.sum() + (coef**2).sum() / 2) / len(y))


def whole_fits() -> list[list[str]]:
    heading = ["Task", "Rows × features × classes", "`tol`", "Iterations", "natloss"]
    table = [[*heading, "Peer", "Peer, one BLAS thread", "Speed-up"]]
    for name, make in _FITS:
        table.append([name, *_race(*make())])
        print(*table[-1], sep=" | ", flush=True)
    return table


def _race(X: Any, y: np.ndarray) -> list[str]:
    peer, libraries = LogisticRegression(max_iter=1000).fit(X, y), ThreadpoolController()
    own, goal = SoftmaxClassifier(), objective(peer, X, y)
    while objective(own.fit(X, y), X, y) > goal:
        if own.tol < 1e-9:
            raise SystemExit(f"no tol reaches scikit-learn's objective on {X.shape}")
        own.set_params(tol=own.tol / 2)
    iterations = f"{own.n_iter_[0]} / {peer.n_iter_[0]}"

    def on_one_thread() -> None:
        with libraries.limit(limits=1, user_api="blas"):
            peer.fit(X, y)

    calls = [lambda: own.fit(X, y), lambda: peer.fit(X, y), on_one_thread]
    times = timing.in_turns(calls, fewest=3, pause=_PAUSE_SECONDS)
    speedup = min(times[1:]) / times[0]
    shape, bold = name_of((*X.shape, len(own.classes_))), f"**{speedup:.2f}×**"
    return [shape, f"{own.tol:.2g}", iterations, *map(milliseconds, times), bold]


def agreement() -> list[list[str]]:
    table = [["Standardised", "Largest gap in a coefficient", "SGD's excess", "Its epochs"]]
    for name in ("digits", "iris", "wine", "breast_cancer"):
        X, y = tasks.bundled(name)
        own, peer = (model(**_TIGHT).fit(X, y) for model in (SoftmaxClassifier, LogisticRegression))
        gap = max(abs(own.coef_ - peer.coef_).max(), abs(own.intercept_ - peer.intercept_).max())
        runs = [SoftmaxClassifier(solver="sgd", random_state=seed).fit(X, y) for seed in range(10)]
        excess = max(objective(run, X, y) for run in runs) / objective(peer, X, y) - 1
        epochs = max(run.n_iter_[0] for run in runs)
        table.append(
            [name.replace("_", " ").capitalize(), f"{gap:.1e}", f"{excess:.2%}", f"{epochs}"]
        )
    return table


def log_losses() -> Iterator[timing.Contest]:
    rng = np.random.default_rng(0)
    for shape in ((65536, 1000), (4_000_000, 10), (100, 10)):
        proba = special.softmax(rng.standard_normal(shape, np.float32), axis=1)
        y = rng.permutation(shape[0]) % shape[1]
        own, peer = (partial(function, y, proba) for function in (log_loss, metrics.log_loss))
        peers, repeats = {"scikit-learn": peer}, 20 if len(y) < 1000 else 1
        yield timing.Contest(
            "`log_loss`", name_of(shape), own, peers, [proba.max], calls_per_round=repeats
        )
