"""A measure with a `TopK` is that measure on k + 1 outcomes, within the promised bound."""

import math
import pickle
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from cases import WRAPPERS, as_kind, assert_close, assert_same_bits, bfloat16, logit_pairs
from marks import thorough_if
from oracle import assert_exact, exact, mp
from test_autograd import random
from test_higher_order import check

import natloss as nl
from conftest import NEEDS_TRITON
from natloss._engine import top_k as engine
from natloss._kernels import arrays

INF = math.inf
Q = np.array([[0.1, 0.6, 0.05, 0.25], [0.4, 0.1, 0.3, 0.2]])
TEACHER = nl.TopK(np.log([[0.5, 0.25], [0.125, 0.75]]), [[3, 0], [2, 1]])
# The outcomes of TEACHER, and Q on them.
P3, Q3 = [[0.5, 0.25, 0.25], [0.125, 0.75, 0.125]], [[0.25, 0.1, 0.65], [0.3, 0.1, 0.6]]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(params=["numba", "portable", "triton"][: 2 + NEEDS_TRITON])
def tensor(request, monkeypatch):
    """Chooses a back end, and gives a function that makes a tensor for it."""
    monkeypatch.setenv("NATLOSS_BACKEND", "" if request.param == "numba" else request.param)
    device = "cpu"
    if request.param == "triton":
        device = __import__("gpus").DEVICE
        request.getfixturevalue("kernels")
    return lambda array: arrays.from_numpy(array).to(device)


def listed_row(teacher, row):
    return oracle.Row("logits", [*teacher.log_probs[row].tolist(), float(teacher.rest[row])])


def gathered_row(whole, indices):
    others = [log for column, log in enumerate(whole.logs) if column not in indices]
    rest = oracle.Row("logits", others).logsumexp if max(others) > mp.ninf else mp.ninf
    return oracle.Row("logits", [*(whole.logs[column] for column in indices), rest])


def kl_gradient_terms(p, q, whole, indices):
    """For each class of `whole`, the two terms whose difference is the derivative of KL(p‖q)."""
    for column, log in enumerate(whole.logs):
        slot = indices.index(column) if column in indices else -1
        if whole.kind == "logits":
            share = mp.exp(max(log - q.logs[slot], -1e5)) if log > mp.ninf else 0
            yield q.probs[slot] * share, p.probs[slot] * share
        else:
            yield 1 / whole.total, p.probs[slot] and p.probs[slot] / q.probs[slot] / whole.total


def cases_of(classes, dtype, kind):
    names, a, b = logit_pairs(classes, dtype)
    teacher = nl.top_k(nl.Logits(a), min(5, classes - 1))
    return names, teacher, as_kind(kind, b)


@pytest.mark.parametrize(
    ("kind", "dtype", "classes"),
    [
        ("logits", np.float32, 70),
        ("logits", np.float64, 9),
        ("probs", np.float32, 9),
        ("counts", np.float64, 9),
        ("logits", np.float32, 2500),
    ],
)
@thorough_if(lambda classes: classes > 70)
def test_kl_and_its_gradient_are_exact(kind, dtype, classes, tensor):
    names, teacher, scores = cases_of(classes, dtype, kind)
    leaf = tensor(scores).requires_grad_()
    found = nl.kl_divergence(teacher, WRAPPERS[kind](leaf))
    (gradient,) = torch.autograd.grad(found.sum(), leaf)
    found, gradient = arrays.as_numpy(found), arrays.as_numpy(gradient)
    for row, name in enumerate(names):
        indices, whole = teacher.indices[row].tolist(), oracle.Row(kind, scores[row])
        p, q = listed_row(teacher, row), gathered_row(whole, indices)
        true = oracle.kl_divergence(p, q)
        assert_exact(found[row], true, true + allowance(true, found), name)
        terms = list(kl_gradient_terms(p, q, whole, indices)) if mp.isfinite(true) else []
        for entry, (push, pull) in zip(gradient[row], terms, strict=False):
            assert_exact(entry, push - pull, max(map(max, terms)), name)


def allowance(true, found):
    """For the one rounding in float64 of each outcome's logarithm, as a scale of the bound."""
    return (
        (mp.sqrt(true) + 1e-15) * 1e-15 / oracle.BOUND[found.itemsize] if mp.isfinite(true) else 0
    )


