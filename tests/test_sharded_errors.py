"""With DTensors, bad input raises on every rank, and leaves them in step."""

import math
from unittest import mock

import pytest
import ranks
import torch
from sharding import assert_as_one_process, make, on_ranks, placed
from test_sharded import HEAD_LOSS, LOSS, MESHES, WITH_OPTIONS, inputs
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard

import natloss as nl
from natloss._kernels.portable import devices


def assert_all_raise(count, kind, words, function, *arguments):
    errors = ranks.errors(count, function, *arguments)
    for error in errors:
        assert type(error) is kind and words in str(error), repr(error)
    # A collective that one rank had skipped would pair up with these.
    found = on_ranks(
        (count,), {"z": [0]}, "nl.entropy(nl.Logits(z))", {"z": torch.zeros(8)}, backend="portable"
    )
    assert found.results[0].item() == pytest.approx(math.log(8))


def assert_refused(shape, axes, call, tensors, words, kind=ValueError):
    assert_all_raise(
        math.prod(shape), kind, words, make, call, tensors, [], axes, shape, "portable"
    )


@pytest.mark.parametrize("call", [LOSS, HEAD_LOSS])
@pytest.mark.parametrize(
    ("mesh", "place"),
    [
        ("classes in 2", "rank 0 holds, label 11 in row (4, 3)"),
        ("rows in 3", "rank 2 holds, label 11 in row (0, 3)"),
        ("rows by classes", "rank 2 holds, label 11 in row (4, 1)"),
    ],
)
def test_a_bad_label(mesh, place, call):
    tensors = inputs()
    tensors["y"][4, 3] = 11
    assert_refused(
        *MESHES[mesh], call, tensors, f"{place} of p is outside 0..10. If it marks padding"
    )


@pytest.mark.parametrize("mesh", ["rows in 3", "rows by classes"])
@pytest.mark.parametrize(
    ("name", "value", "call", "words"),
    [
        ("s", -1, WITH_OPTIONS, "a mean has no negative weights"),
        ("w", -1, WITH_OPTIONS, "entry 10 of class_weight is -1.0"),
        ("probs", -0.5, "nl.cross_entropy(probs, nl.Logits(z))", "negative probability, -0.5"),
        ("probs", 7, "nl.cross_entropy(probs, nl.Logits(z))", "of p sums to 7."),
    ],
)
def test_other_bad_data(name, value, call, words, mesh):
    tensors = inputs()
    tensors[name].view(-1)[-1] = value
    assert_refused(*MESHES[mesh], call, tensors, words)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("nl.softmax(z)", "softmax. Redistribute the classes"),
        ("nl.logsumexp(z)", "logsumexp. Use summarize"),
        ("nl.js_divergence(nl.Logits(t), nl.Logits(z))", "js_divergence"),
        ("nl.expectation(b, nl.Logits(z))", "expectation"),
        ("nl.entropy(probs)", "probabilities or counts as p. Pass Logits"),
        ("nl.pmf(nl.Probs(probs), nl.Logits(z))", "one-hot rows as y"),
        ("nl.kl_divergence(nl.Labels(y, smoothing=0.1), nl.Logits(z))", "of smoothed labels"),
        ("drop_ins.cross_entropy(z[0], probs[0])", "a drop-in's soft target"),
        ("nl.one_hot(z, 3)", "one_hot does not take a DTensor"),
        ("torch.func.grad(lambda t: nl.entropy(nl.Logits(z), sample_weight=s))(s)", "torch.func"),
        ("nl.entropy(nl.Logits(z.requires_grad_())).sum().backward(None, True, True)", "second"),
    ],
)
def test_what_sharded_classes_do_not_support(call, words):
    assert_refused(*MESHES["classes in 2"], call, inputs(), words, NotImplementedError)


