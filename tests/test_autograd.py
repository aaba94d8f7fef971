"""Gradients through options, layouts and reductions against finite differences, and edge cases."""

import math

import numpy as np
import pytest
import torch
from cases import assert_close
from marks import thorough_if
from measures import BINARY, EVERY, REDUCIBLE, as_tuple

import natloss as nl

pytestmark = pytest.mark.usefixtures("tensor_backend")

INF = math.inf


def random(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_()


def leaf(values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def gradient(result, tensor, upstream=None):
    return torch.autograd.grad(result.sum() if upstream is None else result, tensor, upstream)[0]


def gradcheck(function, *inputs):
    """It sends a different upstream gradient to each result, and None to some."""
    assert torch.autograd.gradcheck(
        function, inputs, fast_mode=True, atol=1e-9, rtol=1e-6, eps=1e-5
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", REDUCIBLE | BINARY)
def test_weights_reductions_base_temperature_and_cap(name, reduction):
    y = nl.Labels(torch.tensor([[0, 4, 9], [9, 2, 1]]), ignore=9)
    weight = torch.tensor([[1.0, 0, 2], [0.5, 3, 1]])
    options = {"reduction": reduction, "base": 2}
    options["sample_weight"] = weight[..., None] if name in BINARY else weight

    def measure(a, b):
        p, q = nl.Logits(a, temperature=2.0, softcap=1.5), nl.Logits(b, temperature=0.7, softcap=3)
        return EVERY[name](p, q, y, **options)

    gradcheck(measure, random(2, 3, 5), random(2, 3, 5, seed=1))


@pytest.mark.parametrize("name", EVERY)
def test_probabilities_and_counts(name):
    def measure(a, b):
        p = a.sigmoid() if name in BINARY else nl.Counts(a.exp())
        return EVERY[name](p, b.softmax(-1) * 1.01, torch.tensor([0, 4, 2]))

    gradcheck(measure, random(3, 5), random(3, 5, seed=1))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("wrap", [nl.Logits, lambda a: nl.Counts(a.exp())])
def test_class_weights_make_the_denominator_depend_on_p(wrap, reduction):
    options = {"class_weight": [1, 0, 5, 2], "sample_weight": [1, 2, 0.5], "reduction": reduction}
    for extra in ({"z_loss": 0.1}, {"base": 2}):
        gradcheck(
            lambda a, b, extra=extra: nl.cross_entropy(wrap(a), nl.Logits(b), **options, **extra),
            random(3, 4),
            random(3, 4, seed=1),
        )


@pytest.mark.parametrize("measure", [nl.kl_divergence, nl.js_divergence, nl.decompose])
def test_smoothed_labels(measure):
    y = nl.Labels([0, 3, 1], smoothing=0.2)
    gradcheck(lambda z: measure(y, nl.Logits(z), reduction="mean"), random(3, 4))


@pytest.mark.parametrize(
    ("p_shape", "q_shape", "axis"),
    [((5,), (2, 3, 5), -1), ((2, 1, 5), (3, 5), -1), ((2, 5, 3), (2, 5, 3), 1), ((5,), (5,), 0)],
)
@pytest.mark.parametrize("measure", [nl.cross_entropy, nl.js_divergence])
def test_shared_rows_and_other_axes(measure, p_shape, q_shape, axis):
    def wrap(z):
        return nl.Logits(z, axis=axis, softcap=2.0)

    gradcheck(lambda a, b: measure(wrap(a), wrap(b)), random(*p_shape), random(*q_shape, seed=1))


@pytest.mark.parametrize("function", [nl.softmax, nl.log_softmax, nl.logsumexp])
def test_functions_on_plain_arrays_along_any_axis(function):
    gradcheck(lambda z: function(z, axis=1), random(2, 5, 3))


@pytest.mark.parametrize(("rows", "classes"), [(70_000, 5), (2, 2**18 + 7)])
@pytest.mark.parametrize(
    "name", ["summarize", "decompose", "js_divergence", "binary_kl_divergence"]
)
@thorough_if(lambda classes: classes > 2**18)
def test_several_blocks_and_long_rows(name, rows, classes):
    a, b, y = random(rows, classes), random(rows, classes, seed=1), torch.arange(rows) % classes
    directions = random(rows, classes, seed=2).detach(), random(rows, classes, seed=3).detach()

    def total(step):
        p, q = (nl.Logits(z + step * way) for z, way in zip((a, b), directions, strict=True))
        results = enumerate(as_tuple(EVERY[name](p, q, y)))
        return sum((part * random(*part.shape, seed=k).detach()).sum() for k, part in results)

    step = leaf(0.0)
    expected = (total(1e-4) - total(-1e-4)).detach() / 2e-4
    assert_close(gradient(total(step), step), expected, 1e-6)


def test_one_q_for_very_many_labels_needs_no_matrix():
    z, y = random(5000), torch.arange(5000).repeat(2)
    found = gradient(nl.log_likelihood(y, nl.Logits(z), reduction="mean"), z)
    assert_close(found, (1 / 5000 - z.softmax(0)).detach(), 1e-7)


def test_masked_classes():
    z = leaf([2, 0, -INF])
    found = gradient(nl.cross_entropy([0.75, 0.25, 0], nl.Logits(z)), z)
    assert_close(found, [0.130797077978, -0.130797077978, 0])
    assert_close(gradient(nl.entropy(nl.Logits(z)), z), [-0.209987170807, 0.209987170807, 0])


def test_an_input_that_is_used_again():
    z = leaf([[2, 0]])
    found = gradient(nl.cross_entropy([0], nl.Logits(z), reduction="sum") + (z * z).sum(), z)
    assert_close(found, [[3.880797077978, 0.119202922022]])
    assert z.tolist() == [[2, 0]]


def test_a_per_row_upstream_gradient():
    z = leaf([[2, 0], [2, 0], [math.nan, 0]])
    found = gradient(nl.cross_entropy([0, 0, 0], nl.Logits(z)), z, leaf([0, 3, 0]))
    assert_close(found, [[0, 0], [-0.357608766066, 0.357608766066], [0, 0]])


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.also_on_gpu
def test_zeros_that_have_no_memory(reduction):
    """The backward pass of `sgn` gives them."""
    z = random(300, 5, dtype=torch.float32)
    loss = nl.entropy(nl.Logits(z), reduction=reduction)
    assert not gradient(loss.sgn(), z).any()
    zeros = gradient(z.sgn(), z)
    assert_close(nl.entropy(nl.Logits(zeros[1:])), [math.log(5)] * 299, 1e-6)


def test_strides():
    z, y = random(5, 9), (torch.arange(18) % 5)[::2]
    upstream = torch.tensor(3.0, dtype=torch.float64).expand(9)
    found = gradient(nl.cross_entropy(y, nl.Logits(z.T)), z, upstream)
    copy = z.T.contiguous()
    expected = gradient(nl.cross_entropy(y.clone(), nl.Logits(copy)), copy, upstream.contiguous())
    assert torch.equal(found.T, expected)


def test_infinite_log_odds_and_pos_weight():
    z = leaf([-INF, INF, INF])
    assert gradient(nl.binary_cross_entropy([0, 1, 0], nl.Logits(z)), z).tolist() == [0, 0, 1]
    z = leaf(-200)
    assert gradient(nl.binary_cross_entropy(1, nl.Logits(z), pos_weight=3), z) == -3


def test_logsumexp_takes_infinities():
    z = leaf([[INF, 0, INF], [-INF] * 3, [INF, math.nan, 0]])
    found = gradient(nl.logsumexp(z), z)
    assert found[:2].tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    assert found[2].isnan().all()


@pytest.mark.parametrize("name", REDUCIBLE | BINARY)
def test_an_uncounted_row_gets_zero_and_an_undefined_one_nan(name):
    z = random(3, 4).detach()
    z[1:, 0] = math.nan
    z.requires_grad_()
    weight = torch.tensor([1, 0, 1])
    weight = weight[:, None] if name in BINARY else weight
    results = EVERY[name](nl.Logits(z), nl.Logits(z * 2), [0, 1, 2], sample_weight=weight)
    found = gradient(sum(as_tuple(results)), z)
    assert found[0].isfinite().all() and not found[1].any()
    assert found[2, 0].isnan() if name in BINARY else found[2].isnan().all()


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize(
    "measure", [nl.perplexity, lambda y, q: nl.kl_divergence(y, q, reduction="mean")]
)
def test_nothing_counted(measure, rows):
    z = random(rows, 7)
    loss = measure(nl.Labels(torch.full((rows,), -1), ignore=-1), nl.Logits(z))
    assert loss.isnan() and torch.equal(gradient(loss, z), torch.zeros_like(z))


@pytest.mark.parametrize(
    "name", ["cross_entropy of labels", "kl_divergence", "binary_cross_entropy"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.also_on_gpu
@thorough_if(lambda dtype: dtype == torch.float16)
def test_a_half_precision_gradient_is_the_float32_one_rounded(dtype, name):
    found = []
    for working in (dtype, torch.float32):
        a, b = (
            random(40, 70, seed=k).detach().to(dtype).to(working).requires_grad_() for k in (0, 1)
        )
        loss = EVERY[name](nl.Logits(a), nl.Logits(b), torch.arange(40), reduction="mean")
        assert loss.dtype == torch.float32
        found.append(torch.autograd.grad(loss * 1024, (a, b), materialize_grads=True))
    for half, single in zip(*found, strict=True):
        assert torch.equal(half, single.to(dtype))


def test_changing_an_input_before_the_backward_pass_raises():
    z = random(3, 4) * 1
    loss = nl.entropy(nl.Logits(z))
    z.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.sum().backward()


def test_a_result_can_be_changed_in_place():
    z = random(3, 4)
    summary = nl.summarize(np.arange(3), nl.Logits(z))
    total = summary.log_prob.mul_(2) + summary.entropy
    loss = nl.cross_entropy(np.arange(3), nl.Logits(z), reduction="sum")
    loss *= 2
    assert_close(gradient(total.sum() + loss, z), gradient(nl.entropy(nl.Logits(z)), z), 1e-9)
