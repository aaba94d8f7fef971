"""`Linear` on the Triton back end: half-precision factors, and sums in float32."""

import math

import pytest
import torch
from gpus import DEVICE
from measures import EVERY
from test_linear import assert_near
from torch.utils._python_dispatch import TorchDispatchMode

import natloss as nl
from natloss._engine import half_heads, linear
from natloss._kernels.gpu import products
from natloss._kernels.portable import algebra
from natloss._kernels.protocol import Result, Schedule

ROWS, WIDTH, CLASSES = 14, 24, 75
HALVES = [torch.bfloat16, torch.float16]
Y = torch.arange(ROWS, device=DEVICE) * 5

MEASURES = {
    "mean loss": lambda p, q: nl.cross_entropy(
        nl.Labels(Y, ignore=10), q, z_loss=1e-3, reduction="mean"
    ),
    "summary": lambda p, q: (sum(EVERY["summarize"](p, q, Y)) * Y).sum(),
    "KL": lambda p, q: nl.kl_divergence(p, q, reduction="mean"),
    "JS, which is portable": lambda p, q: nl.js_divergence(p, q, reduction="sum"),
    "binary": lambda p, q: nl.binary_cross_entropy(p, q, reduction="mean"),
}


@pytest.fixture(autouse=True)
def factors(kernels, monkeypatch):
    """The types in each half-precision product so far. Blocks are small."""
    found = []

    def multiply(a, b, out, *, add, original=products.multiply):
        found.append((a.dtype, b.dtype, out.dtype))
        original(a, b, out, add=add)

    monkeypatch.setattr(products, "multiply", multiply)
    monkeypatch.setattr(algebra, "schedule", lambda *_, **__: Schedule(8))
    monkeypatch.setattr(half_heads, "_SCALED_AT_ONCE", 40 * WIDTH)
    return found


