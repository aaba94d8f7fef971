"""Hypothesis climbs towards the worst error of each measure. `make search` runs and prints it."""

import itertools
import os
from collections import defaultdict
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from cases import WRAPPERS, bfloat16
from hypothesis import given, note, settings, target
from hypothesis import strategies as st
from oracle import Row, binary_row, exact
from promises import MEASURES, OF_ARRAYS, OF_ELEMENTS, Promise, Side
from strategies import pairs_of_forecasts, pairs_of_rows

import natloss as nl
from natloss._kernels.arrays import from_numpy
from natloss._kernels.gpu import coverage, preparation

#: For each pairing, type and back end.
EXAMPLES = int(os.environ.get("SEARCH_EXAMPLES", "200"))
DTYPES = [np.float32, np.float64, np.float16, bfloat16]
# A measure with few pairings still needs room to climb.
_FEWEST_SHARES = 4


def pairings_of(measure, backend):
    pairings = list(itertools.product(*MEASURES[measure]))
    if backend != "triton":
        return pairings
    name = measure.__name__.replace("perplexity", "cross_entropy")
    return [(p, q) for p, q in pairings if q == "logits" and p in coverage._FAMILIES.get(name, ())]


def draw_side(draw, measure, kind, scores, name):
    is_binary = measure in OF_ELEMENTS
    classes = 2 if is_binary else len(scores)
    if kind in ("labels", "smoothed"):
        label = draw(st.integers(0, classes - 1), label=f"label of {name}")
        smoothing = draw(st.floats(1e-12, 1), label="smoothing") if kind == "smoothed" else 0.0
        labels = torch.tensor([label] if is_binary else label)
        given = nl.Labels(labels, smoothing=smoothing, classes=classes)
        return Side(given, oracle.label_row(label, classes, smoothing), label=label)
    note(f"{name} = {kind} {scores.tolist()}")
    leaf = from_numpy(scores).requires_grad_()
    row = binary_row(kind, scores[0]) if is_binary else Row(kind, scores)
    if (
        kind == "logits"
        and measure not in OF_ARRAYS
        and draw(st.booleans(), label=f"Linear {name}")
    ):
        # One feature of 1 makes the product exact, and the weight's gradient that of the logits.
        return Side(nl.Linear(leaf.new_ones(1), leaf[:, None]), row, leaf)
    return Side(WRAPPERS[kind](leaf), row, leaf)


def draw_sides(draw, measure, kinds, dtype):
    pairs = pairs_of_forecasts if measure in OF_ELEMENTS else pairs_of_rows
    scores = draw(pairs(*(kind if kind in WRAPPERS else "logits" for kind in kinds), dtype))
    sides = zip(kinds, scores, "pq", strict=True)
    return [draw_side(draw, measure, *side) if side[0] else None for side in sides]


def before_the_cast(found, true, scale):
    """The error of the best float32 that rounds to this half-precision entry."""
    info, value = torch.finfo(found.dtype), exact(found)
    if found.isnan():
        return np.inf
    if found.isinf():
        beyond = max(info.max - true * found.sign().item(), 0)
    else:
        binade = 2.0 ** np.floor(np.log2(max(abs(float(found)), info.tiny)))
        beyond = max(abs(value - true) - binade * info.eps / 2, 0)
    return float(beyond / max(scale, oracle.FLOOR[4]) / oracle.BOUND[4])


def errors_of(promise, p, q):
    """Each entry's, as a share of the bound."""
    result, true = (
        promise.result,
        promise.true if isinstance(promise.true, list) else [promise.true],
    )
    for found, entry in zip(result.detach().numpy().ravel(), true, strict=True):
        yield "value", oracle.error(found, entry, promise.scale), found, entry
    for side, known in ((p, promise.by_p), (q, promise.by_q)):
        if known is None or side.leaf is None:
            continue
        upstream = torch.ones_like(result) if promise.upstream is None else promise.upstream
        (gradient,) = torch.autograd.grad(result, side.leaf, upstream, retain_graph=True)
        entries, scale = known
        for found, entry in zip(gradient, entries, strict=True):
            if found.itemsize == 2:
                error = before_the_cast(found, entry, scale)
            else:
                error = oracle.error(found.numpy(), entry, scale)
            yield "gradient", error, found, entry


def search(measure, dtype, backend, examples, worst):
    @settings(max_examples=examples)
    @given(st.sampled_from(pairings_of(measure, backend)), st.data())
    def climb(kinds, data):
        p, q = draw_sides(data.draw, measure, kinds, dtype)
        # Triton then joins several tiles in a short row, which the interpreter can afford.
        loops = backend == "triton" and 4 < len(q.row.probs) < 20 and data.draw(st.booleans())
        errors = defaultdict(float)
        with mock.patch.dict(preparation._LONG_TILE, {"single": 4, "pair": 4} if loops else {}):
            for promise in measure(p, q, data.draw):
                for part, error, found, true in errors_of(promise, p, q):
                    worst[part] = max(worst.get(part, 0), error)
                    errors[part] = max(errors[part], error)
                    assert error <= 1, f"{part} {found!r} is not {oracle.mp.nstr(true, 18)}"
        for part, error in errors.items():
            target(error, label=part)

    climb()


def _cases():
    for measure, dtype in itertools.product(MEASURES, DTYPES):
        has_kernel = dtype != np.float64 and pairings_of(measure, "triton")
        name = f"{measure.__name__}-{np.dtype(dtype).name}"
        yield pytest.param(
            measure, dtype, id=name, marks=[pytest.mark.also_on_gpu] * bool(has_kernel)
        )


@pytest.mark.search
@pytest.mark.parametrize(("measure", "dtype"), list(_cases()))
def test_the_worst_error(measure, dtype, tensor_backend, record_property):
    shares, worst = max(len(pairings_of(measure, tensor_backend)), _FEWEST_SHARES), {}
    try:
        search(measure, dtype, tensor_backend, EXAMPLES * shares, worst)
    finally:
        for part, error in worst.items():
            record_property("worst error", (measure.__name__, f"{tensor_backend} {part}", error))


@pytest.mark.parametrize("measure", MEASURES)
def test_a_few_steps_of_the_search(measure, monkeypatch):
    monkeypatch.setenv("NATLOSS_BACKEND", "portable")
    search(measure, np.float32, "portable", 4, worst := {})
    assert worst["value"] <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_search_sees_a_gradient_that_is_off_by_twice_the_bound(dtype):
    z, skew = torch.from_numpy(np.zeros(2, dtype)), 1 + 2 * oracle.BOUND[dtype().itemsize]
    promise = Promise(z.requires_grad_()[0] * skew, 0, by_q=([1, 0], 1))
    errors = [error for _, error, *_ in errors_of(promise, None, Side(None, None, z))]
    assert errors == pytest.approx([0, 2, 0], rel=0.01)
