"""`natloss.lm.evaluate`, against full logits in float64."""

import copy
import html
import itertools
import math
import pickle
import re
from html.parser import HTMLParser

import accelerate
import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from language_models import (
    ARCHITECTURES,
    CLASSES,
    assert_report_matches,
    nudged,
    plainly,
    prose,
    tiny,
    tokenizer,
    with_hooked_head,
)
from scipy import signal, special, stats

from benchmarks.coverage import backward, coverage
from natloss._engine.linear import layers
from natloss._kernels.protocol import Schedule
from natloss._reporting.intervals import Losses, mean_difference, mean_loss
from natloss.lm import Report, _running, _windows, evaluate
from natloss.lm._clusters import Clusters
from natloss.lm._transformers import tokenizer as tokenizing
from natloss.transformers import fuse

TEXTS = [prose(words, seed) for seed, words in enumerate([30, 3, 12, 21])]


def measured(model, texts=TEXTS, style="bytes", **options):
    return evaluate(model, texts, tokenizer=tokenizer(style), **options)


def ids_of(texts=TEXTS, style="bytes"):
    return tokenizer(style)(texts)["input_ids"]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_figure_matches_full_logits(kind, tensor_backend):
    model, reference = nudged(tiny(kind)), tiny(kind)
    report = measured(model, reference=reference, context=24)
    assert_report_matches(report, plainly(model, ids_of(), 24, 12, reference))
    assert not any("Full logits" in notice for notice in report.notices)
    assert report.perplexity == pytest.approx(math.exp(report.cross_entropy), rel=1e-12)


@pytest.mark.parametrize("style", ["bytes", "pieces", "words"])
@pytest.mark.parametrize(
    ("context", "stride", "batch_size"), [(2, 1, None), (9, 8, 3), (9, 1, 50), (64, None, 1)]
)
def test_any_context_stride_and_batch_size(style, context, stride, batch_size):
    model = tiny("gpt2")
    report = measured(model, style=style, context=context, stride=stride, batch_size=batch_size)
    opening = [] if style == "bytes" else [0]
    expected = plainly(model, ids_of(style=style), context, stride or context // 2, opening=opening)
    assert report.start_token == ("every-window" if opening else "none")
    assert_report_matches(report, expected)
    assert (report.documents, report.partial) == (len(TEXTS), False)
    in_bits = expected["cross_entropy"].sum() / math.log(2)
    assert report.bits_per_byte == pytest.approx(in_bits / report.bytes, rel=1e-5)


@pytest.mark.parametrize(
    ("style", "asked", "used", "words"),
    [
        ("pieces", "first-window", "first-window", "start token in a document's first window only"),
        ("pieces", "every-window", "every-window", "start token in every window"),
        ("bytes", "first-window", "none", "no start token"),
        ("bytes", "every-window", "every-window", "start token in every window"),
    ],
)
def test_the_start_token_goes_where_it_is_asked_for(style, asked, used, words):
    model, reference, documents = nudged(tiny()), tiny(), ids_of(style=style)
    report = measured(model, style=style, reference=reference, context=12, start_token=asked)
    if (style, asked) == ("bytes", "every-window"):
        documents = [[0, *ids] for ids in documents]
        assert report.bytes == sum(len(text.encode()) for text in TEXTS)
    opening = [0] * (used == "every-window")
    assert_report_matches(report, plainly(model, documents, 12, 6, reference, opening=opening))
    assert report.start_token == used and words in html.unescape(report.to_html())


def test_several_start_tokens_begin_every_window_or_none_can_be_forced():
    made = tokenizers.Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    bare = transformers.PreTrainedTokenizerFast(tokenizer_object=made)
    with pytest.raises(ValueError, match="neither a start token nor an end token"):
        evaluate(tiny(), TEXTS, tokenizer=bare, start_token="every-window")
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> ! $A", special_tokens=[("<s>", 0), ("!", 1)]
    )
    model, double = tiny(), transformers.PreTrainedTokenizerFast(tokenizer_object=made)
    expected = plainly(model, double(TEXTS)["input_ids"], 8, 6, opening=[0, 1])
    assert_report_matches(evaluate(model, TEXTS, tokenizer=double, context=8, stride=6), expected)
    with pytest.raises(ValueError, match="2 start tokens, but windows overlap by only 1"):
        evaluate(model, TEXTS, tokenizer=double, context=8, stride=7)


