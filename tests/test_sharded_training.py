"""What a sharded loss costs in traffic, products and memory, and how it sits in a training step."""

import math
import re
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
from sharding import assert_as_one_process, placed
from test_sharded import CALLS, HEAD_LOSS, HEADS_KL, LOSS, MAIN_CALLS, MESHES, SUMMARY, inputs
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import natloss as nl
from natloss._engine.sharded import pieces
from natloss._kernels.cpu import algebra
from natloss._kernels.protocol import Schedule

ROWS, WIDTH = 20, 6


class Traffic(TorchDispatchMode):
    """Counts the numbers that this rank gives to any collective, DTensor's own included."""

    def __init__(self):
        super().__init__()
        self.sent = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on plain tensors
        if "c10d" in function.namespace:
            sent = arguments[1 if "allgather" in function.__name__ else 0]
            self.sent += sum(part.numel() for part in (sent if isinstance(sent, list) else [sent]))
        return function(*arguments, **(options or {}))


def call_on_shards(call, tensors, mesh, wrt):
    shape, axes = MESHES[mesh]
    given = {
        name: placed(tensor, ranks.mesh(*shape), axes[name]) if name in axes else tensor
        for name, tensor in tensors.items()
    }
    for name in wrt.split():
        given[name].requires_grad_()
    found = eval(call, {"nl": nl, **given})
    return (found.entropy if call == SUMMARY else found).to_local().sum()


def traffic(call, classes, mesh, wrt):
    with mock.patch.dict("os.environ", NATLOSS_BACKEND="portable"), Traffic() as counter:
        loss = call_on_shards(call, inputs(classes), mesh, wrt)
        forward = counter.sent
        loss.backward()
    return forward, counter.sent - forward


@pytest.mark.parametrize("classes", [12, 3000])
@pytest.mark.parametrize(
    ("call", "wrt", "by_row", "backward"),
    [
        (LOSS, "z", 4, 0),
        (HEAD_LOSS, "h W b", 4, ROWS * WIDTH),
        ("nl.entropy(nl.Logits(z))", "z", 4, 0),
        (SUMMARY, "W", 6, 0),
        ("nl.cross_entropy(nl.Logits(t), nl.Logits(z))", "t z", 7, 0),
        (HEADS_KL, "g h W", 9, 2 * ROWS * WIDTH),
        ("nl.cross_entropy(nl.Labels(y.abs() % 9, smoothing=0.1), nl.Logits(z))", "z", 6, 0),
        ("nl.decompose(probs, nl.Logits(z))[0]", "probs z", 13, 0),
    ],
)
def test_a_few_numbers_travel_for_each_row(call, wrt, by_row, backward, classes):
    checks = 4  # whether any rank has a fault, before and after the exchange
    found = ranks.run(3, traffic, call, classes, "classes in 3", wrt)
    assert found == [(by_row * ROWS + checks, backward)] * 3


def test_sharded_rows_exchange_their_sums_and_the_weights_gradient():
    found = ranks.run(3, traffic, HEAD_LOSS, 12, "rows in 3", "h W")
    assert found == [(2 + 2, 12 * WIDTH)] * 3


def multiply_adds(call, mesh, wrt):
    with mock.patch.object(algebra, "multiply", wraps=algebra.multiply) as multiply:
        call_on_shards(call, inputs(12, torch.float32), mesh, wrt).backward()
    return sum(math.prod(a.shape) * b.shape[1] for (a, b, _), _ in multiply.call_args_list)


@pytest.mark.parametrize(
    ("call", "mesh", "wrt", "products"),
    [
        (HEAD_LOSS, "classes in 3", "h W", 4),
        (HEAD_LOSS, "classes in 3", "h", 3),
        (HEAD_LOSS, "rows in 3", "h W", 3),
        (HEADS_KL, "classes in 3", "h W", 6),
    ],
)
def test_the_ranks_share_the_products_of_the_counted_rows(call, mesh, wrt, products):
    rows = (inputs(12)["y"] >= 0).sum() if call == HEAD_LOSS else ROWS
    assert sum(ranks.run(3, multiply_adds, call, mesh, wrt)) == products * rows * WIDTH * 12


def peak_bytes(rows, classes):
    """NumPy allocates the blocks of logits, so `tracemalloc` sees them."""
    weight = placed(torch.randn(classes, 2), ranks.mesh(2), [0]).requires_grad_()
    features, y = torch.ones(rows, 2, requires_grad=True), torch.zeros(rows, dtype=torch.int64)
    nl.cross_entropy(y[:2], nl.Linear(features[:2], weight), reduction="mean").backward()
    tracemalloc.start()
    try:
        nl.cross_entropy(y, nl.Linear(features, weight), reduction="mean").backward()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_rank_never_holds_its_whole_shard_of_the_logits():
    rows, classes = 8192, 16384
    block, shard = 512 * classes // 2 * 4, rows * classes // 2 * 4
    assert all(block <= peak < shard / 8 for peak in ranks.run(2, peak_bytes, rows, classes))


