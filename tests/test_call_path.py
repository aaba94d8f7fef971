"""A small call's short way gives the bits of the general way, and plans are made once."""

import itertools
import os

import numpy as np
import pytest
import torch
from cases import assert_same_bits
from marks import thorough_if
from measures import BINARY, EVERY, REDUCIBLE, as_tuple

import natloss as nl
import natloss.torch
from natloss._engine import direct, plans
from natloss._kernels.measures import MEASURES


@pytest.fixture
def both_ways(monkeypatch):
    """Runs a function by the short way, which it must take, and then by the general one."""

    def compare(function):
        with monkeypatch.context() as patch:
            runs, run = [], direct.DirectPlan.run
            patch.setattr(direct.DirectPlan, "run", lambda *a: runs.append(run(*a)) or runs[-1])
            found = function()
            assert runs and all(runs)
            patch.setattr(direct, "plan_for", lambda *_: None)
            for short, general in zip(found, function(), strict=True):
                assert type(short) is type(general)
                assert_same_bits(
                    *(torch.as_tensor(x).detach().double().numpy() for x in (short, general))
                )
                assert (short.dtype, short.shape) == (general.dtype, general.shape)

    return compare


def inputs(classes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(classes)
    a, b = (torch.randn(2, 19, classes, generator=generator).to(dtype) for _ in "pq")
    y = torch.randint(classes, (2, 19), generator=generator)
    y[0, 3] = -100
    return a.requires_grad_(), b.requires_grad_(), y


def with_gradients(results, leaves):
    results = [result for result in as_tuple(results) if result.requires_grad]
    total = sum((0.3 + k) * result.sum() for k, result in enumerate(results))
    again = (
        torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True) for _ in "12"
    )
    return [*results, *itertools.chain(*again)]


@pytest.mark.parametrize(
    "name", [name for name in EVERY if name not in ("expectation", "perplexity")]
)
@pytest.mark.parametrize("classes", [5, 101])
@thorough_if(lambda classes, name: classes > 5 and name != "cross_entropy of labels")
def test_every_measure_has_the_same_bits_either_way(name, classes, both_ways):
    a, b, y = inputs(classes)
    weight = torch.rand(a.shape if name in BINARY else y.shape)
    choices = [{}]
    if name in REDUCIBLE | BINARY:
        choices += [{"reduction": "sum"}, {"reduction": "mean", "base": 2}]
    if name == "cross_entropy of labels":
        choices += [
            {"reduction": "mean", "sample_weight": weight, "class_weight": a[0, 0].detach().abs()}
        ]
    for options in choices:

        def on_tensors(options=options):
            results = EVERY[name](nl.Logits(a), nl.Logits(b), nl.Labels(y, ignore=-100), **options)
            return with_gradients(results, (a, b))

        def on_arrays(options=options):
            p, q = (nl.Logits(z.detach().numpy()) for z in (a, b))
            options = {k: v.numpy() if torch.is_tensor(v) else v for k, v in options.items()}
            return as_tuple(EVERY[name](p, q, nl.Labels(y.numpy(), ignore=-100), **options))

        both_ways(on_tensors)
        both_ways(on_arrays)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_drop_in_has_the_same_bits_either_way(dtype, smoothing, both_ways):
    _, z, y = inputs(101, dtype)

    def step():
        loss = natloss.torch.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=smoothing)
        return with_gradients(loss, (z,))

    both_ways(step)


@pytest.mark.parametrize("labels", [[0, 1], [-1, -1]])
@pytest.mark.parametrize("logit", [1.0, 1e-40, -3e38])
def test_a_mean_at_the_edges_has_the_same_bits_either_way(labels, logit, both_ways):
    y, z = nl.Labels(np.array(labels), ignore=-1), nl.Logits(np.float32([[logit, 0], [0, logit]]))
    both_ways(
        lambda: [
            *nl.cross_entropy_and_grad(y, z, reduction="mean"),
            nl.cross_entropy(y, z, reduction="sum"),
        ]
    )


def test_an_array_s_address_is_where_numpy_keeps_it():
    part = np.arange(10.0)[3:]
    assert direct.NUMPY.address(part) == part.ctypes.data


def test_a_change_to_the_labels_before_the_backward_pass_is_refused():
    _, z, y = inputs(5)
    loss = nl.cross_entropy(nl.Labels(y, ignore=-100), nl.Logits(z), reduction="mean")
    y[0, 0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_hook_may_give_back_saved_tensors_in_another_form():
    a, b, _ = inputs(5)
    expected = torch.autograd.grad(nl.kl_divergence(nl.Logits(a), nl.Logits(b), reduction="sum"), b)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        loss = nl.kl_divergence(nl.Logits(a), nl.Logits(b), reduction="sum")
    assert torch.equal(torch.autograd.grad(loss, b)[0], expected[0])


def test_a_program_may_put_a_dict_in_the_place_of_the_environment(monkeypatch):
    _, z, y = inputs(5)
    expected = natloss.torch.cross_entropy(z[0], y[0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {})
        assert natloss.torch.cross_entropy(z[0], y[0]) == expected


def test_sizes_and_numbers_that_change_with_every_call_make_no_new_plan():
    def step(size):
        z, y = torch.randn(size, size, requires_grad=True), torch.arange(size)
        natloss.torch.cross_entropy(z, y, label_smoothing=1 / size).backward()
        nl.entropy(nl.Logits(z.detach().numpy(), temperature=size))

    step(2)
    before = plans.plan_for.cache_info().misses, direct._plan.cache_info().misses
    for size in range(3, 60):
        step(size)
    assert (plans.plan_for.cache_info().misses, direct._plan.cache_info().misses) == before


def test_each_back_end_has_a_formula_for_all_that_the_table_lists():
    from natloss._kernels.cpu import kernel  # noqa: PLC0415
    from natloss._kernels.portable import backend  # noqa: PLC0415

    listed = {(name, by) for name, facts in MEASURES.items() for by in (None, *facts.gradients)}
    assert kernel.FORMULAS.keys() == listed == backend.FORMULAS.keys() | {("lookup", None)}
