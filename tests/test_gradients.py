"""Rule 2: gradients meet the same bound."""

import numpy as np
import oracle
import pytest
from cases import WRAPPERS, as_kind, assert_close, assert_same_bits, bfloat16, logit_pairs
from marks import thorough_if
from oracle import Row, assert_exact, mp

import natloss as nl

pytestmark = pytest.mark.usefixtures("every_backend")


def check_gradient(found, terms, *, hard, note):
    true = [push - pull for push, pull in terms]
    scale = max(map(abs, true)) if hard else max(abs(part) for pair in terms for part in pair)
    for entry, true_entry in zip(found, true, strict=True):
        assert_exact(entry, true_entry, scale, note)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("classes", [1, 3, 48, 101])
@pytest.mark.parametrize("q_kind", ["logits", "probs", "counts"])
@pytest.mark.parametrize("p_kind", ["top label", "any label", "smoothed", "logits", "probs"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.also_on_gpu(dtype=[np.float32], q_kind=["logits"])
@thorough_if(lambda q_kind: q_kind == "counts")
@thorough_if(lambda dtype, classes, weighted: dtype == np.float64 and (weighted or classes > 96))
@thorough_if(
    lambda backend, dtype, classes: (backend, dtype) == ("numba", np.float32) and classes < 96
)
@thorough_if(
    lambda backend, dtype, classes: (backend, dtype) == ("portable", np.float64) and classes != 3
)
def test_loss_and_gradient_are_exact(dtype, p_kind, q_kind, classes, weighted):
    rng = np.random.default_rng(0)
    names, p_logits, q_logits = logit_pairs(classes, dtype)
    scores = as_kind(q_kind, q_logits)
    if p_kind in WRAPPERS:
        p_scores = as_kind(p_kind, p_logits)
        p, truths = WRAPPERS[p_kind](p_scores), [Row(p_kind, row) for row in p_scores]
    else:
        labels = (rng.random(scores.shape) if p_kind == "any label" else scores).argmax(axis=1)
        smoothing = 0.1 if p_kind == "smoothed" else 0.0
        p = nl.Labels(labels, smoothing=smoothing)
        truths = [oracle.label_row(label, classes, smoothing) for label in labels]
    options = {}
    if weighted:
        options["class_weight"] = rng.choice([0, 0.25, 1, 1.75], classes)
        options["z_loss"] = 1e-4 if q_kind == "logits" else 0.0

    loss, gradient = nl.cross_entropy_and_grad(p, WRAPPERS[q_kind](scores), **options)

    assert_same_bits(loss, nl.cross_entropy(p, WRAPPERS[q_kind](scores), **options))
    assert gradient.dtype == dtype
    for index, (name, truth) in enumerate(zip(names, truths, strict=True)):
        q = Row(q_kind, scores[index])
        assert_exact(loss[index], oracle.cross_entropy(truth, q, **options), note=name)
        terms = oracle.gradient_terms(truth, q, **options)
        check_gradient(gradient[index], terms, hard="label" in p_kind, note=name)


@pytest.mark.parametrize("kind", ["logits", "counts"])
def test_the_oracles_gradient_is_the_derivative(kind):
    p, scores = Row("probs", [0.5, 0.3, 0.2]), [oracle.exact(x) for x in (0.7, 2.0, 1.1)]
    options = {"class_weight": [1, 2, 3], "z_loss": 0.5 if kind == "logits" else 0}
    terms = oracle.gradient_terms(p, Row(kind, scores), **options)
    step = mp.mpf(10) ** -50
    for column, (push, pull) in enumerate(terms):
        moved = [score + step * (k == column) for k, score in enumerate(scores)]
        before, after = (oracle.cross_entropy(p, Row(kind, z), **options) for z in (scores, moved))
        assert abs((after - before) / step / (push - pull) - 1) < 1e-40


@pytest.mark.parametrize(("temperature", "softcap"), [(0.5, None), (1.0, 2.0), (3.0, 0.25)])
@pytest.mark.parametrize("classes", [4, 110])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.also_on_gpu(dtype=[np.float32])
def test_the_chain_rule_for_temperature_and_cap(dtype, classes, temperature, softcap):
    z = np.random.default_rng(0).normal(0, 3, (6, classes)).astype(dtype)
    z[0, 1] = -np.inf
    z[1] = np.abs(z[1]) + 4  # all far out on the cap, where 1 - tanh² rounds to 0
    logits = nl.Logits(z, temperature=temperature, softcap=softcap)
    _, gradient = nl.cross_entropy_and_grad([0] * 6, logits)
    for row, found in zip(z, gradient, strict=True):
        scores, slopes = list(map(oracle.exact, row)), [1] * classes
        if softcap:
            slopes = [0 if mp.isinf(x) else mp.sech(x / softcap) ** 2 for x in scores]
            scores = [x if mp.isinf(x) else softcap * mp.tanh(x / softcap) for x in scores]
        q = Row("logits", [x / temperature for x in scores])
        terms = oracle.gradient_terms(oracle.label_row(0, classes), q)
        terms = [
            (a * s / temperature, b * s / temperature)
            for (a, b), s in zip(terms, slopes, strict=True)
        ]
        check_gradient(found, terms, hard=True, note=row)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("truth", ["labels", "smoothed", "probs"])
@pytest.mark.parametrize("classes", [5, 300])
def test_the_gradient_is_that_of_the_reduced_weighted_loss(classes, truth, reduction):
    rng = np.random.default_rng(1)
    z, direction = rng.standard_normal((2, 7, classes))
    p = nl.softmax(rng.standard_normal(z.shape))
    if truth != "probs":
        p = nl.Labels([0, 1, 9, 3, 4, 9, 2], ignore=9, smoothing=0.2 * (truth == "smoothed"))
    options = {
        "class_weight": rng.random(classes),
        "sample_weight": [1, 0, 2, 3, 0.5, 1, 1],
        "reduction": reduction,
        "base": 2,
    }
    _, gradient = nl.cross_entropy_and_grad(p, nl.Logits(z), **options)
    ahead, behind = (
        nl.cross_entropy(p, nl.Logits(z + step * direction), **options).sum()
        for step in (1e-5, -1e-5)
    )
    assert_close((gradient * direction).sum(), (ahead - behind) / 2e-5, 1e-7)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.also_on_gpu
def test_a_half_precision_gradient_is_the_float32_one_rounded(dtype, order):
    z = np.random.default_rng(0).normal(0, 4, (40, 70)).astype(dtype, order=order)
    z[3, 3] = np.nan
    _, gradient = nl.cross_entropy_and_grad(np.arange(40), nl.Logits(z))
    _, wide = nl.cross_entropy_and_grad(np.arange(40), nl.Logits(z.astype(np.float32)))
    assert gradient.dtype == dtype
    assert_same_bits(gradient.astype(np.float32), wide.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("batch", "q_batch", "classes"),
    [
        ((4, 3), (), 5),
        ((4, 3), (3,), 5),
        ((4, 3), (4, 1), 110),
        ((3, 700, 2), (1, 700, 1), 300),
        ((3,), (), 2**18 + 5),
        ((0,), (), 4),
    ],
)
def test_a_shared_q_gets_the_sum_of_its_rows_gradients(batch, q_batch, classes):
    rng = np.random.default_rng(0)
    p, z = nl.Counts(rng.random((*batch, classes))), rng.standard_normal((*q_batch, classes))
    _, gradient = nl.cross_entropy_and_grad(p, nl.Logits(z, softcap=5.0))
    _, full = nl.cross_entropy_and_grad(
        p, nl.Logits(np.broadcast_to(z, p.shape).copy(), softcap=5.0)
    )
    padded = (1,) * (len(batch) - len(q_batch)) + q_batch
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    assert_close(gradient, full.sum(axis=axes).reshape(z.shape), 1e-9)


def test_one_q_for_many_labels():
    _, gradient = nl.cross_entropy_and_grad(
        nl.Labels([0, 1, 1]), nl.Logits([0, 0]), reduction="mean"
    )
    assert_close(gradient, [1 / 6, -1 / 6])


def test_an_infinite_derivative_by_a_zero_probability_is_zero():
    for p in (0, [1.0, 0, 0]):
        loss, gradient = nl.cross_entropy_and_grad(p, [0.0, 1.0, 0.0])
        assert loss == np.inf
        assert gradient.tolist() == [0, 1, 1]
