"""Tiny random language models and tokenizers, and the plain way to measure them."""

import copy
import random
from functools import cache

import backends  # noqa: F401 - it holds torch to one thread
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

CLASSES = 331
MARKS = ["<|turn|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}<|end|>{{ '\n' }}"
    "{% endfor %}"
)
_SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
    "max_position_embeddings": 64,
    # Large enough for the logits to reach a cap.
    "initializer_range": 0.3,
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}

#: Between them: tied and untied weights, a bias, a cap, three sorts of scale, an added loss, and
#: one that is no transformer.
ARCHITECTURES = {
    "cohere": {**_GATED, "logit_scale": 0.3},
    "gemma2": {**_GATED, "head_dim": 16, "final_logit_softcapping": 2.5},
    "gpt2": {},
    "granite": {**_GATED, "logits_scaling": 3.0},
    "llama": _GATED,
    "mamba": {"state_size": 4},
    "minicpm3": {**_GATED, **_LATENT, "v_head_dim": 8, "dim_model_base": 12},
    "mixtral": {**_GATED, "num_local_experts": 3, "output_router_logits": True},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.3},
    "phi": _GATED,
}
if "minicpm3" not in transformers.CONFIG_MAPPING:  # as in transformers 4
    del ARCHITECTURES["minicpm3"]


def tiny(kind="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(
        kind, **_SMALL | ARCHITECTURES.get(kind, _GATED) | changes
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def nudged(model, by=0.05):
    model = copy.deepcopy(model)
    torch.manual_seed(7)
    for parameter in model.parameters():
        parameter.data += by * torch.randn_like(parameter)
    return model


def with_hooked_head(model):
    model.lm_head.register_forward_hook(
        lambda layer, features, logits: logits + 1 / (1 + logits**2)
    )
    return model


def batch(seed=0, rows=3, length=11):
    """With padding, and a prompt that is not scored."""
    tokens = torch.randint(1, CLASSES, (rows, length), generator=torch.manual_seed(seed))
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[-1, :4] = -100
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def step(model, inputs, **options):
    """The output, and every gradient. Dropout falls the same way each time."""
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**inputs, **options)
    output[0].backward()
    return output, {k: p.grad for k, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(found, expected, bound=2e-5):
    assert found.keys() == expected.keys()
    # A key's bias has a gradient of 0 but for rounding, so a small one is held to the largest.
    floor = 1e-2 * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= bound * gradient.abs().max().clamp(floor)


def prose(words, seed=0):
    vocabulary = ["the", "a", "loss", "of", "model", "is", "small", "1024", "naïve", "日本語", "🙂"]
    vocabulary += ["token,", "text.", "and\n\n", "", "it's"]
    return " ".join(random.Random(seed).choices(vocabulary, k=words))


@cache
def tokenizer(style="bytes"):
    """In the style of GPT-2, of Llama 2 (which adds a first token) or of BERT (a last one too)."""
    options = {"vocab_size": 300, "special_tokens": ["<s>"], "show_progress": False}
    text = prose(400).replace("日本語", "").replace("🙂", "") + " 1111111" * 40
    if style == "bytes":
        made = tokenizers.Tokenizer(models.BPE())
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        made.train_from_iterator([text], trainers.BpeTrainer(initial_alphabet=alphabet, **options))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<s>")
    if style == "pieces":
        made = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
        made.train_from_iterator([text], trainers.BpeTrainer(**options | {"vocab_size": 320}))
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        return transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>")
    made = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    options["special_tokens"] += ["<unk>"]
    made.train_from_iterator([text], trainers.WordPieceTrainer(**options))
    made.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, unk_token="<unk>")


def chat_tokenizer(style="bytes", template=TEMPLATE):
    made = copy.deepcopy(tokenizer(style))
    made.add_tokens([tokenizers.AddedToken(mark, special=True) for mark in MARKS])
    made.chat_template = template
    return made


def chat(*texts):
    """A record in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


@torch.no_grad()
def full_logits(model, ids, context, stride, opening):
    """In float64, for each token after the first, from the earliest window that holds it."""
    starts = [max(-((context - 1 - k) // stride), 0) * stride for k in range(1, len(ids))]
    windows = {start: [*opening, *ids[start + len(opening) : start + context]] for start in starts}
    of_window = {
        start: model.eval()(input_ids=torch.tensor([window])).logits[0]
        for start, window in windows.items()
    }
    return torch.stack([of_window[start][k - start] for k, start in enumerate(starts)]).double()


def plainly(model, documents, context, stride, reference=None, shared=None, opening=()):
    """Each token's measures, for documents given as lists of ids. Windows begin with `opening`."""
    labels = torch.tensor([token for ids in documents for token in ids[1:]])
    q, p = (
        each and torch.cat([full_logits(each, ids, context, stride, opening) for ids in documents])
        for each in (model, reference)
    )
    found = {
        "cross_entropy": torch.nn.functional.cross_entropy(q, labels, reduction="none"),
        "entropy": torch.distributions.Categorical(logits=q).entropy(),
        "accuracy": (q.argmax(1) == labels).double(),
    }
    if reference is not None:
        log_p, log_q = p[:, :shared].log_softmax(1), q[:, :shared].log_softmax(1)
        found["kl"] = (log_p.exp() * (log_p - log_q)).sum(1)
        found["top_agreement"] = (p.argmax(1) == q.argmax(1)).double()
        found["reference"] = torch.nn.functional.cross_entropy(p, labels, reduction="none")
    return {name: values.numpy() for name, values in found.items()}


def assert_report_matches(report, expected, bound=1e-5):
    def near(value):
        return pytest.approx(value, rel=bound, abs=0)

    assert report.tokens == len(expected["accuracy"])
    for name in expected.keys() - {"kl", "reference"}:
        assert getattr(report, name) == near(expected[name].mean()), name
    if "kl" in expected:
        spread = [report.kl[key] for key in ("median", "p90", "p99", "p999", "max")]
        assert spread == near(np.percentile(expected["kl"], [50, 90, 99, 99.9, 100]))
        assert report.kl["mean"] == near(expected["kl"].mean())
        assert report.comparison["cross_entropy"] == near(expected["reference"].mean())
        difference = report.cross_entropy - report.comparison["cross_entropy"]
        assert report.comparison["difference"] == near(difference)
