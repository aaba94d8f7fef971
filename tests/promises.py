"""What rules 1 and 2 promise of each measure: its true values and gradients, and their scales."""

from typing import Any, NamedTuple

import numpy as np
import oracle
import torch
from hypothesis import strategies as st
from oracle import exact, gradient_through, mp
from strategies import scores
from test_accuracy import conversion_allowance
from test_tensor_gradients import of_entropy, of_js, of_kl_by_p

import natloss as nl

SCORES = ("logits", "probs", "counts")
TRUTHS = (*SCORES, "labels", "smoothed")
_WEIGHTS = st.sampled_from([1.0, 0.0, 0.25, 1.75])


class Side(NamedTuple):
    """An argument, its exact distribution, and the tensor of its scores or else its label."""

    given: Any
    row: Any
    leaf: torch.Tensor | None = None
    label: int | None = None


class Promise(NamedTuple):
    result: torch.Tensor
    #: A list stands for a result with several entries.
    true: Any
    #: What an error is relative to, if not the true value.
    scale: Any = None
    #: By each side: the true entries and their scale, or None where there is no derivative.
    by_p: Any = None
    by_q: Any = None
    upstream: torch.Tensor | None = None


def _by_largest(entries):
    return entries, max(map(abs, entries))


def _by_q(p, q, class_weight=None, z_loss=0.0):
    terms = oracle.gradient_terms(p.row, q.row, class_weight, z_loss)
    true = [push - pull for push, pull in terms]
    if z_loss:
        terms += oracle.gradient_terms(p.row, q.row, class_weight)
        terms += [(2 * z_loss * _logsumexp_scale(q.row) * max(q.row.probs),)]
    elif p.label is not None and p.row.kind != "smoothed labels":
        return _by_largest(true)
    return true, max(abs(term) for pair in terms for term in pair)


def _logsumexp_scale(row):
    return max(abs(row.logsumexp + max(row.logs)), abs(max(row.logs)))


def _divergence_scale(result, true, p, q):
    assert result >= 0
    if (p.kind == "logits") == (q.kind == "logits") and p.kind != "smoothed labels":
        return true
    return true + conversion_allowance(true, p, q) / oracle.BOUND[result.itemsize]


def _of_entropy(result, row, side):
    return Promise(result, oracle.entropy(row), **{side: of_entropy(row)})


def _of_log_prob(result, p, q):
    true, scale = _by_q(p, q)
    return Promise(result, q.row.logs[p.label], by_q=([-entry for entry in true], scale))


def _of_logsumexp(result, row):
    true = row.probs if row.kind == "logits" else [1 / row.total] * len(row.probs)
    return Promise(result, row.logsumexp, _logsumexp_scale(row), by_q=_by_largest(true))


def _of_cross_entropy(result, p, q, class_weight=None, z_loss=0.0):
    true = oracle.cross_entropy(p.row, q.row, class_weight, z_loss)
    weights = class_weight or [1] * len(q.row.logs)
    slopes = [-w * log if w else mp.zero for w, log in zip(weights, q.row.logs, strict=True)]
    by_p = gradient_through(p.row, slopes) if mp.isfinite(true) else None
    scale = true + z_loss * abs(q.row.logsumexp) * _logsumexp_scale(q.row)
    return Promise(result, true, scale, by_p, _by_q(p, q, class_weight, z_loss))


def _of_kl(result, p, q):
    true = oracle.kl_divergence(p.row, q.row)
    by_p = of_kl_by_p(p.row, q.row) if mp.isfinite(true) else None
    scale = _divergence_scale(result, true, p.row, q.row)
    return Promise(result, true, scale, by_p, _by_q(p, q))


def cross_entropy(p, q, draw):
    classes, options = len(q.row.probs), {}
    if draw(st.booleans(), label="weighted"):
        weights = draw(st.lists(_WEIGHTS, min_size=1, max_size=5), label="class_weight")
        options["class_weight"] = np.resize(weights, classes).tolist()
    if q.row.kind == "logits":
        options["z_loss"] = draw(st.sampled_from([0.0, 0.0, 2.0**-13]), label="z_loss")
    return [_of_cross_entropy(nl.cross_entropy(p.given, q.given, **options), p, q, **options)]


def entropy(p, q, draw):
    return [_of_entropy(nl.entropy(q.given), q.row, "by_q")]


def kl_divergence(p, q, draw):
    return [_of_kl(nl.kl_divergence(p.given, q.given), p, q)]


def js_divergence(p, q, draw):
    beta = draw(st.just(0.5) | st.floats(1e-6, 1 - 1e-6), label="beta")
    result = nl.js_divergence(p.given, q.given, beta=beta)
    true = oracle.js_divergence(p.row, q.row, beta)
    by_p, by_q = of_js(p.row, q.row, exact(beta)), of_js(q.row, p.row, 1 - exact(beta))
    return [Promise(result, true, _divergence_scale(result, true, p.row, q.row), by_p, by_q)]


def decompose(p, q, draw):
    cross, own, kl = nl.decompose(p.given, q.given)
    return [_of_cross_entropy(cross, p, q), _of_entropy(own, p.row, "by_p"), _of_kl(kl, p, q)]


def log_likelihood(p, q, draw):
    return [_of_log_prob(nl.log_likelihood(p.given, q.given), p, q)]


def pmf(p, q, draw):
    by_q = _by_largest(gradient_through(q.row, p.row.probs)[0])
    return [Promise(nl.pmf(p.given, q.given), q.row.probs[p.label], by_q=by_q)]


