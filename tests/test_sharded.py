"""DTensors in real processes give what whole tensors give in one."""

import math

import pytest
import torch
from sharding import assert_as_one_process
from torch.distributed.tensor import Replicate, Shard

BATCH, WIDTH = (5, 4), 6
SCORES = ("z", "t", "probs", "counts")
BY_ROW = (*SCORES, "h", "g", "y", "s")


def inputs(classes=11, dtype=torch.float64, batch=BATCH):
    generator = torch.Generator().manual_seed(classes)

    def normal(*shape):
        """In eighths, so that every product is exact in any order."""
        return ((8 * torch.randn(shape, generator=generator)).round() / 8).to(dtype)

    y = torch.randint(classes, batch, generator=generator)
    y.view(-1)[1::5] = -100
    return {
        **{name: 2 * normal(*batch, classes) for name in "zt"},
        **{name: normal(*batch, WIDTH) for name in "hg"},
        **{name: normal(classes, WIDTH) for name in "WV"},
        "probs": 1.01 * normal(*batch, classes).softmax(-1),
        "counts": normal(*batch, classes).abs() + (torch.arange(classes) == 0),
        "b": normal(classes),
        "y": y,
        "s": normal(*batch).relu(),
        "w": normal(classes).relu() + (torch.arange(classes) == 1),
    }


def layout(*roles):
    """Each dimension of the mesh splits the classes, an axis of the rows, or nothing."""
    axes = {name: [None if role == "classes" else role for role in roles] for name in BY_ROW}
    axes |= {name: [-1 if role == "classes" else role for role in roles] for name in SCORES}
    axes |= {name: [0 if role == "classes" else None for role in roles] for name in "WVbw"}
    return {name: own for name, own in axes.items() if any(axis is not None for axis in own)}


Y, SMOOTHED = "nl.Labels(y, ignore=-100)", "nl.Labels(y, ignore=-100, smoothing=0.2)"
CAPPED = "temperature=0.7, softcap=3.0"
CAPPED_HEAD = f"nl.Linear(h, W, b, {CAPPED})"
ALL_OPTIONS = "class_weight=w, sample_weight=s, z_loss=0.03"
#: Each call, and the tensors to differentiate by.
CALLS = {
    f"nl.cross_entropy({Y}, nl.Logits(z))": "z",
    f"nl.cross_entropy({Y}, nl.Linear(h, W, b), reduction='mean')": "h W b",
    f"nl.cross_entropy({Y}, nl.Logits(z, {CAPPED}), {ALL_OPTIONS}, reduction='mean')": "z",
    f"nl.cross_entropy({SMOOTHED}, {CAPPED_HEAD}, {ALL_OPTIONS}, reduction='mean')": "h W",
    f"nl.cross_entropy({SMOOTHED}, nl.Logits(z), reduction='sum', base=2)": "z",
    f"nl.cross_entropy(nl.Logits(t), nl.Logits(z), {ALL_OPTIONS}, reduction='mean')": "t z",
    "nl.cross_entropy(probs, nl.Linear(h, W), class_weight=w, reduction='mean')": "probs h",
    "nl.entropy(nl.Linear(h, W, b), sample_weight=s, reduction='mean')": "W",
    f"nl.entropy(nl.Logits(z, {CAPPED}), base=2)": "z",
    f"nl.summarize({Y}, {CAPPED_HEAD})": "h W b",
    f"nl.kl_divergence(nl.Linear(g, V), {CAPPED_HEAD}, reduction='mean')": "g V h W b",
    f"nl.kl_divergence(nl.Linear(g, V, {CAPPED}), nl.Logits(z), sample_weight=s)": "g V",
    "nl.decompose(nl.Counts(counts), nl.Logits(z), reduction='mean')": "counts z",
    f"nl.decompose({Y}, nl.Logits(z))": "z",
    f"nl.log_likelihood({Y}, nl.Logits(z), reduction='sum')": "z",
    f"nl.pmf({Y}, nl.Logits(z))": "z",
    f"nl.perplexity({Y}, nl.Linear(h, W))": "h",
    "drop_ins.cross_entropy(z.movedim(-1, 1), y, w, label_smoothing=0.1)": "z",
    "drop_ins.CrossEntropyLoss(reduction='none')(z.movedim(-1, 1), y)": "z",
}
MESHES = {
    "classes in 2": ((2,), layout("classes")),
    "classes in 3": ((3,), layout("classes")),
    "rows in 3": ((3,), layout(0)),
    "rows by classes": ((2, 2), layout(1, "classes")),
}
LOSS, HEAD_LOSS, _, WITH_OPTIONS, *_ = CALLS
SUMMARY, HEADS_KL = list(CALLS)[9:11]
SOFT_LOSS = list(CALLS)[5]
MAIN_CALLS = [LOSS, HEAD_LOSS, WITH_OPTIONS, SOFT_LOSS, SUMMARY, HEADS_KL]


