"""Several models at once, and the figures by group, by document and by position."""

import gc
import html
import json
import math
import pickle
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
from commands import natloss, refusal, write
from language_models import chat, chat_tokenizer, nudged, plainly, prose, tiny, tokenizer
from scipy import stats

from natloss.lm import _alignment, _charts, _running, evaluate
from natloss.lm._corpus import corpus_of
from natloss.lm._options import EvaluationOptions
from natloss.lm._texts import Fields, read
from natloss.lm._transformers.tokenizer import TransformersTokenizer

KINDS = ["<b>code\x1b", "prose", None]
TEXTS = [{"text": "model\n" + prose(9 + k, k), "kind": KINDS[k % 3]} for k in range(12)]
FIGURES = ("tokens", "cross_entropy", "bits_per_byte_interval", "kl", "top_agreement")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranked")
    models = {"original": tiny(), "near": nudged(tiny(), 0.01), "far": nudged(tiny(), 0.1)}
    for name, model in (
        models | {"twin": models["near"], "foreign": tiny(), "cut": tiny()}
    ).items():
        model.save_pretrained(root / name)
        tokenizer("pieces" if name == "foreign" else "bytes").save_pretrained(root / name)
    (root / "cut/model.safetensors").write_bytes(b"cut short")
    (root / "a.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    return root


@pytest.fixture(autouse=True)
def _beside_the_models(folder, monkeypatch):
    monkeypatch.chdir(folder)


def ranked(model, *against, **options):
    return evaluate(model, TEXTS, against=list(against), **{"reference": "original"} | options)


def command(model, *against, flags=()):
    others = [word for name in against for word in ("--against", name)]
    return natloss("lm", model, "a.jsonl", "--reference", "original", *others, *flags)


def test_each_model_has_the_figures_that_it_would_have_alone():
    report = ranked("far", "near", "twin")
    standings = [(model["name"], model["could_be_best"]) for model in report.ranking]
    assert standings == [("near", True), ("twin", True), ("far", False)]
    for model in report.ranking:
        alone = ranked(model["name"])
        assert [model[key] for key in FIGURES] == [getattr(alone, key) for key in FIGURES]
        assert model["size"] == Path(model["name"], "model.safetensors").stat().st_size
    best, _, far = report.ranking
    assert far["difference"] == pytest.approx(far["kl"]["mean"] - best["kl"]["mean"])
    assert report.kl == far["kl"] and alone.ranking is None


def test_the_intervals_are_paired_by_document_and_hold_at_once():
    texts = ["".join(np.random.default_rng(k).choice([*"QXZJ"], 9)) for k in range(40)]
    report = evaluate("near", texts, reference="original", against=["far", "twin"])
    kl = pd.DataFrame(report.by_document).pivot(index="document", columns="name", values="kl")
    expected = stats.ttest_rel(kl["far"], kl["near"]).confidence_interval(1 - 0.05 / 3)
    low, high = report.ranking[-1]["difference_interval"]
    assert low <= expected.low + 1e-12 and expected.high - 1e-12 <= high
    assert high - low < 1.3 * (expected.high - expected.low)


def test_the_reference_runs_once_and_one_model_is_in_memory_at_a_time(monkeypatch):
    def load(name, **options):
        assert not any(model() for model in loaded.values()) and name not in loaded
        model, found = real(name, **options)
        model.cycle = [model]
        loaded[name] = weakref.ref(model)
        return model, found

    loaded, real = {}, transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load)
    gc.disable()
    try:
        report = ranked("far", "near")
    finally:
        gc.enable()
    assert list(loaded) == ["original", "far", "near"] and not report.partial


@pytest.mark.parametrize("models", [("far", "cut", "near"), ("cut", "far", "near")])
def test_a_model_that_fails_is_left_out(models):
    done = command(*models, flags=["--json", "--fail-if-worse"])
    found = json.loads(done.out)
    assert done.status == 2 and found["partial"]
    assert [model["name"] for model in found["ranking"]] == ["near", "far"]
    assert found["notices"][0].startswith("cut failed, and is left out: The model cut cannot be")
    assert "Every model failed" in refusal("lm", "cut", "a.jsonl", "--against", "cut")