@pytest.mark.parametrize(
    ("shape", "axes", "call", "words"),
    [
        ((2,), {"W": [1]}, HEAD_LOSS, "the weight of q is placed as Shard(dim=1)"),
        (
            (2,),
            {"h": [0], "W": [0]},
            HEAD_LOSS,
            "axis 0 of the rows in q, but the classes in the weight",
        ),
        ((2,), {"y": [1], "z": [0]}, LOSS, "axis 1 of the rows in p, but axis 0 of the rows in q"),
        ((2, 2), {"y": [None, 0], "z": [0, 0]}, LOSS, "only some of them do in p"),
        ((2,), {"t": [0]}, "nl.kl_divergence(nl.Logits(t), nl.Logits(z))", "axis that broadcasts"),
    ],
)
def test_placements_that_do_not_fit(shape, axes, call, words):
    tensors = inputs()
    assert_refused(shape, axes, call, tensors | {"t": tensors["t"][:1]}, words)


def as_on_an_accelerator(*arguments):
    with mock.patch.object(devices, "is_host", return_value=False):
        return make(*arguments)


@pytest.mark.parametrize("mesh", ["classes in 3", "rows in 3"])
@pytest.mark.parametrize(
    ("name", "value", "call"),
    [("y", 11, LOSS), ("probs", 7, "nl.cross_entropy(probs, nl.Logits(z))")],
)
def test_on_an_accelerator_a_bad_row_is_nan(name, value, call, mesh):
    (shape, axes), tensors = MESHES[mesh], inputs()
    tensors[name][4, 3] = value
    for found in ranks.run(3, as_on_an_accelerator, call, tensors, "z", axes, shape, "portable"):
        assert found.results[0].isnan().nonzero().tolist() == [[4, 3]]
        assert found.gradients["z"][4, 3].isnan().all() and found.gradients["z"].isnan().sum() == 11


@pytest.mark.parametrize("first_weight", [0.0, 1.0])
def test_on_an_accelerator_a_bad_row_makes_the_mean_nan_but_no_other_gradient(first_weight):
    """A bad label reads as class 0, so without that class's weight its rank has no denominator."""
    y, weights = torch.tensor([1, 2, 0, 7]), torch.tensor([first_weight, 1, 2])
    tensors = {"z": torch.eye(4, 3), "y": y, "w": weights}
    call = "nl.cross_entropy(y, nl.Logits(z), class_weight=w, reduction='mean')"
    whole = as_on_an_accelerator(call, tensors, "z", None, (), "portable")
    for found in ranks.run(
        2, as_on_an_accelerator, call, tensors, "z", {"z": [0]}, (2,), "portable"
    ):
        assert found.results[0].isnan() and found.gradients["z"][:3].isfinite().all()
        torch.testing.assert_close(found.gradients, whole.gradients, equal_nan=True)


@pytest.mark.parametrize("weight", [1e-50, 1e38])
def test_a_mean_of_sharded_rows_takes_weights_of_any_size(weight):
    z = torch.arange(48.0).view(8, 6).sin()
    tensors = {"z": z, "y": torch.arange(8) % 6, "w": weight * z[:, 0].double().abs()}
    call = "nl.cross_entropy(y, nl.Logits(z), sample_weight=w, reduction='mean')"
    found = assert_as_one_process((2,), {"z": [0]}, call, tensors, "z")
    assert 1 < found.results[0] < 3


def test_a_rank_with_no_columns_of_a_binary_head_keeps_in_step():
    tensors = {"h": torch.eye(5, 3), "w": torch.eye(4, 3), "y": torch.eye(5, 4)}
    call = "nl.binary_cross_entropy(nl.Labels(y, ignore=-100), nl.Linear(h, w), reduction='sum')"
    assert_as_one_process((3,), {"w": [0]}, call, tensors, "hw")