def test_every_measure_is_exact_on_either_side(tensor):
    names, teacher, scores = cases_of(9, np.float32, "logits")
    q = nl.Logits(tensor(scores))
    found = {
        (oracle.kl_divergence, -1): nl.kl_divergence(q, teacher),
        (oracle.js_divergence, 1): nl.js_divergence(teacher, q),
        (oracle.cross_entropy, 1): nl.decompose(teacher, q).cross_entropy,
        (oracle.cross_entropy, -1): nl.cross_entropy(q, teacher),
    }
    for row, name in enumerate(names):
        whole = oracle.Row("logits", scores[row])
        sides = listed_row(teacher, row), gathered_row(whole, teacher.indices[row].tolist())
        for (measure, order), values in found.items():
            true, value = measure(*sides[::order]), arrays.as_numpy(values)[row]
            assert_exact(value, true, true + allowance(true, value), name)


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3, 1e-2, 1e-1])
def test_a_rest_of_many_equal_logits_is_summed_finely_enough(noise, tensor):
    """Equal terms round alike, so their errors do not average out."""
    rng = np.random.default_rng(0)
    z = np.repeat(-rng.uniform(8, 11, (12, 1)), 9000, 1).astype(np.float32)
    z[:, :3] = rng.uniform(0, 1, (12, 3))
    teacher = nl.top_k(nl.Logits(z), 2)
    z[:, 3:] += np.float32(noise)
    found = arrays.as_numpy(nl.kl_divergence(teacher, nl.Logits(tensor(z))))
    for row, (*first, low) in enumerate(z[:, :4].tolist()):
        whole = oracle.Row("logits", [*first, exact(low) + mp.log(8997)])
        q = gathered_row(whole, teacher.indices[row].tolist())
        assert_exact(found[row], oracle.kl_divergence(listed_row(teacher, row), q))


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_top_k_is_exact_and_likeliest_first(kind, dtype, tensor):
    names, _, logits = logit_pairs(20, dtype)
    scores = as_kind(kind, logits)
    found = nl.top_k(WRAPPERS[kind](tensor(scores)), 4)
    parts = map(arrays.as_numpy, (found.log_probs, found.indices, found.rest))
    for name, row, log_probs, indices, rest in zip(names, scores, *parts, strict=True):
        assert row[indices].tolist() == sorted(row, reverse=True)[:4] and len(set(indices)) == 4
        whole = oracle.Row(kind, row)
        assert log_probs.dtype == rest.dtype == dtype
        for log, index in zip(log_probs, indices, strict=True):
            assert_exact(log, whole.logs[index], note=name)
        true = gathered_row(whole, indices.tolist()).logs[-1]
        assert_exact(rest, true, note=name)


def test_each_measure_is_that_of_the_outcomes():
    y = nl.Labels(["b", "b"], classes=[*"abcd"])
    for measure in (nl.cross_entropy, nl.kl_divergence, nl.js_divergence, nl.decompose):
        assert_close(measure(TEACHER, Q, base=2), measure(P3, Q3, base=2))
        assert_close(measure(Q, TEACHER, reduction="mean"), measure(Q3, P3, reduction="mean"))
        assert_close(measure(y, TEACHER), measure([2, 1], P3))
    assert_close(nl.perplexity(TEACHER, Q), nl.perplexity(P3, Q3))
    assert_close(nl.entropy(TEACHER), nl.entropy(P3))
    assert_close(nl.pmf([3, 7], TEACHER), [0.5, 0.125])
    assert_close(nl.log_likelihood([0, 3, 1], TEACHER[0]), np.log([0.25, 0.5, 0.25]))
    summary = nl.summarize(nl.Labels([0, -100], ignore=-100), TEACHER)
    assert summary.top_class.tolist() == [3, -1]
    assert_close(summary.log_prob, [math.log(0.25), 0])
    other = nl.TopK(np.log([[0.1, 0.25], [0.1, 0.3]]), [[0, 3], [1, 2]])
    assert_close(nl.kl_divergence(TEACHER, other), nl.kl_divergence(P3, Q3))
    assert nl.kl_divergence(TEACHER, TEACHER).tolist() == [0, 0]
    loss = nl.cross_entropy(TEACHER, nl.Logits(np.log(Q) + 3), z_loss=0.5)
    assert_close(loss, nl.cross_entropy(P3, Q3) + 4.5)


