"""The CPU kernels' short ways meet the bound on both sides of each limit, and serve usual rows."""

import numpy as np
import oracle
import pytest
import torch
from cases import WRAPPERS, as_kind, assert_same_bits
from marks import thorough_if
from oracle import Row, assert_exact
from test_accuracy import assert_divergence
from test_gradients import check_gradient

import natloss as nl
from natloss._kernels.cpu import kernel
from natloss._kernels.cpu.formulas import divergence

pytestmark = thorough_if(lambda dtype, classes: dtype == np.float64 and classes == 300)

# A narrow tile, a short one and a wide one.
WIDTHS = pytest.mark.parametrize("classes", [5, 101, 300])
TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def moved_by(gaps, classes, dtype):
    """Rows, and the same with one class moved by each gap."""
    z = np.tile(np.random.default_rng(0).standard_normal(classes), (len(gaps), 1))
    columns = np.arange(len(gaps)) * 37 % classes
    moved = z.copy()
    moved[np.arange(len(gaps)), columns] += gaps
    return z.astype(dtype), moved.astype(dtype), columns


@WIDTHS
@TYPES
@pytest.mark.parametrize(
    ("smoothing", "z_loss"), [(0, 0), (0, 0.01), (0, 3), (0.5, 0), (0.999, 0), (1, 0)]
)
def test_a_label_may_be_any_way_ahead_or_behind(dtype, classes, smoothing, z_loss):
    behind = [3, 30, 42, 45, 47, 50, 90, 300, 594, 597, 599, 602, 800, 1e30]
    _, z, y = moved_by([*(-gap for gap in behind), 20, 66, 90, 660, 720], classes, dtype)
    labels = nl.Labels(y, smoothing=smoothing)
    loss, gradient = nl.cross_entropy_and_grad(labels, nl.Logits(z), z_loss=z_loss)
    for index, label in enumerate(y):
        p, q = oracle.label_row(label, classes, smoothing), Row("logits", z[index])
        assert_exact(loss[index], oracle.cross_entropy(p, q, z_loss=z_loss), note=index)
        terms = oracle.gradient_terms(p, q, z_loss=z_loss)
        check_gradient(gradient[index], terms, hard=not (smoothing or z_loss), note=index)
        alone = nl.Labels(y[[index]], smoothing=smoothing), nl.Logits(z[[index]])
        assert_same_bits(nl.cross_entropy_and_grad(*alone, z_loss=z_loss)[1][0], gradient[index])


@WIDTHS
@pytest.mark.parametrize("scale", [1e-28, -1e-12, 3.0, -1e30, 3e38])
def test_a_gradient_takes_any_scale(classes, scale):
    _, z, y = moved_by([0, -45, -60, 20], classes, np.float32)
    _, gradient = nl.cross_entropy_and_grad(y, nl.Logits(z), sample_weight=[scale])
    for found, scores, label in zip(gradient, z, y, strict=True):
        terms = oracle.gradient_terms(oracle.label_row(label, classes), Row("logits", scores))
        check_gradient(found, [(a * scale, b * scale) for a, b in terms], hard=True, note=label)


@WIDTHS
@pytest.mark.parametrize("upstream", [np.inf, -np.inf, np.nan])
def test_an_overflowed_loss_scale_shows_in_the_gradient(classes, upstream):
    z = torch.randn(3, classes, requires_grad=True)
    losses = nl.cross_entropy(torch.tensor([0, 1, 2]), nl.Logits(z))
    (gradient,) = torch.autograd.grad(losses, z, torch.tensor([1, upstream, 1]))
    assert gradient.isfinite().sum(1).tolist() == [classes, 0, classes]


@WIDTHS
@TYPES
@pytest.mark.parametrize("kinds", [("logits", "logits"), ("probs", "probs"), ("probs", "logits")])
def test_one_class_may_differ_by_any_amount(dtype, classes, kinds):
    sizes = [0.28, 0.42, 31, 33, 39, 41, 60, 100, 115, 118, 200, 740, 4e9, 5e9, 1e30]
    z, moved, _ = moved_by([*sizes, *(-size for size in sizes), -np.inf], classes, dtype)
    p, q = map(as_kind, kinds, (np.concatenate([z, moved]), np.concatenate([moved, z])))
    found = nl.kl_divergence(WRAPPERS[kinds[0]](p), WRAPPERS[kinds[1]](q))
    for index, kl in enumerate(found):
        a, b = Row(kinds[0], p[index]), Row(kinds[1], q[index])
        assert_divergence(kl, oracle.kl_divergence(a, b), a, b, index)


