"""The Triton kernels' options, layouts and faults, against the portable back end in float64.

The tests marked `also_on_gpu` hold the same kernels to the oracle.
"""

import itertools
import math

import backends
import gpus
import numpy as np
import pytest
import torch
from cases import as_kind, assert_close, logit_pairs
from gpus import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from measures import BINARY, EVERY, REDUCIBLE, as_tuple
from test_accuracy import check_one_distribution, check_two_distributions
from test_binary import check_binary
from test_extremes import pairs_of_rows
from test_tensor_gradients import check_two

import natloss as nl
import natloss.torch
from natloss._engine.tensors import fused_forward_backward
from natloss._kernels.gpu import backend, preparation
from natloss._kernels.gpu.kernels import launching
from natloss._kernels.gpu.kernels.language import IS_INTERPRETED

pytestmark = pytest.mark.usefixtures("kernels")
interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="it watches the interpreter")

INF, NAN = math.inf, math.nan
COVERED = [name for name in EVERY if name not in ("js_divergence", "expectation")]
REDUCED = [name for name in REDUCIBLE | BINARY if name in COVERED]


@pytest.fixture
def small_tiles(monkeypatch):
    """Two rows of 8 columns, so that small inputs loop, save totals and take several programs."""
    monkeypatch.setattr(fused_forward_backward, "_SHORT_ROW", 8)
    monkeypatch.setattr(preparation, "_LONG_TILE", dict.fromkeys(preparation._LONG_TILE, 8))
    monkeypatch.setattr(preparation, "_SHARED_TILE", dict.fromkeys(preparation._SHARED_TILE, 16))


@pytest.fixture
def compare(kernels, monkeypatch):
    """Takes a function of float32 tensors. The reference is given them in float64."""
    monkeypatch.setattr("natloss._kernels.portable.devices.is_host", lambda device: False)
    kernels.forbid_portable()

    def outcome(function, inputs, name, dtype):
        monkeypatch.setenv("NATLOSS_BACKEND", name)
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        results = as_tuple(function(*leaves))
        upstream = [random(*r.shape, seed=9 + k).to(r.dtype) for k, r in enumerate(results)]
        gradients = torch.autograd.grad(results, leaves, upstream, materialize_grads=True)
        return [tensor.detach().cpu().numpy() for tensor in (*results, *gradients)]

    def check(function, *inputs):
        found = outcome(function, inputs, "triton", torch.float32)
        assert kernels.launches
        for part, true in zip(
            found, outcome(function, inputs, "portable", torch.float64), strict=True
        ):
            largest = np.abs(true[np.isfinite(true)]).max(initial=0)
            np.testing.assert_allclose(part, true, rtol=0, atol=1e-5 * largest)
            assert not part[true == 0].any()

    return check


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("side", "order"),
    [("q", "rising"), thorough("q", "falling"), thorough("p", "rising"), thorough("p", "falling")],
)
def test_rows_of_several_tiles_are_exact(side, order, monkeypatch, kernels):
    """The top moves in every tile, or the last tiles are wholly masked."""
    monkeypatch.setattr(preparation, "_LONG_TILE", dict.fromkeys(preparation._LONG_TILE, 4))
    names, p, q = logit_pairs(14, np.float32)
    columns = np.argsort(p if side == "p" else q, axis=1)[:, :: 1 if order == "rising" else -1]
    p, q = (np.take_along_axis(logits, columns, 1) for logits in (p, q))
    check_two("logits", p, "logits", q, names)
    backends.reroute(monkeypatch)
    check_one_distribution("logits", q, q.argmax(axis=1), names)
    check_two_distributions("logits", p, "logits", q, names)
    check_two_distributions("probs", as_kind("probs", p), "logits", q, names)
    assert {launch.config.loops for launch in kernels.launches} == {True}


