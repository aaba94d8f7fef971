"""`Linear` gives what its logits would, a block at a time."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from cases import assert_close, assert_same_bits, bfloat16
from measures import BINARY, EVERY, REDUCIBLE, as_tuple

import natloss as nl
from natloss._kernels.cpu import algebra as cpu_algebra
from natloss._kernels.portable import algebra as portable_algebra
from natloss._kernels.protocol import Schedule

BATCH, CLASSES = (3, 7), 11
Y = np.random.default_rng(0).integers(CLASSES, size=BATCH)


@pytest.fixture
def small_blocks(monkeypatch):
    def schedule(operands, dtype, rows, *, in_order):
        return Schedule(4, workers=1 if in_order else 3, threads_each=1)

    for algebra in (cpu_algebra, portable_algebra):
        monkeypatch.setattr(algebra, "schedule", schedule)
    monkeypatch.setattr(cpu_algebra, "_MULTIPLIED_AT_ONCE", 3)
    monkeypatch.setattr("natloss._engine.linear.layers._CONVERTED_AT_ONCE", 20)
    monkeypatch.setattr("natloss._engine.counting._AT_ONCE", 30)


@pytest.fixture
def products(monkeypatch):
    """The multiplications made so far, in units of one row by the whole weight."""
    work = []
    for algebra in (cpu_algebra, portable_algebra):

        def multiply(a, b, out, *, add, original=algebra.multiply):
            work.append(math.prod(a.shape) * b.shape[1])
            original(a, b, out, add=add)

        monkeypatch.setattr(algebra, "multiply", multiply)
    return lambda weight: sum(work) / math.prod(weight.shape)


def layer(width, batch=BATCH, seed=0, dtype=np.float64):
    rng = np.random.default_rng([seed, width])
    shapes = (*batch, width), (CLASSES, width), (CLASSES,)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def leaves(arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def unfused(features, weight, bias=None, **options):
    logits = features @ weight.T
    return nl.Logits(logits if bias is None else logits + bias, **options)


def assert_near(found, expected, tolerance=1e-12):
    """Relative to the largest entry, as a matrix product allows."""
    found, expected = (
        np.asarray(a.detach() if torch.is_tensor(a) else a, float) for a in (found, expected)
    )
    assert found.shape == expected.shape
    assert np.abs(found - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


def assert_as_unfused(measure, inputs):
    """`measure` takes the way to write a layer."""
    found = []
    for wrap in (nl.Linear, unfused):
        results = as_tuple(measure(wrap))
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(r.shape, generator=generator, dtype=r.dtype) for r in results]
        found.append(
            [*results, *torch.autograd.grad(results, inputs, upstream, materialize_grads=True)]
        )
    for a, b in zip(*found, strict=True):
        assert a.dtype == b.dtype
        assert_near(a, b)


@pytest.mark.usefixtures("small_blocks", "tensor_backend")
class TestTensors:
    @pytest.mark.parametrize("sides", ["p", "q", "pq"])
    @pytest.mark.parametrize("name", EVERY)
    def test_every_measure_on_either_side(self, name, sides):
        teacher, student = leaves(layer(6)), leaves(layer(4))

        def measure(wrap):
            p = (wrap if "p" in sides else unfused)(*teacher, temperature=2.0, softcap=4.0)
            return EVERY[name](p, (wrap if "q" in sides else unfused)(*student), Y)

        assert_as_unfused(measure, teacher + student)

    @pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
    @pytest.mark.parametrize("name", REDUCIBLE | BINARY)
    def test_weights_and_reductions(self, name, reduction):
        teacher, student = leaves(layer(6)), leaves(layer(4)[:2])
        weight = np.where(Y % 3, Y / 4, 0)
        options = {"sample_weight": weight[..., None] if name in BINARY else weight, "base": 2}

        def measure(wrap):
            p, q = wrap(*teacher), wrap(*student, temperature=0.5, softcap=3.0)
            return EVERY[name](p, q, nl.Labels(Y, ignore=1), reduction=reduction, **options)

        assert_as_unfused(measure, teacher + student)

    @pytest.mark.parametrize("reduction", ["none", "mean"])
    @pytest.mark.parametrize("truth", ["labels", "smoothed", "head", "frozen head", "one-hot"])
    def test_the_options_of_cross_entropy(self, truth, reduction):
        teacher, student = leaves(layer(6)), leaves(layer(4))
        options = {"class_weight": np.arange(CLASSES) % 4, "reduction": reduction}

        def measure(wrap):
            p = {
                "labels": lambda: nl.Labels(Y, ignore=1),
                "smoothed": lambda: nl.Labels(Y, ignore=1, smoothing=0.1),
                "head": lambda: wrap(*teacher),
                "frozen head": lambda: wrap(*layer(6)),
                "one-hot": lambda: nl.one_hot(Y, CLASSES),
            }[truth]()
            return tuple(nl.cross_entropy(p, wrap(*student), z_loss=z, **options) for z in (0, 0.1))

        assert_as_unfused(measure, teacher + student)

    @pytest.mark.parametrize("batches", [((), ()), ((), (5,)), ((3, 1), (7,)), ((0,), (0,))])
    def test_batch_axes_broadcast(self, batches):
        teacher, student = (leaves(layer(4 + k, batch)) for k, batch in enumerate(batches))
        for wrap_p in (None, unfused):
            assert_as_unfused(
                lambda wrap, p=wrap_p: nl.js_divergence((p or wrap)(*teacher), wrap(*student)),
                teacher + student,
            )

    def test_missing_binary_targets_and_pos_weight(self):
        student = leaves(layer(4))
        y = np.random.default_rng(0).integers(-1, 2, (*BATCH, CLASSES))
        y[1] = -1
        options = {"pos_weight": np.arange(CLASSES), "reduction": "mean"}
        assert_as_unfused(
            lambda wrap: nl.binary_cross_entropy(
                nl.Labels(y, ignore=-1), wrap(*student), **options
            ),
            student,
        )

    def test_a_tied_weight_and_a_masked_class(self):
        features, weight, bias = leaves(layer(4))
        masked = bias + torch.tensor([0] * (CLASSES - 1) + [-math.inf])

        def measure(wrap):
            q = wrap(weight[Y] + features, weight, masked.detach())
            return nl.entropy(q, reduction="mean")

        assert_as_unfused(measure, [features, weight])

    @pytest.mark.parametrize("can_wait", [True, False])
    @pytest.mark.parametrize("reduction", ["none", "mean"])
    def test_an_uncounted_row_may_hold_anything(self, reduction, can_wait, monkeypatch):
        monkeypatch.setattr("natloss._kernels.portable.devices.can_wait", lambda device: can_wait)
        found = []
        for junk in (0, math.nan):
            arrays = layer(4)
            arrays[0][Y == 3] = junk
            inputs = leaves(arrays)
            loss = nl.cross_entropy(nl.Labels(Y, ignore=3), nl.Linear(*inputs), reduction=reduction)
            found.append([loss, *torch.autograd.grad(loss.sum(), inputs)])
        assert all(map(torch.equal, *found))

    @pytest.mark.parametrize(
        ("reduction", "trained", "expected"),
        [
            ("mean", [0, 1], 3),
            ("mean", [0], 2),
            ("mean", [1], 2),
            ("none", [0, 1], 4),
            ("mean", [], 1),
        ],
    )
    def test_no_product_is_wasted(self, products, reduction, trained, expected):
        inputs = [torch.tensor(a, requires_grad=k in trained) for k, a in enumerate(layer(4)[:2])]
        y = nl.Labels(np.where(Y < 5, Y, -100), ignore=-100)
        loss = nl.cross_entropy(y, nl.Linear(*inputs), reduction=reduction)
        if trained:
            (3 * loss.sum()).backward()
        assert products(inputs[1]) == expected * (Y < 5).sum()

    def test_distillation_takes_four_products_and_evaluation_two(self, products):
        teacher, student = leaves(layer(4, seed=1)[:2]), leaves(layer(4)[:2])
        with torch.no_grad():
            p = nl.Linear(*teacher)
        q = nl.Linear(*student)
        nl.kl_divergence(p, q, reduction="mean").backward()
        assert products(student[1]) == 4 * Y.size and teacher[0].grad is None
        with torch.no_grad():
            nl.kl_divergence(p, q, reduction="mean")
        assert products(student[1]) == 6 * Y.size

    def test_a_summary_is_one_sweep_and_unused_rows_cost_nothing_backward(self, products):
        inputs = leaves(layer(4)[:2])
        summary = nl.summarize(nl.Labels(Y, ignore=3), nl.Linear(*inputs))
        assert products(inputs[1]) == (Y != 3).sum()
        (summary.log_prob + summary.entropy)[Y > 6].sum().backward()
        assert products(inputs[1]) == (Y != 3).sum() + 3 * (Y > 6).sum()
        expected = np.where(Y == 3, -1, unfused(*layer(4)[:2])._array.argmax(-1))
        assert_same_bits(summary.top_class.numpy(), expected)

    def test_nothing_counted(self):
        inputs = leaves(layer(4))
        y = nl.Labels(np.zeros(BATCH, int), ignore=0)
        assert nl.cross_entropy(y, nl.Linear(*inputs), reduction="sum") == 0
        loss = nl.cross_entropy(y, nl.Linear(*inputs), reduction="mean")
        assert loss.isnan()
        assert not any(gradient.any() for gradient in torch.autograd.grad(loss, inputs))

    def test_two_devices_are_refused(self):
        features, weight, _ = leaves(layer(4))
        with pytest.raises(ValueError, match=r"q is on cpu, but the weight of q is on meta"):
            nl.cross_entropy(Y, nl.Linear(features, weight.to("meta")))


@pytest.mark.usefixtures("small_blocks", "every_backend")
class TestArrays:
    @pytest.mark.parametrize("name", EVERY)
    def test_every_measure(self, name):
        found, expected = (
            as_tuple(EVERY[name](wrap(*layer(6)), wrap(*layer(4)), Y))
            for wrap in (nl.Linear, unfused)
        )
        for a, b in zip(found, expected, strict=True):
            assert type(a) is type(b)
            assert_near(a, b)

    @pytest.mark.parametrize("has_bias", [False, True])
    def test_the_gradient_is_a_named_tuple(self, has_bias):
        arrays, y = layer(4)[: 2 + has_bias], nl.Labels(Y, ignore=2, smoothing=0.1)
        loss, found = nl.cross_entropy_and_grad(
            y, nl.Linear(*arrays, softcap=2.0), reduction="mean"
        )
        true, logits = nl.cross_entropy_and_grad(y, unfused(*arrays, softcap=2.0), reduction="mean")
        assert_close(loss, true)
        assert_near(found.features, logits @ arrays[1])
        assert_near(found.weight, np.einsum("abc,abd->cd", logits, arrays[0]))
        if has_bias:
            assert_near(found.bias, logits.sum((0, 1)))
        assert (found.bias is not None) == has_bias

    @pytest.mark.parametrize(
        "arrange",
        [
            np.asfortranarray,
            lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
            lambda a: np.repeat(a, 2, axis=0)[::2],
            lambda a: a[::-1].copy()[::-1],
            lambda a: a.astype(">f8"),
            lambda a: np.broadcast_to(a, a.shape),
            np.ndarray.tolist,
        ],
    )
    @pytest.mark.parametrize("width", [0, 1, 4])
    def test_any_layout(self, arrange, width):
        arrays = layer(width)
        loss, gradients = nl.cross_entropy_and_grad(Y, nl.Linear(*map(arrange, arrays)))
        true_loss, true_gradients = nl.cross_entropy_and_grad(Y, nl.Linear(*arrays))
        for a, b in zip((loss, *gradients), (true_loss, *true_gradients), strict=True):
            assert_near(a, b)

    @pytest.mark.parametrize("dtype", [np.float16, bfloat16])
    def test_half_precision_keeps_float32_logits_unless_told_to_round(self, dtype):
        arrays = layer(16, dtype=dtype)
        wide = [array.astype(np.float64) for array in arrays]
        loss, gradients = nl.cross_entropy_and_grad(Y, nl.Linear(*arrays))
        true_loss, true_gradients = nl.cross_entropy_and_grad(Y, nl.Linear(*wide))
        assert loss.dtype == np.float32
        assert_near(loss, true_loss, 1e-6)
        for found, true in zip(gradients, true_gradients, strict=True):
            assert found.dtype == dtype
            assert_near(found, true, 2.0**-8)
        rounded = nl.cross_entropy(Y, nl.Logits(unfused(*wide)._array.astype(dtype)))
        assert_near(nl.cross_entropy(Y, nl.Linear(*arrays, round_logits=True)), rounded, 1e-6)
        assert np.abs(rounded - loss).max() > 1e-4

    def test_the_working_type(self):
        features, weight, bias = layer(4, dtype=np.float32)
        assert nl.entropy(nl.Linear(features.tolist(), weight)).dtype == np.float32
        assert nl.entropy(nl.Linear(features.astype(int), weight.astype(int))).dtype == np.float64
        loss, gradients = nl.cross_entropy_and_grad(
            Y, nl.Linear(features, weight, bias.astype(float))
        )
        assert [a.dtype for a in (loss, *gradients)] == ["f8", "f4", "f4", "f8"]

    def test_one_row_serves_any_labels(self):
        arrays = layer(4, batch=())
        loss, gradients = nl.cross_entropy_and_grad(nl.Labels(Y), nl.Linear(*arrays))
        true, logits = nl.cross_entropy_and_grad(nl.Labels(Y), unfused(*arrays))
        assert_near(loss, true)
        assert_near(gradients.features, logits @ arrays[1])

    @pytest.mark.parametrize("ignore", [None, 0])
    def test_a_bad_row_is_named_by_its_place_in_the_whole_batch(self, ignore):
        y, q = Y.copy(), nl.Linear(*layer(4))
        y[2, 3] = y[2, 5] = 40
        with pytest.raises(ValueError, match=r"label 40 in row \(2, 3\) of p is outside 0\.\.10"):
            nl.cross_entropy(nl.Labels(y, ignore=ignore), q)
        p = np.full(q.shape, 1 / CLASSES)
        p[1, 6, 4] = 7
        with pytest.raises(ValueError, match=r"row \(1, 6\) of p sums to"):
            nl.kl_divergence(p, q, sample_weight=np.arange(7)[None])
        with pytest.raises(ValueError, match=r"element \(1, 6, 4\) of p is 7"):
            nl.binary_cross_entropy(p, q, sample_weight=np.arange(7)[None, :, None])


H, W, B = layer(4)
MISMATCHES = {
    r"width 4, but weight.* has width 3": lambda: nl.Linear(H, W[:, :3]),
    r"Pass weight\.T": lambda: nl.Linear(H, W.T),
    r"weight of shape \(classes, width\), not": lambda: nl.Linear(H, B),
    r"bias has shape \(10,\), but weight has 11": lambda: nl.Linear(H, W, B[1:]),
    r"weight has no classes": lambda: nl.Linear(H, W[:0]),
    r"has 10 classes, but q.* has 11": lambda: nl.kl_divergence(
        nl.Linear(H, W[1:]), nl.Linear(H, W)
    ),
    r"labels of shape \(3, 6\)": lambda: nl.cross_entropy(Y[:, 1:], nl.Linear(H, W)),
    r"do not broadcast": lambda: nl.kl_divergence(nl.Linear(H[1:], W), nl.Linear(H, W)),
    r"p has shape \(3, 7\), but q has shape \(3, 7, 11\)": lambda: nl.binary_cross_entropy(
        Y, nl.Linear(H, W)
    ),
    r"weight and bias label": lambda: nl.Linear(H, pd.DataFrame(W), pd.Series(B)[::-1]),
}


@pytest.mark.parametrize("words", MISMATCHES)
def test_a_mismatch_is_refused_before_any_product(words, products):
    with pytest.raises(ValueError, match=words):
        MISMATCHES[words]()
    assert products(W) == 0


def test_it_is_a_wrapper_like_the_others():
    q = nl.Linear(H, W, B, temperature=2.0, round_logits=True)
    assert (q.shape, len(q), q[1:].shape, q[0, 0].shape) == ((3, 7, 11), 3, (2, 7, 11), (11,))
    assert_near(nl.entropy(q[:, 2]), nl.entropy(q)[:, 2])
    assert_same_bits(nl.entropy(pickle.loads(pickle.dumps(q))), nl.entropy(q))
    assert (
        repr(q) == "Linear(<float64 array of shape (3, 7, 11)>, temperature=2.0, round_logits=True)"
    )
    with pytest.raises(IndexError, match="no batch axis"):
        q[0, 0][0]
    with pytest.raises(AttributeError, match="immutable"):
        q.weight = W


def test_memory_does_not_grow_with_the_rows():
    def peak(rows):
        features, weight = np.ones((rows, 2), np.float32), np.ones((60_000, 2), np.float32)
        tracemalloc.start()
        nl.cross_entropy_and_grad(np.zeros(rows, int), nl.Linear(features, weight), reduction="sum")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # compiles
    assert 64 * 2**20 < peak(5000) < 128 * 2**20  # the logits would take 1144 MiB


def test_a_whole_layer_is_no_weight():
    with pytest.raises(TypeError, match="Pass its weight and its bias"):
        nl.Linear(torch.ones(2, 4), torch.nn.Linear(4, 3))
