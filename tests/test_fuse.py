"""`natloss.transformers`, against each model's own results."""

import copy
import inspect
import pickle
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate.hooks
import peft
import pytest
import torch
import transformers
from language_models import ARCHITECTURES, CLASSES, assert_same_gradients, batch, step, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import natloss as nl
from natloss._engine.linear import layers
from natloss._kernels.protocol import Schedule
from natloss.transformers import fuse, head, unfuse


def assert_fused_like(fused, plain, inputs=None, **options):
    inputs = inputs or batch()
    (found, gradients), (expected, expected_gradients) = (
        step(model, inputs, **options) for model in (fused, plain)
    )
    assert found.logits is None and expected.logits is not None
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-6, abs=0)
    assert_same_gradients(gradients, expected_gradients)


def with_lora(model, *modules, **options):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=list(modules), init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def with_tail(change):
    """A Llama that does something more to its logits."""

    class Changed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, attention_mask=None, **options):
            body = self.model(input_ids=input_ids, attention_mask=attention_mask)
            logits = change(self.lm_head(body.last_hidden_state))
            loss = None if labels is None else self.loss_function(logits, labels, CLASSES)
            return transformers.modeling_outputs.CausalLMOutput(
                loss, logits, (body.last_hidden_state,)
            )

    plain = tiny()
    model = Changed(plain.config)
    model.load_state_dict(plain.state_dict())
    return model


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_loss_and_every_gradient_are_the_models_own(kind, tensor_backend):
    if "loss_function" not in inspect.getsource(type(tiny(kind)).forward):  # Mamba, in release 4
        with pytest.raises(ValueError, match="computes the loss itself"):
            fuse(tiny(kind))
        return
    assert_fused_like(fuse(tiny(kind)), tiny(kind))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_head_gives_the_models_own_logits_and_their_gradients(kind):
    def gradients(scores_of):
        model = tiny(kind).eval()
        output = model(input_ids=batch()["input_ids"], output_hidden_states=True)
        found = nl.summarize(batch()["input_ids"], scores_of(model, output))
        (found.log_prob + found.entropy).sum().backward()
        return found.log_prob, {name: p.grad for name, p in model.named_parameters()}

    found = gradients(lambda model, output: head(model, output.hidden_states[-1]))
    expected = gradients(lambda model, output: nl.Logits(output.logits))
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize(
    "change", [lambda z: 2 * torch.tanh(z * 0.4), lambda z: (3 * torch.tanh(z / 3)).float() / 0.7]
)
def test_a_scale_may_come_before_or_after_a_cap(change):
    assert_fused_like(fuse(with_tail(change)), with_tail(change))


def test_a_cap_that_no_natural_logit_reaches_is_still_found():
    model = tiny("gemma2", final_logit_softcapping=30.0, initializer_range=1e-4)
    assert head(model, torch.zeros(1, 32))._softcap == pytest.approx(30, rel=1e-12)


def test_a_scale_is_found_to_full_precision_in_a_half_precision_model():
    states = torch.ones(1, 32, dtype=torch.float64)
    if "minicpm3" in ARCHITECTURES:
        scaled = head(tiny("minicpm3").bfloat16(), states)._array[0, 0]
        assert scaled == pytest.approx(12 / 32, 1e-14)
    assert head(tiny("cohere").bfloat16(), states)._temperature == pytest.approx(1 / 0.3, 1e-14)


def test_only_a_block_of_the_logits_is_made_at_a_time(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    def largest(model):
        with Largest() as mode:
            step(model, batch(rows=4, length=30))
        return mode.size

    model, made, forward = fuse(tiny("gemma2")), [], layers.Layer.forward
    monkeypatch.setattr(layers.Layer, "forward", lambda s, h: made.append(len(h)) or forward(s, h))
    monkeypatch.setattr("natloss._kernels.cpu.algebra.schedule", lambda *a, **k: Schedule(10))
    assert largest(model) == 32 * CLASSES and largest(tiny("gemma2")) == 4 * 30 * CLASSES
    assert made == [10] * 11


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": batch(5)["labels"]},
    ],
)
def test_the_options_of_the_usual_loss_apply(options):
    assert_fused_like(fuse(tiny("mixtral")), tiny("mixtral"), **options)