@pytest.mark.parametrize("prepare", [lambda model: model, with_hooked_head], ids=["head", "logits"])
def test_the_model_is_told_which_positions_are_padding(prepare):
    """A router with a capacity, for one, would otherwise spend it on them."""
    model, masks = prepare(tiny()), []
    model.model.register_forward_pre_hook(
        lambda _, __, options: masks.append(options["attention_mask"]), with_kwargs=True
    )
    measured(model, TEXTS[1:3], batch_size=2)
    lengths = sorted(map(len, ids_of(TEXTS[1:3])))
    assert sorted(masks[-1].tolist()) == [[int(k < n) for k in range(lengths[1])] for n in lengths]


@given(st.lists(st.integers(2, 60), min_size=1, max_size=5), st.integers(2, 20), st.data())
def test_each_token_after_the_first_is_scored_once_with_all_the_context_due(lengths, context, data):
    stride, starts = data.draw(st.integers(1, context - 1)), np.cumsum([0, *lengths])
    size = data.draw(st.none() | st.integers(1, 4))
    batches = list(_windows.batches_of(_windows.windows_of(starts, context, stride), size))
    windows = [window for batch in batches for window in batch]
    scored = [k for window in windows for k in range(window.first, window.stop)]
    assert scored == sorted(set(range(starts[-1])) - set(starts))
    assert size is None or {len(batch) for batch in batches[:-1]} <= {size}
    for start, first, stop in windows:
        assert start < first < stop <= start + context
        assert not any(start < edge < stop for edge in starts)
        assert start in starts or first - start == context - stride


@pytest.mark.parametrize(
    ("style", "text", "unscored"),
    [
        ("bytes", " the naïve 日本語\r\n", len(" the")),
        ("bytes", "日本語 is 🙂", 1),
        ("pieces", "日本語 is 🙂", 0),
        ("words", " the  model \n", 0),
    ],
)
def test_bytes_are_those_of_the_scored_tokens(style, text, unscored):
    assert measured(tiny(), text, style).bytes == len(text.encode()) - unscored


def test_max_tokens_counts_scored_tokens_and_their_bytes():
    model, documents = tiny(), ids_of()
    for kept in ([documents[0][:8]], documents[:1], [documents[0], documents[1][:2]]):
        most = sum(len(ids) - 1 for ids in kept)
        report = measured(model, max_tokens=most)
        assert_report_matches(report, plainly(model, kept, 64, 32))
        spelled = [tokenizer().convert_ids_to_tokens(ids[1:]) for ids in kept]
        assert report.bytes == sum(len(token) for tokens in spelled for token in tokens)
        assert report.documents == len(kept) and not report.partial
        assert f"Only the first {most} tokens are scored." in report.notices
    everything = measured(model)
    assert measured(model, max_tokens=everything.tokens) == everything


@pytest.mark.parametrize("style", ["bytes", "pieces", "words"])
def test_a_long_text_is_tokenized_in_pieces_with_the_same_result(style, monkeypatch):
    runs = ["1" * 701, " " * 333, "日本語" * 150, "<s>" * 99, "loss" * 90]
    text = "".join(prose(150, seed) + run for seed, run in enumerate(runs)) + prose(900)
    encoder = tokenizing.TransformersTokenizer(tokenizer(style), "the model")
    whole = encoder.encode(text, math.inf)[1:3]
    assert whole[0].tolist() == ids_of(text, style) and whole[1][-1] == len(text.encode())
    lengths, tokens = [], encoder._tokens
    monkeypatch.setattr(encoder, "_tokens", lambda *a: lengths.append(a[2] - a[1]) or tokens(*a))
    for piece, overlap in [(256, 64), (301, 90)]:
        monkeypatch.setattr(tokenizing, "_PIECE", piece)
        monkeypatch.setattr(tokenizing, "_OVERLAP", overlap)
        np.testing.assert_array_equal(encoder.encode(text, math.inf)[1:3], whole)
    assert max(lengths) < len(text) / 4


def test_a_byte_level_token_has_one_byte_for_each_letter_of_its_spelling():
    encoder = tokenizing.TransformersTokenizer(tokenizer(), "the model")
    ids, ends = encoder.encode(prose(300), math.inf)[1:3]
    spelled = tokenizer().convert_ids_to_tokens(ids.tolist())
    assert np.diff(ends, prepend=0).tolist() == list(map(len, spelled))


