"""The work on NumPy arrays that is timed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.stats
import torch

import natloss as nl
from benchmarks import floors, peers
from benchmarks.timing import Call, Contest

SHAPES = [(2048, 32768), (65536, 1000), (4_000_000, 10)]

_rng = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def name_of(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{size:,}" if size > 99_999 else str(size) for size in shape)


def _against_peers(
    work: str,
    natloss: Call,
    measure: peers.Measure,
    prediction: np.ndarray,
    truth: np.ndarray,
    result: str = "mean",
) -> Contest:
    scores = [prediction, truth] if truth.shape == prediction.shape else [prediction]
    rivals = peers.contenders(measure, prediction, truth, result=result)
    floor = floors.of(scores, writes=result == "gradient")
    return Contest(work, name_of(prediction.shape), natloss, rivals, floor)


def _cross_entropy(work: str, z: np.ndarray, result: str = "mean") -> Contest:
    y = _rng.integers(z.shape[1], size=len(z))
    measure = nl.cross_entropy_and_grad if result == "gradient" else nl.cross_entropy

    def loss() -> Any:
        return measure(y, nl.Logits(z), reduction="mean")

    return _against_peers(work, loss, peers.CROSS_ENTROPY, z, y, result)


def _kl_of_logits(work: str, p: np.ndarray, q: np.ndarray) -> Contest:
    def kl() -> Any:
        return nl.kl_divergence(nl.Logits(p), nl.Logits(q), reduction="mean")

    # The peers' allowance below is as large as a near-equal KL, so it alone would pass a 0.
    in_float64 = peers.KL_OF_LOGITS.torch(*(torch.from_numpy(z).double() for z in (q, p))).mean()
    np.testing.assert_allclose(kl(), float(in_float64), rtol=1e-5, err_msg=work)
    contest = _against_peers(work, kl, peers.KL_OF_LOGITS, q, p)
    contest.absolute_tolerance = 5e-7  # the peers' error on near-equal rows: see the accuracy table
    return contest


def _against_scipy(work: str, *arrays: np.ndarray) -> Contest:
    return Contest(
        work,
        name_of(arrays[0].shape),
        partial(nl.entropy if len(arrays) == 1 else nl.kl_divergence, *arrays),
        {"SciPy": partial(scipy.stats.entropy, *arrays, axis=-1)},
        floors.of(list(arrays)),
    )


def on_arrays() -> Iterator[Contest]:
    for shape in SHAPES:
        yield _cross_entropy("Cross-entropy", _normal(*shape))
    for shape in SHAPES:
        yield _cross_entropy("With its gradient", _normal(*shape), "gradient")
    for shape in SHAPES:
        yield _kl_of_logits("KL, unrelated logits", _normal(*shape), _normal(*shape))
    for shape in SHAPES:
        z = _normal(*shape)
        yield _kl_of_logits("KL, near-equal logits", z, z + 1e-3 * _normal(*shape))

    z = _normal(50_000_000)
    y = (_normal(len(z)) < z).astype(np.float32)
    yield _against_peers(
        "Binary cross-entropy",
        lambda: nl.binary_cross_entropy(y, nl.Logits(z), reduction="mean"),
        peers.BINARY_CROSS_ENTROPY,
        z,
        y,
    )

    for shape in SHAPES:
        yield _against_scipy("Entropy of probabilities", nl.softmax(_normal(*shape)))
    for shape in SHAPES:
        yield _against_scipy("KL of probabilities", *nl.softmax(_normal(2, *shape)))

    # The rest is off the main path, and was chosen because a peer might win it.
    yield _cross_entropy("Cross-entropy, long rows", _normal(4, 2**24))
    yield _cross_entropy("Cross-entropy, 100 classes", _normal(500_000, 100))
    yield _cross_entropy("Cross-entropy, transposed", _normal(1000, 65536).T)
    yield _cross_entropy("Cross-entropy, bfloat16", _normal(2048, 32768).astype(jnp.bfloat16))

    p, q = nl.softmax(_normal(65536, 1000)), _normal(65536, 1000)
    yield _against_peers(
        "KL, probabilities and logits",
        lambda: nl.kl_divergence(p, nl.Logits(q), reduction="mean"),
        peers.KL_OF_PROBS_AND_LOGITS,
        q,
        p,
    )