def test_another_label_may_be_ignored():
    inputs = batch() | {"labels": batch()["labels"].clamp(-1)}
    assert_fused_like(fuse(tiny()), tiny(), inputs, ignore_index=-1)


def test_labels_may_be_given_by_position_and_the_output_be_a_tuple():
    model, inputs = fuse(tiny()), batch()
    before = list(inspect.signature(model.forward).parameters)
    arguments = [inputs.get(name) for name in before[: before.index("labels") + 1]]
    found, expected = (each(*arguments, return_dict=False) for each in (model, tiny()))
    assert len(found) == len(expected) and found[1] is None
    torch.testing.assert_close(found[0], expected[0])


def test_other_calls_are_unchanged():
    model, plain, inputs = fuse(tiny()), tiny(), batch()
    tokens = inputs["input_ids"]
    assert torch.equal(model(tokens).logits, plain(tokens).logits)
    found, expected = model.eval()(**inputs), plain.eval()(**inputs)
    assert torch.equal(found.logits, expected.logits) and torch.equal(found.loss, expected.loss)
    written = [each.train().generate(tokens, max_new_tokens=4) for each in (model, plain)]
    assert torch.equal(*written)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)


def test_fusing_leaves_no_trace_once_undone():
    model = tiny("gpt2")
    model.transformer.drop.eval()
    names, modes, state = (
        set(vars(model)),
        [m.training for m in model.modules()],
        torch.get_rng_state(),
    )
    assert fuse(fuse(model)) is model and torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(ValueError, match="label 331 in row"):
        model(**batch() | {"labels": torch.full((3, 11), CLASSES)})
    with pytest.raises(ValueError, match=r"labels have shape \(3, 10\)"):
        model(**batch() | {"labels": batch()["labels"][:, 1:]})
    assert unfuse(unfuse(model)) is model and set(vars(model)) == names
    assert [m.training for m in model.modules()] == modes
    assert model(**batch()).logits is not None and "forward" not in vars(model.lm_head)


def test_wrappers_of_other_libraries_are_kept():
    def wrap(name):
        inner = model.forward
        model.forward = lambda **options: calls.append(name) or inner(**options)

    def is_fused():
        calls.clear()
        logits = model(**batch()).logits
        assert calls == ["later", "earlier"]
        return logits is None

    model, calls = tiny(), []
    wrap("earlier")
    fuse(model)
    wrap("later")
    assert is_fused() and not (unfuse(model) and is_fused()) and fuse(model) and is_fused()


def test_a_copy_is_fused_and_on_its_own():
    model = fuse(tiny())
    other = copy.deepcopy(model)
    other.load_state_dict(tiny(seed=3).state_dict())
    assert_fused_like(other, tiny(seed=3))
    assert all(p.grad is None for p in model.parameters())
    assert unfuse(other)(**batch()).logits is not None and model(**batch()).logits is None


def with_wrapped_forward(model):
    """As accelerate wraps it for mixed precision."""
    model.forward = types.MethodType(torch.enable_grad()(model.forward.__func__), model)
    return model


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, with_wrapped_forward])
def test_each_replica_of_data_parallel_uses_its_own_weights(then, monkeypatch):
    def doubled(tensors, devices, detach):
        """In place of copies on each GPU, and unlike the original's weights."""
        return [[tensor * (2 if tensor.requires_grad else 1) for tensor in tensors]] * len(devices)

    def parallel_step(model):
        replicas = torch.nn.parallel.replicate(model, [0, 1])
        batches = [batch(0), batch(1)]  # in threads, they would race for the global seed
        with ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(lambda k: replicas[k](**batches[k]), range(2)))
        sum(output.loss for output in outputs).backward()
        return outputs, {name: p.grad for name, p in model.named_parameters()}, replicas

    replication = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", doubled)
    model = then(fuse(tiny()))
    (found, gradients, replicas), (expected, expected_gradients, _) = map(
        parallel_step, (model, tiny())
    )
    assert [output.logits for output in found] == [None, None]
    torch.testing.assert_close([o.loss for o in found], [o.loss for o in expected])
    assert_same_gradients(gradients, expected_gradients, 1e-4)
    last = weakref.ref(replicas.pop())
    assert last() is None


