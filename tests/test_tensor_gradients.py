"""Rule 2 for every measure, by either distribution."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from cases import WRAPPERS, as_kind, logit_pairs
from hypothesis import given
from hypothesis import strategies as st
from marks import thorough_if
from oracle import Row, assert_exact, binary_row, gradient_through, mp
from test_binary import SCORES
from test_extremes import pairs_of_rows

import natloss as nl

pytestmark = [
    pytest.mark.usefixtures("tensor_backend"),
    thorough_if(lambda dtype, classes: dtype == np.float64 and classes in (97, 101, 128, 1031)),
]

DTYPES = [np.float32, np.float64]
BETA = 0.25


def leaf(array):
    return torch.tensor(array, requires_grad=True)


def gradients(result, *leaves):
    return [g.numpy() for g in torch.autograd.grad(result.sum(), leaves, retain_graph=True)]


def check(found, true, scale, note):
    for entry, true_entry in zip(found, true, strict=True):
        assert_exact(entry, true_entry, scale, note)


def of_entropy(p):
    return gradient_through(p, [-log for log in p.logs])


def of_cross_entropy_by_p(p, q):
    return gradient_through(p, [-log for log in q.logs])


def of_cross_entropy_by_q(p, q):
    terms = oracle.gradient_terms(p, q)
    return [push - pull for push, pull in terms], max(abs(t) for pair in terms for t in pair)


def of_kl_by_p(p, q):
    """Between like kinds it is held to the logarithm of the ratio, however near that is to 0."""
    slopes = [
        a - b if mass else mp.ninf for mass, a, b in zip(p.probs, p.logs, q.logs, strict=True)
    ]
    if (p.kind == "logits") == (q.kind == "logits"):
        return gradient_through(p, slopes)
    return gradient_through(
        p, slopes, [abs(a) + abs(b) for a, b in zip(p.logs, q.logs, strict=True)]
    )


def of_js(own, other, weight):
    logs = [
        mp.log(a / (weight * a + (1 - weight) * b)) if a else mp.ninf if b else -mp.log(weight)
        for a, b in zip(own.probs, other.probs, strict=True)
    ]
    sizes = [weight * (abs(log) + 1) for log in logs]
    return gradient_through(own, [weight * log for log in logs], sizes)


@pytest.mark.parametrize("kind", ["logits", "counts"])
@pytest.mark.parametrize(
    ("value", "gradient"),
    [
        (lambda p, q: oracle.entropy(p), lambda p, q: of_entropy(p)),
        (oracle.cross_entropy, of_cross_entropy_by_p),
        (oracle.kl_divergence, of_kl_by_p),
        (lambda q, p: oracle.kl_divergence(p, q), lambda q, p: of_cross_entropy_by_q(p, q)),
        (lambda p, q: oracle.js_divergence(p, q, BETA), lambda p, q: of_js(p, q, BETA)),
        (lambda q, p: oracle.js_divergence(p, q, BETA), lambda q, p: of_js(q, p, 1 - BETA)),
    ],
)
def test_the_oracles_gradients_are_the_derivatives(kind, value, gradient):
    scores, other = [oracle.exact(x) for x in (0.7, 2.0, 1.1)], Row("probs", [0.5, 0.3, 0.2])
    step = mp.mpf(10) ** -50
    for column, true in enumerate(gradient(Row(kind, scores), other)[0]):
        moved = [score + step * (k == column) for k, score in enumerate(scores)]
        slope = (value(Row(kind, moved), other) - value(Row(kind, scores), other)) / step
        assert abs(slope / true - 1) < 1e-40


@pytest.mark.parametrize("classes", [1, 3, 101])
@pytest.mark.parametrize("kind", ["logits", "probs", "counts"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], kind=["logits"])
@thorough_if(
    lambda kind, dtype, classes: (
        kind == "counts" or (kind == "probs" and (dtype == np.float64 or classes > 96))
    )
)
def test_one_distribution(dtype, kind, classes):
    names, _, logits = logit_pairs(classes, dtype)
    scores, rng = as_kind(kind, np.tile(logits, (2, 1))), np.random.default_rng(0)
    y = np.concatenate([logits.argmax(axis=1), rng.integers(classes, size=len(names))])
    z, values = leaf(scores), leaf(rng.normal(0, 1e3, scores.shape).astype(dtype))
    q = WRAPPERS[kind](z)
    summary = nl.summarize(y, q)
    entropies = [gradients(result, z)[0] for result in (nl.entropy(q), summary.entropy)]
    of_label = (nl.log_likelihood(y, q), summary.log_prob, -nl.kl_divergence(y, q))
    of_label = [gradients(result, z)[0] for result in (*of_label, -nl.decompose(y, q)[2])]
    (pmf,), (total,) = gradients(nl.pmf(y, q), z), gradients(summary.logsumexp, z)
    by_q, by_values = gradients(nl.expectation(values, q), z, values)

    for index, (name, label) in enumerate(zip(names * 2, y, strict=True)):
        row = Row(kind, scores[index])
        for found in entropies:
            check(found[index], *of_entropy(row), f"entropy, {name}")
        true = [-entry for entry in of_cross_entropy_by_q(oracle.label_row(label, classes), row)[0]]
        for found in of_label:
            check(found[index], true, max(map(abs, true)), f"log-likelihood, {name}")
        true = gradient_through(row, [int(k == label) for k in range(classes)])[0]
        check(pmf[index], true, max(map(abs, true)), f"pmf, {name}")
        true = row.probs if kind == "logits" else [1 / row.total] * classes
        check(total[index], true, None, f"logsumexp, {name}")
        outcomes = list(map(oracle.exact, values[index].detach()))
        check(by_q[index], *gradient_through(row, outcomes), f"expectation, {name}")
        check(by_values[index], row.probs, None, f"values, {name}")


@pytest.mark.parametrize("classes", [2, 7, 97])
@pytest.mark.parametrize(
    ("p_kind", "q_kind"),
    [("logits", "logits"), ("counts", "probs"), ("probs", "logits"), ("logits", "counts")],
)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], q_kind=["logits"])
@thorough_if(
    lambda p_kind, q_kind, dtype, classes: (
        "counts" in (p_kind, q_kind)
        or ("probs" in (p_kind, q_kind) and (dtype == np.float64 or classes > 96))
    )
)
def test_two_distributions(dtype, p_kind, q_kind, classes):
    names, p_logits, q_logits = logit_pairs(classes, dtype)
    check_two(p_kind, as_kind(p_kind, p_logits), q_kind, as_kind(q_kind, q_logits), names)


@pytest.mark.parametrize("dtype", DTYPES)
@given(data=st.data())
@thorough_if(lambda backend, dtype: backend == "portable" or dtype == np.float64)
def test_logits_of_any_floats(dtype, data):
    p, q = data.draw(pairs_of_rows("logits", dtype))
    check_two("logits", p, "logits", q, [f"{p[0, :5]!r} {q[0, :5]!r}"])


@pytest.mark.also_on_gpu
def test_kl_by_p_where_the_rows_differ_only_in_q_s_top_class():
    """Measured against the top classes, every other log-ratio would be near -1, and cancel."""
    p = np.full((3, 1000), -3.0632117, np.float32)
    p[:, 0], p[:, -7:] = -19, -8.063211
    q = p.copy()
    q[:, 0], q[:, -7:] = (-2.00001, -1.3, -2.7), -8.094461
    z = leaf(p)
    (found,) = gradients(nl.kl_divergence(nl.Logits(z), nl.Logits(q)), z)
    for index, row in enumerate(found):
        check(row, *of_kl_by_p(Row("logits", p[index]), Row("logits", q[index])), index)


def check_two(p_kind, p_scores, q_kind, q_scores, names):
    leaves = leaf(p_scores), leaf(q_scores)
    p, q = WRAPPERS[p_kind](leaves[0]), WRAPPERS[q_kind](leaves[1])
    parts = nl.decompose(p, q)
    cross = [gradients(r, *leaves) for r in (nl.cross_entropy(p, q), parts.cross_entropy)]
    kl = [gradients(r, *leaves) for r in (nl.kl_divergence(p, q), parts.kl_divergence)]
    entropy, js = (
        gradients(parts.entropy, *leaves),
        gradients(nl.js_divergence(p, q, beta=BETA), *leaves),
    )

    assert not entropy[1].any()
    for index, name in enumerate(names):
        a, b = Row(p_kind, p_scores[index]), Row(q_kind, q_scores[index])
        check(entropy[0][index], *of_entropy(a), f"entropy, {name}")
        check(js[0][index], *of_js(a, b, BETA), f"JS by p, {name}")
        check(js[1][index], *of_js(b, a, 1 - BETA), f"JS by q, {name}")
        for _, by_q in cross + kl:
            check(by_q[index], *of_cross_entropy_by_q(a, b), f"by q, {name}")
        if mp.isfinite(oracle.cross_entropy(a, b)):  # an infinite loss has no derivative by p
            for by_p, _ in cross:
                check(by_p[index], *of_cross_entropy_by_p(a, b), f"cross-entropy by p, {name}")
            for by_p, _ in kl:
                check(by_p[index], *of_kl_by_p(a, b), f"KL by p, {name}")


@pytest.mark.parametrize("classes", [3, 101, 2**18 + 3])
@pytest.mark.parametrize("kind", ["logits", "probs", "counts"])
@pytest.mark.also_on_gpu(kind=["logits"], classes=[3, 101])
@thorough_if(lambda kind, classes: kind == "counts" or classes > 2**18)
def test_identical_rows_have_a_gradient_of_exactly_zero(kind, classes):
    logits = (
        logit_pairs(classes, np.float32)[1]
        if classes < 1000
        else logit_pairs(classes, np.float32)[1][:2]
    )
    scores = as_kind(kind, logits)
    leaves = leaf(scores), leaf(scores)
    weight = np.random.default_rng(0).random(len(scores))
    for divergence in (nl.kl_divergence, nl.js_divergence):
        result = divergence(*map(WRAPPERS[kind], leaves), sample_weight=weight, base=2)
        for gradient in gradients(result, *leaves):
            assert not gradient[(scores != 0) | (kind == "logits")].any()


def test_so_do_identical_subnormal_counts():
    leaves = [leaf(np.float32([1e-40, 1e-41])) for _ in "pq"]
    assert not np.any(gradients(nl.kl_divergence(*map(nl.Counts, leaves)), *leaves))


@pytest.mark.parametrize("measure", [nl.cross_entropy, nl.kl_divergence])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gradient_whose_parts_both_overflow_is_infinite(measure, dtype, tensor_backend):
    q = leaf(np.array([[1, 3], [0, 1]], dtype) * np.finfo(dtype).smallest_subnormal)
    (found,) = torch.autograd.grad(measure(nl.Probs([0.5, 0.5]), nl.Counts(q)).sum(), q)
    assert found.tolist() == [[-np.inf, np.inf], [0, np.inf]]


@pytest.mark.parametrize("kind", ["logits", "counts"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_class_weights_may_leave_a_share_that_only_tiny_counts_show(kind, dtype, tensor_backend):
    info, weights = np.finfo(dtype), [0, 1.75, 0]
    q = np.array([3, 5, 1], dtype) * info.smallest_subnormal
    for depth in (0.5, 0.9, 1.1, 1.5, 1.9):
        half = depth * np.log(info.tiny) / 2
        p = np.array([-half, half, -half] if kind == "logits" else np.exp([-half, half, 0]), dtype)
        loss = nl.cross_entropy(WRAPPERS[kind](p), nl.Counts(z := leaf(q)), class_weight=weights)
        terms = oracle.gradient_terms(Row(kind, p), Row("counts", q), weights)
        for found, (push, pull) in zip(torch.autograd.grad(loss, z)[0], terms, strict=True):
            oracle.assert_exact(found.numpy(), push - pull, max(map(max, terms)))


@pytest.mark.parametrize("classes", [3, 101])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32])
def test_functions_on_plain_arrays(dtype, classes):
    names, _, logits = logit_pairs(classes, dtype)
    z, upstream = leaf(logits), np.random.default_rng(0).standard_normal(logits.shape).astype(dtype)
    softmax, log_softmax = (
        torch.autograd.grad(function(z), z, torch.tensor(upstream))[0].numpy()
        for function in (nl.softmax, nl.log_softmax)
    )
    (total,) = gradients(nl.logsumexp(z), z)
    for index, name in enumerate(names):
        row, pulls = Row("logits", logits[index]), list(map(oracle.exact, upstream[index]))
        check(total[index], row.probs, None, name)
        check(softmax[index], *gradient_through(row, pulls), name)
        true = [pull - mass * mp.fsum(pulls) for pull, mass in zip(pulls, row.probs, strict=True)]
        check(log_softmax[index], true, max(*map(abs, pulls), abs(mp.fsum(pulls))), name)


def check_binary(found, row, terms, note):
    """The terms add up to the derivative by the chance of class 1."""
    factor = row.probs[0] * row.probs[1] if row.kind == "logits" else 1
    slope = mp.fsum(terms)
    if not (factor and all(row.probs)) and not (factor and mp.isfinite(slope)):
        assert found == 0, note
    else:
        assert_exact(found, factor * slope, factor * max(map(abs, terms)), note)


@pytest.mark.parametrize("q_kind", SCORES)
@pytest.mark.parametrize("p_kind", SCORES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], q_kind=["logits"])
@thorough_if(lambda p_kind, q_kind, dtype: dtype == np.float64 and "probs" in (p_kind, q_kind))
def test_binary_measures(dtype, p_kind, q_kind):
    pairs = np.array(list(itertools.product(SCORES[p_kind], SCORES[q_kind]))).astype(dtype)
    leaves = leaf(pairs[:, 0]), leaf(pairs[:, 1])
    p, q = WRAPPERS[p_kind](leaves[0]), WRAPPERS[q_kind](leaves[1])
    loss = gradients(nl.binary_cross_entropy(p, q, pos_weight=3), *leaves)
    kl = gradients(nl.binary_kl_divergence(p, q), *leaves)
    (entropy,), (surprisal,) = (
        gradients(nl.binary_entropy(q), leaves[1]),
        gradients(nl.surprisal(q), leaves[1]),
    )

    def check_by_q(found, zero, one, b, note):
        if b.kind == "logits":
            terms = zero * b.probs[1], -one * b.probs[0]
            assert_exact(found, sum(terms), max(map(abs, terms)), note)
        else:
            pulls = zip((zero, -one), b.probs, strict=True)
            terms = [(mass / chance if chance else mp.inf) if mass else 0 for mass, chance in pulls]
            check_binary(found, b, terms, note)

    for index, pair in enumerate(pairs):
        a, b, note = binary_row(p_kind, pair[0]), binary_row(q_kind, pair[1]), repr(pair)
        check_binary(entropy[index], b, [b.logs[0], -b.logs[1]], note)
        check_by_q(surprisal[index], 0, 1, b, note)
        check_by_q(loss[1][index], a.probs[0], 3 * a.probs[1], b, note)
        check_by_q(kl[1][index], *a.probs, b, note)
        check_binary(loss[0][index], a, [b.logs[0], -3 * b.logs[1]], note)
        check_binary(kl[0][index], a, [a.logs[1], -a.logs[0], b.logs[0], -b.logs[1]], note)
