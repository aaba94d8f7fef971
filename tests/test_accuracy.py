"""Rule 1: every row is within a relative bound of the truth."""

import numpy as np
import oracle
import pytest
from cases import CLASS_COUNTS, WRAPPERS, as_kind, bfloat16, logit_pairs
from marks import thorough_if
from oracle import Row, assert_exact, mp

import natloss as nl

pytestmark = [
    pytest.mark.usefixtures("every_backend"),
    thorough_if(lambda dtype, classes: dtype == np.float64 and classes in (97, 101, 128, 1031)),
    thorough_if(lambda backend, classes: backend != "numba" and classes in (96, 128, 1031)),
    thorough_if(
        lambda backend, dtype, classes: (
            backend == "portable" and dtype == np.float64 and classes not in (None, 3, 127)
        )
    ),
]

DTYPES = [np.float32, np.float64]
KINDS = ["logits", "probs", "counts"]
PAIRINGS = [
    ("logits", "logits"),
    ("probs", "probs"),
    ("counts", "probs"),
    ("probs", "logits"),
    ("logits", "counts"),
]


def conversion_allowance(true, p, q):
    """What rounding each logarithm once, in float64, may do to a divergence."""
    spread = mp.fsum(
        (a + b) * (2 + abs(log_a) + abs(log_b)) ** 2
        for a, b, log_a, log_b in zip(p.probs, q.probs, p.logs, q.logs, strict=True)
        if a and b and min(log_a, log_b) > -1e4
    )
    noise = spread * mp.mpf(2) ** -104
    return noise + 2 * mp.sqrt(noise * abs(true))


def assert_divergence(found, true, p, q, note):
    scale = true
    if (p.kind == "logits") != (q.kind == "logits") or p.kind == "smoothed labels":
        scale = true + conversion_allowance(true, p, q) / oracle.BOUND[found.dtype.itemsize]
    assert_exact(found, true, scale, note)
    assert found >= 0, note


def check_one_distribution(kind, scores, labels, names):
    q = WRAPPERS[kind](scores)
    entropy, summary = nl.entropy(q), nl.summarize(labels, q)
    y = nl.Labels(labels)
    log_likelihood, pmf, loss = nl.log_likelihood(y, q), nl.pmf(y, q), nl.cross_entropy(y, q)
    for index, (name, label) in enumerate(zip(names, labels, strict=True)):
        row = Row(kind, scores[index])
        for found in (entropy, summary.entropy):
            assert_exact(found[index], oracle.entropy(row), note=name)
        for found in (log_likelihood, summary.log_prob, -loss):
            assert_exact(found[index], row.logs[label], note=name)
        assert_exact(pmf[index], row.probs[label], note=name)
        largest_term = max(abs(row.logsumexp + max(row.logs)), abs(max(row.logs)))
        assert_exact(summary.logsumexp[index], row.logsumexp, largest_term, name)
        assert summary.top_class[index] == scores[index].argmax(), name


def check_two_distributions(p_kind, p_scores, q_kind, q_scores, names):
    p, q = WRAPPERS[p_kind](p_scores), WRAPPERS[q_kind](q_scores)
    cross_entropy, kl, parts = nl.cross_entropy(p, q), nl.kl_divergence(p, q), nl.decompose(p, q)
    js = {beta: nl.js_divergence(p, q, beta=beta) for beta in (0.5, 1e-4)}
    for index, name in enumerate(names):
        a, b = Row(p_kind, p_scores[index]), Row(q_kind, q_scores[index])
        for found in (cross_entropy, parts.cross_entropy):
            assert_exact(found[index], oracle.cross_entropy(a, b), note=name)
        assert_exact(parts.entropy[index], oracle.entropy(a), note=name)
        for found in (kl, parts.kl_divergence):
            assert_divergence(found[index], oracle.kl_divergence(a, b), a, b, f"KL, {name}")
        for beta, found in js.items():
            assert_divergence(found[index], oracle.js_divergence(a, b, beta), a, b, f"JS, {name}")