def test_a_tokenizer_without_offsets():
    model, by_byte = tiny(vocab_size=384), transformers.ByT5Tokenizer()
    report = evaluate(model, TEXTS, tokenizer=by_byte)
    assert_report_matches(report, plainly(model, by_byte(TEXTS)["input_ids"], 64, 32))
    assert report.bytes == sum(len(text.encode()) - 1 for text in TEXTS)
    assert "gives no offsets" in report.notices[0]


def test_unknown_tokens_and_empty_documents_are_noted():
    report = measured(tiny(), ["", "the 🙂 model", " \n"], "words")
    assert (report.documents, report.tokens) == (1, 4)
    assert "Skipped 2 documents" in report.notices[0] and "texts[0]" in report.notices[0]
    assert "could not spell 1 token." in report.notices[1]


@pytest.mark.parametrize("is_hooked", [(True, False), (False, True), (True, True)])
def test_full_logits_serve_where_a_linear_would_be_inexact(is_hooked):
    pair = zip((nudged(tiny()), tiny()), is_hooked, strict=True)
    model, reference = (with_hooked_head(each) if hooks else each for each, hooks in pair)
    report = measured(model, reference=reference)
    assert_report_matches(report, plainly(model, ids_of(), 64, 32, reference))
    assert sum("Full logits" in n and "has a hook" in n for n in report.notices) == sum(is_hooked)


@pytest.mark.parametrize("sizes", [(CLASSES, CLASSES + 53), (CLASSES + 53, CLASSES)])
def test_heads_may_differ_in_their_padding(sizes, tensor_backend):
    model, reference = tiny(vocab_size=sizes[0]), tiny("phi", vocab_size=sizes[1])
    report = measured(model, reference=reference)
    assert_report_matches(report, plainly(model, ids_of(), 64, 32, reference, len(tokenizer())))
    assert f"KL uses the {len(tokenizer())} shared tokens, renormalised" in report.notices[0]


def test_each_product_is_made_once_a_block_at_a_time(monkeypatch):
    made, forward = [], layers.Layer.forward
    monkeypatch.setattr(layers.Layer, "forward", lambda s, h: made.append(len(h)) or forward(s, h))
    monkeypatch.setattr("natloss._kernels.cpu.algebra.schedule", lambda *a, **k: Schedule(7))
    model, reference = nudged(tiny()), tiny()
    report = measured(model, reference=reference)
    assert sum(made) == 2 * report.tokens and max(made) == 7
    assert_report_matches(report, plainly(model, ids_of(), 64, 32, reference))


def test_a_model_has_no_kl_from_itself_and_a_near_copy_has_the_right_tiny_one():
    model = tiny().double()
    report = measured(model, reference=model)
    assert report.kl["max"] == 0 and report.top_agreement == 1 and report.worst_passages == []
    assert report.comparison["verdict"] == "unclear" and "exactly alike" in report.to_html()
    # KL is quadratic in a small change.
    small, smaller = copy.deepcopy(model), copy.deepcopy(model)
    small.lm_head.weight.data *= 1 + 1e-6
    smaller.lm_head.weight.data *= 1 + 1e-9
    kl = [measured(each, reference=model).kl["mean"] for each in (small, smaller)]
    assert kl[1] == pytest.approx(kl[0] * 1e-6, rel=1e-4, abs=0) and kl[1] > 0


def test_the_passages_hold_the_tokens_that_moved_most():
    model, reference, texts = nudged(tiny()), tiny(), [prose(40, 1), prose(50, 2)]
    report = measured(model, texts, reference=reference)
    kl = [plainly(model, [ids], 64, 32, reference)["kl"] for ids in ids_of(texts)]
    moves = [passage["kl"] for passage in report.worst_passages]
    assert moves == sorted(moves, reverse=True) and moves[0] == report.kl["max"] and len(moves) > 3
    for passage in report.worst_passages:
        document = int(passage["document"].removeprefix("texts[")[0])
        assert passage["kl"] == pytest.approx(kl[document][passage["position"] - 1], rel=1e-4)
        read = tokenizer().decode(ids_of(texts)[document][: passage["position"] + 1]).rstrip("�")
        assert read.endswith(passage["before"] + passage["token"])
        assert passage["before"] + passage["token"] + passage["after"] in texts[document]