def check(shape, axes, call, tensors, **options):
    return assert_as_one_process(shape, axes, call, tensors, CALLS[call].split(), **options)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("call", CALLS)
def test_every_measure_and_option(call, mesh):
    check(*MESHES[mesh], call, inputs())


@pytest.mark.parametrize("call", [LOSS, HEAD_LOSS, SUMMARY, HEADS_KL])
def test_on_the_cpu_kernels(call):
    check(*MESHES["classes in 3"], call, inputs(dtype=torch.float32), backend="")


@pytest.mark.parametrize("call", [LOSS, HEAD_LOSS, HEADS_KL])
def test_half_precision_is_rounded_once(call):
    tensors = inputs(dtype=torch.bfloat16)
    tensors["W"] += 64  # it cancels in the features' gradient, but only over all the shards
    found = check(*MESHES["classes in 3"], call, tensors)
    assert found.results[0].dtype == torch.float32


@pytest.mark.parametrize("call", MAIN_CALLS)
@pytest.mark.parametrize(
    ("shape", "roles"),
    [
        ((2, 2), ("classes", "classes")),
        ((2, 2), ("classes", None)),
        ((2, 2), (0, 0)),
        ((2, 2), (1, 0)),
    ],
)
def test_other_meshes(shape, roles, call):
    check(shape, layout(*roles), call, inputs())


@pytest.mark.parametrize("call", MAIN_CALLS)
@pytest.mark.parametrize("classes", [1, 4])
def test_an_empty_shard_of_the_classes(classes, call):
    tensors = inputs(classes)
    if classes == 1:  # where a gradient cancels to 0, and has no size to measure an error by
        assert_as_one_process(*MESHES["classes in 3"], call, tensors)
    else:
        check(*MESHES["classes in 3"], call, tensors)


@pytest.mark.parametrize("call", MAIN_CALLS)
@pytest.mark.parametrize(("mesh", "batch"), [("rows in 3", (4, 3)), ("rows by classes", (6, 1))])
def test_a_rank_with_no_rows(mesh, batch, call):
    check(*MESHES[mesh], call, inputs(batch=batch))


@pytest.mark.parametrize("call", MAIN_CALLS)
@pytest.mark.parametrize("mesh", ["rows in 3", "rows by classes"])
def test_a_rank_with_no_counted_rows_reads_none(mesh, call):
    tensors = inputs()
    skipped = (slice(0, 2),) if mesh == "rows in 3" else (slice(None), slice(0, 2))
    tensors["y"][skipped], tensors["s"][skipped] = -100, 0
    if call != HEADS_KL:
        tensors["z"][skipped] = tensors["h"][skipped] = math.nan
    found = check(*MESHES[mesh], call, tensors)
    assert all(part.isfinite().all() for part in (*found.results, *found.gradients.values()))


