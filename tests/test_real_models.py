"""Real weights, against full logits in float64. Only these tests may skip, without the hub."""

import copy
import math
import re
import runpy
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from language_models import assert_report_matches, assert_same_gradients, plainly, step
from transformers.utils import cached_file

from natloss.lm import evaluate
from natloss.lm._transformers import tokenizer as tokenizing
from natloss.transformers import fuse

SMALL, LARGE = "distilbert/distilgpt2", "openai-community/gpt2"
TEXTS = [(Path(__file__).parents[1] / "LICENSE").read_text()[:600], "日本語 is naïve, 🙂 too."]


@cache
def fetched(name):
    try:
        cached_file(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    return transformers.AutoTokenizer.from_pretrained(name)


def loaded(name, dtype):
    fetched(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def test_a_distilled_model_against_its_teacher():
    model, reference = loaded(SMALL, torch.float64), loaded(LARGE, torch.float64)
    documents = fetched(SMALL)(TEXTS)["input_ids"]
    expected = plainly(model, documents, 64, 48, reference)
    report = evaluate(model, TEXTS, reference=reference, context=64, stride=48)
    assert_report_matches(report, expected, 1e-10)
    del model, reference
    # In float32, the bodies' own rounding adds to natloss's.
    report = evaluate(SMALL, TEXTS, reference=LARGE, context=64, stride=48, device="cpu")
    assert_report_matches(report, expected, 1e-4)
    assert len(report.notices) == 1 and "too few documents" in report.notices[0]
    ranking = evaluate(SMALL, TEXTS[1], against=SMALL, device="cpu").ranking
    assert ranking[0]["size"] == Path(cached_file(SMALL, "model.safetensors")).stat().st_size
    assert report.bytes == sum(len(text.encode()) for text in TEXTS) - len("MIT") - 2


def test_a_fused_step():
    tokens = fetched(SMALL)(TEXTS[0], return_tensors="pt")["input_ids"][:, :48].view(2, 24)
    model = loaded(SMALL, torch.float64).train()
    plain, inputs = copy.deepcopy(model), {"input_ids": tokens, "labels": tokens}
    # The usual loss would round the logits to float32.
    plain.loss_function = lambda logits, labels, **options: torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )
    (found, gradients), expected = step(fuse(model), inputs), step(plain, inputs)
    assert found.logits is None
    assert found.loss.item() == pytest.approx(expected[0].loss.item(), rel=1e-12)
    assert_same_gradients(gradients, expected[1], 1e-10)


def test_the_example_finds_that_fewer_bits_move_a_model_further(monkeypatch, capsys):
    fetched(SMALL)
    monkeypatch.setattr("sys.argv", ["rounding.py", SMALL, "24"])
    runpy.run_path(Path(__file__).parents[1] / "examples/rounding.py", run_name="__main__")
    at_8_bits, at_4_bits = map(float, re.findall(r"KL ([\d.]+),", capsys.readouterr().out))
    assert 0 < 30 * at_8_bits < at_4_bits < 1


def test_a_long_text_gets_the_tokens_that_it_would_get_whole():
    text = "".join(path.read_text() for path in sorted(Path(__file__).parent.glob("test_l*.py")))
    ids, ends = tokenizing.TransformersTokenizer(fetched(SMALL), SMALL).encode(text, math.inf)[1:3]
    assert len(text) > tokenizing._PIECE and ends[-1] == len(text.encode())
    assert ids.tolist() == fetched(SMALL)(text, verbose=False)["input_ids"]