def test_the_verdict_follows_the_paired_interval():
    sharp, flat, texts = tiny(), tiny(), [prose(12, seed) for seed in range(8)]
    flat.lm_head.weight.data *= 0.2
    report = measured(sharp, texts, reference=flat)
    assert report.comparison["verdict"] == "worse"
    assert measured(flat, texts, reference=sharp).comparison["verdict"] == "better"
    low, high = report.comparison["difference_interval"]
    assert 0 < low < report.comparison["difference"] < high


def test_documents_of_one_length_get_at_least_students_interval_of_their_means():
    model, texts = (
        tiny(),
        ["".join(np.random.default_rng(k).choice([*"QXZJ"], 9)) for k in range(6)],
    )
    report, expected = measured(model, texts), plainly(model, ids_of(texts), 64, 32)
    for name in ("cross_entropy", "entropy"):
        interval = stats.ttest_1samp(expected[name].reshape(6, 8).mean(1), 0).confidence_interval()
        low, high = getattr(report, f"{name}_interval")
        assert low < interval.low * (1 + 1e-5) and interval.high * (1 - 1e-5) < high
        assert high - low < 1.5 * (interval.high - interval.low)
    ends = np.array(report.cross_entropy_interval)
    assert report.perplexity_interval == pytest.approx(np.exp(ends))
    assert report.bits_per_byte_interval == pytest.approx(ends / math.log(2))


@pytest.mark.parametrize("shape", ["one document", "five documents"])
def test_intervals_cover_the_mean_of_correlated_tokens(shape):
    rng, hits, naive_hits, trials = np.random.default_rng(0), 0, 0, 1000
    for _ in range(trials):
        lengths = np.array([4000]) if shape == "one document" else rng.integers(200, 400, 5)
        values = signal.lfilter([0.1], [1, -0.95], rng.standard_normal(lengths.sum()))
        values += rng.exponential(size=len(values)) - 1
        if len(lengths) > 1:
            values += np.repeat(rng.normal(0, 0.5, len(lengths)), lengths)
        low, high = Clusters(lengths).mean(values).interval
        hits += low <= 0 <= high
        naive_hits += abs(values.mean()) <= 1.96 * stats.sem(values)
    assert 0.93 <= hits / trials <= 0.97 and naive_hits / trials < 0.75


@pytest.mark.parametrize(("documents", "length"), [(1, 400), (3, 70), (5, 40), (10, 20)])
def test_a_few_documents_do_not_favour_an_overconfident_model(documents, length):
    """The calibrated model is right on 99% of the tokens, and the other has twice its logits."""
    rng, clusters = np.random.default_rng(0), Clusters(np.full(documents, length)).of_tokens
    z = 55 * rng.standard_normal((500, documents * length))
    z *= np.where(rng.random(z.shape) < special.expit(z), 1, -1)
    losses = [-special.log_expit(k * z) for k in (1, 2)]
    entropies = [special.entr(special.expit([k * z, -k * z])).sum(axis=0) for k in (1, 2)]
    own, other = (list(map(Losses.of, *pair)) for pair in zip(losses, entropies, strict=True))
    paired = [mean_difference(*pair, None, clusters) for pair in zip(own, other, strict=True)]
    truth, gap = losses[0].mean(), (losses[0] - losses[1]).mean()
    assert coverage([mean_loss(each, None, clusters) for each in own], truth) >= 0.92
    assert coverage(paired, gap) >= 0.92 and backward(paired, gap) <= 0.025 and gap < 0


def test_an_impossible_token_that_decides_a_comparison_is_its_headline():
    sharp, flat = tiny("phi"), tiny("phi")
    flat.lm_head.weight.data *= 0.2
    flat.lm_head.bias.data[ids_of("Q")[0]] = -math.inf
    report = measured(sharp, [*(prose(12, seed) for seed in range(8)), "a Q"], reference=flat)
    found, page = report.comparison["impossible"], report.to_html()
    assert (found["by_model"], found["rest"]["count"]) == ([0, 1], report.tokens - 1)
    assert (report.comparison["verdict"], found["rest"]["verdict"]) == ("better", "worse")
    assert "1 token alone decides" in page and "the model is worse than the reference" in page
    assert f"{found['rest']['difference']:.4f}" in page