@pytest.mark.parametrize("mesh", MESHES)
def test_a_mean_of_nothing_is_nan_with_no_gradient(mesh):
    found = check(*MESHES[mesh], HEAD_LOSS, inputs() | {"y": torch.full(BATCH, -100)})
    assert found.results[0].isnan()
    assert not any(gradient.any() for gradient in found.gradients.values())


@pytest.mark.parametrize("backend", ["", "portable"])
@pytest.mark.parametrize("call", [LOSS, SUMMARY])
def test_a_wholly_masked_shard(call, backend):
    tensors = inputs(dtype=torch.float32)
    tensors["z"][..., 4:8] = tensors["b"][4:8] = -math.inf
    found = check(*MESHES["classes in 3"], call, tensors, backend=backend)
    is_masked = (tensors["y"] >= 4) & (tensors["y"] < 8)
    assert is_masked.any() and torch.equal(found.results[0].isinf(), is_masked)


@pytest.mark.parametrize("backend", ["", "portable"])
@pytest.mark.parametrize("call", [LOSS, "nl.kl_divergence(nl.Logits(t), nl.Logits(z))"])
def test_an_undefined_row_is_nan_on_every_shard(call, backend):
    tensors = inputs(dtype=torch.float32)
    z = tensors["z"]
    z[0, 0, 9], z[0, 2, 1], z[0, 3] = math.nan, math.inf, -math.inf
    z[0, 0, :4] = -math.inf
    found = assert_as_one_process(*MESHES["classes in 3"], call, tensors, ["z"], backend)
    assert found.results[0].isnan().sum() == 3 and found.gradients["z"][0, 0].isnan().all()


@pytest.mark.parametrize("mesh", ["classes in 2", "rows in 3"])
def test_an_undefined_truth_does_not_reach_other_rows_through_the_mean(mesh):
    tensors = inputs()
    tensors["t"][0, 0, 0], tensors["s"][0, 0] = math.nan, 1
    found = assert_as_one_process(*MESHES[mesh], SOFT_LOSS, tensors, ["z"])
    assert found.results[0].isnan() and found.gradients["z"].isnan().sum() == 11


def test_an_undefined_row_has_no_top_class():
    z = torch.tensor([[0, 1, 0, math.nan], [0, 0, math.inf, 0], [-math.inf] * 4, [0, 0, 0, 1]])
    found = assert_as_one_process((2,), {"z": [1]}, "nl.summarize([0] * 4, nl.Logits(z))", {"z": z})
    assert found.results[3].tolist() == [-1, -1, -1, 3]


def test_a_finite_mask_stays_finite_under_a_temperature():
    z = torch.tensor([[0, 1, torch.finfo().min, torch.finfo().min]])
    call = "nl.cross_entropy([3], nl.Logits(z, temperature=0.5))"
    assert assert_as_one_process((2,), {"z": [1]}, call, {"z": z}, "z").results[0].isfinite()


def test_a_rank_whose_classes_all_weigh_0_still_adds_its_z_loss():
    tensors = inputs()
    tensors["y"][:2], tensors["w"][0] = 0, 0
    call = f"nl.cross_entropy({Y}, nl.Logits(z), {ALL_OPTIONS}, reduction='mean')"
    assert_as_one_process(*MESHES["rows in 3"], call, tensors, ["z"])


@pytest.mark.parametrize("mesh", ["classes in 2", "rows in 3"])
def test_the_drop_in_takes_negative_class_weights(mesh):
    tensors = inputs()
    tensors["w"] -= 0.25
    call = "drop_ins.cross_entropy(z.movedim(-1, 1), y, w, label_smoothing=0.1)"
    check(*MESHES[mesh], call, tensors)


def test_a_row_whose_upstream_gradient_is_0_gets_0():
    tensors = inputs()
    tensors["z"][0] = math.nan
    factors = [(torch.arange(5) > 0)[:, None].double()]
    found = check(*MESHES["classes in 2"], LOSS, tensors, factors=factors)
    assert found.gradients["z"].isfinite().all()