def use_small_blocks(small):
    """From now on, in this rank: blocks of three rows on two threads, and pieces of one or two."""
    if not small:
        return mock.patch.stopall()
    mock.patch.object(algebra, "schedule", return_value=Schedule(3, 2, 1)).start()
    mock.patch.multiple(pieces, _HOST_PIECE=8, _LARGER_FOR_ONE=1).start()


@pytest.mark.parametrize("call", [LOSS, HEAD_LOSS, SUMMARY, HEADS_KL])
def test_many_blocks_and_pieces(call):
    ranks.run(3, use_small_blocks, True)
    try:
        tensors = inputs(dtype=torch.float32)
        assert_as_one_process(*MESHES["classes in 3"], call, tensors, CALLS[call].split(), "")
    finally:
        ranks.run(3, use_small_blocks, False)


def on_the_meta_device(call):
    tensors = {name: tensor.to("meta") for name, tensor in inputs(dtype=torch.float32).items()}
    loss = call_on_shards(call, tensors, "rows by classes", CALLS[call])
    loss.backward()
    return loss.device.type


@pytest.mark.skipif(torch.__version__ < (2, 11), reason="its collectives take no meta tensors")
@pytest.mark.parametrize("call", MAIN_CALLS)
def test_no_value_is_read_on_an_accelerator(call):
    assert ranks.run(4, on_the_meta_device, call) == ["meta"] * 4


def train(route, count):
    """Three steps of two accumulated batches each, which also clip, retain and checkpoint."""
    torch.manual_seed(0)
    body, head = torch.nn.Linear(4, WIDTH), torch.nn.Linear(WIDTH, 11)
    x, y = torch.randn(2, ROWS, 4), torch.randint(11, (2, ROWS))
    if count:
        mesh = ranks.mesh(count)
        parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    optimisers = [torch.optim.SGD(part.parameters(), 0.5, momentum=0.9) for part in (body, head)]

    def loss_of(features, labels):
        if count and route == "gathered rows":  # as sequence parallelism hands them on
            rows = DTensor.from_local(features, mesh, [Replicate()]).redistribute(mesh, [Shard(0)])
            features = rows.redistribute(mesh, [Replicate()], async_op=True).to_local()
        q = (
            nl.Logits(head(features))
            if route == "logits"
            else nl.Linear(features, *head.parameters())
        )
        return nl.cross_entropy(labels, q, reduction="mean")

    for _ in range(3):
        loss_of(body(x[0]), y[0]).backward()
        loss = torch.utils.checkpoint.checkpoint(loss_of, body(x[1]), y[1], use_reentrant=False)
        loss.backward(retain_graph=True)
        (loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 0.5)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    with torch.inference_mode():
        loss = loss_of(body(x[0]), y[0]) if route == "head" else loss
    parts = [loss, *body.parameters(), *head.parameters()]
    return [(part.full_tensor() if isinstance(part, DTensor) else part).detach() for part in parts]


@pytest.mark.parametrize("route", ["head", "logits", "gathered rows"])
def test_a_tensor_parallel_head_trains_as_a_whole_one(route):
    expected = train(route, 0)
    for found in ranks.run(2, train, route, 2):
        for part, true in zip(found, expected, strict=True):
            assert (part - true).abs().max() <= 1e-5 * true.abs().max()


def compiled_and_eager():
    z = placed(inputs(dtype=torch.float32)["z"], ranks.mesh(2), [2]).requires_grad_()

    def loss_of(z):
        return 2 * nl.cross_entropy(
            torch.ones(5, 4, dtype=torch.int64), nl.Logits(3 * z), reduction="mean"
        )

    with warnings.catch_warnings():
        # Dynamo draws this on itself at any graph break, and hides it unless it is an error.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        losses = [function(z) for function in (torch.compile(loss_of, backend="eager"), loss_of)]
    return [(loss.item(), torch.autograd.grad(loss, z)[0].to_local()) for loss in losses]


def test_a_compiled_function_steps_out_for_the_call():
    for compiled, eager in ranks.run(2, compiled_and_eager):
        torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


def run_example(code):
    names = {}
    exec(code, names)
    loss, weight = names["loss"], names["weight"].full_tensor().detach()
    return loss.item(), names["hidden"].grad, names["hidden"].detach(), weight, names["tokens"]


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[1] / "docs/scale.md").read_text()
    code = re.search(r"```python(.*?)```", page, re.DOTALL)[1]
    for loss, gradient, hidden, weight, tokens in ranks.run(2, run_example, code):
        wide = hidden.double().requires_grad_()
        true = torch.nn.functional.cross_entropy(wide @ weight.double().T, tokens)
        true.backward()
        assert loss == pytest.approx(true.item(), rel=1e-5, abs=0)
        assert (gradient - wide.grad).abs().max() <= 1e-5 * wide.grad.abs().max()