def test_too_little_text_has_no_interval_and_few_documents_are_cut_into_blocks():
    short = measured(tiny(), prose(8))
    assert short.cross_entropy_interval is None and "too short" in short.notices[0]
    assert "by block" in measured(tiny(), [prose(200), prose(5)]).notices[0]
    kinds = [Clusters(np.array(lengths)).kind for lengths in ([900, 900, 700], [9000, 900, 700])]
    assert kinds == ["document", "block"]


def test_an_interrupt_gives_the_result_so_far(monkeypatch):
    def interrupt_after(batches):
        def measure(*arguments):
            if len(calls) == batches:
                raise KeyboardInterrupt
            calls.append(real(*arguments))

        calls = []
        monkeypatch.setattr(_running, "measure", measure)

    model, real, options = tiny(), _running.measure, {"context": 16, "batch_size": 1}
    expected = measured(model, max_tokens=23, **options)
    interrupt_after(2)
    report = measured(model, **options)
    assert report.partial and report.notices[0].startswith("Stopped after 23 of")
    for name in ("tokens", "bytes", "documents", "cross_entropy", "bits_per_byte"):
        assert getattr(report, name) == getattr(expected, name)
    assert "PARTIAL" in report.to_html() and model.training
    interrupt_after(0)
    with pytest.raises(KeyboardInterrupt):
        measured(model)


def test_the_callers_model_is_left_as_it_was():
    model = fuse(tiny("gpt2"))
    model.transformer.drop.eval()
    modes = [part.training for part in model.modules()]
    assert measured(model, dtype="float32", device="cpu") == measured(tiny("gpt2"))
    assert [part.training for part in model.modules()] == modes
    with pytest.raises(ValueError, match=r"already loaded, as torch\.float32 on cpu"):
        measured(model, dtype=torch.bfloat16)


def test_a_loss_that_is_not_a_number_is_placed():
    model, ids = tiny("mamba", tie_word_embeddings=False), ids_of(["the loss is Q small"])[0]
    position = ids.index(ids_of("Q")[0])
    model.get_input_embeddings().weight.data[ids[position]] = math.nan
    report = measured(model, "the loss is Q small", reference=tiny())
    assert report.to_dict()["cross_entropy"] == report.to_dict()["kl"]["max"] == "NaN"
    assert any(f"first at token {position + 1} of texts[0]" in n for n in report.notices)
    assert "undefined" in report.to_html()


def test_a_model_that_sees_later_tokens_is_refused():
    model = tiny()
    model.model.norm.register_forward_hook(lambda layer, given, h: h + h.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="predictions depend on later tokens"):
        measured(model)
    for headless in (tiny().model, transformers.LlamaForTokenClassification(tiny().config)):
        with pytest.raises(ValueError, match="does not predict one token at each position"):
            measured(headless)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it ignores is_causal")