def test_data_parallel_is_refused_where_a_replica_would_call_the_original():
    wrapped_later = fuse(tiny())
    wrapped_later.forward = torch.enable_grad()(wrapped_later.forward)
    for model in (wrapped_later, fuse(with_wrapped_forward(tiny()))):
        with pytest.raises(ValueError, match=r"under DataParallel.*torchrun"):
            model._replicate_for_data_parallel()
        assert unfuse(model)._replicate_for_data_parallel()._is_replica


@pytest.mark.parametrize("way", ["save_pretrained", "pickle"])
def test_a_saved_model_is_an_ordinary_one(way, tmp_path):
    model = fuse(tiny("gemma2"))
    if way == "pickle":
        loaded = pickle.loads(stored := pickle.dumps(model))
        assert b"natloss." not in stored
    else:
        model.save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert_fused_like(model, loaded)
    assert_fused_like(fuse(loaded), tiny("gemma2"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing(is_reentrant):
    model = fuse(tiny("gpt2"))
    newer = getattr(model, "activation_checkpointing_enable", None)
    (newer or model.gradient_checkpointing_enable)({"use_reentrant": is_reentrant})
    assert_fused_like(model, tiny("gpt2"))


@pytest.mark.parametrize("is_first", [False, True])
def test_lora_on_the_body(is_first):
    model = with_lora(fuse(tiny()), "q_proj") if is_first else fuse(with_lora(tiny(), "q_proj"))
    assert_fused_like(model, with_lora(tiny(), "q_proj"))


@pytest.mark.parametrize("is_first", [False, True])
def test_lora_with_a_trained_copy_of_the_head(is_first):
    def adapted(model):
        model = with_lora(model, "q_proj", modules_to_save=["lm_head"])
        model.lm_head.modules_to_save["default"].weight.data *= 2
        return model

    def assert_head_is_the_models():
        tokens = batch()["input_ids"]
        output = model(tokens, output_hidden_states=True)
        scores = head(model, output.hidden_states[-1]), nl.Logits(output.logits)
        torch.testing.assert_close(*(nl.log_likelihood(tokens, q) for q in scores))

    model, plain = adapted(fuse(tiny())) if is_first else fuse(adapted(tiny())), adapted(tiny())
    assert_fused_like(model, plain)
    assert model.lm_head.modules_to_save["default"].weight.grad.any()
    assert_head_is_the_models()
    with model.disable_adapter():
        torch.testing.assert_close(model(**batch()).loss, tiny()(**batch()).loss)
        assert_head_is_the_models()
    model.lm_head.register_forward_hook(lambda *arguments: None)
    with pytest.raises(ValueError, match="has a hook"):
        fuse(model)


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy])
def test_the_first_step_without_natloss_warns(then):
    def train(loss):
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    model, tokens = then(fuse(tiny())), batch()["input_ids"]
    parts = model.lm_head, model.model, torch.nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(part.parameters()) for part in parts]
    torch.optim.SGD(model.parameters(), lr=0).step()
    train(model(**batch()).loss)
    train(nl.entropy(head(model, model.model(tokens).last_hidden_state)).mean())
    optimizers[-1].step()
    with pytest.warns(UserWarning, match="not in use for this fused Llama") as caught:
        train(model(tokens).logits.mean())
    train(model(tokens).logits.mean())
    assert len(caught) == 1
    train(unfuse(fuse(model))(tokens).logits.mean())


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_misaligned_weight_is_moved_unless_another_parameter_shares_it(is_shared):
    model = tiny()
    weight = model.lm_head.weight
    stored = bytearray(b"0" + weight.detach().numpy().tobytes())
    weight.data = torch.frombuffer(stored, dtype=weight.dtype, offset=1).view_as(weight)
    if is_shared:
        model.model.embed_tokens.weight.data = weight.data
    plain = copy.deepcopy(model)
    assert_fused_like(fuse(model), plain)
    assert model.lm_head.weight is weight and weight.data_ptr() % 4 == is_shared