@pytest.mark.parametrize("part", ["one", *map(thorough, ["two", "gradients", "binary"])])
@settings(max_examples=settings().max_examples // 25)
@given(st.lists(pairs_of_rows("logits", np.float32), min_size=25, max_size=25))
def test_many_rows_of_any_floats_at_once(monkeypatch, part, pairs):
    """A launch is slow in the interpreter. The classes past the fifth are all masked."""
    p, q = np.full((2, len(pairs), 5), -INF, np.float32)
    for row, (p_row, q_row) in enumerate(pairs):
        p[row, : p_row.size], q[row, : q_row.size] = p_row[0, :5], q_row[0, :5]
    names = [f"{a!r} {b!r}" for a, b in zip(p, q, strict=True)]
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_LONG_TILE", preparation._LONG_TILE | {"single": 4, "pair": 4})
        if part != "gradients":
            backends.reroute(patch)
        {
            "one": lambda: check_one_distribution("logits", q, np.ones(len(q), int), names),
            "two": lambda: check_two_distributions("logits", p, "logits", q, names),
            "gradients": lambda: check_two("logits", p, "logits", q, names),
            "binary": lambda: check_binary("logits", p[:, :2].ravel(), "logits", q[:, :2].ravel()),
        }[part]()


def test_the_kl_of_rows_whose_tiles_differ_wildly(monkeypatch):
    """The one-sweep formula must be right, or know that it is not."""
    monkeypatch.setattr(preparation, "_LONG_TILE", {"pair": 4})
    rng, shape = np.random.default_rng(0), (2048, 3, 4)

    def noise(lowest, highest, last=4):
        sizes = 10 ** rng.uniform(lowest, highest, (shape[0], 1, 1))
        return rng.standard_normal((*shape[:2], last)) * sizes * (rng.random(sizes.shape) < 0.7)

    p = noise(-3, 1.5) + noise(-2, 2, last=1)
    q = p + noise(-7, 1.5) + noise(-5, 2, last=1) + rng.choice([0, 100], (shape[0], 1, 1))
    p, q = (tensor(z.reshape(-1, 12), torch.float32) for z in (p, q))
    true = nl.kl_divergence(nl.Logits(p.double()), nl.Logits(q.double())).cpu()
    found = nl.kl_divergence(nl.Logits(p), nl.Logits(q)).cpu()
    np.testing.assert_allclose(found, true, rtol=1e-5, atol=1e-35)


@pytest.mark.parametrize(
    ("measure", "p_range", "q_range"),
    [
        # A huge loss times a tiny mass, whose exponent must not be rounded twice.
        (nl.cross_entropy, (-150, -128), (-3e38, -1e38)),
        # A tiny mass times a huge ratio, which the one-sweep formula must leave to the other.
        (nl.kl_divergence, (-100, -80), (-12, -2)),
    ],
)
def test_rows_where_an_exponent_is_at_its_coarsest(measure, p_range, q_range):
    rng = np.random.default_rng(0)
    p, q = (
        tensor(rng.uniform((-4, low), (4, high), (1024, 2)), torch.float32)
        for low, high in (p_range, q_range)
    )
    true = measure(nl.Logits(p.double()), nl.Logits(q.double())).cpu()
    assert_close(measure(nl.Logits(p), nl.Logits(q)).cpu(), true, 1e-5)


@pytest.mark.usefixtures("small_tiles")
def test_a_row_that_keeps_rising_gathers_no_error():
    z = torch.linspace(0, 0.3, 2400, device=DEVICE)
    assert_close(nl.pmf(0, nl.Logits(z)).cpu(), z.double().softmax(0)[0].item(), 1e-6)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    "name", [name if name in ("summarize", "decompose") else thorough(name) for name in COVERED]
)
def test_masked_and_undefined_rows_under_temperature_and_cap(name, compare):
    a, b, y = random(7, 11), random(7, 11, seed=1), tensor([0, 9, 10, 3, 3, 3, 3])
    a[1, :8] = b[1, :8] = a[2, 9] = b[3] = -INF
    b[4, 9], b[5, 0], a[6, 2] = NAN, INF, NAN
    compare(
        lambda a, b: EVERY[name](
            nl.Logits(a, temperature=0.7), nl.Logits(b, temperature=2.0, softcap=1.5), y
        ),
        a,
        b,
    )


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("name", REDUCED)
def test_weights_reductions_and_base(name, reduction, compare):
    y, weight = nl.Labels(tensor([0, 4, 9, 2, 1]), ignore=9), tensor([1.0, 0, 2, 0.5, 3])
    a, b = random(5, 6), random(5, 6, seed=1)
    a[1] = b[1] = NAN
    options = {"sample_weight": weight[:, None] if name in BINARY else weight, "base": 2}

    def measure(a, b):
        p, q = nl.Logits(a, softcap=2.0), nl.Logits(b, temperature=3.0)
        return EVERY[name](p, q, y, reduction=reduction, **options)

    compare(measure, a, b)


