"""Tensors in, tensors out: types, devices, copies and threads."""

import math
import runpy
import sys
import tracemalloc

import backends
import numpy as np
import pytest
import torch
from cases import as_kind, assert_close, assert_same_bits, bfloat16, logit_pairs
from measures import EVERY, REDUCIBLE, as_tuple
from test_accuracy import check_one_distribution, check_two_distributions
from test_binary import SCORES, check_binary
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import natloss as nl
import natloss.torch
from natloss._kernels import thread_count, threads
from natloss._kernels.portable import backend as portable

P, Z = np.random.default_rng(0).standard_normal((2, 4, 5))
Y = np.array([0, 4, 2, 2])


@pytest.mark.parametrize("name", EVERY)
def test_cpu_tensors_give_the_bits_that_arrays_do(name):
    expected = as_tuple(EVERY[name](nl.Logits(P), nl.Logits(Z), Y))
    found = as_tuple(EVERY[name](nl.Logits(P), nl.Logits(torch.tensor(Z)), torch.tensor(Y)))
    for tensor, array in zip(found, expected, strict=True):
        assert type(tensor) is torch.Tensor
        assert_close(tensor, array, 1e-15 if name == "perplexity" else 0)


@pytest.mark.usefixtures("tensor_backend")
class TestEitherBackend:
    def test_any_tensor_among_the_arguments_makes_the_result_one(self):
        expected = nl.cross_entropy(Y, nl.Logits(Z))
        for found in (
            nl.cross_entropy(torch.tensor(Y), nl.Logits(Z)),
            nl.cross_entropy(Y, nl.Logits(Z), sample_weight=torch.ones(4, dtype=torch.bool)),
            nl.cross_entropy(Y.tolist(), nl.Logits(Z.tolist()), class_weight=torch.ones(5)),
            nl.cross_entropy(Y, nl.Linear(Z, torch.eye(5))),
        ):
            assert found.dtype == torch.float64
            assert_close(found, expected)

    def test_arrays_of_any_layout_may_stand_beside_a_tensor(self):
        q, frozen = nl.Logits(torch.tensor(Z)), P.copy()
        frozen.flags.writeable = False
        expected = nl.kl_divergence(nl.Logits(P), q)
        for p in (frozen, P.astype(">f8"), P[::-1].copy()[::-1], np.asfortranarray(P)):
            assert torch.equal(nl.kl_divergence(nl.Logits(p), q), expected)
        half = P.astype(bfloat16)
        assert torch.equal(*(nl.kl_divergence(nl.Logits(p), q) for p in (half, half.astype(float))))

    @pytest.mark.parametrize(
        ("p_type", "q_type", "working"),
        [
            (torch.float16, torch.bfloat16, torch.float32),
            (torch.float64, torch.float16, torch.float64),
            (torch.int64, torch.float32, torch.float32),
            (torch.bool, torch.uint8, torch.float64),
        ],
    )
    def test_the_working_type(self, p_type, q_type, working):
        p, q = torch.tensor([1, 0], dtype=p_type), nl.Logits(torch.tensor([2, 0], dtype=q_type))
        for reduction in ("none", "mean"):
            loss = nl.cross_entropy(p, q, reduction=reduction)
            assert (loss.dtype, loss.shape) == (working, ())
            assert_close(loss, 0.126928011043, 1e-6)

    def test_labels_of_any_type(self):
        q = nl.Logits(torch.tensor([[2.0, 0.0]] * 2))
        for y in (
            nl.Labels(torch.tensor([0, 255], dtype=torch.uint8), ignore=255),
            nl.Labels(torch.tensor([0, math.nan], dtype=torch.bfloat16), ignore=math.nan),
            nl.Labels(torch.tensor([False, True]), ignore=torch.tensor(1)),
            nl.Labels(torch.tensor([7, 3]), classes=torch.tensor([7, -1]), ignore=3),
            nl.Labels(["a", None], classes=["a", "b"], ignore=math.nan),
            nl.Labels(torch.tensor([0, 2.0**70]), ignore=2**70),
        ):
            assert_close(nl.cross_entropy(y, q), [0.126928011043, 0], 1e-6)

    def test_one_hot(self):
        found = nl.one_hot(torch.tensor([[2, 0]]), 3)
        assert_same_bits(found.numpy(), np.float32([[[0, 0, 1], [1, 0, 0]]]))
        assert nl.one_hot(torch.tensor([5]), [7, 5]).tolist() == [[0, 1]]
        with pytest.raises(ValueError, match="label 3 in row 1 of y is outside"):
            nl.one_hot(torch.tensor([0, 3]), 3)

    def test_the_default_device_and_type_do_not_matter(self):
        z, y = torch.tensor(Z, dtype=torch.float32, requires_grad=True), torch.tensor(Y)
        weight = torch.eye(5)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                losses = [
                    nl.kl_divergence(y, q, reduction="mean")
                    for q in (nl.Logits(z), nl.Linear(z, weight))
                ]
                sum(losses).backward()
        finally:
            torch.set_default_dtype(torch.float32)
        assert all(t.is_cpu and t.dtype == torch.float32 for t in (*losses, z.grad))