@pytest.mark.parametrize("axes", [{"y": [0], "w": [0], "z": [0]}, {"y": [None], "z": [1]}])
def test_labels_and_weights_that_are_sharded_may_have_named_classes(axes):
    call = "nl.cross_entropy(nl.Labels(y, classes=[7, 5]), nl.Logits(z), sample_weight=w)"
    y, w = torch.tensor([5, 7, 7, 5, 9]), torch.tensor([1.0, 2, 1, 1, 0])
    tensors = {"y": y, "w": w, "z": torch.tensor([0.2, 0.8]).log().repeat(5, 1)}
    expected = -w * torch.tensor([0.8, 0.2, 0.2, 0.8, 1]).log()
    for found in ranks.run(2, make, call, tensors, "", axes, (2,)):
        torch.testing.assert_close(found.results[0], expected)
    arguments = call, tensors | {"w": w + 1}, "", axes, (2,)
    assert_all_raise(2, ValueError, "label 9 in row 4", make, *arguments)


def test_on_an_accelerator_every_rank_refuses_an_unknown_name():
    call = "nl.cross_entropy(nl.Labels([*'abaz'], classes=[*'ab']), nl.Logits(z), reduction='sum')"
    arguments = call, {"z": torch.zeros(4, 2)}, "", {"z": [0]}, (2,), "portable"
    assert_all_raise(2, ValueError, "'z' in row 3", as_on_an_accelerator, *arguments)


def labels_of_its_own_on_an_accelerator():
    with mock.patch.object(devices, "is_host", return_value=False):
        return labels_of_its_own(2).to_local().isnan().tolist()


def test_on_an_accelerator_a_row_whose_labels_differ_is_nan():
    assert ranks.run(2, labels_of_its_own_on_an_accelerator) == [[False, True]] * 2


def a_fault_on_one_rank():
    fault = MemoryError("full") if torch.distributed.get_rank() else None
    with mock.patch("natloss._engine.tensors.evaluate", return_value=[], side_effect=fault):
        nl.entropy(nl.Logits(placed(torch.zeros(2, 4), ranks.mesh(2), [0])))


def a_mesh_out_of_order():
    nl.entropy(nl.Logits(placed(torch.zeros(2, 4), DeviceMesh("cpu", [1, 0]), [1])))


def a_partial_sum():
    nl.entropy(nl.Logits(DTensor.from_local(torch.zeros(2, 3), ranks.mesh(2), [Partial()])))


def two_meshes():
    z = torch.zeros(4, 4)
    nl.kl_divergence(*(nl.Logits(placed(z, ranks.mesh(*s), [1] * len(s))) for s in [(4,), (2, 2)]))


def uneven_shards(**whole):
    own = torch.zeros(2, 3 + 2 * torch.distributed.get_rank())
    nl.entropy(nl.Logits(DTensor.from_local(own, ranks.mesh(2), [Shard(1)], **whole)))


def uneven_shards_of_a_given_shape():
    uneven_shards(shape=torch.Size([2, 8]), stride=(8, 1))


def labels_of_its_own(last):
    y = [0, last if torch.distributed.get_rank() else 1]
    return nl.cross_entropy(y, nl.Logits(placed(torch.zeros(2, 4), ranks.mesh(2), [1])))


def a_parameter_of_fsdp2():
    layer = fully_shard(torch.nn.Linear(3, 8), mesh=ranks.mesh(2))
    own_labels = torch.arange(4) + torch.distributed.get_rank()
    nl.cross_entropy(own_labels, nl.Linear(torch.randn(4, 3), layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("count", "call", "words"),
    [
        (2, [a_partial_sum], "p is placed as Partial(sum) on mesh dimension 0"),
        (2, [a_fault_on_one_rank], "rank 1 holds, MemoryError: full"),
        (2, [a_mesh_out_of_order], "List them in rising order"),
        (4, [two_meshes], "Put them on one mesh"),
        (2, [uneven_shards], "shape (2, 6) on rank 0, but (2, 10) on rank 1"),
        (2, [uneven_shards_of_a_given_shape], "Cut the shards as torch.chunk does"),
        (2, [labels_of_its_own, 4], "rank 1 holds, label 4 in row 1 of p"),
        (2, [labels_of_its_own, 2], "row 1 of the batch has another label"),
        (2, [a_parameter_of_fsdp2], "An FSDP2 parameter only looks like a shard of the classes"),
    ],
)
def test_ranks_that_were_set_up_wrongly(count, call, words):
    assert_all_raise(count, ValueError, words, *call)