TRUTHS = {
    "labels": lambda a: nl.Labels(tensor([0, 4, -100, 2, 10]), ignore=-100),
    "smoothed": lambda a: nl.Labels(tensor([0, 4, -100, 2, 10]), ignore=-100, smoothing=0.2),
    "logits": lambda a: nl.Logits(a, temperature=0.5),
    "probs": lambda a: nl.Probs(a.softmax(1) * 1.01),
    "one shared row": lambda a: nl.Logits(a[0].detach()),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("z_loss", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("truth", TRUTHS)
def test_class_weights_and_z_loss(truth, reduction, z_loss, compare):
    options = {"class_weight": torch.arange(11, device=DEVICE) % 4, "z_loss": z_loss}
    compare(
        lambda a, b: nl.cross_entropy(
            TRUTHS[truth](a), nl.Logits(b), reduction=reduction, **options
        ),
        random(5, 11),
        random(5, 11, seed=1),
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_drop_ins(reduction, compare):
    weight, y = random(5, seed=2) + 1, tensor([[0, 4, -100], [2, 2, 1]])
    options = {"reduction": reduction, "label_smoothing": 0.1}

    def losses(targets, z):
        own = weight.to(z.dtype)
        return (
            natloss.torch.cross_entropy(z, y, own, **options),
            natloss.torch.cross_entropy(z, targets, own, **options),
            natloss.torch.binary_cross_entropy_with_logits(
                z, targets, own[:3], reduction=reduction, pos_weight=own[:, None]
            ),
        )

    compare(losses, random(2, 5, 3), random(2, 5, 3, seed=1))


def test_logsumexp_takes_infinities(compare):
    rows = [[INF, 0, INF], [-INF] * 3, [INF, NAN, 0], [NAN] * 3, [1, 2, -INF]]
    compare(nl.logsumexp, tensor(rows))


@pytest.mark.usefixtures("small_tiles")
def test_the_top_class_is_the_first_of_a_tie():
    z = torch.zeros(5, 20, device=DEVICE)
    z[1, [9, 10, 17]], z[2], z[3, 0] = 1, torch.finfo().min, NAN
    z[2, :11] = -INF
    y = nl.Labels(tensor([0, 0, 0, 0, -1]), ignore=-1)
    assert nl.summarize(y, nl.Logits(z)).top_class.tolist() == [0, 9, 11, -1, -1]


VIEWS = {
    "shifted": ((3, 6, 11), lambda z: z[:, :-1]),
    "classes in the middle": ((2, 11, 4, 5), lambda z: z.movedim(1, -1)),
    "transposed": ((11, 20), lambda z: z.T),
    "every second class": ((4, 22), lambda z: z[:, ::2]),
    "one row": ((11,), lambda z: z),
    "one class": ((3, 1), lambda z: z),
    "lazily negated": ((3, 11), torch._neg_view),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["summarize", "decompose", "binary_cross_entropy"])
def test_layouts(name, view, compare):
    shape, arrange = VIEWS[view]
    *batch, classes = arrange(random(*shape)).shape
    y = (torch.arange(2 * math.prod(batch), device=DEVICE) % classes)[::2].reshape(batch)

    def measure(a, b):
        return EVERY[name](nl.Logits(a), nl.Logits(arrange(b)), y)

    compare(measure, random(*batch, classes), random(*shape, seed=1))


@pytest.mark.parametrize(
    ("values", "dtype", "ignore"),
    [
        ([0, 255, 1], torch.uint8, 255),
        ([0, 255, 1], torch.uint8, -1),
        ([0, 1, 1], torch.bool, 1),
        ([0, -1, 2**40], torch.int64, 2**40),
        ([0, 5, 4], torch.int32, 0.5),
        ([0, NAN, 1.5], torch.bfloat16, NAN),
        ([1e30, NAN, -7], torch.float32, -7),
        ([0, 0.1, INF], torch.float32, 0.1),
    ],
)
def test_a_label_is_a_class_or_ignored_or_makes_its_row_nan(values, dtype, ignore, compare):
    y = nl.Labels(tensor(values, dtype), ignore=ignore)
    weight = tensor([0.0, 1, 1, 1, 1])

    def losses(z):
        smoothed = nl.Labels(tensor(values, dtype), ignore=ignore, smoothing=0.1)
        return (
            nl.cross_entropy(y, nl.Logits(z[0]), class_weight=weight),
            nl.cross_entropy(smoothed, nl.Logits(z[1]), reduction="mean"),
            nl.binary_cross_entropy(y, nl.Logits(z[2, :, 0])),
        )

    compare(losses, random(3, 3, 5))


def test_other_bad_data_gives_nan(compare, monkeypatch):
    monkeypatch.setattr("natloss._engine.faults.check_class_weight", lambda *_: None)
    p = tensor([[0.5, 0.5], [0.2, 0.2], [1.5, -0.5], [INF, 0], [0, 1]])

    def losses(p, z):
        q = [nl.Logits(part) for part in z]
        return (
            nl.cross_entropy(p, q[0]),
            nl.binary_cross_entropy(p.detach(), q[1]),
            nl.entropy(q[2], sample_weight=tensor([1, -1, 1, 1, 1]), reduction="mean"),
            nl.cross_entropy(tensor([0] * 5), q[3], class_weight=tensor([1, -1])),
            nl.cross_entropy(q[0], q[4], class_weight=tensor([INF, 0])).detach() + z[4, :, 0],
            nl.binary_cross_entropy(q[5], q[5], pos_weight=tensor([1, -1])),
        )

    compare(losses, p, random(6, 5, 2))


@pytest.mark.parametrize("rows", [1, 3])
def test_nothing_counted(rows):
    z = random(rows, 7).requires_grad_()
    loss = nl.cross_entropy(
        nl.Labels(tensor([-1] * rows), ignore=-1), nl.Logits(z), reduction="mean"
    )
    assert loss.isnan() and torch.equal(torch.autograd.grad(loss, z)[0], torch.zeros_like(z))


@interpreted
@pytest.mark.parametrize(
    ("name", "reads"),
    [("cross_entropy of labels", 1), ("entropy", 1), ("cross_entropy", 2), ("decompose", 4)],
)
def test_how_often_a_counted_row_is_read_and_that_no_other_is(name, reads, kernels):
    p, q = (nl.Logits(random(3, 5000, seed=seed)) for seed in (0, 1))
    EVERY[name](p, q, tensor([0, 1, 2]), sample_weight=tensor([0, 1, 0]))
    assert reads * 5000 <= kernels.memory.loaded < reads * 5000 + 10


LOSSES = {
    "labels": lambda z, y: nl.cross_entropy(y, nl.Logits(z), reduction="mean"),
    "smoothed": lambda z, y: nl.cross_entropy(nl.Labels(y, smoothing=0.1), nl.Logits(z)).sum(),
    "drop-in": natloss.torch.cross_entropy,
    "entropy": lambda z, y: nl.entropy(nl.Logits(z)).mean(),
}


@interpreted
@pytest.mark.parametrize(
    ("name", "is_compiled"), [*((name, False) for name in LOSSES), ("labels", True)]
)
def test_a_loss_and_its_backward_pass_read_the_logits_twice(name, is_compiled, kernels):
    z, y, loss = random(2, 5001).requires_grad_(), tensor([0, 5000]), LOSSES[name]
    torch.compiler.reset()
    is_whole = torch.__version__ >= "2.11"
    run = torch.compile(loss, backend="aot_eager", fullgraph=is_whole) if is_compiled else loss
    (found,) = torch.autograd.grad(3 * run(z, y), z)
    assert 2 * z.numel() <= kernels.memory.loaded < 2 * z.numel() + 50
    (true,) = torch.autograd.grad(3 * loss(z.double(), y), z)
    assert (found - true).abs().max() <= 1e-5 * true.abs().max()


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", ["labels", "smoothed"])
def test_a_gradient_needs_no_totals_from_a_forward_pass_that_fell_back(name, monkeypatch):
    z, y = random(3, 11).requires_grad_(), tensor([0, 5, 10])
    with monkeypatch.context() as patch:
        patch.setattr(backend, "family_for", lambda *_: None)
        loss = LOSSES[name](z, y)
    assert torch.equal(
        torch.autograd.grad(loss, z)[0], torch.autograd.grad(LOSSES[name](z, y), z)[0]
    )


@pytest.mark.usefixtures("small_tiles")
def test_saved_totals_serve_a_batch_of_backward_passes():
    z, y = random(3, 11).requires_grad_(), tensor([0, 5, 10])
    losses, upstream = nl.cross_entropy(y, nl.Logits(z)), random(2, 3)
    (found,) = torch.autograd.grad(losses, z, upstream, retain_graph=True, is_grads_batched=True)
    each = [torch.autograd.grad(losses, z, one, retain_graph=True)[0] for one in upstream]
    assert_close(found.cpu(), torch.stack(each).cpu(), 1e-6)


#: Each view of q, and whether tiles are then aligned in p, in q and in q's gradient.
MISALIGNED = {
    "every lead": ((8, 19), lambda z: z, (1, 1, 1)),
    "one tile": ((8, 9), lambda z: z, (1, 1, 1)),
    "whole vectors": ((2, 24), lambda z: z, (1, 1, 1)),
    "shifted": ((2, 3, 19), lambda z: z[:, :-1], (None, 1, None)),
    "trimmed": ((3, 37), lambda z: z[:, :32], (None, 1, None)),
    "a late start": ((3, 19), lambda z: z[1:], (None, None, None)),
}


@pytest.mark.parametrize("view", MISALIGNED)
@pytest.mark.parametrize("name", ["summarize", "cross_entropy"])
def test_rows_that_start_between_vectors(name, view, compare, kernels, monkeypatch):
    for tiles in (preparation._LONG_TILE, preparation._SHARED_TILE):
        monkeypatch.setitem(tiles, "single", 16)
        monkeypatch.setitem(tiles, "pair", 16)
    shape, arrange, expected = MISALIGNED[view]
    *batch, classes = arrange(random(*shape)).shape
    y = -torch.arange(math.prod(batch), device=DEVICE).reshape(batch) % classes
    options = {"class_weight": random(classes).abs()} if name == "cross_entropy" else {}

    def measure(a, b):
        return EVERY[name](nl.Logits(a), nl.Logits(arrange(b)), y, **options)

    compare(measure, random(*batch, classes), random(*shape, seed=1))
    work = kernels.launches[-1].work
    assert (work.q.is_aligned, work.outputs.is_matrix_aligned) == expected[1:]
    assert work.p is None or work.p.is_aligned == expected[0]


@interpreted
def test_the_kl_of_usual_rows_takes_one_sweep(kernels):
    names, p, q = logit_pairs(5000, np.float32)
    usual = [
        "plain",
        "confident",
        "identical",
        "near with an offset",
        "masked alike",
        "noise 1e-06",
    ]
    p, q = (torch.from_numpy(z[list(map(names.index, usual))]) for z in (p, q))
    nl.kl_divergence(nl.Logits(p), nl.Logits(q))
    assert kernels.memory.loaded == p.numel() + q.numel()


@interpreted
def test_the_simulation_stops_a_load_out_of_bounds(kernels, monkeypatch):
    def overreach(spec, operands, *others):
        return preparation.launch_for(
            spec, operands._replace(classes=operands.classes + 1), *others
        )

    monkeypatch.setattr(backend, "launch_for", overreach)
    with pytest.raises(Exception, match="out of bounds"):
        nl.entropy(nl.Logits(random(2, 3)))


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
def test_offsets_past_two_to_the_31(strides, compare):
    """Only nine elements of the storage are touched, so the host maps few pages."""
    far = torch.empty(2**31 + 3, dtype=torch.bfloat16, device=DEVICE).as_strided((3, 3), strides)
    near, y = random(3, 3).bfloat16(), tensor([2, 2, 2])
    far.copy_(near)
    for name in ("cross_entropy of labels", "kl_divergence", "binary_entropy"):
        found, expected = (EVERY[name](nl.Logits(-near), nl.Logits(z), y) for z in (far, near))
        assert_close(found.cpu(), expected.cpu(), 1e-6)


def test_an_outer_axis_past_two_to_the_31(kernels):
    far = torch.empty(2**31 + 7, dtype=torch.bfloat16, device=DEVICE)
    far = far.as_strided((3, 2, 3), (2**30, 4, 1)).copy_(near := random(3, 2, 3).bfloat16())
    assert_close(*(nl.entropy(nl.Logits(z)).cpu() for z in (far, near)), 1e-6)


@interpreted
def test_elements_past_two_to_the_31(kernels, monkeypatch):
    """Only the last of two million programs is run."""
    far, start = torch.empty(2**31 + 3, dtype=torch.bfloat16), launching.start
    far[-3:] = 0

    def start_last(launch, device):
        launch.sums.zero_()
        last = launch.programs - 1
        monkeypatch.setattr(
            "triton.runtime.interpreter.InterpreterBuilder.set_grid_idx",
            lambda builder, *_: setattr(builder, "grid_idx", (last, 0, 0)),
        )
        start(launch._replace(programs=1), device)

    monkeypatch.setattr(launching, "start", start_last)
    assert_close(nl.binary_entropy(nl.Logits(far), reduction="sum", base=2), 3, 1e-6)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("name", REDUCED)
def test_the_device_is_never_waited_on(name, reduction, monkeypatch, kernels):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    kernels.forbid_portable()
    monkeypatch.setattr("natloss._engine.tensors.eager.backend_for", lambda array: "triton")
    monkeypatch.setattr("natloss._kernels.arrays.is_plain_eager", lambda *tensors: True)
    monkeypatch.setattr(launching, "start", lambda launch, device: kernels.launches.append(launch))
    a, b = (torch.ones(4, 5, device="meta", requires_grad=True) for _ in "pq")
    y = nl.Labels(torch.zeros(4, dtype=torch.int64, device="meta"), ignore=-100)
    options = {"class_weight": b[0].detach()} if name.startswith("cross") else {}
    results = as_tuple(EVERY[name](nl.Logits(a), nl.Logits(b), y, reduction=reduction, **options))
    sum(result.sum() for result in results).backward()
    assert b.grad.is_meta and kernels.launches


Z, P = torch.zeros(2, 3), torch.full((2, 3), 1 / 3)
LEFT_TO_PORTABLE = {
    "float64": lambda: nl.entropy(nl.Logits(Z.double())),
    "float64 class weights": lambda: nl.cross_entropy(
        [0, 1], nl.Linear(Z.double(), torch.eye(3)), class_weight=[1e-60, 1, 1]
    ),
    "q is not logits": lambda: nl.cross_entropy([0, 1], P),
    "p is counts": lambda: nl.cross_entropy(nl.Counts(P), nl.Logits(Z)),
    "integer logits": lambda: nl.kl_divergence(nl.Logits(Z.int()), nl.Logits(Z)),
    "one-hot labels": lambda: nl.pmf(nl.Probs(torch.eye(3)[:2]), nl.Logits(Z)),
    "unlike kinds": lambda: nl.kl_divergence(P, nl.Logits(Z)),
    "smoothed KL": lambda: nl.kl_divergence(nl.Labels([0, 1], smoothing=0.1), nl.Logits(Z)),
    "JS": lambda: nl.js_divergence(nl.Logits(Z), nl.Logits(Z)),
    "expectation": lambda: nl.expectation(Z, nl.Logits(Z)),
    "extreme options": lambda: nl.entropy(nl.Logits(Z, temperature=1e-50)),
    "three uneven axes": lambda: nl.entropy(nl.Logits(torch.zeros(3, 3, 3, 3)[:2, :2, :2])),
    "no rows": lambda: nl.entropy(nl.Logits(Z[:0])),
}


@pytest.mark.parametrize("case", LEFT_TO_PORTABLE)
def test_what_no_kernel_covers_goes_to_the_portable_back_end(case, kernels, monkeypatch):
    found = LEFT_TO_PORTABLE[case]()
    assert not kernels.launches
    monkeypatch.setenv("NATLOSS_BACKEND", "portable")
    assert torch.equal(found, LEFT_TO_PORTABLE[case]())


def test_so_does_the_gradient_of_a_row_that_is_shared(kernels):
    z = torch.zeros(2, requires_grad=True)
    nl.log_likelihood([0, 1, 1], nl.Logits(z)).sum().backward()
    assert [launch.config.by for launch in kernels.launches] == [""]
    assert z.grad.tolist() == [-0.5, 0.5]


def test_lending_tensors_to_a_device_keeps_their_strides_and_brings_results_back(
    kernels, monkeypatch
):
    """This is how tests on CPU tensors reach a GPU."""
    z, start = random(6, 8)[::2, 1:].T.requires_grad_(), launching.start
    found = []
    for lend in (start, lambda launch, _: gpus.start_on_copies(start, launch, DEVICE)):
        monkeypatch.setattr(launching, "start", lend)
        entropy = nl.entropy(nl.Logits(z))
        found.append([entropy, *torch.autograd.grad(entropy.sum(), z)])
    assert all(itertools.starmap(torch.equal, zip(*found, strict=True)))
