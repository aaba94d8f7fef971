"""A saved reference loses nothing, and is refused when it is damaged or of something else."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from commands import natloss, refusal, write
from language_models import (
    chat,
    chat_tokenizer,
    full_logits,
    nudged,
    prose,
    tiny,
    tokenizer,
    with_hooked_head,
)

from natloss.lm import _running, evaluate

TEXTS = [{"text": prose(n, k), "kind": "ab"[k % 2]} for k, n in enumerate([30, 3, 0, 12, 21])]
FILE, STORED = "saved.safetensors", Path(__file__).with_name("pickles") / "reference_1.safetensors"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, texts=TEXTS, **options):
    options = {"tokenizer": tokenizer(), "context": 24} | options
    return evaluate(model, texts, save_reference=FILE, **options)


def figures(report):
    found = report.to_dict()
    del found["notices"], (found["comparison"] or {"reference": 0})["reference"]
    return found


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("gemma2"),
        lambda: tiny("phi"),
        lambda: tiny("granite").bfloat16(),
        lambda: tiny().bfloat16().float(),
        lambda: tiny().double(),
        lambda: with_hooked_head(tiny()),
    ],
    ids=["cap", "bias", "scale in bfloat16", "widened", "float64", "whole logits"],
)
def test_the_kl_is_the_live_one_and_from_its_own_model_zero(make, monkeypatch):
    original, model, options = make(), nudged(tiny()), {"tokenizer": tokenizer(), "context": 24}
    assert figures(saved(original)) == figures(evaluate(original, TEXTS, **options))
    live = evaluate(model, TEXTS, reference=original, **options)
    assert figures(evaluate(model, reference=FILE)) == figures(live) and live.kl["mean"] > 0.01
    monkeypatch.setattr("natloss.lm._saved.reading.ROWS_AT_ONCE", 50)
    assert evaluate(original, TEXTS, reference=Path(FILE)).kl["max"] == 0


def test_the_file_is_safetensors_with_one_state_for_each_scored_token():
    model, records = tiny().bfloat16().float(), [chat(prose(9, k), prose(5, k)) for k in range(4)]
    report = saved(model, records, tokenizer=chat_tokenizer())
    tensors = safetensors.torch.load_file(FILE)
    assert tensors["hidden_states"].shape == (report.tokens, 32)
    assert tensors["head.weight"].dtype == torch.bfloat16
    assert torch.equal(tensors["head.weight"].float(), model.lm_head.weight)
    assert figures(evaluate(model, reference=FILE))["tokens"] == report.tokens


def test_with_a_reference_it_is_the_reference_that_is_saved():
    report = saved(nudged(tiny()), reference=tiny())
    assert report.kl["mean"] > 0 and evaluate(tiny(), reference=FILE).kl["max"] == 0


def test_the_size_of_whole_logits_is_said_first_and_a_full_disk_is_refused(caplog, monkeypatch):
    tokens = saved(with_hooked_head(tiny())).tokens
    size = float(caplog.text.partition("whole logits are stored: ")[2].partition(" kB")[0])
    assert 4 * 331 * tokens < 1000 * size < os.path.getsize(FILE) + 100
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 1000))
    with pytest.raises(ValueError, match=r"has 1\.0 kB free\. Lower --max-tokens"):
        saved(tiny())


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else():
    def watch(*arguments):
        if len(calls) == 3:
            raise KeyboardInterrupt
        calls.append(arguments)

    saved(tiny())
    model, before, calls = tiny(seed=1), Path(FILE).read_bytes(), []
    model.model.embed_tokens.register_forward_hook(
        lambda _, given, __: watch() if given[0].shape[1] > 8 else None
    )
    with pytest.raises(KeyboardInterrupt):
        saved(model, batch_size=1)
    assert os.listdir() == [FILE] and Path(FILE).read_bytes() == before


def test_any_cut_or_changed_byte_is_refused_before_the_work(monkeypatch):
    saved(model := tiny())
    monkeypatch.setattr(_running.Runner, "run", lambda self: pytest.fail("it ran"))
    whole = Path(FILE).read_bytes()
    for place in [*range(0, 900, 23), *range(900, len(whole), 3001), len(whole) - 1]:
        changed = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for content in (whole[:place], changed):
            with pytest.raises(ValueError, match=r"damaged or cut|not a saved ref|format version"):
                evaluate(model, reference=write(FILE, content))
    with pytest.raises(ValueError, match="format version '2', and this natloss reads 1"):
        evaluate(model, reference=write(FILE, whole.replace(b'"version": "1"', b'"version": "2"')))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"texts": [TEXTS[0], "the loss", *TEXTS[2:]]}, r"another text: texts\[1\] differs"),
        ({"texts": TEXTS[:-1]}, "made from 5 documents"),
        ({"texts": [*TEXTS, "the loss"]}, "made from 5 documents"),
        ({"context": 32}, "--context is 32, but saved.safetensors was saved with 24"),
        ({"stride": 5}, "saved with 12"),
        ({"start_token": "every-window"}, "that of saved.safetensors is none"),
        ({"tokenizer": tokenizer("pieces")}, "The vocabularies differ: '!'"),
        ({"model": tiny(max_position_embeddings=16)}, "reads at most 16 tokens. Save it again"),
        ({"by": "kind"}, "does not hold the field 'kind'. Give the text too"),
        ({"save_reference": "other"}, "a saved one already"),
        ({"html": FILE}, "is one of the inputs"),
        ({"reference": "absent.safetensors"}, "absent.safetensors cannot be read"),
    ],
)
def test_what_does_not_fit_the_file_is_refused(options, words):
    saved(tiny())
    with pytest.raises(ValueError, match=words):
        evaluate(**{"model": tiny(), "reference": FILE} | options)


def test_groups_come_from_the_file_or_the_text_and_fewer_tokens_may_be_asked_for():
    model, options = nudged(tiny()), {"by": "kind", "max_tokens": 120}
    live = evaluate(model, TEXTS, tokenizer=tokenizer(), reference=tiny(), context=24, **options)
    expected = [(group["tokens"], pytest.approx(group["kl"]["mean"])) for group in live.by_group]
    for texts, by in ((None, "kind"), (TEXTS, None)):
        saved(tiny(), by=by, max_tokens=130)
        report = evaluate(model, texts, reference=FILE, **options)
        assert [(group["tokens"], group["kl"]["mean"]) for group in report.by_group] == expected
        assert len(expected) == 2 and "Only the first 120 tokens are scored." in report.notices
    with pytest.raises(ValueError, match=r"--max-tokens is 131, but .* saved with 130"):
        evaluate(model, reference=FILE, max_tokens=131)


def test_the_command_needs_no_text_and_never_replaces_a_model():
    tiny().save_pretrained("model")
    tokenizer().save_pretrained("model")
    text, weights = write("a.txt", prose(40)), "model/model.safetensors"
    assert f"as {FILE}: " in natloss("lm", "model", text, "--save-reference", FILE).out
    assert json.loads(natloss("lm", "model", "--reference", FILE, "--json").out)["kl"]["max"] == 0
    assert "it may hold a model" in refusal("lm", "model", text, "--save-reference", weights)
    assert "name its folder" in refusal("lm", "model", "--reference", weights)
    assert "goes after --reference" in refusal("lm", FILE, text)
    ranking = ("lm", "model", text, "--against", "model", "--save-reference", FILE)
    assert "name the model to save with --reference" in refusal(*ranking)


def test_the_first_format_still_opens():
    tensors, model = safetensors.torch.load_file(STORED), tiny()
    report = evaluate(model, reference=STORED, by="kind")
    documents = tensors["ids"].tensor_split(tensors["starts"][1:-1])
    q = torch.cat([full_logits(model, ids.tolist(), 8, 4, ()) for ids in documents]).log_softmax(1)
    p = tensors["hidden_states"].double() @ tensors["head.weight"].double().T + tensors["head.bias"]
    kl = (p.softmax(1) * (p.log_softmax(1) - q)).sum(1).mean()
    assert report.kl["mean"] == pytest.approx(kl.item(), rel=1e-5)
    assert [group["group"] for group in report.by_group] == ["a", "b"]