@pytest.mark.parametrize("classes", CLASS_COUNTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], kind=["logits"])
def test_one_distribution(dtype, kind, classes):
    names, _, logits = logit_pairs(classes, dtype)
    scores = as_kind(kind, logits)
    # Each row twice: at its top class, and at any class.
    anywhere = np.random.default_rng(0).integers(classes, size=len(names))
    labels = np.concatenate([scores.argmax(axis=1), anywhere])
    check_one_distribution(kind, np.tile(scores, (2, 1)), labels, names * 2)


@pytest.mark.parametrize("classes", [1, 2, 3, 17, 96, 97])
@pytest.mark.parametrize(("p_kind", "q_kind"), PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], p_kind=["logits", "probs"], q_kind=["logits"])
def test_two_distributions(dtype, p_kind, q_kind, classes):
    names, p, q = logit_pairs(classes, dtype)
    check_two_distributions(p_kind, as_kind(p_kind, p), q_kind, as_kind(q_kind, q), names)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@thorough_if(lambda kind: kind == "probs")
def test_two_distributions_over_several_chunks(kind):
    names, p, q = logit_pairs(1100, np.float32)
    check_two_distributions(kind, as_kind(kind, p), kind, as_kind(kind, q), names)


@pytest.mark.parametrize("smoothing", [0.0, 1e-9, 0.1, 1.0])
@pytest.mark.parametrize("classes", [1, 3, 101])
@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], kind=["logits"])
@thorough_if(lambda kind, classes: (kind, classes) == ("probs", 101))
def test_labels_as_a_distribution(dtype, kind, classes, smoothing):
    names, _, logits = logit_pairs(classes, dtype)
    scores = as_kind(kind, logits)
    labels = scores.argmax(axis=1)
    p, q = nl.Labels(labels, smoothing=smoothing, classes=classes), WRAPPERS[kind](scores)
    parts, js = nl.decompose(p, q), nl.js_divergence(p, q, beta=0.3)
    cross_entropy, kl, entropy = nl.cross_entropy(p, q), nl.kl_divergence(p, q), nl.entropy(p)
    for index, name in enumerate(names):
        a, b = oracle.label_row(labels[index], classes, smoothing), Row(kind, scores[index])
        for found in (cross_entropy, parts.cross_entropy):
            assert_exact(found[index], oracle.cross_entropy(a, b), note=name)
        for found in (entropy, parts.entropy):
            assert_exact(found[index], oracle.entropy(a), note=name)
        for found in (kl, parts.kl_divergence):
            assert_divergence(found[index], oracle.kl_divergence(a, b), a, b, name)
        assert_divergence(js[index], oracle.js_divergence(a, b, 0.3), a, b, name)


@pytest.mark.parametrize("classes", [1, 3, 48, 127])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32])
def test_functions_on_plain_arrays(dtype, classes):
    names, _, logits = logit_pairs(classes, dtype)
    softmax, log_softmax = nl.softmax(logits), nl.log_softmax(logits)
    for index, (name, total) in enumerate(zip(names, nl.logsumexp(logits), strict=True)):
        row = Row("logits", logits[index])
        assert_exact(total, row.logsumexp, max(abs(logits[index].max()), -max(row.logs)), name)
        for column in range(classes):
            assert_exact(softmax[index, column], row.probs[column], note=name)
            assert_exact(log_softmax[index, column], row.logs[column], note=name)


@pytest.mark.parametrize("classes", [2, 127])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_expectation(dtype, kind, classes):
    names, logits, _ = logit_pairs(classes, dtype)
    scores, values = as_kind(kind, logits), np.random.default_rng(0).normal(0, 1e3, logits.shape)
    found = nl.expectation(values, WRAPPERS[kind](scores))
    assert found.dtype == dtype
    for index, name in enumerate(names):
        terms = oracle.expectation_terms(values[index], Row(kind, scores[index]))
        assert_exact(found[index], mp.fsum(terms), max(map(abs, terms)), name)


