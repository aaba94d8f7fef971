"""`natloss score` as a whole process, and `calibrate`, beside pandas, Polars and scikit-learn."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special
from sklearn import base, calibration, datasets, ensemble, frozen, metrics, naive_bayes
from sklearn.linear_model import LogisticRegression

from natloss.scoring import calibrate

ROWS, CLASSES, TURNS = 10_000_000, 10, 3
_PEER = """
import sys, pandas, sklearn.metrics
table = pandas.read_csv(sys.argv[1])
print(sklearn.metrics.log_loss(table["label"], table.iloc[:, 1:]))
"""
_READER = "import sys, polars\nfor path in sys.argv[1:]: polars.read_csv(path)"
MODELS, SPLITS = 10, 10
# Linux counts a parent's memory towards a child's peak, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def table() -> list[list[str]]:
    found = [["Work", "natloss", "Its memory", "Peer", "Its memory", "Speed-up"]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.csv")
        for rows, prefix in ((ROWS, ""), (ROWS, "class"), (ROWS // 10, ""), (100, "")):
            _write(path, rows, prefix)
            own, peer = _in_turns(["-m", "natloss", "score", path, "--json"], ["-c", _PEER, path])
            if abs(json.loads(own.printed)["log_loss"] / float(peer.printed) - 1) > 1e-4:
                raise SystemExit(f"the log losses of {rows} rows differ")
            work = f"{rows:,} rows, labels as {'text' if prefix else 'numbers'}"
            found.append(
                [work, *_cells(own), *_cells(peer), f"**{peer.seconds / own.seconds:.1f}×**"]
            )
    (run,) = _in_turns(["-m", "natloss", "--help"])
    return [*found, ["`--help`", *_cells(run), "", "", ""]]


def ranking_table() -> list[list[str]]:
    found = [["Ten models on a million rows", "natloss", "Its memory", "Polars reads them in"]]
    with tempfile.TemporaryDirectory() as folder:
        for work, (paths, flags) in write_models(Path(folder)).items():
            command = ["-m", "natloss", "score", paths[0], *flags, "--json"]
            own, peer = _in_turns(command, ["-c", _READER, *paths])
            if len(json.loads(own.printed)["ranking"]) != MODELS:
                raise SystemExit(f"{work}: a model is missing")
            found.append([work, *_cells(own), _cells(peer)[0]])
    return found


def write_models(folder: Path, rows: int = 10**6) -> dict[str, tuple[list[Path], list]]:
    """Each layout's files, and the flags that name its models."""
    rng, found = np.random.default_rng(0), {}
    for classes in (2, CLASSES):
        z = 1.5 * rng.standard_normal((rows, classes), np.float32)
        labels = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
        wide = known = pl.DataFrame({"id": np.arange(rows), "label": labels})
        paths = [folder / f"{classes}_{model}.csv" for model in range(MODELS)]
        for model, path in zip("abcdefghij", paths, strict=True):
            q = special.softmax(z + 0.3 * rng.standard_normal(z.shape, np.float32), axis=1)
            own = pl.DataFrame({f"p_{k}": q[:, k] for k in range(classes == 2, classes)})
            known.hstack(own).write_csv(path, float_precision=6)
            if classes == 2:
                wide = wide.with_columns(own["p_1"].alias(f"model_{model}"))
        if classes == 2:
            wide.write_csv(path := folder / "wide.csv", float_precision=6)
            found["2 classes, one file"] = [path], ["--pred", "model_a", "--against", "model_*"]
        flags = [part for path in paths[1:] for part in ("--against", path)]
        found[f"{classes} classes, ten files with ids"] = paths, flags
    return found


