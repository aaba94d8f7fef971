"""natloss under each of torch's transforms and modes."""

import functools
import gc
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from marks import thorough_if
from measures import BINARY, EVERY, REDUCIBLE, as_tuple
from test_compilation import python
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacrev, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import natloss as nl
import natloss.torch
from natloss._engine.direct import DirectPlan
from natloss._engine.tensors import execution

# torch's compiler uses parts of torch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def data(rows=6, classes=5, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, classes), (rows, 3), (classes, 3)
    z, h, w = (torch.randn(s, generator=generator, dtype=dtype).requires_grad_() for s in shapes)
    y = torch.randint(classes, (rows,), generator=generator)
    y[1] = -100
    return z, h, w, y


def from_logits(h, w, y):
    return nl.cross_entropy(nl.Labels(y, ignore=-100), nl.Logits(h @ w.T), reduction="mean")


def fused(h, w, y):
    return nl.cross_entropy(nl.Labels(y, ignore=-100), nl.Linear(h, w), reduction="mean")


def plain(h, w, y):
    return functional.cross_entropy(functional.linear(h, w), y)


def with_gradients(results, inputs):
    results = as_tuple(results)
    total = sum((result * (k + 2)).sum() for k, result in enumerate(results))
    return [*results, *torch.autograd.grad(total, inputs, materialize_grads=True)]


def assert_close(found, expected, rtol=1e-11, atol=1e-14):
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol)


def everything(z, h, w, y):
    labels, weights = nl.Labels(y, ignore=-100), y > 0
    p, q = nl.Logits(z, temperature=2.0), nl.Linear(h, w, softcap=3.0)
    results = [part for measure in EVERY.values() for part in as_tuple(measure(p, p, labels))]
    return (
        *results,
        *nl.decompose(p, q, sample_weight=weights, reduction="mean", base=2),
        nl.cross_entropy(
            labels, q, class_weight=w[:, 0].detach().abs(), z_loss=0.1, reduction="mean"
        ),
        nl.summarize(labels, q).entropy * nl.summarize(labels, q).top_class,
        nl.kl_divergence(nl.Probs(z.softmax(1)[0]), q[:1]),
        nl.softmax(z, axis=0),
        nl.log_softmax(z) * nl.one_hot(y.clamp(min=0), z.shape[1]),
        nl.logsumexp(z.T),
        natloss.torch.cross_entropy(z, y, torch.ones_like(w[:, 0]), label_smoothing=0.1),
        natloss.torch.BCEWithLogitsLoss()(z, z.sigmoid()),
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_every_function_compiles_into_one_graph():
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    *inputs, y = data()
    assert_close(*(with_gradients(f(*inputs, y), inputs) for f in (compiled, everything)))


def training_step(z, h, w, y):
    labels, q = nl.Labels(y, ignore=-100), nl.Linear(h.tanh(), w)
    summary = nl.summarize(labels, nl.Logits(z.T.contiguous(), axis=0))
    return (
        nl.cross_entropy(labels, q, reduction="mean") + nl.kl_divergence(nl.Logits(z), q).mean(),
        summary.log_prob * 2 + summary.entropy + summary.logsumexp,
        natloss.torch.cross_entropy(z * 2, y),
    )


@thorough_if(lambda backend: backend != "numba")
def test_inductor_compiles_once_for_any_shape(tensor_backend):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(training_step, fullgraph=True, dynamic=True, backend=counter)
    frames = []
    for rows, classes in ((7, 5), (9, 4), (31, 200)):
        *inputs, y = data(rows, classes)
        assert_close(*(with_gradients(f(*inputs, y), inputs) for f in (compiled, training_step)))
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]
    y[0] = 200
    with pytest.raises(ValueError, match="label 200 in row 0"):
        compiled(*inputs, y)


def test_the_first_call_of_a_process_may_be_compiled():
    script = (
        "import torch, natloss as nl\n"
        "f = lambda z: nl.entropy(nl.Logits(z), base=2)\n"
        "print(torch.compile(f, fullgraph=True, backend='aot_eager')(torch.ones(4)).item())"
    )
    assert python("-c", script) == "2.0"