@pytest.mark.parametrize("classes", [3, 101])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.also_on_gpu
@thorough_if(lambda dtype, classes: (dtype, classes) in ((np.float16, 101), (bfloat16, 3)))
def test_half_precision_is_exact_for_the_values_as_stored(dtype, classes):
    names, p, q = logit_pairs(classes, np.float32)
    with np.errstate(over="ignore"):
        p, q = p.astype(dtype), q.astype(dtype)
    defined = np.isfinite(q.astype(np.float32).max(axis=1))
    names, p, q = np.array(names)[defined], p[defined], q[defined]
    check_one_distribution("logits", q, q.argmax(axis=1), names)
    check_two_distributions("logits", p, "logits", q, names)
    check_two_distributions("counts", as_kind("counts", p), "counts", as_kind("counts", q), names)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_every_half_precision_number_is_read_exactly(dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(nl.logsumexp(numbers[:, None]), numbers.astype(np.float32))


@pytest.mark.parametrize(("temperature", "softcap"), [(0.7, None), (1.0, 30.0), (2.5, 3.0)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32])
def test_temperature_and_cap_cost_one_rounding(dtype, temperature, softcap):
    z = np.random.default_rng(0).normal(0, 10, 200).astype(dtype)
    z[:4] = [0, 1e-20, -1e30, 1e30]
    logits = nl.Logits(z[:, None], temperature=temperature, softcap=softcap)
    made = nl.summarize(np.zeros(len(z), int), logits).logsumexp
    for found, score in zip(made, map(oracle.exact, z), strict=True):
        true = (softcap * mp.tanh(score / softcap) if softcap else score) / temperature
        allowed = 0.5001 if dtype == np.float32 else 4
        assert abs(oracle.exact(found) - true) <= allowed * oracle.exact(np.spacing(abs(found)))


def grouped_row(kind, values, counts):
    """A long row of few distinct values, with the classes of each value merged."""
    if kind == "logits":
        return Row(kind, [oracle.exact(z) + mp.log(n) for z, n in zip(values, counts, strict=True)])
    return Row(kind, [oracle.exact(mass) * n for mass, n in zip(values, counts, strict=True)])


@pytest.mark.parametrize("classes", [2**18, 2**20 + 77])
@pytest.mark.parametrize("kind", ["logits", "counts"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_on_gpu(dtype=[np.float32], kind=["logits"], classes=[2**18])
@thorough_if(lambda backend: backend != "numba")
def test_long_rows_of_equal_terms(dtype, kind, classes):
    """Equal terms round the same way every time, the worst case for a sum."""
    deep = -88.0 if dtype == np.float32 else -680.0
    counts = [classes // 2, 1, classes - classes // 2 - 1]
    pairs = [
        ([-0.1, 0, -0.3], [-0.7, 0.2, -0.1]),
        ([0, 1e-3, 0], [1e-6, 2e-3, -1e-6]),
        ([0.3, 0.3, 0.3], [0.3, 0.31, 0.3]),
        ([-20.1, 0, -20.3], [-20.101, 0, -20.3]),
        ([deep, 0, deep - 1], [deep + 9, 0, deep]),
    ]
    for pair in pairs:
        a, b = as_kind(kind, np.array(pair, dtype))
        p, q = (WRAPPERS[kind](np.repeat(values, counts)) for values in (a, b))
        true_p, true_q = grouped_row(kind, a, counts), grouped_row(kind, b, counts)
        # Merging classes of one ratio changes no divergence, and entropy by a known sum.
        merged = mp.fsum(mass * mp.log(n) for mass, n in zip(true_p.probs, counts, strict=True))
        note = str(pair)
        assert_exact(nl.entropy(p), oracle.entropy(true_p) + merged, note=note)
        assert_exact(
            nl.cross_entropy(p, q), oracle.cross_entropy(true_p, true_q) + merged, note=note
        )
        assert_exact(nl.kl_divergence(p, q), oracle.kl_divergence(true_p, true_q), note=note)
        assert_exact(nl.js_divergence(p, q), oracle.js_divergence(true_p, true_q), note=note)
        summary = nl.summarize(counts[0], q)
        assert_exact(summary.log_prob, true_q.logs[1], note=note)
        assert summary.top_class == counts[0]


@pytest.mark.parametrize("kind", ["logits", "counts"])
@pytest.mark.parametrize("dtype", DTYPES)
@thorough_if(lambda backend: backend != "numba")
def test_long_rows_whose_segments_differ(dtype, kind):
    """Each segment is summed against its own top class, which may be masked, tied or far down."""
    counts, deep = [2**18, 2**18 - 1, 1, 2**18, 2**22 + 1], 1 if dtype == np.float32 else 8
    firsts = np.cumsum([0, *counts[:-1]])
    for logits in (
        [-np.inf, -3, 0, -np.inf, -1],
        [0.5, 0.1, 0.5, -2, 0.5],
        [-75 * deep, -70 * deep, 3.3, -300 * deep, -80 * deep],
        [-1e30, -np.inf, -np.inf, -5, 1e4],
    ):
        values = as_kind(kind, np.array(logits, dtype))
        q, true = WRAPPERS[kind](np.repeat(values, counts)), grouped_row(kind, values, counts)
        merged = mp.fsum(mass * mp.log(n) for mass, n in zip(true.probs, counts, strict=True))
        summary = nl.summarize(firsts, q)
        for group, count in enumerate(counts):
            assert_exact(summary.log_prob[group], true.logs[group] - mp.log(count), note=logits)
        assert_exact(summary.entropy[0], oracle.entropy(true) + merged, note=logits)
        assert summary.top_class[0] == firsts[values.argmax()]

    blank = as_kind(kind, np.array([0, -np.inf], dtype))
    for nans in (1, 2**18):
        row = np.concatenate(
            [np.repeat(blank, [2**18, 2**18 - nans]), np.full(nans, np.nan, dtype)]
        )
        assert np.isnan(nl.pmf(0, WRAPPERS[kind](row)))


TIE = 2.0**-24  # half a float32 step of 2, the other logit


@pytest.mark.parametrize(
    ("kind", "p", "q"),
    [
        # z - max rounds up on one side and down on the other.
        ("logits", [2, TIE * (1 - 2**-24)], [2, TIE * (1 + 2**-23)]),
        # So does the difference between the rows.
        ("logits", [-TIE * (1 - 2**-24), -TIE * (1 + 2**-23)], [1, 1]),
        # A probability that underflows in p counts in q.
        ("logits", [0, -100], [0, -68.5]),
        # The rows' sums agree to their last bit, yet the rows differ.
        ("logits", [0, 1e-9, 2e-9], [0, 1e-9, 5e-9]),
        # Centred on the top classes, all the others seem to have moved.
        ("logits", [0] * 3000, [3e-7] + [0] * 2999),
        # The sum overflows, but the mean does not.
        ("logits", [0] * 9, [0] + [-3e38] * 8),
        # The top classes' ratio is no float, and all the divergence lies far below its rounding.
        ("probs", [0.999, 1e-20], [1.001, 2e-20]),
    ],
)
@pytest.mark.also_on_gpu(kind=["logits"])
def test_rows_built_against_each_safeguard(kind, p, q):
    check_two_distributions(kind, np.float32([p]), kind, np.float32([q]), [f"{p[:3]} {q[:3]}"])


def test_the_oracle_rejects_a_loss_rounded_to_zero():
    true = oracle.cross_entropy(oracle.label_row(0, 2), Row("logits", [25, 0]))
    assert oracle.error(np.float32(0), true) > 1
    assert oracle.error(np.float32(np.nan), true) > 1
    assert oracle.error(np.float32(np.inf), true) > 1
