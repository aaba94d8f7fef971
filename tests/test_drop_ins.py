"""`natloss.torch` against torch itself."""

import inspect
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from marks import thorough_if
from torch.nn import functional

import natloss.torch as drop_in

pytestmark = pytest.mark.usefixtures("tensor_backend")

CLASSES = 4
REDUCTIONS = ["none", "sum", "mean"]
CE, BCE = "cross_entropy", "binary_cross_entropy_with_logits"


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def assert_as_torch(name, logits, target, **options):
    found = []
    for library in (drop_in, functional):
        inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in (logits, target)]
        loss = getattr(library, name)(*inputs, **options)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        found.append([loss, *torch.autograd.grad(loss, wanted, random(*loss.shape, seed=9))])
    if found[1][0].isnan().all():  # nothing is counted, and torch's gradient may be NaN too
        found[1][1:] = [torch.zeros_like(gradient) for gradient in found[1][1:]]
    torch.testing.assert_close(
        *found, rtol=1e-11, atol=1e-14, equal_nan=True, msg=lambda text: f"{text}\n{options}"
    )


SHAPES = [
    (CLASSES,),
    (7, CLASSES),
    (3, CLASSES, 5),
    (2, CLASSES, 3, 2),
    (0, CLASSES),
    (CLASSES,) * 2,
]
WEIGHTS = [None, random(CLASSES).abs(), torch.tensor([0, 1, -0.5, 3.0], dtype=torch.float64)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ignore_index", [-100, 2])
@thorough_if(lambda backend, shape: backend == "portable" and shape != (7, 4))
def test_cross_entropy_of_class_indices(shape, ignore_index):
    batch = shape[:1] + shape[2:] if len(shape) > 1 else ()
    target = (torch.arange(math.prod(batch)).reshape(batch) + 1) % (CLASSES + 1)
    target[target == CLASSES] = ignore_index
    for weight, reduction, smoothing, y in itertools.product(
        WEIGHTS, REDUCTIONS, [0.0, 0.2, 1.0], [target, torch.full(batch, ignore_index)]
    ):
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        assert_as_torch(CE, random(*shape), y, ignore_index=ignore_index, **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_cross_entropy_takes_soft_targets_as_given(shape):
    noise = random(*shape, seed=1)
    targets = [noise.softmax(min(1, len(shape) - 1)), noise.relu(), noise]
    for weight, reduction, smoothing, target in itertools.product(
        WEIGHTS, REDUCTIONS, [0.0, 0.2, 1.0], targets
    ):
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        assert_as_torch(CE, random(*shape), target, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_odd_shapes_and_types_that_torch_takes(reduction):
    one_row, label = random(CLASSES), torch.tensor([2])  # older releases take only label[0]
    torch.testing.assert_close(
        drop_in.cross_entropy(one_row, label, reduction=reduction),
        functional.cross_entropy(one_row, label[0], reduction=reduction),
    )
    assert_as_torch(CE, random(3, CLASSES), torch.tensor([2, 0, 1]).byte(), reduction=reduction)
    assert_as_torch(CE, random(3, 1), torch.zeros(3).long(), reduction=reduction)
    assert_as_torch(CE, random(2, 200), random(2, 200, seed=1), reduction=reduction)


@pytest.mark.parametrize("shape", [(), (5,), (3, 5), (2, 3, 5), (0, 5)])
def test_binary_cross_entropy(shape):
    noise, last = random(*shape, seed=1), shape[-1:]
    targets = [(noise > 0).double(), noise.sigmoid(), 2 * noise]
    weights = [None, random(), random(*last, seed=2).relu(), random(*shape, seed=3)]
    for weight, pos_weight, reduction, target in itertools.product(
        weights, weights, REDUCTIONS, targets
    ):
        options = {"weight": weight, "pos_weight": pos_weight, "reduction": reduction}
        assert_as_torch(BCE, 3 * random(*shape), target, **options)


@pytest.mark.parametrize("name", [CE, BCE])
@pytest.mark.parametrize("legacy", [{"size_average": False}, {"reduce": False}, {"reduce": True}])
def test_the_deprecated_arguments(name, legacy):
    with pytest.warns(UserWarning, match="deprecated"):
        assert_as_torch(name, random(3, CLASSES), random(3, CLASSES).sigmoid(), **legacy)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("logits_type", FLOATS)
def test_the_result_has_torchs_type(logits_type, autocast):
    logits = random(3, CLASSES).to(logits_type)
    calls = [(CE, torch.tensor([0, 1, 2]))]
    calls += [(name, random(3, CLASSES).sigmoid().to(t)) for name in (CE, BCE) for t in FLOATS]
    for (name, target), reduction in itertools.product(calls, REDUCTIONS):
        with torch.autocast("cpu", enabled=autocast):
            found, expected = (
                getattr(library, name)(logits, target, reduction=reduction)
                for library in (drop_in, functional)
            )
        torch.testing.assert_close(found, expected, rtol=0.03, atol=0.01)


@pytest.mark.parametrize("name", [CE, BCE, "CrossEntropyLoss", "BCEWithLogitsLoss"])
def test_the_signature_is_torchs(name):
    def spelled(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    original = getattr(functional if name.islower() else torch.nn, name)
    assert spelled(getattr(drop_in, name)) == spelled(original)


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("CrossEntropyLoss", {"ignore_index": 1, "label_smoothing": 0.1}, torch.tensor([0, 1, 3])),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS[1] + 1}, random(3, CLASSES).sigmoid()),
    ],
)
def test_the_modules(name, options, target):
    own, original = (
        getattr(library, name)(WEIGHTS[1], reduction="sum", **options)
        for library in (drop_in, torch.nn)
    )
    own = pickle.loads(pickle.dumps(own))
    own.load_state_dict(original.state_dict())
    torch.testing.assert_close(
        own(random(3, CLASSES), target), original(random(3, CLASSES), target)
    )
    confident = torch.tensor([-50.0, 50, -50, -50], dtype=torch.float64)
    assert (
        own(confident.roll(1), torch.tensor(2) if target.ndim == 1 else torch.eye(4)[2].double())
        > 0
    )