def test_the_top_class_is_the_first_of_a_tie_across_shards():
    z = torch.tensor([[0.0, 1, 0, 1, 1, 0], [0, 0, 0, 2, 2, 0], [0, 0, 0, 0, 0, 3]])
    call, tensors = "nl.summarize([0, 0, 0], nl.Logits(z))", {"z": z}
    found = assert_as_one_process((3,), {"z": [1]}, call, tensors)
    assert found.results[3].tolist() == [1, 3, 5]


@pytest.mark.parametrize("call", [WITH_OPTIONS, SOFT_LOSS, HEADS_KL])
@pytest.mark.parametrize("others", ["plain", "replicated"])
def test_tensors_beside_a_shard_count_as_replicated(others, call):
    """Each rank takes its own part of them, and their gradients are summed."""
    shape, axes = MESHES["rows by classes"]
    beside = {name: [None, None] for name in inputs() if others == "replicated"}
    check(shape, beside | {name: axes[name] for name in "zWh"}, call, inputs())


@pytest.mark.parametrize("mesh", ["classes in 3", "rows by classes"])
@pytest.mark.parametrize(
    ("call", "wrt"),
    [
        ("nl.kl_divergence(nl.Logits(t[0, 0]), nl.Logits(z), reduction='sum')", "t z"),
        ("nl.kl_divergence(nl.Linear(g[:, :1], V), nl.Logits(z), sample_weight=s[:1])", "g V z"),
        ("nl.entropy(nl.Logits(z.movedim(-1, 0), axis=0), sample_weight=s.numpy() > 0)", "z"),
        ("nl.cross_entropy(nl.Labels(y + 9, classes=range(9, 20), ignore=-91), nl.Logits(z))", "z"),
    ],
)
def test_broadcasts_axes_and_arrays(call, wrt, mesh):
    shape, axes = MESHES[mesh]
    assert_as_one_process(shape, {name: axes[name] for name in "zV"}, call, inputs(), wrt.split())


@pytest.mark.parametrize("q", ["nl.Logits(b)", "nl.Linear(h[0, 0], W)"])
@pytest.mark.parametrize("y", ["3", "[[1, 10], [4, 4]]"])
def test_one_distribution_serves_any_labels(y, q):
    wrt = ["b"] if "Logits" in q else ["h", "W"]
    assert_as_one_process(*MESHES["classes in 2"], f"nl.log_likelihood({y}, {q})", inputs(), wrt)


@pytest.mark.parametrize(
    ("call", "wrt"),
    [
        ("nl.js_divergence(probs, nl.Counts(counts), reduction='mean')", "probs counts"),
        ("nl.log_softmax(z)", "z"),
        ("nl.expectation(b, probs)", "b probs"),
        ("nl.binary_cross_entropy(probs, nl.Linear(h, W), pos_weight=w, reduction='mean')", "h W"),
        ("drop_ins.cross_entropy(z.movedim(-1, 1), probs.movedim(-1, 1), w)", "z"),
        ("drop_ins.binary_cross_entropy_with_logits(z, probs, counts)", "z"),
    ],
)
def test_sharded_rows_serve_every_measure(call, wrt):
    assert_as_one_process(*MESHES["rows in 3"], call, inputs(), wrt.split())


def test_a_binary_measure_may_be_sharded_on_any_axis():
    call = "nl.binary_cross_entropy(probs, nl.Linear(h, W, b), pos_weight=w, reduction='mean')"
    assert_as_one_process(*MESHES["rows by classes"], call, inputs(), ["h", "W", "b"])


def test_results_are_sharded_as_the_rows_and_replicated_over_the_classes():
    by_row, mean = (
        check(*MESHES["rows by classes"], call, inputs()) for call in (SUMMARY, HEAD_LOSS)
    )
    assert by_row.placements == [(Shard(1), Replicate())] * 4
    assert mean.placements == [(Replicate(), Replicate())]