def test_an_eager_call_does_not_import_the_compiler():
    script = (
        "import sys, torch, natloss as nl\n"
        "nl.entropy(nl.Logits(torch.ones(4, requires_grad=True))).backward()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert python("-c", script) == "False"


def test_names_and_plain_arrays_work_in_compiled_code_by_breaking_the_graph():
    def step(z):
        names = nl.Labels([*"abcdea"], classes=[*"abcde"])
        counts = nl.Counts(np.arange(4))
        return nl.cross_entropy(names, nl.Logits(z)) + float(nl.entropy(counts))

    z = data()[0].detach()
    assert_close(torch.compile(step, backend="aot_eager")(z), step(z))


def test_a_call_is_the_same_while_another_thread_compiles():
    z, y = np.random.default_rng(0).standard_normal((4, 5))[::-1], np.arange(4)[::-1]

    def calls():
        with pytest.raises(TypeError, match="must hold real numbers"):
            nl.entropy(["a", "b"])
        return [
            nl.cross_entropy_and_grad(y, nl.Logits(z))[1],
            nl.cross_entropy(y, nl.Logits(torch.tensor(z.copy()))),
            nl.log_likelihood([1, 1, 0], [0.2, 0.3, 0.5]),
        ]

    def backend(graph, inputs):
        with ThreadPoolExecutor() as pool:
            found.extend(pool.submit(calls).result())
        return graph

    found = []
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert_close(found, calls(), 0, 0)


def test_export_takes_arrays_and_lists_as_constants():
    class Model(torch.nn.Module):
        def forward(self, z):
            weights = {"class_weight": [1.0, 2, 3, 4, 5], "sample_weight": np.arange(6.0)}
            return nl.cross_entropy(nl.Probs([0.1, 0.2, 0.3, 0.4, 0.0]), nl.Logits(z), **weights)

    z = data()[0].detach()
    assert_close(torch.export.export(Model(), (z,)).module()(2 * z), Model()(2 * z))


def test_export():
    class Model(torch.nn.Module):
        def forward(self, h, w, y):
            return fused(h, w, y)

    _, h, w, y = data()
    rows, stored = torch.export.Dim("rows"), io.BytesIO()
    program = torch.export.export(Model(), (h, w, y), dynamic_shapes=({0: rows}, None, {0: rows}))
    torch.export.save(program, stored)
    _, h, w, y = data(9)
    assert_close(torch.export.load(stored).module()(h, w, y), plain(h, w, y))


class Record(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "natloss":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


OPCHECKED = {
    "mean": lambda z, h, w, y: nl.cross_entropy(
        nl.Labels(y, ignore=-100), nl.Logits(z), reduction="mean"
    ),
    "head": lambda z, h, w, y: fused(h, w, y),
    "two sides": lambda z, h, w, y: tuple(nl.decompose(nl.Logits(z[0]), nl.Linear(h, w, z[1]))),
    "summary": lambda z, h, w, y: EVERY["summarize"](None, nl.Logits(z), y.clamp(min=0)),
    "other axis": lambda z, h, w, y: nl.log_softmax(z.bfloat16(), axis=0),
    "binary": lambda z, h, w, y: nl.binary_kl_divergence(nl.Logits(z[::2]), nl.Logits(z[1::2])),
}


@pytest.mark.parametrize("name", OPCHECKED)
@pytest.mark.also_on_gpu(name=["other axis"])
@thorough_if(lambda backend, name: backend == "portable" or name not in ("mean", "head"))
def test_opcheck(name, tensor_backend):
    *inputs, y = data()
    with Record() as record:
        with_gradients(OPCHECKED[name](*inputs, y), inputs)
    operators = torch.ops.natloss.measure.default, torch.ops.natloss.gradients.default
    assert {operator for operator, _ in record.calls} == set(
        operators[: 1 if name == "head" else 2]
    )
    for operator, arguments in record.calls:
        is_forward = operator is operators[0]
        fresh = [
            a.detach().requires_grad_(is_forward and a.requires_grad) if torch.is_tensor(a) else a
            for a in arguments
        ]
        assert set(torch.library.opcheck(operator, fresh).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("tensor_backend")
@pytest.mark.parametrize("loss", [from_logits, fused])
class TestModes:
    @pytest.mark.also_on_gpu
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_autocast(self, loss, dtype):
        _, h, w, y = data(dtype=torch.float32)
        with torch.autocast("cpu", dtype):
            found = with_gradients(loss(h, w, y), (h, w))
            expected = with_gradients(plain(h, w, y), (h, w))
            rounded = nl.Linear(h, w, round_logits=True)
            rounded = nl.cross_entropy(nl.Labels(y, ignore=-100), rounded, reduction="mean")
        assert_close(rounded, expected[0], 1e-6)
        assert_close(found, expected, 0, 4 * torch.finfo(dtype).eps)

    @pytest.mark.also_on_gpu
    def test_float16_loss_scaling_saves_a_gradient_that_would_underflow(self, loss):
        """Each logit's gradient is near 1e-9, and the least float16 is 6e-8."""
        h, y = torch.ones(64, 1), torch.zeros(64, dtype=torch.int64)
        w = torch.tensor([[16.0], [0.0]], requires_grad=True)
        scaler, optimiser = torch.amp.GradScaler("cpu", 2.0**24), torch.optim.SGD([w])
        with torch.autocast("cpu", torch.float16):
            value = loss(h, w, y)
        scaler.scale(value).backward()
        scaler.unscale_(optimiser)
        assert_close(w.grad, torch.tensor([[-1.0], [1.0]]) * np.exp(-16), 2e-3, 0)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_without_autograd(self, loss, mode):
        _, h, w, y = data()
        with mode():
            found = loss(h * 1, w, y)
        assert not found.requires_grad
        assert_close(found.clone(), plain(h, w, y).detach())

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, loss, reentrant):
        _, h, w, y = data()
        (3 * checkpoint(loss, h, w, y, use_reentrant=reentrant)).backward()
        assert_close([h.grad, w.grad], list(torch.autograd.grad(3 * plain(h, w, y), (h, w))))

    def test_a_checkpoint_holds_no_early_gradient(self, loss, monkeypatch):
        _, h, w, y = data()
        made = []

        def watched(find):
            def spy(*arguments, **options):
                results, early = find(*arguments, **options)
                gradients = early.values() if isinstance(early, dict) else [early]
                made.extend(StorageWeakRef(gradient.untyped_storage()) for gradient in gradients)
                return results, early

            return spy

        monkeypatch.setattr(execution, "forward", watched(execution.forward))
        monkeypatch.setattr(DirectPlan, "run", watched(DirectPlan.run))
        value = checkpoint(loss, h, w, y, use_reentrant=False)
        gc.collect()
        assert value.requires_grad and made and all(storage.expired() for storage in made)

    def test_retain_graph(self, loss):
        _, h, w, y = data()
        value, expected = loss(h, w, y), torch.autograd.grad(plain(h, w, y), (h, w))
        found = [torch.autograd.grad(k * value, (h, w), retain_graph=True) for k in (2, 1, 5)]
        for k, gradients in zip((2, 1, 5), found, strict=True):
            assert_close(gradients, tuple(k * g for g in expected))

    def test_grad_and_per_sample_gradients(self, loss):
        _, h, w, y = data(8)
        assert_close(*(grad(f, (0, 1))(h, w, y) for f in (loss, plain)))
        samples = h.reshape(4, 2, 3), w, y.reshape(4, 2)
        assert_close(*(vmap(grad(f, (0, 1)), (0, None, 0))(*samples) for f in (loss, plain)))

    def test_an_ensemble(self, loss):
        _, h, w, y = data()
        heads = torch.stack([w, -w, w * w], dim=1)
        found, expected = (vmap(f, (None, 1, None))(h, heads, y) for f in (loss, plain))
        assert_close(with_gradients(found, (h, heads)), with_gradients(expected, (h, heads)))


def test_per_sample_gradients_compile():
    _, h, w, y = (tensor.detach() for tensor in data(8))
    samples = h.reshape(4, 2, 3), w, y.reshape(4, 2)
    found, expected = (vmap(grad(f, 1), (0, None, 0)) for f in (from_logits, plain))
    found = torch.compile(found, fullgraph=True, backend="aot_eager")
    assert_close(found(*samples), expected(*samples))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "weighted mean"])