def layer(dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    parts = [torch.randn(shape, generator=generator) * 0.5 for shape in shapes]
    return [part.to(DEVICE, dtype).requires_grad_() for part in parts]


def value_and_gradients(measure, parts, wrap, upstream=1.0):
    value = measure(wrap(*parts[:3]), wrap(*parts[3:]))
    gradients = torch.autograd.grad(value * upstream, parts, materialize_grads=True)
    return [result.detach().cpu().double() for result in (value, *gradients)]


def in_float64(measure, parts, upstream=1.0):
    wide = [part.detach().double().requires_grad_() for part in parts]
    return value_and_gradients(measure, wide, lambda x, w, b: nl.Logits(x @ w.T + b), upstream)


def assert_as_in_float64(measure, parts, upstream=1.0):
    """A half-precision gradient is rounded twice: by the logits, and by each parameter."""
    value, *gradients = value_and_gradients(measure, parts, nl.Linear, upstream)
    true_value, *true_gradients = in_float64(measure, parts, upstream)
    assert_near(value, true_value, 1e-5)
    for found, true in zip(gradients, true_gradients, strict=True):
        assert_near(found, true, max(torch.finfo(parts[0].dtype).eps, 1e-5))


@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_values_and_gradients(dtype, name, factors, kernels):
    assert_as_in_float64(MEASURES[name], layer(dtype) + layer(dtype, 1))
    assert set(factors) == ({(dtype, dtype, torch.float32)} if dtype in HALVES else set())
    assert bool(kernels.families - {"counting"}) == ("portable" not in name)


def test_a_mean_makes_three_products_and_one_launch_for_each_block(factors, kernels):
    parts = layer(torch.bfloat16)
    nl.cross_entropy(Y, nl.Linear(*parts), reduction="mean").backward()
    outs = [launch.work.outputs.matrix.data for launch in kernels.launches]
    assert [(len(out), out.dtype) for out in outs] == [(7, torch.bfloat16)] * 2
    assert len(factors) == 3 * 2


@pytest.mark.parametrize("bias_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", HALVES)
def test_rounded_logits(dtype, bias_type, kernels):
    # Eighths, whose products sum exactly in any order, so that only the last rounding counts.
    x, w, b = ((part.detach() * 64).round() / 8 for part in layer(dtype))
    x, b = x.requires_grad_(), (b.float() + 2**-6).to(bias_type)
    rounded = nl.Linear(x, w, b, round_logits=True)
    loss = nl.cross_entropy(Y, rounded, reduction="sum")
    work = kernels.launches[-1].work
    assert work.q.array.data.data_ptr() == work.outputs.matrix.data.data_ptr() or bias_type != dtype

    logits = (x.double() @ w.double().T + b.double()).to(dtype).double()
    true = nl.cross_entropy(Y, nl.Logits(logits))
    assert_near(nl.cross_entropy(Y, rounded).cpu(), true.cpu(), 1e-6)
    assert (nl.cross_entropy(Y, nl.Linear(x, w, b)) / true - 1).abs().max() > 1e-5
    found, expected = (torch.autograd.grad(v.sum(), x)[0].cpu().double() for v in (loss, true))
    assert_near(found, expected, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("weight", [2.0**-30, 2.0**30])
def test_float16_gradients_outside_its_range_come_back_with_the_loss_scale(weight):
    def measure(p, q):
        return nl.cross_entropy(Y, q, sample_weight=Y * weight, reduction="sum")

    assert_as_in_float64(measure, layer(torch.float16) + layer(torch.float16, 1), 1 / weight)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_bad_row_leaves_the_other_rows_gradients_alone(dtype):
    x, w, _ = layer(dtype)
    gradients = [
        torch.autograd.grad(nl.cross_entropy(y, nl.Linear(x, w), reduction="sum"), x)[0].cpu()
        for y in (Y, torch.where(Y == 0, CLASSES, Y))
    ]
    assert gradients[1][0].isnan().all()
    assert_near(gradients[1][1:].double(), gradients[0][1:].double(), torch.finfo(dtype).eps)


def test_unlike_types_are_widened(factors):
    x, w, b = layer(torch.bfloat16)
    found = nl.entropy(nl.Linear(x.float(), w, b))
    assert not factors
    assert_near(found.cpu(), nl.entropy(nl.Linear(x, w, b)).detach().cpu(), 1e-6)


def test_off_the_cpu_a_product_is_one_call_that_widens_nothing():
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **kwargs or {})

    a = torch.empty(8, 8, dtype=torch.bfloat16, device="meta")
    out = torch.empty(8, 8, device="meta")
    with Watch():
        products.multiply(a, a, out, add=True)
    assert calls == [torch.ops.aten.addmm.dtype_out]


def test_a_large_head_needs_under_four_gibibytes_beyond_its_inputs_and_gradients(monkeypatch):
    """On the meta device, with the row kernels left out: they allocate a few numbers a row."""

    monkeypatch.undo()
    monkeypatch.setattr(linear, "uses_triton", lambda array: True)
    monkeypatch.setattr(products.trust, "holds", lambda *_: True)
    monkeypatch.setattr(linear, "run_passes", lambda *_, **__: Result((), [0.0], 1.0))
    monkeypatch.setattr("natloss._arrays.is_plain_eager", lambda *tensors: True)
    shapes = (8192, 4096), (151936, 4096)
    x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    y, sizes = torch.empty(8192, dtype=torch.int64, device="meta"), {}

    class Tally(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if "empty" in str(function) or "zeros" in str(function):
                sizes[result.shape, result.dtype] = result.nbytes  # a block's is used again
            return result

    with Tally():
        nl.cross_entropy(y, nl.Linear(x.requires_grad_(), w.requires_grad_()), reduction="sum")
    assert min(shape[0] for shape, _ in sizes if len(shape) == 2) > 1024
    assert 4 * math.prod(w.shape) < sum(sizes.values()) < 4 * 2**30


def exact_in_half_precision(dtype):
    generator = torch.Generator().manual_seed(0)
    features = torch.randint(-4, 4, (2, 4, 3), generator=generator) / 2
    return [part.to(DEVICE, dtype) for part in (*features, torch.arange(21).view(7, 3) % 4 - 2)]


def test_the_first_of_two_gradients_leaves_the_rounded_logits_for_the_second():
    *features, weight = exact_in_half_precision(torch.bfloat16)
    leaves = [part.requires_grad_() for part in features]
    heads = [nl.Linear(part, weight, round_logits=True) for part in leaves]
    whole = [nl.Logits(part.double() @ weight.double().T) for part in leaves]
    found, expected = (
        torch.cat(torch.autograd.grad(nl.kl_divergence(*pair, reduction="sum"), leaves))
        for pair in (heads, whole)
    )
    assert (found - expected).abs().max() <= 2**-6 * expected.abs().max()


def test_a_float16_gradient_of_zero_stays_zero():
    features, _, weight = exact_in_half_precision(torch.float16)
    p, q = nl.Linear(features.clone(), weight), nl.Linear(features.requires_grad_(), weight)
    nl.kl_divergence(p, q, reduction="sum").backward()
    assert (features.grad == 0).all()
