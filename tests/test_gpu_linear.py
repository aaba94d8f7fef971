"""`Linear` on the Triton back end: half-precision factors, and sums in float32."""

import pytest
import torch
from gpus import DEVICE
from measures import EVERY
from test_linear import assert_near
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import natloss as nl
from natloss._engine.linear import half_layers, loop
from natloss._engine.tensors import eager, halves
from natloss._kernels.gpu import backend, products
from natloss._kernels.gpu.kernels import launching
from natloss._kernels.portable import algebra
from natloss._kernels.protocol import Schedule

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
    monkeypatch.setattr(half_layers, "_SCALED_AT_ONCE", 40 * WIDTH)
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


def test_two_blocks_of_a_bfloat16_mean_share_their_backward_products(factors, kernels):
    parts = layer(torch.bfloat16)
    nl.cross_entropy(Y, nl.Linear(*parts), reduction="mean").backward()
    outs = [launch.work.outputs.matrix.data for launch in kernels.launches]
    assert [(len(out), out.dtype) for out in outs] == [(3, torch.bfloat16), (4, torch.bfloat16)] * 2
    # For each pair of blocks: two of logits, one for the features, one for each half of the weight.
    assert len(factors) == 2 * 5


def test_a_float16_block_of_many_rows_adds_no_rows_to_its_products(monkeypatch):
    monkeypatch.setattr(half_layers, "_FEW_ROWS", 3)
    rows, narrow = [], products.narrow
    monkeypatch.setattr(products, "narrow", lambda g, out: rows.append(len(out)) or narrow(g, out))
    assert_as_in_float64(MEASURES["mean loss"], layer(torch.float16) + layer(torch.float16, 1))
    assert sum(rows) == ROWS - 1  # one is ignored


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
            return kwargs["out"]

    a = torch.empty(8, 8, dtype=torch.bfloat16, device="meta")
    out = torch.empty(8, 8, device="meta")
    with Watch():
        products.multiply(a, a, out, add=True)
    assert calls == [torch.ops.aten.addmm.dtype_out]


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once, and the products' operations."""

    def __init__(self, inputs):
        super().__init__()
        self.peak = self.operations = 0
        self._live = {StorageWeakRef(tensor.untyped_storage()): 0 for tensor in inputs}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.addmm.dtype_out:  # torch 2.11 has none for the meta device
            self.operations += 2 * args[1].numel() * args[2].shape[1]
            return kwargs["out"]
        result = function(*args, **kwargs or {})
        self._live = {key: size for key, size in self._live.items() if not key.expired()}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self._live.setdefault(StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.mark.parametrize(("reduction", "count"), [("mean", 3), ("none", 4)])
def test_a_large_head_needs_under_two_gibibytes_beyond_its_inputs_and_gradients(
    reduction, count, monkeypatch
):
    """On the meta device, where a kernel is planned but not started."""
    monkeypatch.undo()
    for module in (eager, loop):
        monkeypatch.setattr(module, "backend_for", lambda array: "triton")
    for module in (backend, products):
        monkeypatch.setattr(module.trust, "holds", lambda *_: True)
    monkeypatch.setattr(launching, "start", lambda launch, device: None)
    monkeypatch.setattr("natloss._kernels.arrays.is_plain_eager", lambda *tensors: True)
    shapes = (8192, 4096), (151936, 4096)
    x, w = (torch.empty(s, dtype=torch.bfloat16, device="meta").requires_grad_() for s in shapes)
    y = torch.empty(8192, dtype=torch.int64, device="meta")
    with PeakMemory([x, w, y]) as memory:
        loss = nl.cross_entropy(nl.Labels(y, ignore=-100), nl.Linear(x, w), reduction=reduction)
        gradients = torch.autograd.grad(loss.sum(), (x, w))
    assert [g.untyped_storage().nbytes() for g in gradients] == [x.nbytes, w.nbytes]
    assert w.nbytes < memory.peak - x.nbytes - w.nbytes < 2 * 2**30
    assert memory.operations == count * 2 * len(x) * w.numel()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [1, 5, 64, 77])
def test_halves_are_scaled_and_rounded_once_in_their_own_memory(rows, dtype):
    whole, factor = torch.randn(2 * rows - 1, 3, device=DEVICE), torch.tensor(0.3, device=DEVICE)
    upper, lower = whole[:rows].clone(), whole[rows:].clone()
    found = halves.joined(upper, lower, dtype, factor)
    assert torch.equal(found, (whole * factor).to(dtype))
    assert found.data_ptr() == upper.data_ptr()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_retained_graph_gives_the_same_gradients_again(dtype):
    parts = layer(dtype)
    loss = nl.cross_entropy(Y, nl.Linear(*parts), reduction="mean")
    first, second = (torch.autograd.grad(3 * loss, parts, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("dtype", HALVES)
def test_with_no_row_counted_the_gradients_are_zero(dtype, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda t, size, **k: t.new_ones(size, **k))
    parts = layer(dtype)
    loss = nl.cross_entropy(nl.Labels(Y * 0, ignore=0), nl.Linear(*parts), reduction="sum")
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, parts))


def test_a_subnormal_float16_gradient_is_rounded_once():
    """With one feature of 1, the weight's gradient is that of the logits."""
    z = torch.linspace(-13, -9.7, 1000, device=DEVICE).half()
    z[0] = 0
    z.requires_grad_()
    scale = torch.tensor(2.0**-3, device=DEVICE)
    by_head, by_logits = (
        torch.autograd.grad(nl.entropy(q), z, scale)[0]
        for q in (nl.Linear(z.new_ones(1), z[:, None]), nl.Logits(z))
    )
    assert (by_logits.abs() < torch.finfo(torch.float16).tiny).sum() > 900
    assert (by_head != by_logits).sum() <= 1  # a float32 may lie on a tie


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