def test_a_resized_vocabulary():
    models = [fuse(tiny()), tiny()]
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(CLASSES + 9, mean_resizing=False)
    assert_fused_like(*models, batch() | {"labels": batch()["input_ids"] + 9})


@pytest.mark.parametrize("is_stored_in_half", [False, True])
def test_half_precision_is_no_further_from_float32_than_the_models_own(is_stored_in_half):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=not is_stored_in_half):
            output = model(**batch())
        output.loss.backward()
        assert output.loss.dtype == torch.float32
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        return output, (gradient - exact).norm() / exact.norm()

    exact = torch.cat([gradient.flatten() for gradient in step(tiny(), batch())[1].values()])
    dtype = torch.bfloat16 if is_stored_in_half else torch.float32
    (found, error), (own, own_error) = run(fuse(tiny().to(dtype))), run(tiny().to(dtype))
    assert found.logits is None and error < 1.1 * own_error
    assert found.loss.item() == pytest.approx(own.loss.item(), rel=1e-3)


# Dynamo draws this on itself, and hides it unless it is an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_torch_compile_sees_each_kind_of_call():
    model = torch.compile(fuse(tiny(num_hidden_layers=1)), backend="eager")
    plain, tokens = tiny(num_hidden_layers=1), batch()["input_ids"]
    for _ in range(2):
        found, expected = step(model, batch()), step(plain, batch())
        assert found[0].logits is None
        gradients = {name.removeprefix("_orig_mod."): g for name, g in found[1].items()}
        assert_same_gradients(gradients, expected[1])
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize(("is_mixed", "bound"), [(False, 1e-4), (True, 0.1)])
def test_trainer_with_gradient_accumulation(is_mixed, bound, tmp_path, monkeypatch):
    def train(model):
        options = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            bf16=is_mixed,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        seen = []
        model.register_forward_hook(lambda *call: seen.append(call[-1].logits is None))
        trainer = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
        loss, start = trainer.train().training_loss, tiny("gemma2").state_dict()
        assert trainer.predict(rows[:2]).predictions.shape == (2, 11, CLASSES)
        return loss, seen, {name: p.detach() - start[name] for name, p in model.named_parameters()}

    # Trainer sets this for the whole process.
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    inputs = batch(rows=12)
    for row in range(12):  # or every way of weighting the small batches would agree
        inputs["labels"][row, : row % 9] = -100
    rows = [{name: part[row] for name, part in inputs.items()} for row in range(12)]
    (loss, seen, moves), expected = train(fuse(tiny("gemma2"))), train(tiny("gemma2"))
    assert seen == [True] * 6 + [False] and loss == pytest.approx(expected[0], rel=bound / 100)
    assert_same_gradients(moves, expected[2], bound)


def hooked(register):
    model = tiny()
    getattr(model.lm_head, register)(lambda *arguments: None)
    return model


def with_loss_function():
    model = tiny()
    model.loss_function = lambda logits, labels, **options: logits.mean()
    return model


def with_own_forward():
    model = tiny()
    model.lm_head.forward = lambda features: 2 * features @ model.lm_head.weight.T
    return model


def with_accelerate_hook(hook):
    model = tiny()
    accelerate.hooks.add_hook_to_module(model.lm_head, hook)
    return model


class Halving(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output / 2


def with_weight(change):
    model = tiny()
    model.lm_head.weight = torch.nn.Parameter(change(model.lm_head.weight.data), False)
    return model


class Packed(torch.Tensor):
    pass


def bamba(z_loss):
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4}
    return tiny("bamba", attn_layer_indices=[1], z_loss_coefficient=z_loss, **sizes)