def perplexity(p, q, draw):
    """The exponential turns the mean's absolute error into a relative one."""
    loss = min(oracle.cross_entropy(p.row, q.row), mp.mpf(1000))
    return [Promise(nl.perplexity(p.given, q.given), mp.exp(loss), mp.exp(loss) * max(loss, 1))]


def summarize(p, q, draw):
    found = nl.summarize(p.given, q.given)
    assert found.top_class == q.row.scores.index(max(q.row.scores))
    return [
        _of_log_prob(found.log_prob, p, q),
        _of_entropy(found.entropy, q.row, "by_q"),
        _of_logsumexp(found.logsumexp, q.row),
    ]


def _numbers(draw, like, name, largest):
    some = st.lists(scores("logits", np.float32).filter(lambda x: abs(x) < largest), min_size=1)
    numbers = np.resize(draw(some, label=name), like.numel())
    return torch.tensor(numbers, dtype=torch.float64 if like.itemsize == 8 else torch.float32)


def expectation(p, q, draw):
    values = _numbers(draw, q.leaf, "values", np.inf)
    terms = oracle.expectation_terms(values, q.row)
    by_q = gradient_through(q.row, list(map(exact, values)))
    return [
        Promise(nl.expectation(values, q.given), mp.fsum(terms), max(map(abs, terms)), by_q=by_q)
    ]


def logsumexp(p, q, draw):
    return [_of_logsumexp(nl.logsumexp(q.leaf), q.row)]


def softmax(p, q, draw):
    upstream = _numbers(draw, q.leaf, "upstream", 1e4)
    by_q = gradient_through(q.row, list(map(exact, upstream)))
    return [Promise(nl.softmax(q.leaf), q.row.probs, by_q=by_q, upstream=upstream)]


def log_softmax(p, q, draw):
    upstream = _numbers(draw, q.leaf, "upstream", 1e4)
    pulls = list(map(exact, upstream))
    total = mp.fsum(pulls)
    true = [pull - mass * total for pull, mass in zip(pulls, q.row.probs, strict=True)]
    by_q = true, max(*map(abs, pulls), abs(total))
    return [Promise(nl.log_softmax(q.leaf), q.row.logs, by_q=by_q, upstream=upstream)]


def _by_score(row, terms):
    """The terms add up to the derivative by the chance of class 1."""
    factor, slope = row.probs[0] * row.probs[1] if row.kind == "logits" else 1, mp.fsum(terms)
    if not factor or not (all(row.probs) or mp.isfinite(slope)):
        return [0], 0
    return [factor * slope], factor * max(map(abs, terms))


def _by_forecast(zero, one, row):
    """Of -zero · log(1 - q) - one · log(q)."""
    if row.kind == "logits":
        terms = zero * row.probs[1], -one * row.probs[0]
        return [sum(terms)], max(map(abs, terms))
    pulls = zip((zero, -one), row.probs, strict=True)
    return _by_score(row, [(mass / q if q else mp.inf) if mass else 0 for mass, q in pulls])


def binary_cross_entropy(p, q, draw):
    weight, a, b = draw(st.none() | _WEIGHTS, label="pos_weight"), p.row, q.row
    result = nl.binary_cross_entropy(p.given, q.given, pos_weight=weight)
    weight = 1 if weight is None else weight
    true = oracle.cross_entropy(a, b, [1, weight])
    by_p = _by_score(a, [b.logs[0], -weight * b.logs[1] if weight else 0])
    return [Promise(result, true, None, by_p, _by_forecast(a.probs[0], weight * a.probs[1], b))]


def binary_kl_divergence(p, q, draw):
    result, a, b = nl.binary_kl_divergence(p.given, q.given), p.row, q.row
    true, by_p = oracle.kl_divergence(a, b), [a.logs[1], -a.logs[0], b.logs[0], -b.logs[1]]
    scale = _divergence_scale(result, true, a, b)
    return [Promise(result, true, scale, _by_score(a, by_p), _by_forecast(*a.probs, b))]


def binary_entropy(p, q, draw):
    by_q = _by_score(q.row, [q.row.logs[0], -q.row.logs[1]])
    return [Promise(nl.binary_entropy(q.given), oracle.entropy(q.row), by_q=by_q)]


def surprisal(p, q, draw):
    return [Promise(nl.surprisal(q.given), -q.row.logs[1], by_q=_by_forecast(0, 1, q.row))]


_COINS = ("logits", "probs")
#: For each measure, the kinds of p and of q that it takes. "" stands for no p.
OF_ROWS = {
    **dict.fromkeys([cross_entropy, kl_divergence, js_divergence, decompose], (TRUTHS, SCORES)),
    **dict.fromkeys([log_likelihood, pmf, summarize], (["labels"], SCORES)),
    perplexity: (TRUTHS, SCORES),
    entropy: ([""], (*SCORES, "smoothed")),
    expectation: ([""], SCORES),
}
OF_ARRAYS = dict.fromkeys([logsumexp, softmax, log_softmax], ([""], ["logits"]))
OF_ELEMENTS = {
    binary_cross_entropy: ((*_COINS, "labels", "smoothed"), _COINS),
    binary_kl_divergence: ((*_COINS, "labels", "smoothed"), _COINS),
    binary_entropy: ([""], (*_COINS, "smoothed")),
    surprisal: ([""], _COINS),
}
MEASURES = OF_ROWS | OF_ARRAYS | OF_ELEMENTS
