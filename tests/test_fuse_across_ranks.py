"""A fused model under DDP and FSDP2, and `natloss lm` under torchrun, against one process."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import ranks
import torch
from commands import natloss
from language_models import assert_same_gradients, batch, prose, tiny, tokenizer
from marks import thorough_if
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from natloss import lm
from natloss.transformers import fuse, head

STEPS, RATE = 2, 0.1


def batch_of(rank, step):
    """Each rank has a shape of its own. The second has nothing to learn from in its last step."""
    inputs = batch(seed=10 * step + rank, rows=2 + rank, length=9 + rank)
    if (rank, step) == (1, STEPS - 1):
        inputs["labels"][:] = -100
    return inputs | {"num_items_in_batch": 20}


def model_for(layout):
    return tiny("gemma2") if layout.endswith("tied") else tiny("phi")


def sharded(model, layout, **options):
    body = model.model
    groups = {
        "head alone": [model.lm_head],
        "head with norm": [[getattr(body, "final_layernorm", None), model.lm_head]],
        "in the root, tied": [],
    }[layout]
    for part in [*body.layers, *groups, model]:
        fully_shard(part, mesh=ranks.mesh(torch.distributed.get_world_size()), **options)
    for part in model.modules():
        if isinstance(part, FSDPModule):  # in torch 2.8, gloo sums where it is asked for the mean
            part.set_force_sum_reduction_for_comms(True)
    return model


def train(model, ranks_served):
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        optimiser.zero_grad()
        for rank in ranks_served:
            output = model(**batch_of(rank, step))
            (output.loss / len(ranks_served)).backward()
        optimiser.step()
    return output.logits is None


def moves(model, layout):
    start = model_for(layout).state_dict()
    return {
        name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach() - start[name]
        for name, p in model.named_parameters()
    }


def train_on_rank(layout, fuses_first):
    model = fuse(model_for(layout)) if fuses_first else model_for(layout)
    is_ddp = layout.startswith("DDP")
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if is_ddp else sharded(model, layout)
    assert train(wrapped if fuses_first else fuse(wrapped), [torch.distributed.get_rank()])
    return moves(model, layout)


@pytest.mark.parametrize("fuses_first", [True, False])
@pytest.mark.parametrize(
    ("layout", "count"),
    [
        ("DDP, tied", 2),
        ("head alone", 2),
        ("head alone", 3),
        ("head with norm", 2),
        ("in the root, tied", 3),
    ],
)
@thorough_if(lambda count: count == 3)
def test_a_fused_model_trains_as_one_process_does(layout, count, fuses_first):
    alone = model_for(layout)
    train(alone, range(count))
    for found in ranks.run(count, train_on_rank, layout, fuses_first):
        assert_same_gradients(found, moves(alone, layout), 2e-4)


def train_in_half_precision(fuses):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(tiny("phi"), "head alone", mp_policy=policy)
    with warnings.catch_warnings():
        if not fuses:
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        assert train(fuse(model) if fuses else model, [torch.distributed.get_rank()]) == fuses
    return moves(model, "head alone")


def test_fsdp2_in_mixed_precision():
    found, expected = (ranks.run(2, train_in_half_precision, fuses)[0] for fuses in (True, False))
    assert_same_gradients(found, expected, 0.15)


def head_of_sharded_model():
    head(sharded(tiny("phi"), "head alone"), torch.zeros(2, 32))


def test_head_refuses_a_weight_that_is_only_stored_in_shards():
    for error in ranks.errors(2, head_of_sharded_model):
        assert "FSDP2 gathers its weight only while the model runs" in str(error)


def fuse_tensor_parallel_model():
    fuse(parallelize_module(tiny(), ranks.mesh(2), {"lm_head": ColwiseParallel()}))


def test_a_tensor_parallel_head_is_refused():
    for error in ranks.errors(2, fuse_tensor_parallel_model):
        assert "cannot be fused: its output layer has a hook" in str(error)


def evaluate_sharded_model():
    return lm.evaluate(sharded(tiny("phi"), "head alone"), prose(40), tokenizer=tokenizer())


def test_a_sharded_model_is_evaluated_by_its_full_logits():
    expected = lm.evaluate(tiny("phi"), prose(40), tokenizer=tokenizer()).cross_entropy
    for report in ranks.run(2, evaluate_sharded_model):
        assert report.cross_entropy == pytest.approx(expected, rel=1e-6)
        assert "Full logits" in report.notices[0]


def evaluate_on_first_rank_alone():
    model = torch.nn.parallel.DistributedDataParallel(tiny())
    if torch.distributed.get_rank() == 0:
        return lm.evaluate(model, prose(40), tokenizer=tokenizer()).cross_entropy


def test_one_rank_can_evaluate_a_ddp_model_while_the_others_wait():
    expected = lm.evaluate(tiny(), prose(40), tokenizer=tokenizer()).cross_entropy
    assert ranks.run(2, evaluate_on_first_rank_alone, timeout=60) == [expected, None]


@pytest.mark.parametrize("is_ranking", [True, False])
@thorough_if(lambda is_ranking: not is_ranking)
def test_torchrun_shares_out_the_text_and_prints_one_result(tmp_path, is_ranking):
    for seed, name in enumerate(("model", "original")):
        tiny(seed=seed).save_pretrained(tmp_path / name)
        tokenizer().save_pretrained(tmp_path / name)
    (tmp_path / "a.txt").write_text(prose(300))
    arguments = ["lm", tmp_path / "model", tmp_path / "a.txt", "--json", "--batch-size", "2"]
    arguments += ["--device", "cpu"]
    arguments += ["--reference", tmp_path / "original"]
    arguments += ["--against", tmp_path / "original"] * is_ranking
    expected = json.loads(natloss(*arguments).out)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    done = subprocess.run(
        [*launch, "-m", "natloss", *arguments],
        capture_output=True,
        text=True,
        timeout=ranks.TIMEOUT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected
