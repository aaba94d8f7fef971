"""`natloss lm`, on tiny models in folders."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from commands import natloss, refusal, write
from language_models import CLASSES, prose, tiny, tokenizer

from natloss import lm
from natloss.lm import _running

TEXTS = [prose(words, seed) for seed, words in enumerate([30, 3, 12, 21, 25, 19, 28])]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    encoder = transformers.BertForMaskedLM(tiny("bert").config)
    for name, model, style in [
        ("model", tiny(), "bytes"),
        ("original", tiny(seed=1, vocab_size=CLASSES + 5, max_position_embeddings=48), "bytes"),
        ("foreign", tiny(), "pieces"),
        ("bare", tiny(seed=2), None),
        ("encoder", encoder, "words"),
        ("headless", tiny().model, "bytes"),
    ]:
        model.save_pretrained(root / name)
        if style:
            tokenizer(style).save_pretrained(root / name)
    return root


@pytest.fixture(autouse=True)
def _beside_the_models(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "natloss.lm._transformers.source.default_device", lambda: torch.device("cpu")
    )
    for folder in folders.iterdir():
        shutil.copytree(folder, folder.name)
    write("texts.jsonl", LINES)


def as_json(*arguments, stdin=b""):
    done = natloss("lm", *arguments, "--json", stdin=stdin)
    assert (done.status, done.err) == (0, ""), done.err
    return json.loads(done.out)


def expected(texts=TEXTS, **options):
    return lm.evaluate(tiny(), texts, tokenizer=tokenizer(), **options).to_dict()


def test_the_json_has_the_reports_fields():
    found = as_json("model", "texts.jsonl", "--reference", "original", "--bits")
    figures = ["cross_entropy", "perplexity", "bits_per_byte", "entropy", "accuracy"]
    figures += ["top_agreement"]
    others = ["documents", "tokens", "bytes", "kl", "comparison", "worst_passages", "partial"]
    others += ["start_token", "ranking", "by_group"]
    assert set(found) == {*figures, *(f"{key}_interval" for key in figures), *others, "notices"}
    assert list(found) == [field.name for field in dataclasses.fields(lm.Report)]
    assert list(found["kl"]) == ["mean", "mean_interval", "median", "p90", "p99", "p999", "max"]
    for key in figures:
        assert found[f"{key}_interval"][0] <= found[key] <= found[f"{key}_interval"][1]
    assert found["cross_entropy"] == expected(context=48)["cross_entropy"]
    assert found == lm.evaluate("model", Path("texts.jsonl"), reference="original").to_dict()
    for key in [*others, *figures, *found["kl"], *found["comparison"], *found["worst_passages"][0]]:
        assert re.search(rf"`{key}`| {key}:", lm.Report.__doc__)


def test_without_a_reference_its_parts_are_null():
    found = as_json("model", "texts.jsonl")
    assert found == expected()
    assert {found[key] for key in ("kl", "top_agreement", "comparison", "worst_passages")} == {None}


def test_the_flags_reach_the_evaluation():
    flags = ["--context", 10, "--stride", 7, "--max-tokens", 90, "--batch-size", 2]
    options = {"context": 10, "stride": 7, "max_tokens": 90, "batch_size": 2}
    flags, options["start_token"] = [*flags, "--start-token", "every-window"], "every-window"
    assert as_json("model", "texts.jsonl", *flags, "--device", "cpu") == expected(**options)
    rounded = as_json("model", "texts.jsonl", "--dtype", "bfloat16")["cross_entropy"]
    assert 0 < abs(rounded / expected()["cross_entropy"] - 1) < 0.02


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_each_device(device):
    found = as_json("model", "texts.jsonl", "--device", device, "--dtype", "float32")
    assert found["cross_entropy"] == pytest.approx(expected()["cross_entropy"], rel=1e-4)


def test_the_printed_report_and_the_page():
    arguments = ("model", "texts.jsonl", "--reference", "original")
    found, done = as_json(*arguments), natloss("lm", *arguments, "--html", "page.html")
    for shown in (done.out, Path("page.html").read_text()):
        for figure in (found["perplexity"], found["kl"]["p99"], *found["cross_entropy_interval"]):
            assert f"{figure:.4f}" in shown
        assert (
            "Context 48, stride 24, with no start token. Intervals are 95%, by document." in shown
        )
        assert "Passages that moved most" in shown and "differ in their padding" in shown
    in_bits = natloss("lm", *arguments, "--bits").out
    assert f"{found['cross_entropy'] / 0.6931471805599453:.4f}" in in_bits


def test_a_full_disk_does_not_lose_the_result(monkeypatch):
    def fail(path, content):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    found = as_json("model", "texts.jsonl", "--html", "page.html")
    assert "page.html cannot be written: No space" in found["notices"].pop()
    assert found == expected()


def test_a_read_only_folder_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK)  # even to root
    assert "folder is read-only" in refusal("lm", "model", "texts.jsonl", "--html", "page.html")


def test_text_cannot_drive_the_terminal():
    done = natloss("lm", "model", write("a.txt", "a \x1b[2J b [red]"), "--reference", "original")
    assert "\x1b" not in done.out and "\\x1b" in done.out


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n"), []),
        ("a.NDJSON", LINES.decode().encode("utf-16"), []),
        ("a.json", LINES.rstrip(), []),
        ("a.jsonl", "\n".join(json.dumps(text, ensure_ascii=False) for text in TEXTS).encode(), []),
        ("a", LINES.replace(b'"text"', b'"body"'), ["--field", "body"]),
        ("-", b"\n " + LINES, []),
    ],
    ids=range(6),
)
def test_json_lines_as_they_come(name, content, flags):
    source = name if name == "-" else write(name, content)
    assert as_json("model", source, *flags, stdin=content) == expected()


def test_a_text_file_is_one_document_exactly_as_stored():
    text = '{"text": "a"}\r\nthe\u2028loss \n'
    assert as_json("model", write("a.txt", text.encode())) == expected(text)
    assert as_json("model", stdin=TEXTS[0].encode()) == expected(TEXTS[0])
    line = write("b.jsonl", json.dumps({"text": text}, ensure_ascii=False).encode())
    assert as_json("model", "a.txt", line, "-", stdin=b"a b") == expected([text, text, "a b"])


def test_what_may_have_been_meant_as_json_lines_is_noted():
    for found in (
        as_json("model", stdin=b"# a comment\n" + LINES),
        as_json("model", write("a.txt", LINES), "--field", "text"),
    ):
        assert found["documents"] == 1 and "as one plain text" in found["notices"][0]


def test_a_folder_without_a_tokenizer_borrows_the_other_models():
    for pair in (("bare", "model"), ("model", "bare")):
        notices = as_json(pair[0], "texts.jsonl", "--reference", pair[1])["notices"]
        assert notices == ["No tokenizer came with bare, so that of model is used."]


def test_an_adapter_is_measured_against_its_base():
    config = peft.LoraConfig(target_modules=["v_proj"], r=2, init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), config)
    tuned.save_pretrained("adapter")
    kl = as_json("adapter", "texts.jsonl", "--reference", "model")["kl"]
    assert kl == lm.evaluate(tuned, TEXTS, reference="model").kl and kl["mean"] > 0.01


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("./absent texts.jsonl", "./absent cannot be loaded: it is not a folder"),
        (". texts.jsonl", "has no config.json"),
        ("texts.jsonl model", "texts.jsonl is a file. The model comes first"),
        ("encoder texts.jsonl", "bert model, not a causal language model"),
        ("model texts.jsonl --reference encoder", "not a causal language model"),
        ("bare texts.jsonl", "tokenizer"),
        ("model texts.jsonl --reference foreign", "The vocabularies differ: '!' is token 1 in"),
        ("model texts.jsonl --context 65", "model reads at most 64 tokens"),
        ("model texts.jsonl --context 49 --reference original", "original reads at most 48"),
        ("model texts.jsonl --context 1", "--context must be at least 2"),
        ("model texts.jsonl --context 8 --stride 8", "Pass --stride 7 or less"),
        ("model texts.jsonl --max-tokens 0", "--max-tokens must be at least 1"),
        ("model texts.jsonl --start-token yes", "Choose one of auto, every-window, first-window"),
        ("model texts.jsonl --dtype int8", "Choose one of float32"),
        ("model texts.jsonl --device gpu", "such as cpu, cuda"),
        ("model texts.jsonl --device cuda:99", "no such device"),
        ("model texts.jsonl --field body", "line 1 has no field 'body', only 'id', 'text'"),
        ("model texts.jsonl --field id", "holds 1, not text"),
        ("model texts.jsonl --html texts.jsonl", "is one of the inputs"),
        ("model texts.jsonl --html nowhere/a.html", "its folder does not exist"),
        ("model texts.jsonl absent.txt", "absent.txt cannot be read"),
        ("model bare", "Name the files in it"),
        ("model", "standard input is empty"),
    ],
)
def test_bad_input_is_refused_before_any_weights_are_read(arguments, words):
    for weights in Path().glob("*/model.safetensors"):
        weights.unlink()
    assert words in refusal("lm", *arguments.split())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"a", "a.txt has only one token"),
        ("a.txt", "a\nnaïve".encode("latin-1"), "line 2 holds the byte 0xef. Save it as UTF-8"),
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 8, is not JSON"),
        ("a.jsonl", b'{"text": null}', "holds None, not text"),
        ("a.jsonl", b'{"text": "a \\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", b"[" * 100_000, "is not JSON"),
        ("a.json", json.dumps([{"text": "a b"}]).encode(), "is not JSON Lines"),
    ],
    ids=range(9),
)
def test_bad_text(name, content, words):
    assert words in refusal("lm", "model", write(name, content))


def test_missing_or_damaged_weights():
    assert "which would be random: 'lm_head.weight'" in refusal("lm", "headless", "texts.jsonl")
    config = json.loads(Path("original/config.json").read_text())
    write("original/config.json", json.dumps(config | {"num_hidden_layers": 1}))
    assert "go unused: 'model.layers.1." in as_json("original", "texts.jsonl")["notices"][0]
    write("foreign/tokenizer.json", b"cut short")
    assert "tokenizer of foreign" in refusal("lm", "model", "texts.jsonl", "--reference", "foreign")
    write("model/model.safetensors", b"cut short")
    assert "The model model cannot be loaded" in refusal("lm", "model", "texts.jsonl")


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write(
        "model/own.py",
        "import pathlib / import transformers / pathlib.Path('ran').touch() / "
        "class Config(transformers.LlamaConfig): model_type = 'own' / "
        "class OwnForCausalLM(transformers.LlamaForCausalLM): config_class = Config",
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads(Path("model/config.json").read_text())
    write("model/config.json", json.dumps(config | {"model_type": "own", "auto_map": classes}))
    assert "pass --trust-remote-code" in refusal("lm", "model", "texts.jsonl", stdin=b"y\n")
    assert not Path("ran").exists()
    assert as_json("model", "texts.jsonl", "--trust-remote-code") == expected()
    assert Path("ran").exists()


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in [
        name for name in sys.modules if name.startswith(("natloss.lm", "natloss.cli._lm"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("natloss.cli._lm", raising=False)
    assert "with its lm extra" in refusal("lm", "model", "texts.jsonl")


def test_a_log_gets_lines_of_progress(monkeypatch):
    monkeypatch.setattr("natloss.cli._lm._SECONDS_BETWEEN_LINES", 0)
    done = natloss("lm", "model", "texts.jsonl", "--context", 16, "--batch-size", 1, "--json")
    total = json.loads(done.out)["tokens"]
    assert done.err.startswith(f"natloss: scored 15 of {total} tokens\nnatloss: scored 23 of")


def test_running_out_of_memory_names_the_flags(monkeypatch):
    monkeypatch.setattr(_running, "measure", lambda *arguments: torch.empty(2**60))
    assert "Lower --context or --batch-size" in refusal("lm", "model", "texts.jsonl")


def test_the_installed_command_shows_progress_and_answers_ctrl_c():
    reader, writer = os.openpty()
    text = write("long.txt", prose(100_000))
    command = [Path(sys.executable).with_name("natloss"), "lm", "model", text, "--json"]
    with subprocess.Popen(
        [*command, "--stride", "1"],
        stdout=subprocess.PIPE,
        stderr=writer,
        env=os.environ | {"TERM": "xterm", "OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        os.close(writer)
        shown = b""
        while shown.count(b" of ") == shown.count(b" 0 of "):
            shown += os.read(reader, 4096)
        process.send_signal(signal.SIGINT)
        found = json.loads(process.stdout.read())
    assert process.returncode == 130 and found["partial"] and found["tokens"] > 0
    assert b"leak" not in os.read(reader, 2**16)
    os.close(reader)


def test_a_gguf_file_without_its_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "a.gguf needs llama-cpp-python" in refusal("lm", "a.gguf", "texts.jsonl")