def test_kl_rises_with_k_to_the_whole_kl():
    p, q = map(nl.Logits, np.random.default_rng(0).standard_normal((2, 50, 12)))
    tops = [nl.top_k(p, k) for k in range(1, 13)]
    found = np.array([nl.kl_divergence(nl.TopK(t.log_probs, t.indices), q) for t in tops])
    assert (np.diff(found[:-1], axis=0) > 0).all()
    assert_close(found[-1], nl.kl_divergence(p, q))
    smaller = nl.top_k(tops[5], 3)
    assert_same_bits(smaller.indices, tops[2].indices)
    assert_close(smaller.rest, tops[2].rest)


def test_counts_may_sum_past_the_largest_float():
    assert_close(nl.top_k(nl.Counts(np.full(6, 1e308)), 2).rest, math.log(4 / 6))


def test_the_default_rest_is_what_is_left():
    sure = nl.TopK(np.float32([-1e-12, -30]), [1, 0])
    assert_close(sure.rest, math.log(float(np.float32(1e-12)) - math.exp(-30)), 1e-12)
    past_one = nl.TopK(np.log([0.6, 0.41]), [0, 2])
    assert past_one.rest == -INF
    assert_close(
        nl.kl_divergence(past_one, Q[0]), nl.kl_divergence(nl.Counts([60, 0, 41, 0]), Q[0])
    )
    ragged = nl.TopK([[np.nan, math.log(0.5)], [0.0, 0.0]], [[-1, 1], [-1, -1]])
    assert_close(nl.kl_divergence(ragged, Q)[0], nl.kl_divergence([0.5, 0.5], [0.6, 0.4]))
    assert nl.kl_divergence(ragged, Q)[1] == 0