@pytest.mark.parametrize("name", EVERY)
def test_vmap_is_a_loop(name, reduction):
    options = {"reduction": reduction.split()[-1], "base": 2} if name in REDUCIBLE | BINARY else {}
    if reduction == "weighted mean" and options:
        options["sample_weight"] = [[1.0], [2.0], [0.0]] if name in BINARY else [1.0, 2.0, 0.0]
    z, _, _, y = data(12)
    batches, shared = z.reshape(3, 4, 5), data(3)[0]

    def measure(a, labels):
        y = nl.Labels(labels, ignore=-100)
        return as_tuple(EVERY[name](nl.Logits(shared), nl.Logits(a), y, **options))

    def total(a, labels):
        return sum((k + 1) * part.square().sum() for k, part in enumerate(measure(a, labels)))

    arguments = list(zip(batches.unbind(1), y.reshape(4, 3), strict=True))
    looped = tuple(map(torch.stack, zip(*(measure(*pair) for pair in arguments), strict=True)))
    mapped = vmap(measure, (1, 0))(batches, y.reshape(4, 3))
    assert_close(
        with_gradients(mapped, (batches, shared)), with_gradients(looped, (batches, shared))
    )
    looped = torch.stack([grad(total)(*pair) for pair in arguments])
    assert_close(vmap(grad(total), (1, 0))(batches, y.reshape(4, 3)), looped)


