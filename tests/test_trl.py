"""`fuse` under TRL's real trainers, against TRL's own head."""

import copy
import pickle

import datasets
import peft
import pytest
import torch
import trl
from language_models import assert_same_gradients, batch, prose, tiny, tokenizer
from marks import thorough_if

from natloss.transformers import _trl, fuse, unfuse

pytestmark = pytest.mark.skipif(
    trl.__version__.startswith("0."), reason="transformers 4.56.0 allows no TRL with a fused head"
)
FIELDS = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")
PROMPTS, GOOD, BAD = ([prose(2 + k % 3, seed + k) for k in range(4)] for seed in (0, 10, 20))
COMPLETIONS = {"prompt": PROMPTS, "completion": GOOD}
SAMPLING = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.7}
#: For each trainer, its data and its options.
TRAINERS = {
    "SFT": (COMPLETIONS, {}),
    "DPO": ({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}, {"use_weighting": True}),
    "KTO": (COMPLETIONS | {"label": [True, False] * 2}, {}),
    "GRPO": ({"prompt": PROMPTS}, SAMPLING | {"num_iterations": 2}),
    "RLOO": ({"prompt": PROMPTS}, SAMPLING | {"beta": 0.0}),
}


def reward(completion_ids, **others):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    def make(name, model, peft_config=None, **changes):
        data, options = TRAINERS[name]
        config = getattr(trl, f"{name}Config")(
            str(tmp_path),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=2,
            logging_steps=1,
            optim="sgd",
            learning_rate=0.05,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            **{"bf16": False} | options | changes,
        )
        others = {"reward_funcs": reward} if "num_generations" in options else {}
        if name in ("DPO", "KTO") and not peft_config:
            others["ref_model"] = tiny(seed=1)
        return getattr(trl, f"{name}Trainer")(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=copy.deepcopy(tokenizer()),
            peft_config=peft_config,
            **others,
        )

    # Trainer sets this for the whole process.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("CI", "1")  # or TRL reports each trainer to its makers
    return make


def trained(trainer):
    """What a trainer logs at each step, but for times, and how far it moves each parameter."""
    start = {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
    trainer.train()
    logs = trainer.state.log_history[:-1]
    timed = ("time", "second", "perf/")
    logs = [{k: v for k, v in log.items() if not any(t in k for t in timed)} for log in logs]
    return logs, {name: p.detach() - start[name] for name, p in trainer.model.named_parameters()}


def with_trl_head(model, **options):
    trl.trainer.add_fused_lm_head(model, **{"outputs": FIELDS} | options)
    return model


def assert_answers_like(fused, plain, **options):
    def answer(model):
        model.zero_grad()
        output = model(**batch(), fused_lm_head=True, **options)
        (output.loss + (output.log_probs * output.entropy).mean()).backward()
        return output, dict(enumerate(p.grad for p in model.parameters()))

    (found, gradients), (expected, expected_gradients) = answer(fused), answer(plain)
    assert type(found) is type(expected)
    torch.testing.assert_close(dict(found), dict(expected))
    assert_same_gradients(gradients, expected_gradients)


@pytest.fixture
def scored(monkeypatch):
    """Lists the type of the features in each call that natloss scores."""
    types, summarize = [], _trl.summarize
    monkeypatch.setattr(
        _trl, "summarize", lambda y, q: types.append(q._array.dtype) or summarize(y, q)
    )
    return types


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("has_lora", [False, True])
@thorough_if(lambda name, has_lora: (name, has_lora) not in [("SFT", 0), ("DPO", 1), ("GRPO", 0)])
def test_a_trainer_logs_and_learns_the_same(name, has_lora, make_trainer, scored):
    def make():
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return make_trainer(name, tiny(), lora if has_lora else None)

    expected_logs, expected_moves = trained(make())
    fuse((trainer := make()).model)
    scored.clear()
    logs, moves = trained(trainer)
    assert len(scored) >= 4 and len(logs) == 2 and "entropy" in logs[0]
    assert logs == [pytest.approx(log, rel=1e-4, abs=1e-5) for log in expected_logs]
    assert_same_gradients(moves, expected_moves, 1e-3)


def test_fusing_before_the_trainer_warns_once_and_fusing_again_mends_it(make_trainer, scored):
    trainer = make_trainer("SFT", fuse(tiny()), bf16=True)
    with pytest.warns(UserWarning, match=r"not in use.*fuse\(trainer.model\)") as caught:
        trainer.train()
    assert len(caught) == 1 and not scored
    fuse(trainer.model)
    scored.clear()
    trainer.train()
    assert scored == [torch.bfloat16] * 4


def test_a_loss_from_full_logits_warns_though_natloss_gives_the_metrics(make_trainer):
    with pytest.warns(FutureWarning, match="label_smoothing_factor"):
        trainer = make_trainer("SFT", tiny(), label_smoothing_factor=0.1)
    fuse(trainer.model)
    with pytest.warns(UserWarning, match="not in use.*label_smoothing_factor"):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "temperature", "options"),
    [
        ("llama", 1.0, {"num_items_in_batch": 40, "shift_labels": batch(5)["labels"]}),
        ("gemma2", 0.7, {}),
        ("cohere", 2 / 3, {}),
        ("minicpm3", 1.0, {}),
        ("phi", 1.3, {}),
        ("mixtral", 1.0, {"router_aux_loss_coef": 0.5}),
    ],
)
def test_every_field_and_gradient_is_trl_s(kind, temperature, options, scored):
    fused, plain = (with_trl_head(tiny(kind), temperature=temperature).eval() for _ in range(2))
    assert_answers_like(fuse(fused), plain, **options)
    assert len(scored) == 2  # the trial, and this call