LAYOUTS = {
    "plain": nl.Logits,
    "temperature": lambda z: nl.Logits(z, temperature=0.7),
    "cap": lambda z: nl.Logits(z, temperature=2.0, softcap=1.5),
    "another axis": lambda z: nl.Logits(z.transpose(1, 2).contiguous(), axis=1),
    "shifted": lambda z: nl.Logits(torch.cat([z, z], 1)[:, :3]),
    "shared": lambda z: nl.Logits(z[:, :1]),
    "counts": lambda z: nl.Counts(z.exp()),
    "head": lambda z: nl.Linear(z[..., :2], z[0, :2].T, z[1, 0], temperature=2.0),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_derivatives_in_any_layout_and_in_several_blocks(name, reduction, monkeypatch):
    monkeypatch.setattr(engine, "_KERNEL_BLOCKS", 1)
    monkeypatch.setattr(engine, "_PLAIN_BLOCKS", (14, 14))
    top = nl.top_k(nl.Logits(random(2, 3, 7, seed=1)), 3)
    teacher = nl.TopK(top.log_probs, torch.where(top.indices == 6, -1, top.indices))
    options = {"sample_weight": [[1.0, 0, 2]], "reduction": reduction, "base": 2}

    def measures(z):
        q = LAYOUTS[name](z)
        return nl.kl_divergence(teacher, q, **options), nl.js_divergence(q, teacher, **options)

    check(measures, random(2, 3, 7))


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_a_head_and_half_precision_agree_with_float64_logits(dtype, tensor):
    rng = np.random.default_rng(0)
    h, w = (tensor((rng.integers(-8, 9, s) / 8).astype(dtype)) for s in [(5, 8), (2100, 8)])
    teacher = nl.top_k(nl.Linear(-h.flip(0), w), 130)
    whole = nl.top_k(nl.Logits(-h.flip(0).double() @ w.double().T), 130)
    assert_close(teacher.log_probs.cpu(), whole.log_probs.cpu(), 1e-5)
    assert_close(teacher.rest.cpu(), whole.rest.cpu(), 1e-5)

    def step(make):
        leaf = h.clone().requires_grad_()
        loss = nl.kl_divergence(teacher, make(leaf), reduction="mean")
        return loss.item(), torch.autograd.grad(loss, leaf)[0].double().cpu()

    loss, gradient = step(lambda h: nl.Logits(h.double() @ w.double().T, temperature=2.0))
    allowed = max(1e-5, 2 * torch.finfo(h.dtype).eps) * gradient.abs().max()
    found = step(lambda h: nl.Linear(h, w, temperature=2.0))
    assert_close(found[0], loss, 1e-5)
    assert (found[1] - gradient).abs().max() <= allowed
    z = (h.float() @ w.float().T).to(h.dtype)
    narrow, wide = z.clone().requires_grad_(), z.double().requires_grad_()
    for leaf in (narrow, wide):
        (1024 * nl.kl_divergence(teacher, nl.Logits(leaf)).sum()).backward()
    allowed = max(1e-5, torch.finfo(z.dtype).eps) * wide.grad.abs().max()
    assert (narrow.grad - wide.grad).abs().max() <= allowed


def test_numpy_has_the_gradient_and_the_same_bits_on_any_threads(monkeypatch):
    monkeypatch.setattr("natloss._kernels.cpu.unlisted._PART", 900)
    a, z = np.random.default_rng(0).standard_normal((2, 20, 300), np.float32)
    teacher, found = nl.top_k(nl.Logits(a), 8), []
    for threads in (1, 2):
        monkeypatch.setattr("natloss._kernels.cpu.backend.get_num_threads", lambda n=threads: n)
        monkeypatch.setattr("natloss._kernels.threads.get_num_threads", lambda n=threads: n)
        found.append(nl.cross_entropy_and_grad(teacher, nl.Logits(z), reduction="mean"))
    leaf = torch.tensor(z, requires_grad=True)
    nl.kl_divergence(teacher, nl.Logits(leaf), reduction="mean").backward()
    assert found[0][0] == found[1][0] and found[0][0].dtype == np.float32
    assert_same_bits(found[0][1], found[1][1])
    assert_close(found[0][1], leaf.grad, 1e-6)


def test_uncounted_rows_may_hold_anything_and_undefined_ones_are_nan(tensor):
    z = np.zeros((6, 40), np.float32)
    z[1], z[2, 9], z[3, 9], z[4], z[5, 2:] = np.nan, np.nan, INF, -INF, -INF
    indices = np.tile([0, 1], (6, 1))
    indices[1] = 99
    teacher, leaf = nl.TopK(np.float32([[-1, -2]] * 6), indices), tensor(z).requires_grad_()
    found = nl.kl_divergence(teacher, nl.Logits(leaf), sample_weight=[1, 0, 1, 1, 1, 1])
    (gradient,) = torch.autograd.grad(found.sum(), leaf)
    assert found[0] > 0 and found[1] == 0 and found[2:5].isnan().all() and found[5] == INF
    assert gradient[0].all() and not gradient[1].any() and gradient[2:5].isnan().all()
    assert gradient[5].isfinite().all()
    nothing = nl.kl_divergence(teacher[:0], nl.Logits(leaf[:0]), reduction="mean")
    torch.func.jacfwd(lambda z: nl.kl_divergence(teacher[:0], nl.Logits(z[:0])).sum())(leaf[:1, :3])
    assert nothing.isnan() and nl.top_k(nl.Logits(leaf[:0]), 2).shape == (0, 2)


LOGS = TEACHER.log_probs
REFUSED = {
    "row 1 of p lists class 2 twice": lambda: nl.entropy(nl.TopK(LOGS, [[3, 0], [2, 2]])),
    r"index 4 in row 0 of q is not in 0\.\.3": lambda: nl.kl_divergence(
        Q, nl.TopK(LOGS, [[4, 0], [2, 1]])
    ),
    "index -100 in p is not a class number": lambda: nl.entropy(nl.TopK(LOGS[0], [-100, 1])),
    "probabilities in row 0 of p sum to 2.03": lambda: nl.entropy(nl.TopK(LOGS + 1, [[0, 1]] * 2)),
    "probabilities in p sum to 0.75": lambda: nl.kl_divergence(nl.TopK(LOGS[0], [0, 1]), [0.5] * 2),
    "sum to 0.85": lambda: nl.entropy(nl.TopK(LOGS[0], [0, 1], rest=math.log(0.1))),
    "class 3 is listed by only one TopK, in q": lambda: nl.kl_divergence(TEACHER, TEACHER[0]),
    "p lists 2 classes in each row, but q lists 3": lambda: nl.kl_divergence(
        TEACHER, nl.top_k(Q, 3)
    ),
    "row 0 of q sums to 2": lambda: nl.kl_divergence(TEACHER, 2 * Q),
    "row 0 of q has a negative": lambda: nl.kl_divergence(TEACHER, nl.Counts([[1, 9, -1, 1]] * 2)),
    "row 0 of q sums to 3": lambda: nl.top_k(3 * Q, 2),
    "label -1 in row 1 of p": lambda: nl.cross_entropy([0, -1], TEACHER),
    "no negative weights": lambda: nl.entropy(TEACHER, sample_weight=[1, -1], reduction="mean"),
    "of one shape": lambda: nl.TopK(LOGS, [0, 1]),
    "indices must hold integers": lambda: nl.TopK(TEACHER.indices, LOGS),
    "rest has shape": lambda: nl.TopK(LOGS, TEACHER.indices, rest=[[0.0], [0.0]]),
    "a TopK is not differentiable": lambda: nl.TopK(random(2), [0, 1]),
    "which is not differentiable": lambda: nl.cross_entropy_and_grad(Q, TEACHER),
    "do not broadcast": lambda: nl.kl_divergence(TEACHER, Q[[0, 0, 0]]),
    "class_weight has no weight": lambda: nl.cross_entropy(TEACHER, Q, class_weight=[1] * 4),
    "is smoothed": lambda: nl.cross_entropy(nl.Labels([0, 1], smoothing=0.1), TEACHER),
    "Pass the labels themselves": lambda: nl.pmf(nl.Probs(np.eye(4)[:2]), TEACHER),
    "no one value": lambda: nl.expectation([1, 2, 3, 4], TEACHER),
    "element-wise": lambda: nl.binary_entropy(TEACHER),
    "from 1 to the 4 classes": lambda: nl.top_k(Q, 5),
    "k must be an integer": lambda: nl.top_k(Q, 2.0),
    "label their rows differently": lambda: nl.kl_divergence(
        nl.top_k(pd.DataFrame(Q, ["a", "b"]), 2), pd.DataFrame(Q, ["b", "a"])
    ),
    "label their classes differently": lambda: nl.kl_divergence(
        nl.top_k(pd.DataFrame(Q, columns=[*"abcd"]), 2)[:1], pd.DataFrame(Q, columns=[*"dcba"])[:1]
    ),
    "has them in another order": lambda: nl.cross_entropy(
        nl.Labels(["a", "a"], classes=[*"abcd"]), nl.top_k(pd.DataFrame(Q, columns=[*"dcba"]), 2)
    ),
    "not bool": lambda: nl.TopK(LOGS[0], [True, False]),
    "log_probs and indices label their rows": lambda: nl.TopK(
        pd.DataFrame(LOGS, ["a", "b"]), pd.DataFrame(TEACHER.indices, ["b", "a"])
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_input(words):
    with pytest.raises((ValueError, TypeError), match=words):
        REFUSED[words]()


def test_it_compiles_into_one_graph_and_can_be_mapped():
    def step(h, w, stored):
        live = nl.top_k(nl.Linear(h.cos(), w), stored.shape[-1])
        teacher = nl.TopK(stored.log_probs, stored.indices)
        return nl.kl_divergence(live, nl.Linear(h, w), reduction="mean") + nl.cross_entropy(
            teacher, nl.Logits(h @ w.T)
        )

    h, w, stored = random(3, 2), random(5, 2, seed=1), nl.top_k(nl.Logits(random(3, 5)), 2)
    compiled = torch.compile(
        step, fullgraph=torch.__version__ >= "2.11", dynamic=True, backend="aot_eager"
    )
    found, expected = (f(h, w, stored) for f in (compiled, step))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), (h, w)) for r in (found, expected)))
    mapped = torch.func.vmap(step, (0, None, None))(torch.stack([h, -h]), w, stored)
    torch.testing.assert_close(mapped, torch.stack([step(x, w, stored) for x in (h, -h)]))


def test_it_waits_on_no_accelerator():
    z = torch.empty(3, 50, device="meta", requires_grad=True)
    loss = nl.kl_divergence(nl.top_k(nl.Logits(z), 4), nl.Logits(z), reduction="mean")
    assert torch.autograd.grad(loss, z)[0].shape == z.shape


def test_a_pickled_one_loads_whole():
    """`top_k_1.pickle` holds `TEACHER`, and `top_k` of Q in float32. Never write it again."""
    given, made = pickle.loads((Path(__file__).parent / "pickles/top_k_1.pickle").read_bytes())
    assert_close(nl.kl_divergence(given, Q), nl.kl_divergence(P3, Q3))
    assert made.indices.tolist() == [[1, 3], [0, 2]] and nl.entropy(made[1:]).dtype == np.float32
    assert_close(np.exp(made.rest), [0.15, 0.3], 1e-6)