@pytest.mark.parametrize("function", ["softmax", "log_softmax", "logsumexp"])
def test_jacobians(function):
    z = data(3)[0].detach()
    expected = jacrev(lambda z: getattr(torch, function)(z, 0))(z)
    own = functools.partial(getattr(nl, function), axis=0)
    assert_close(jacrev(own)(z), expected)
    assert_close(
        vmap(jacrev(own))(z.T), vmap(jacrev(lambda z: getattr(torch, function)(z, 0)))(z.T)
    )


def test_tensors_that_have_outlived_a_transform():
    (z, _, _, y), kept = data(), []
    grad(lambda z: kept.extend([z * 2, y + 0]) or z.sum())(z.detach())
    with torch.no_grad():
        assert_close(natloss.torch.cross_entropy(*kept), functional.cross_entropy(z * 2, y))


def test_a_vectorised_jacobian():
    z = data(3)[0].detach()
    found = torch.autograd.functional.jacobian(nl.softmax, z, vectorize=True)
    assert_close(found, jacrev(lambda z: z.softmax(1))(z))


def use_two_threads(worker):
    nl.set_num_threads(2)


class Losses(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        z, h, w, y = data(700 + index, 900)
        results = with_gradients((fused(h, w, y), nl.entropy(nl.Logits(z)).sum()), w)
        return [result.detach() for result in results]


@pytest.mark.parametrize("start", ["fork", "spawn"] if hasattr(os, "fork") else ["spawn"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will")
@thorough_if(lambda start: start == "spawn" and hasattr(os, "fork"))
def test_data_loader_workers(start, two_threads):
    expected = [Losses()[index] for index in range(4)]  # the parent's threads have started
    loader = torch.utils.data.DataLoader(
        Losses(),
        batch_size=None,
        num_workers=2,
        multiprocessing_context=start,
        timeout=100,
        worker_init_fn=use_two_threads,
    )
    assert_close(list(loader), expected)


def test_an_exported_head_gives_gradients_that_its_example_did_not_need():
    class Model(torch.nn.Module):
        def forward(self, h, w, y):
            return fused(h, w, y)

    _, h, w, y = data()
    program = torch.export.export(Model(), (h.detach(), w, y)).module()
    assert_close(*(with_gradients(f(h, w, y), (h, w)) for f in (program, plain)))


def test_a_mapped_weight_that_requires_a_gradient_raises():
    z = data()[0]
    weighted = vmap(lambda z, weight: nl.entropy(nl.Logits(z), sample_weight=weight))
    with pytest.raises(ValueError, match="weight or label requires a gradient"):
        grad(lambda weight: weighted(z.detach(), weight).sum())(torch.ones(6))
    with pytest.raises(ValueError, match="weight or label requires a gradient"):
        weighted(z, torch.ones(6, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_teacher_may_run_in_inference_mode(reduction, tensor_backend):
    _, h, w, _ = data()
    found = []
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            teacher = nl.Linear(h * 2, w)
        found.append(
            with_gradients(nl.kl_divergence(teacher, nl.Linear(h, w), reduction=reduction), (h, w))
        )
    assert_close(*found)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"Use torch\.export"):
        torch.jit.trace(nl.logsumexp, torch.ones(3))
