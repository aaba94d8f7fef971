"""GGUF files on llama.cpp's kernels, against transformers and against `llama-perplexity`."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import natloss, refusal, write
from language_models import TEMPLATE, chat, chat_tokenizer, prose, tiny, tokenizer

from benchmarks import quantised
from conftest import NEEDS_LLAMA_CPP
from natloss.lm import evaluate
from natloss.lm._texts import Fields, read

if not NEEDS_LLAMA_CPP:
    pytest.skip("llama-cpp-python is missing: see `make llama-cpp`", allow_module_level=True)

import gguf
from gguf_files import write_gguf

from natloss.lm._gguf import predictor
from natloss.lm._gguf.tokenizer import GgufTokenizer

TEXTS = [prose(words, seed) for seed, words in enumerate([30, 3, 12, 21, 60])]
CHATS = [chat(prose(5, k), prose(6, k + 9), "and?", "日本語") for k in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, made = tmp_path_factory.mktemp("gguf"), chat_tokenizer()
    model = tiny(intermediate_size=64, max_position_embeddings=2048)
    model.save_pretrained(root / "original")
    made.save_pretrained(root / "original")
    for kind in ("F32", "Q8_0", "Q4_0"):
        write_gguf(root / f"{kind}.gguf", model, made, kind)
    write_gguf(root / "wrong.gguf", model, made, rope_base=100.0)
    write_gguf(root / "split.gguf", model, made, split_max_tensors=12)
    write_gguf(root / "base.gguf", model, tokenizer())
    for name, opening in (("pieces", ""), ("opened", "{{ bos_token }}")):
        write_gguf(root / f"{name}.gguf", model, chat_tokenizer("pieces", opening + TEMPLATE))
    (root / "a.txt").write_text(prose(400))
    return root


@pytest.fixture(autouse=True)
def _beside_the_models(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("texts", [TEXTS, CHATS], ids=["texts", "chats"])
def test_an_unquantised_file_has_its_originals_tokens_and_predictions(texts, monkeypatch, capfd):
    expected = evaluate("original", texts, context=48)
    monkeypatch.setattr(predictor, "ROWS_AT_ONCE", 13)
    capfd.readouterr()
    alone = evaluate("F32.gguf", texts, context=48)
    assert capfd.readouterr() == ("", "")
    for key in ("tokens", "bytes"):
        assert alone.by_document[key] == expected.by_document[key]
    # llama.cpp keeps its keys and values in float16.
    assert alone.cross_entropy == pytest.approx(expected.cross_entropy, rel=1e-3)
    for pair in (("F32.gguf", "original"), ("original", Path("F32.gguf"))):
        report = evaluate(pair[0], texts, reference=pair[1], context=48)
        assert 0 < report.kl["max"] < 1e-3 and report.notices == []


def test_logits_come_a_piece_at_a_time_whatever_the_context(monkeypatch):
    rows, real = [], predictor.GgufPredictor._logits
    monkeypatch.setattr(
        predictor.GgufPredictor, "_logits", lambda self, n: rows.append(n) or real(self, n)
    )
    report = evaluate("F32.gguf", "QX" * 600, reference="original")
    assert rows == [512, 512, 175] and report.kl["mean"] < 1e-4


def test_a_ranking_from_a_saved_reference_finds_the_wrong_conversion():
    natloss("lm", "original", "a.txt", "--context", 64, "--save-reference", "a.safetensors")
    names = ["F32.gguf", "Q8_0.gguf", "Q4_0.gguf", "wrong.gguf"]
    against = [word for name in names[1:] for word in ("--against", name)]
    done = natloss("lm", names[0], *against, "--reference", "a.safetensors", "--json")
    found = json.loads(done.out)
    assert [(model["name"], model["size"]) for model in found["ranking"]] == [
        (name, Path(name).stat().st_size) for name in names
    ]
    origin, notice = found["notices"]
    assert origin == "a.safetensors was saved from original, in float32."
    assert notice.startswith("wrong.gguf is not quantised") and "converted wrongly" in notice
    live = evaluate("Q4_0.gguf", Path("a.txt"), reference="original", context=64)
    assert found["ranking"][2]["kl"] == live.kl
    assert not evaluate("original", TEXTS, reference="Q4_0.gguf", context=64).notices


def test_a_file_has_no_kl_from_its_own_saved_logits(caplog):
    evaluate("Q4_0.gguf", TEXTS, save_reference="b.safetensors")
    assert "whole logits are stored" in caplog.text
    assert evaluate("Q4_0.gguf", reference="b.safetensors").kl["max"] == 0


@pytest.mark.parametrize("name", ["Q4_0.gguf", "Q8_0.gguf"])
def test_the_figures_are_llama_perplexitys_on_the_same_tokens(name):
    def peer(*arguments):
        common = ["-t", "1", "-c", "128", "-b", "128", "--kl-divergence-base", "base.kld"]
        return subprocess.check_output(
            ["llama-perplexity", *common, *arguments], stderr=subprocess.DEVNULL, text=True
        )

    if not shutil.which("llama-perplexity") and not os.getenv("NATLOSS_REQUIRE_LLAMA_CPP"):
        pytest.skip("llama-perplexity is not on the path")
    peer("-m", "F32.gguf", "-f", "a.txt", "--chunks", "4")
    perplexity, kl = quantised.figures_in(peer("-m", name, "--kl-divergence"))
    with quantised.in_chunks(4):
        report = evaluate(name, Path("a.txt"), reference="F32.gguf", context=128)
    assert report.perplexity == pytest.approx(perplexity, rel=1e-5)
    # It prints six decimals, and keeps the reference's log-probabilities in 16 bits.
    assert report.kl["mean"] == pytest.approx(kl, rel=1e-3, abs=2e-6)


@pytest.mark.parametrize("text", ["the  model", " a 日本語🙂\n\n loss ", "a<|end|>the <s> a ▁loss"])
def test_sentencepiece_tokens_end_where_their_bytes_do(text):
    made, spelled = GgufTokenizer("pieces.gguf", False), chat_tokenizer("pieces")
    found = made.encode(text, math.inf)
    assert found.ids[0] == 0 and found.ends[0] == 0 and found.ends[-1] == len(text.encode())
    tokens = spelled.convert_ids_to_tokens(found.ids[1:].tolist())
    for token, start, stop in zip(tokens, found.ends, found.ends[1:], strict=False):
        own = bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.encode()
        mark = "▁".encode()
        assert found.text[start:stop].replace(mark, b"").strip() == own.replace(mark, b"").strip()


@pytest.mark.parametrize("name", ["pieces.gguf", "opened.gguf"])
def test_a_chat_has_one_start_token_as_in_llama_cpp(name):
    (document,) = read([chat("the loss", "is small")], Fields(), [])
    found = GgufTokenizer(name, False).encode_chat(document.content, "a chat")
    assert np.flatnonzero(found.ids == 0).tolist() == [0]
    first, *_, last = np.flatnonzero(found.is_target)
    assert found.text[found.ends[first - 1] : found.ends[last]] == b"is small<|end|>"


def test_a_split_file_and_one_without_its_suffix():
    parts = sorted(Path().glob("split-*.gguf"))
    shutil.copy("F32.gguf", "sha256-0a")
    ranking = evaluate(parts[0], TEXTS, against="sha256-0a").ranking
    assert ranking[0]["size"] == sum(part.stat().st_size for part in parts) and len(parts) == 2
    assert ranking[1]["difference"] == 0


def test_a_gpu_is_asked_for_unless_the_device_is_the_cpu(monkeypatch):
    asked, real = [], predictor.library.Model
    monkeypatch.setattr(
        predictor.library, "Model", lambda path, **given: asked.append(given) or real(path, **given)
    )
    for device in (None, "cpu"):
        evaluate("F32.gguf", "the loss", device=device)
    assert [given["n_gpu_layers"] > 1000 for given in asked] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("absent.gguf a.txt", "absent.gguf is not a file"),
        ("cut.gguf a.txt", "not within the file bounds"),
        ("F32.gguf a.txt --against text.gguf", "text.gguf cannot be loaded (llama.cpp: "),
        ("encoder.gguf a.txt", "not a causal language model"),
        ("pieces.gguf a.txt --reference original", "'!' is missing in pieces.gguf, and token 1"),
        ("base.gguf a.txt --reference original", "'<|turn|>' is missing in base.gguf"),
        ("base.gguf chats.jsonl", "base.gguf has no chat template"),
        ("F32.gguf a.txt --context 4096", "F32.gguf reads at most 2,048 tokens"),
        ("F32.gguf a.txt --save-reference F32.gguf", "it may hold a model"),
        ("F32.gguf a.txt --save-reference new.gguf", "End its name in .safetensors"),
        ("F32.gguf Q4_0.gguf a.txt", "Q4_0.gguf is not a text. Put --against before"),
        ("F32.gguf --reference a.txt", "a.txt is not a saved reference"),
    ],
)
def test_bad_input(arguments, words):
    write("cut.gguf", Path("F32.gguf").read_bytes()[:-500])
    write("text.gguf", "not found")
    write("chats.jsonl", json.dumps(CHATS[0]))
    if "encoder" in arguments:
        with pytest.MonkeyPatch.context() as patch:
            two_sided = lambda writer, base: writer.add_causal_attention(False)  # noqa: E731
            patch.setattr(gguf.GGUFWriter, "add_rope_freq_base", two_sided)
            write_gguf("encoder.gguf", tiny(), tokenizer())
    assert words in refusal("lm", *arguments.split())