@WIDTHS
@pytest.mark.parametrize("beta", [0.5, 0.25, 0.75, 0.76])
def test_js_takes_one_class_that_differs_by_any_amount(classes, beta):
    sizes = [1e-6, 1e-3, 0.34, 0.36, 0.99, 1.01, 3, 17, 49, 51, 100, 4e9, 1e30]
    z, moved, _ = moved_by([*sizes, *(-size for size in sizes), -np.inf], classes, np.float32)
    for p, q in ((z, moved), (moved + np.float32(1e4), z)):
        found = nl.js_divergence(nl.Logits(p), nl.Logits(q), beta=beta)
        for index, js in enumerate(found):
            true = oracle.js_divergence(Row("logits", p[index]), Row("logits", q[index]), beta)
            assert_exact(js, true, note=index)


@WIDTHS
def test_probabilities_may_be_any_way_from_logits(classes):
    z, noise = np.random.default_rng(0).standard_normal((2, classes))
    q = np.float32([z + size * noise for size in (1e-6, 1e-4, 0.01, 0.1, 0.15, 0.2, 0.3, 1)])
    p = as_kind("probs", np.float32(z))
    for index, kl in enumerate(nl.kl_divergence(nl.Probs(p), nl.Logits(q))):
        a, b = Row("probs", p), Row("logits", q[index])
        assert_divergence(kl, oracle.kl_divergence(a, b), a, b, index)


@WIDTHS
def test_an_expectation_s_terms_may_cancel_by_any_amount(classes):
    z, values = np.random.default_rng(0).standard_normal((2, classes))
    values -= nl.expectation(values, nl.Logits(z))
    values = np.float32([values + mean for mean in (0, 1e-4, 0.01, 0.19, 0.21, 1, 1e30)] * 3)
    z = np.float32(np.repeat([z, z + 2040, z - 2050], 7, axis=0))
    for index, found in enumerate(nl.expectation(values, nl.Logits(z))):
        terms = oracle.expectation_terms(values[index], Row("logits", z[index]))
        assert_exact(found, sum(terms), max(*map(abs, terms), abs(sum(terms))), index)


@WIDTHS
@pytest.mark.parametrize("temperature", [0.7, 3.0, 2.0**-99, 2.0**101])
def test_a_temperature_rounds_each_logit_once_and_keeps_masks(classes, temperature):
    lowest = np.finfo(np.float32).min
    _, z, y = moved_by([0, 30, -np.inf, lowest], classes, np.float32)
    z[z > -1e30] *= np.float32(temperature)
    divided = np.where(z == -np.inf, z, np.maximum(z / np.float64(temperature), lowest))
    for order in "CF":
        found = nl.cross_entropy(y, nl.Logits(np.asarray(z, order=order), temperature=temperature))
        assert_same_bits(found, nl.cross_entropy(y, nl.Logits(np.float32(divided))))
    assert found[2] == np.inf and found[3] < np.inf


@pytest.mark.parametrize(
    ("measure", "kinds"),
    [
        (nl.kl_divergence, ("logits", "logits")),
        (nl.kl_divergence, ("probs", "counts")),
        (nl.kl_divergence, ("probs", "logits")),
        (nl.js_divergence, ("logits", "logits")),
    ],
)
def test_usual_rows_do_not_need_the_general_divergence(measure, kinds, monkeypatch):
    z, noise = np.random.default_rng(0).standard_normal((2, 101))
    top_few, padded = np.where(z > 1, z, -np.inf), np.where(z > -1, 0, -np.inf)
    pairs = [(z, noise), (z, z + 1e-3 * noise), (top_few, noise), (z + padded, noise + padded)]
    pairs += [(z + 25 * (z == z.max()), z + 20 * (z == z.max())), (z, z + padded)]
    sides = [np.float32(side) for side in zip(*pairs, strict=True)]
    p, q = (WRAPPERS[kind](as_kind(kind, side)) for kind, side in zip(kinds, sides, strict=True))
    expected = measure(p, q)

    compile_kernel = kernel.compile_kernel
    for general in ("_kl", "_js"):
        monkeypatch.setattr(divergence, general, lambda batch, *_: batch.rows.constant(7))
    monkeypatch.setattr("natloss._engine.direct.plan_for", lambda *_: None)
    monkeypatch.setattr(kernel, "kernel_for", kernel.kernel_for.__wrapped__)
    monkeypatch.setattr(kernel, "compile_kernel", lambda name, *a: compile_kernel(f"{name} 7", *a))
    assert (expected[-1] == np.inf) == (measure is nl.kl_divergence)  # the one row that does
    assert_same_bits(measure(p, q), np.where(expected == np.inf, 7, expected))