def test_after_ctrl_c_the_finished_models_are_ranked(monkeypatch):
    def measure(batch, corpus, predictors, *rest):
        if predictors[0].name == "twin" and batch.positions[0] > 1:
            raise KeyboardInterrupt
        real(batch, corpus, predictors, *rest)

    real = _running.measure
    monkeypatch.setattr(_running, "measure", measure)
    done = command("far", "near", "twin", "original", flags=["--batch-size", 1])
    assert done.status == 130 and done.out.startswith("PARTIAL RESULT. 2 models")
    assert "Stopped before the end of twin, original" in done.out
    first = ranked("twin", "near", batch_size=1)
    assert first.partial and first.ranking is None and first.documents == 1


def test_fail_if_worse():
    flags = ["--fail-if-worse"]
    worse, best = command("far", "near", flags=flags), command("twin", "near", "far", flags=flags)
    assert (worse.status, best.status) == (1, 0) and worse.out == command("far", "near").out
    assert "twin is closest to original, but near could be as good" in best.out
    assert "needs a model to compare with" in refusal("lm", "far", "a.jsonl", *flags)
    sharp, flat = tiny(), tiny()
    flat.lm_head.weight.data *= 0.2
    options = {"tokenizer": tokenizer(), "fail_if_worse": True}
    assert evaluate(flat, TEXTS, reference=sharp, **options).comparison["verdict"] == "better"
    with pytest.raises(SystemExit, match="worse"):
        evaluate(sharp, TEXTS, reference=flat, **options)


@pytest.mark.parametrize("reference", [None, "original"])
def test_a_model_that_gives_nan_is_ruled_out(reference):
    broken, options = tiny(), {"tokenizer": tokenizer(), "reference": reference}
    broken.lm_head.weight.data[5] = math.nan
    report = ranked("far", broken, **options)
    assert [model["could_be_best"] for model in report.ranking] == [True, False]
    assert "beyond noise" in report.to_html()
    with pytest.raises(SystemExit, match="did not pass"):
        ranked(broken, *["far"] * (reference is None), fail_if_worse=True, **options)


def test_a_model_of_another_vocabulary_is_refused_before_any_runs(monkeypatch):
    monkeypatch.setattr(_running.Runner, "run", lambda self: pytest.fail("it ran"))
    with pytest.raises(ValueError, match=r"and token 1 in original.* leave out --reference"):
        ranked("near", "foreign")