def test_a_model_whose_attention_is_made_two_sided_is_refused():
    with pytest.raises(ValueError, match="predictions depend on later tokens"):
        measured(tiny("gpt2", initializer_range=0.02, is_causal=False))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"texts": None}, TypeError, "texts must be a string"),
        ({"texts": []}, ValueError, "there are no documents"),
        ({"texts": pd.DataFrame({"text": ["a b"]})}, TypeError, "Pass its column of text"),
        ({"texts": ["a", 3]}, ValueError, "texts[1] holds 3, not text"),
        ({"texts": [{"body": "a b"}]}, ValueError, "no field 'text', only 'body'"),
        ({"tokenizer": None}, ValueError, "pass its tokenizer"),
        ({"tokenizer": "gpt2"}, TypeError, "AutoTokenizer.from_pretrained"),
        ({"context": 8.0}, TypeError, "context must be a whole number"),
        ({"trust_remote_code": "no"}, TypeError, "must be True or False"),
        ({"reference": torch.nn.Linear(1, 1)}, TypeError, "must be a transformers model"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        evaluate(tiny(), **{"texts": TEXTS, "tokenizer": tokenizer()} | options)


def test_a_head_that_lacks_real_tokens_is_refused():
    with pytest.raises(ValueError, match=r"of texts\[0\] is 2\d\d, but the model knows only 257"):
        measured(tiny(vocab_size=257))
    with pytest.raises(ValueError, match="vocabularies differ: the heads have 331 and 257 rows"):
        measured(tiny(), "QXZ", reference=tiny(vocab_size=257))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_model_that_quantises_its_activations_gets_one_window_at_a_time():
    model = torch.ao.quantization.quantize_dynamic(tiny(), {torch.nn.Linear})
    texts = [prose(9, seed) for seed in range(3)]
    report = measured(model, texts, reference=tiny())
    assert_report_matches(report, plainly(model, ids_of(texts), 64, 32, tiny()))
    assert "batch size is 1" in report.notices[0] and "Full logits" in report.notices[1]


def test_an_offloaded_model():
    report = measured(accelerate.cpu_offload(tiny(), "cpu"))
    assert_report_matches(report, plainly(tiny(), ids_of(), 64, 32))


def test_the_default_context_and_batches_are_bounded():
    model, shapes = tiny(max_position_embeddings=10**6, num_hidden_layers=1), []
    model.model.embed_tokens.register_forward_hook(lambda *call: shapes.append(call[1][0].shape))
    report = measured(model, ["QX" * 1100, *["QX" * 100] * 6, "QX"])
    assert shapes[-5:] == [(1, 2048), (1, 1176), (5, 200), (1, 200), (1, 2)]
    assert "context is 2,048 tokens by default" in report.notices[0]


def test_a_model_with_fewer_positions_than_it_declares():
    model = tiny("roberta", is_decoder=True, pad_token_id=1)
    with pytest.raises(ValueError, match="Try a lower --context"):
        measured(model, prose(90))
    assert measured(model, prose(90), context=62).tokens > 64


def test_a_tokenizer_of_a_few_letters():
    def over_dna(model):
        made = tokenizers.Tokenizer(model)
        made.post_processor = tokenizer("pieces").backend_tokenizer.post_processor
        return transformers.PreTrainedTokenizerFast(tokenizer_object=made)

    model, letters = tiny(vocab_size=5), {"<s>": 0, "A": 1, "C": 2, "G": 3, "T": 4}
    report = evaluate(model, "GATTACA", tokenizer=over_dna(tokenizers.models.BPE(letters, [])))
    assert_report_matches(report, plainly(model, [[0, 3, 1, 4, 4, 1, 2, 1]], 64, 32))
    with pytest.raises(ValueError, match=r"texts\[0\] cannot be tokenized"):
        evaluate(model, "GATTACA", tokenizer=over_dna(tokenizers.models.WordLevel(letters)))


def test_a_share_of_all_tokens_has_an_interval_with_some_width():
    report = measured(tiny(), prose(120), reference=tiny())
    exact = stats.binomtest(report.tokens, report.tokens).proportion_ci()
    assert report.top_agreement_interval == pytest.approx(list(exact))


def test_a_stream_is_read_only_as_far_as_needed():
    assert measured(tiny(), itertools.cycle(TEXTS), max_tokens=500).tokens == 500


def test_a_files_name_in_place_of_its_path_is_noted():
    assert "To read that file, pass a Path" in measured(tiny(), __file__).notices[0]


def test_records_and_generators_are_documents_too():
    expected = measured(tiny())
    assert measured(tiny(), ({"body": text} for text in TEXTS), field="body") == expected


def test_a_report_survives_pickling_and_names_no_private_class():
    report = measured(tiny(), reference=tiny(seed=1))
    loaded = pickle.loads(stored := pickle.dumps(report))
    assert type(loaded) is Report and loaded == report and loaded.to_html() == report.to_html()
    assert b"natloss.lm._" not in stored and b"numpy" not in stored


class Page(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.spans, self._span = set(), [], None
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._span = dict(attributes) if "title" in dict(attributes) else None

    def handle_data(self, data):
        if self._span:
            self.spans.append((data, self._span["class"], self._span["title"]))
            self._span = None


def test_the_page_shades_the_text_which_stays_text():
    text = 'the <script>alert("x")</script> &amp; {{ 1 }}\n\n  日本語 🙂 </p><img src=x>'
    report = measured(tiny(), text, bits=True)
    page = Page(report.to_html())
    assert "".join(part for part, _, _ in page.spans) == text
    assert not page.tags & {"script", "link"} and page.spans[0][2] == "not scored"
    assert set(re.findall(r"<img src=(.{6})", report.to_html())) == {'"data:'}
    values, shades = zip(
        *sorted((float(title.removesuffix(" bits")), shade) for _, shade, title in page.spans[1:]),
        strict=True,
    )
    assert sum(values) == pytest.approx(report.bits_per_byte * report.bytes, rel=1e-4)
    assert list(shades) == sorted(shades) and len(set(shades)) > 2
