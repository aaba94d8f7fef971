"""The worst relative error of natloss and its peers, against the tests' mpmath oracle."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special
import scipy.stats

import natloss as nl
from benchmarks import peers
from tests import oracle
from tests.oracle import Row

ROWS, CLASSES = 64, 1000
LIBRARIES = ["natloss", "torch.compile", "optax", "torch", "SciPy"]

Case = tuple[str, list[Any], dict[str, Any]]


def _peers(measure: peers.Measure, *arrays: np.ndarray) -> dict[str, Any]:
    return {
        name: call() for name, call in peers.contenders(measure, *arrays, result="rows").items()
    }


def _cross_entropy(name: str, z: np.ndarray, y: np.ndarray) -> Case:
    found = _peers(peers.CROSS_ENTROPY, z, y)
    found["natloss"] = nl.cross_entropy(y, nl.Logits(z))
    found["SciPy"] = -scipy.special.log_softmax(z, axis=1)[np.arange(ROWS), y]
    true = [-Row("logits", row).logs[label] for row, label in zip(z, y, strict=True)]
    return f"Cross-entropy, {name}", true, found


def _kl(name: str, kind: str, p: np.ndarray, q: np.ndarray) -> Case:
    if kind == "logits":
        found = _peers(peers.KL_OF_LOGITS, q, p)
        found["natloss"] = nl.kl_divergence(nl.Logits(p), nl.Logits(q))
    else:
        found = {"natloss": nl.kl_divergence(p, q), "SciPy": scipy.stats.entropy(p, q, axis=1)}
    true = [oracle.kl_divergence(Row(kind, a), Row(kind, b)) for a, b in zip(p, q, strict=True)]
    return f"KL, {name}", true, found


def _cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    z, other = rng.standard_normal((2, ROWS, CLASSES), np.float32)
    y = rng.integers(CLASSES, size=ROWS)
    masked = np.where(np.arange(CLASSES) % 2, z, -np.inf)
    yield _cross_entropy("plain", z, y)
    yield _cross_entropy("label ahead by 25", z + 25 * nl.one_hot(y, CLASSES), y)
    yield _cross_entropy("logits offset by 10,000", z + 10_000, y)
    yield _kl("unrelated logits", "logits", z, other)
    yield _kl("logits with noise 0.001", "logits", z, z + 1e-3 * other)
    yield _kl("logits masked alike", "logits", masked, masked + other)
    yield _kl("unrelated probabilities", "probs", nl.softmax(z), nl.softmax(other))
    yield _kl("near-equal probabilities", "probs", nl.softmax(z), nl.softmax(z + 1e-3 * other))

    log_odds = np.linspace(-30, 30, ROWS, dtype=np.float32)
    targets = np.zeros(ROWS, np.float32)
    found = _peers(peers.BINARY_CROSS_ENTROPY, log_odds, targets)
    found["natloss"] = nl.binary_cross_entropy(targets, nl.Logits(log_odds))
    found["SciPy"] = -scipy.special.log_expit(-log_odds)
    true = [-oracle.binary_row("logits", odds).logs[0] for odds in log_odds]
    yield "Binary cross-entropy, log-odds ±30", true, found


def _worst(found: Any, true: list[Any]) -> str:
    errors = [float(abs(float(a) / b - 1)) for a, b in zip(np.asarray(found), true, strict=True)]
    return "NaN" if any(map(math.isnan, errors)) else f"{max(errors):.1e}"


def table() -> list[list[str]]:
    return [["Rows", *LIBRARIES]] + [
        [name, *(_worst(found[library], true) if library in found else "" for library in LIBRARIES)]
        for name, true, found in _cases()
    ]