@pytest.mark.also_on_gpu
def test_where_torch_gives_nan_for_a_defined_value():
    masked, soft = torch.tensor([[2, 0, -math.inf]]), torch.tensor([[0.75, 0.25, 0]])
    infinite, sure = torch.tensor([-math.inf, math.inf]), torch.tensor([0.0, 1.0])
    junk, unweighted = torch.tensor([0, math.nan]), {"weight": torch.tensor([1.0, 0])}
    for name, logits, target, options, expected in (
        (CE, masked, soft, {}, 0.626928),
        (BCE, infinite, sure, {}, 0),
        (BCE, junk, sure, unweighted, math.log(2) / 2),
    ):
        assert getattr(functional, name)(logits, target, **options).isnan()
        assert getattr(drop_in, name)(logits, target, **options) == pytest.approx(expected)


@pytest.mark.also_on_gpu
def test_an_ignored_row_that_holds_nan_has_a_gradient_of_zero():
    logits = torch.tensor([[2, 0], [math.nan, 0]], requires_grad=True)
    for library, is_clean in ((drop_in, True), (functional, False)):
        (found,) = torch.autograd.grad(
            library.cross_entropy(logits, torch.tensor([0, -100])), logits
        )
        assert (found[1] == 0).all() == is_clean


@pytest.mark.also_on_gpu
def test_a_confident_one_hot_target_has_the_gradient_of_its_label():
    logits = torch.tensor([[25.0, 0.0]], requires_grad=True)
    for target in (torch.tensor([0]), torch.tensor([[1.0, 0.0]])):
        (found,) = torch.autograd.grad(drop_in.cross_entropy(logits, target), logits)
        assert found[0].tolist() == pytest.approx([-math.exp(-25), math.exp(-25)], rel=1e-6, abs=0)


@pytest.mark.parametrize("ignore_index", [torch.tensor(1), np.int64(1)])
def test_ignore_index_may_be_any_integer(ignore_index):
    assert_as_torch(CE, random(3, CLASSES), torch.tensor([0, 1, 2]), ignore_index=ignore_index)


def test_one_weight_may_stay_on_the_cpu():
    logits, weight = torch.ones(3, device="meta"), torch.tensor(2.0)
    assert drop_in.BCEWithLogitsLoss(weight, pos_weight=weight)(logits, logits).is_meta


def test_a_half_precision_mean_does_not_overflow():
    logits, target = torch.zeros(100_000, 4, dtype=torch.float16), torch.zeros(100_000).long()
    assert drop_in.cross_entropy(logits, target) == torch.tensor(math.log(4)).half()


Z, Y = random(3, CLASSES), torch.tensor([0, 1, 2])
ce, bce = drop_in.cross_entropy, drop_in.binary_cross_entropy_with_logits
BAD_CALLS = {
    r"label 4 in row 1 of target is outside 0\.\.3.*ignore_index=4": lambda: ce(Z, Y * 4),
    r"target has shape \(2,\).*indices of shape \(3,\)": lambda: ce(Z, Y[1:]),
    r"target\.long\(\)": lambda: ce(Z, Y.float()),
    r"must hold probabilities": lambda: ce(Z, Z.long()),
    r"the logits come first": lambda: ce(Y, Z),
    r"input must be a tensor, not list": lambda: ce([[1.0]], Y),
    r"ignore_index needs class indices": lambda: ce(Z, Z, ignore_index=0),
    r"weight has shape \(3,\), but input has 4": lambda: ce(Z, Y, torch.ones(3)),
    r"weight requires a gradient": lambda: ce(Z, Y, torch.ones(4, requires_grad=True)),
    r"label_smoothing must be from 0 to 1": lambda: ce(Z, Y, label_smoothing=2),
    r"reduction must be": lambda: ce(Z, Y, reduction="batchmean"),
    r"ignore_index must be an integer": lambda: ce(Z, Y, ignore_index=None),
    r"no classes": lambda: ce(Z[:, :0], Y),
    r"target is on meta, but input is on cpu": lambda: ce(Z, Y.to("meta")),
    r"target has shape \(3,\), but input has shape \(3, 1\)": lambda: bce(Z[:, :1], Z[:, 0]),
    r"pos_weight, of shape \(3,\), does not broadcast": lambda: bce(Z, Z, pos_weight=Z[:, 0]),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_an_error_names_the_cause(words):
    with pytest.raises((ValueError, TypeError), match=words):
        BAD_CALLS[words]()