def test_a_batch_with_no_labels_has_a_loss_of_zero():
    model, inputs = fuse(with_trl_head(tiny())), batch()
    output = model(**inputs | {"labels": torch.full((3, 11), -100)}, fused_lm_head=True)
    output.loss.backward()
    assert not any(value.any() for value in output.values())
    assert not any(p.grad.any() for p in model.parameters())


# torch.compile hides these warnings of its own, unless warnings are errors.
@pytest.mark.filterwarnings("ignore:.*Function.> should not be instantiated")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_torch_compile_takes_the_body_once(scored):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs = []
    model, plain = (with_trl_head(tiny(num_hidden_layers=1)) for _ in range(2))
    model = torch.compile(fuse(model), backend=backend)
    assert_answers_like(model, plain)
    count = len(graphs)
    assert_answers_like(model, plain)
    assert len(scored) == 3 and len(graphs) == count and any("silu" in code for code in graphs)


def test_each_new_head_can_be_fused_and_unfused(scored):
    model = fuse(tiny())
    for temperature in (0.5, 2.0):
        fuse(fuse(with_trl_head(model, temperature=temperature)))
        scored.clear()
        assert_answers_like(model, with_trl_head(tiny(), temperature=temperature))
        assert model(**batch()).logits is None and len(scored) == 1
    assert b"natloss." not in pickle.dumps(model)
    assert_answers_like(unfuse(model), with_trl_head(tiny(), temperature=2.0))
    assert model(**batch()).logits is not None and len(scored) == 1


def test_what_only_trl_s_head_takes_is_left_to_it_with_one_warning():
    model, plain = fuse(with_trl_head(tiny())), with_trl_head(tiny())
    support = torch.stack([batch()["input_ids"], torch.zeros(3, 11, dtype=torch.long)], dim=-1)
    with pytest.warns(UserWarning, match="not in use.*support_ids"):
        assert_answers_like(model, plain, support_ids=support)
    assert_answers_like(model, plain, support_ids=support)


def test_a_head_that_natloss_would_not_match_is_refused(monkeypatch):
    model = with_trl_head(tiny("gemma2"))
    model.config.final_logit_softcapping = 30.0
    with pytest.raises(ValueError, match="does not cap its logits as the model does"):
        fuse(model)
    monkeypatch.setattr(_trl, "_temperature", lambda probe, tail: 1.01)
    with pytest.raises(ValueError, match="TRL's head differs by"):
        fuse(with_trl_head(tiny()))
    monkeypatch.setattr(_trl, "_FIELDS", _trl._FIELDS - {"entropy"})
    with pytest.raises(ValueError, match="returns entropy, which natloss does not"):
        fuse(with_trl_head(tiny()))