def test_a_wrapper_of_a_tensor():
    z = torch.tensor(Z, requires_grad=True)
    q = nl.Logits(z.T, axis=0)
    assert (q.shape, len(q), type(q.shape)) == ((5, 4), 4, tuple)
    assert repr(q) == "Logits(<float64 tensor of shape (5, 4)>, axis=-2)"
    rows = torch.tensor([3, 0])
    assert torch.equal(nl.pmf(nl.Labels(torch.tensor(Y))[rows], q[rows]), nl.pmf(Y, q)[rows])
    assert nl.entropy(q[1]).requires_grad
    with torch.no_grad():
        frozen = nl.Logits(z)
    assert not nl.entropy(frozen).requires_grad


TRAINED = torch.ones(4, 5, requires_grad=True)
Q = nl.Logits(torch.tensor(Z))
BAD_CALLS = {
    "sample_weight requires a gradient": lambda: nl.entropy(Q, sample_weight=TRAINED[:, 0]),
    "class_weight requires a gradient": lambda: nl.cross_entropy(Y, Q, class_weight=TRAINED[0]),
    "pos_weight requires a gradient": lambda: nl.binary_cross_entropy(Q, Q, pos_weight=TRAINED),
    "temperature requires a gradient": lambda: nl.Logits(Z, temperature=TRAINED[0, 0]),
    "z_loss requires a gradient": lambda: nl.cross_entropy(Y, Q, z_loss=TRAINED[0, 0]),
    "^y requires a gradient": lambda: nl.Labels(TRAINED),
    "y requires a gradient, but": lambda: nl.pmf(nl.Probs(TRAINED), Q),
    r"p is on meta, but q is on cpu.*\.to\(": lambda: nl.cross_entropy(
        torch.tensor(Y).to("meta"), Q
    ),
    "p is on cpu, but sample_weight is on meta": lambda: nl.entropy(
        Q, sample_weight=torch.ones(4, device="meta")
    ),
    "sparse or nested": lambda: nl.Probs(torch.eye(2).to_sparse()),
    "not complex64": lambda: nl.Logits(torch.ones(2, dtype=torch.complex64)),
    "not float8_e5m2": lambda: nl.Logits(torch.ones(2).to(torch.float8_e5m2)),
    r"shape \(4,\) and type float32, has one axis fewer": lambda: nl.cross_entropy(
        torch.ones(4), Q
    ),
    r"label 5 in row 0 of p is outside 0\.\.4": lambda: nl.cross_entropy(
        torch.tensor([5, 0, 0, 0]), Q
    ),
    r"row 0 of q sums to 5: wrap": lambda: nl.cross_entropy(Y, TRAINED.bfloat16()),
    r"a single 1 in each row": lambda: nl.pmf(torch.tensor([1, 0]), torch.tensor([0.5, 0.5])),
    r"y has the shape of q, \(2,\)\. Wrap it in Labels": lambda: nl.pmf(
        torch.ones(2, device="meta"), [0.5, 0.5]
    ),
    "for NumPy arrays.*backward": lambda: nl.cross_entropy_and_grad(Y, Q),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_an_error_names_the_cause(words):
    with pytest.raises((ValueError, TypeError), match=words):
        BAD_CALLS[words]()


def test_the_environment_picks_the_back_end(monkeypatch):
    batches, batch = [], portable.Batch
    monkeypatch.setattr(portable, "Batch", lambda *given: batches.append(given) or batch(*given))
    nl.entropy(Q)
    assert not batches
    monkeypatch.setenv("NATLOSS_BACKEND", "portable")
    nl.entropy(Q), nl.entropy(nl.Logits(Z))
    assert len(batches) == 1
    monkeypatch.setenv("NATLOSS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="NATLOSS_BACKEND is 'cuda'"):
        nl.entropy(Q)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.tensors += [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_logits_are_not_copied(dtype, monkeypatch):
    monkeypatch.setattr("natloss._kernels.arrays.is_plain_eager", lambda *tensors: True)
    z, y = torch.ones(20_000, 1000, dtype=dtype), torch.zeros(20_000, dtype=torch.int64)
    with Watch():  # the first call imports and compiles
        nl.cross_entropy(y, nl.Logits(z))
    tracemalloc.start()
    with Watch() as watch:
        nl.cross_entropy(y, nl.Logits(z))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < z.nbytes / 20
    assert all(t.data_ptr() == z.data_ptr() for t in watch.tensors if t.numel() > len(z))


def test_an_input_can_still_be_resized():
    features, weight, y = torch.ones(4, 3), torch.ones(5, 3).bfloat16(), torch.tensor(Y)
    nl.cross_entropy(y, nl.Linear(features, weight))
    assert all(tensor.untyped_storage().resizable() for tensor in (features, weight, y))


def test_a_lazily_negated_tensor_is_read_with_its_sign():
    negated = torch.complex(torch.tensor(P), torch.tensor(Z)).conj().imag
    assert_close(nl.logsumexp(negated), nl.logsumexp(-Z), 0)


def test_threads_follow_torch_until_they_are_set(monkeypatch):
    counts = []

    def for_each(task, count, thread_count, original=threads.for_each):
        counts.append(thread_count)
        original(task, count, thread_count)

    monkeypatch.setattr(threads, "for_each", for_each)
    monkeypatch.setattr(thread_count, "_chosen", None)
    monkeypatch.setattr(thread_count, "_processors", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    q = nl.Logits(torch.zeros(1000, 1000))
    nl.entropy(q)
    nl.set_num_threads(1)
    nl.entropy(q)
    assert counts == [3, 1]


def every_gradient(name, device, reduction):
    a, b, weight = (
        torch.ones(shape, device=device, requires_grad=True) for shape in ((4, 5), (4, 3), (5, 3))
    )
    y = nl.Labels(torch.zeros(4, dtype=torch.int64, device=device), ignore=-100)
    options = {}
    if name in REDUCIBLE:
        options = {"sample_weight": np.ones(4), "reduction": reduction}
    if name.startswith("cross_entropy"):
        options["class_weight"] = [1.0] * 5
    yield nl.softmax(y._array)
    yield nl.cross_entropy(np.ones((4, 5)) / 5, nl.Linear(b, weight), reduction=reduction)
    for q in (a.softmax(1), nl.Linear(b, weight, a[0], temperature=2.0, softcap=3.0)):
        results = as_tuple(EVERY[name](nl.Logits(a), q, y, **options))
        yield from results
        total = sum(result.sum() for result in results)
        yield from torch.autograd.grad(total, (a, b, weight), materialize_grads=True)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("name", EVERY)
def test_another_device_is_never_waited_on_and_needs_no_float64(name, reduction, monkeypatch):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    backends.choose("portable without float64", monkeypatch)
    monkeypatch.setattr("natloss._kernels.arrays.is_plain_eager", lambda *tensors: True)
    with Watch() as watch:
        found = list(every_gradient(name, "meta", reduction))
    assert all(tensor.is_meta and tensor.dtype == torch.float32 for tensor in found)
    assert torch.float64 not in {tensor.dtype for tensor in watch.tensors if tensor.is_meta}


@pytest.mark.parametrize("kind", ["logits", "probs"])
def test_the_bound_holds_without_float64(kind, monkeypatch):
    backends.choose("portable without float64", monkeypatch)
    backends.reroute(monkeypatch)
    names, p, q = logit_pairs(17, np.float32)
    check_one_distribution(kind, as_kind(kind, q), q.argmax(axis=1), names)
    check_two_distributions(kind, as_kind(kind, p), kind, as_kind(kind, q), names)
    scores = np.float32(SCORES[kind])
    check_binary(kind, np.repeat(scores, len(scores)), kind, np.tile(scores, len(scores)))


@pytest.fixture
def accelerator(monkeypatch):
    """The CPU, treated as a device whose values cannot be read for free."""
    backends.choose("portable", monkeypatch)
    monkeypatch.setattr("natloss._kernels.portable.devices.is_host", lambda device: False)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("label", [5, -1, 1.5, 2**40])
@pytest.mark.parametrize("ignore", [None, -100])
def test_on_an_accelerator_a_bad_row_is_nan(label, ignore):
    y, z = (
        nl.Labels(torch.tensor([0, label, 2, 2]), ignore=ignore),
        torch.tensor(Z, requires_grad=True),
    )
    is_bad = [False, True, False, False]
    for q in (nl.Logits(z), nl.Linear(z, np.eye(5))):
        loss = nl.cross_entropy(y, q, class_weight=[0.0, 1, 1, 1, 1])
        assert loss.isnan().tolist() == is_bad
        assert torch.autograd.grad(loss.sum(), z)[0].isnan().all(1).tolist() == is_bad
    p = torch.tensor([[0.5, 0.5], [0.2, 0.2], [1, 0], [0, 1]])
    assert nl.entropy(p).isnan().tolist() == is_bad
    assert nl.entropy(p[2:], sample_weight=[1, -1], reduction="mean").isnan()


def test_without_torch_the_drop_ins_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="torch extra"):
        runpy.run_path(natloss.torch.__file__)