class _Given(base.ClassifierMixin, base.BaseEstimator):
    """A classifier whose features are its logits."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def decision_function(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


def _peer(model, method: str, X, y):
    # One split of all the rows, so that the frozen model predicts them only once.
    whole = [(np.arange(len(y)),) * 2]
    given = frozen.FrozenEstimator(model)
    return calibration.CalibratedClassifierCV(given, method=method, cv=whole).fit(X, y)


def calibration_times(rows: int = 50_000, classes: int = 1000) -> list[list[str]]:
    found = [["Logits", "natloss", "scikit-learn", "Speed-up", "Our loss", "Its loss"]]
    rng = np.random.default_rng(0)
    z = 4 * rng.standard_normal((rows + 10_000, classes), np.float32)
    y = np.concatenate([(part + rng.gumbel(size=part.shape)).argmax(1) for part in np.split(z, 10)])
    for work, spread in (("Overconfident", 0), ("Overconfident and biased", 1)):
        logits = 1.5 * z + spread * rng.standard_normal(classes, np.float32)
        old, new, model = logits[:rows], logits[rows:], _Given().fit(z, y)
        calibrate(old[:5000], truth=y[:5000], logits=True)  # fills the kernel cache
        times = []
        for _ in range(TURNS):
            start = time.perf_counter()
            own = calibrate(old, truth=y[:rows], logits=True)
            between = time.perf_counter()
            peer = _peer(model, "temperature", old, y[:rows])
            times.append([between - start, time.perf_counter() - between])
        ours, its = np.median(times, axis=0)
        losses = (metrics.log_loss(y[rows:], q) for q in (own.apply(new), peer.predict_proba(new)))
        cells = [f"{ours:.2f} s", f"{its:.2f} s", f"**{its / ours:.1f}×**"]
        found.append([work, *cells, *(f"{loss:.4f}" for loss in losses)])
    return found


def calibration_losses() -> list[list[str]]:
    """Mean test losses on the digits, in thirds for training, calibrating and testing."""
    methods = ("temperature", "sigmoid", "isotonic")
    found = [["Model", "Classes", "As it is", "natloss", *map(str.capitalize, methods)]]
    X, digits = datasets.load_digits(return_X_y=True)
    models = {
        "Logistic regression": LogisticRegression(max_iter=2000),
        "Random forest": ensemble.RandomForestClassifier(random_state=0),
        "Naive Bayes": naive_bayes.GaussianNB(),
    }
    for (name, model), y in product(models.items(), (digits, digits % 2)):
        losses = []
        for seed in range(SPLITS):
            train, held, test = np.split(np.random.default_rng(seed).permutation(len(y)), 3)
            old, new = map(model.fit(X[train], y[train]).predict_proba, (X[held], X[test]))
            peers = [_peer(model, m, X[held], y[held]).predict_proba(X[test]) for m in methods]
            own = calibrate(old, truth=y[held]).apply(new)
            losses.append([metrics.log_loss(y[test], q) for q in (new, own, *peers)])
        found.append([name, str(y.max() + 1), *(f"{loss:.4f}" for loss in np.mean(losses, axis=0))])
    return found


def _cells(run: Run) -> list[str]:
    return [f"{run.seconds:.2f} s", f"{run.megabytes:.0f} MB"]


def _write(path: Path, rows: int, prefix: str) -> None:
    rng, names = np.random.default_rng(0), [f"{prefix}{k}" for k in range(CLASSES)]
    with path.open("wb") as file:
        for start in range(0, rows, 10**6):
            z = 1.5 * rng.standard_normal((min(rows, 10**6), CLASSES))
            labels = pl.Series("label", names).gather((z + rng.gumbel(size=z.shape)).argmax(axis=1))
            frame = pl.DataFrame(special.softmax(z, axis=1), schema=names).insert_column(0, labels)
            frame.write_csv(file, include_header=not start, float_precision=6)
        os.fsync(file.fileno())


def _in_turns(*commands: list) -> list[Run]:
    _run(commands[0])  # fills the kernel cache
    turns = [list(map(_run, commands)) for _ in range(TURNS)]
    return [
        Run(
            statistics.median(r.seconds for r in runs),
            max(r.megabytes for r in runs),
            runs[0].printed,
        )
        for runs in zip(*turns, strict=True)
    ]


def _run(arguments: list) -> Run:
    command = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, "-W", "ignore", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return Run(time.perf_counter() - start, int(done.stderr.split()[-1]) * 1024 / 1e6, done.stdout)