def test_different_tokenizers_are_ranked_by_bits_per_byte_on_the_same_bytes():
    report = ranked("near", "foreign", reference=None)
    texts, models = [each["text"] for each in TEXTS], {m["name"]: m for m in report.ranking}
    ids = tokenizer("pieces")(texts)["input_ids"]
    # Without a start token, the other tokenizer cannot score the first word.
    word = len(tokenizer("pieces")("model")["input_ids"]) - 1
    nats = sum(plainly(tiny(), [d], 64, 32, opening=[0])["cross_entropy"][word:].sum() for d in ids)
    size = sum(len(text.encode()) - len("model") for text in texts)
    assert models["near"]["bytes"] == models["foreign"]["bytes"] == size
    assert models["foreign"]["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)
    best, other = report.ranking
    gap, (low, high) = other["bits_per_byte"] - best["bits_per_byte"], other["difference_interval"]
    assert other["difference"] == pytest.approx(gap) and low < gap < high and gap > 0
    assert "Bits per byte against size" in report.to_html()
    whole = evaluate("near", prose(300), against="foreign").ranking
    assert whole[0]["bytes"] == whole[1]["bytes"] and whole[1]["difference_interval"]


@pytest.mark.parametrize("most", [None, 9, 30, 61])
@pytest.mark.parametrize("is_chat", [False, True])
def test_tokenizers_score_the_same_text_wherever_max_tokens_cuts_it(most, is_chat):
    texts = ["the", *(prose(8, seed).strip() for seed in range(5))]
    records = [chat("a", text) for text in texts] if is_chat else texts
    options, corpora = EvaluationOptions(None, None, "auto", most, *[None] * 4, False), []
    for style in ("bytes", "pieces"):
        made = TransformersTokenizer(chat_tokenizer(style), style)
        corpora.append(corpus_of(read(records, Fields(), []), made, options, []))
    first, second = (
        "".join(corpus.text_of(k, k + 1) for k in np.flatnonzero(is_target))
        for corpus, is_target in zip(corpora, _alignment.common_targets(corpora), strict=True)
    )
    assert first == second != ""


def test_each_group_has_the_figures_of_its_documents():
    report = ranked("far", "near", by="kind")
    assert [group["group"] for group in report.by_group] == KINDS
    for group in report.by_group:
        texts = [each for each in TEXTS if each["kind"] == group["group"]]
        alone = evaluate("far", texts, reference="original", against="near")
        assert (group["tokens"], group["small"]) == (alone.tokens, True)
        assert group["kl"]["mean_interval"] == pytest.approx(alone.kl["mean_interval"], rel=1e-4)
        own, expected = (
            each[1]["difference_interval"] for each in (group["ranking"], alone.ranking)
        )
        assert own == pytest.approx(expected, rel=1e-4)


def test_groups_in_the_terminal_and_their_refusals():
    for against in (["near"], []):
        shown = command("far", *against, flags=["--by", "kind"]).out
        assert "<b>code\\x1b" in shown and "(missing)" in shown and "\x1b" not in shown
    assert "line 1 has no field 'topic'" in refusal("lm", "far", "a.jsonl", "--by", "topic")
    assert "no fields for --by" in refusal("lm", "far", write("a.txt", "a b"), "--by", "kind")


def test_the_figures_by_document_and_by_position():
    model, original = nudged(tiny()), tiny()
    report = evaluate(
        model, TEXTS, tokenizer=tokenizer(), reference=original, context=16, by="kind"
    )
    table, by_position = pd.DataFrame(report.by_document), {}
    for row, record in zip(table.to_dict("records"), TEXTS, strict=True):
        expected = plainly(model, [tokenizer()(record["text"])["input_ids"]], 16, 8, original)
        expected["reference_cross_entropy"] = expected.pop("reference")
        for key, values in expected.items():
            assert row[key] == pytest.approx(values.mean(), rel=1e-5)
        for k, kl in enumerate(expected["kl"], 1):
            by_position.setdefault(k if k < 16 else 8 + k % 8, []).append(kl)
    assert table["bytes"].sum() == report.bytes and list(table["group"][:2]) == KINDS[:2]
    (drawn,) = vars(report)["_presentation"]["positions"]
    assert drawn["kl"] == pytest.approx(list(map(np.mean, by_position.values())), rel=1e-5)


def test_charts_tell_apart_models_that_differ_only_in_their_folders():
    models = [{"name": name} for name in ("runs/a/Q4.gguf", "runs/b/Q4.gguf", "runs/b/Q8.gguf")]
    assert [_charts._label(model["name"], models) for model in models] == ["a/Q4", "b/Q4", "Q8"]


def test_the_page_the_notebook_and_the_pickle():
    report = ranked("far", "near", by="kind", bits=True)
    loaded = pickle.loads(stored := pickle.dumps(report))
    assert loaded == report and loaded.by_document == report.by_document and b"numpy" not in stored
    page = html.unescape(loaded._repr_html_())
    for words in ("Mean KL against size", "Loss by position", "KL by position", "&lt;b&gt;code"):
        assert words in page
    assert f"{report.ranking[0]['kl']['mean'] / math.log(2):.5f}" in page and "<b>" not in page