INEXACT_HEADS = {
    "lora.layer.Linear, not a plain": lambda: with_lora(tiny(), "lm_head"),
    "has a hook": lambda: hooked("register_forward_hook"),
    "which would see no logits": lambda: hooked("register_full_backward_hook"),
    "forward has been replaced": with_own_forward,
    "not yet loaded": lambda: tiny().to("meta"),
    "does more to its logits": lambda: with_tail(lambda z: z.clamp(-50, 50)),
    "than scale and cap them": lambda: with_tail(lambda z: z + torch.arange(CLASSES)),
    "layer's forward has": lambda: with_accelerate_hook(Halving()),
    "weight is a Packed": lambda: with_weight(lambda weight: weight.as_subclass(Packed)),
    "quantised to torch.int8": lambda: with_weight(lambda weight: weight.char()),
    "parameters after": lambda: with_tail(lambda z: z + torch.zeros(1, requires_grad=True)),
    "no output layer": lambda: tiny().model,
}
INEXACT_LOSSES = {
    "computes the loss itself": lambda: tiny(
        "bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8
    ),
    "second use of the logits": lambda: bamba(1e-9),
    "not ForCausalLMLoss": with_loss_function,
}


@pytest.mark.parametrize(("reason", "make"), (INEXACT_HEADS | INEXACT_LOSSES).items())
def test_what_cannot_be_exact_is_refused_with_the_reason(reason, make):
    model = make()
    with pytest.raises(ValueError, match=f"cannot be fused: .*{reason}"):
        fuse(model)
    assert not any("_natloss_fusion" in vars(part) for part in model.modules())


@pytest.mark.parametrize(("reason", "make"), INEXACT_HEADS.items())
def test_a_head_that_cannot_be_exact_is_refused_with_the_reason(reason, make):
    with pytest.raises(ValueError, match=f"is not a Linear: .*{reason}"):
        head(make(), torch.zeros(2, 32))


def test_a_hook_that_only_moves_tensors_is_no_obstacle():
    assert_fused_like(fuse(with_accelerate_hook(accelerate.hooks.AlignDevicesHook("cpu"))), tiny())


def test_a_head_is_checked_against_the_models_own_logits():
    layer = (model := tiny()).lm_head
    with (
        torch.nn.modules.module.register_module_forward_hook(
            lambda module, given, output: output * 1.01 if module is layer else None
        ),
        pytest.raises(ValueError, match="not those of its output layer's weight"),
    ):
        head(model, torch.zeros(2, 32))


def test_a_layer_between_the_body_and_the_head_suits_fuse_but_not_head():
    def make():
        return tiny("bert", is_decoder=True)

    assert_fused_like(fuse(make()), make())
    with pytest.raises(ValueError, match="transforms its last hidden states"):
        head(make(), torch.zeros(2, 32))


def test_a_loss_that_differs_in_the_trial_is_refused(monkeypatch):
    def doubled(*arguments, **options):
        return 1.01 * nl.cross_entropy(*arguments, **options)

    monkeypatch.setattr("natloss.transformers._loss.cross_entropy", doubled)
    with pytest.raises(ValueError, match="on a few tokens its loss is"):
        fuse(tiny())


def test_later_changes_are_noticed():
    with pytest.raises(ValueError, match=r"can no longer be fused: .*lora"):
        with_lora(fuse(tiny()), "lm_head")(**batch())
    model = fuse(bamba(0.0))
    model.z_loss_coefficient = 0.1
    with pytest.raises(ValueError, match=r"z_loss_coefficient .* has changed"):
        model(**batch())
    model = tiny("gemma2")
    for cap in (2.5, 7.0, None):
        model.config.final_logit_softcapping = cap
        assert head(model, torch.zeros(1, 32))._softcap == pytest.approx(cap)


def test_the_wrong_sort_of_argument():
    with pytest.raises(TypeError, match="transformers model, not Linear"):
        fuse(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"not tuple\. Pass the body's last_hidden_state"):
        head(tiny(), (torch.zeros(1, 32),))
