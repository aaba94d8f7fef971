"""`natloss.lm` and `fuse` on distilgpt2, beside the loops that people write with transformers."""

import ctypes
import dataclasses
import math
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import cycle, pairwise
from pydoc_data.topics import topics
from unittest import mock

import datasets
import numpy as np
import torch
import transformers
import trl

from benchmarks import timing
from benchmarks.head_memory import peak_growth
from benchmarks.timing import THREADS
from examples import rounding
from natloss import lm
from natloss.lm import _assembly
from natloss.lm._figures import Sample
from natloss.lm._measuring import Run, TokenMeasures
from natloss.transformers import fuse

NAME, CONTEXT, STRIDE, TOKENS, BATCH = "distilbert/distilgpt2", 1024, 512, 4096, 2
_LOOPS = ["usual loop", "trimmed loop"]
PEERS = {"Perplexity": _LOOPS, "KL": _LOOPS, "Training step": ["unfused"], "SFT step": ["TRL's head"]}


def table() -> list[list[str]]:
    found = [["Work", "natloss", "Its memory", "Peer", "Its time", "Its memory", "Speed-up"]]
    for work, peers in PEERS.items():
        calls = [_call(work, way, TOKENS) for way in ("natloss", *peers)]
        expected, *others = (call() for call in calls)
        if not all(math.isclose(other, expected, rel_tol=1e-4) for other in others):
            raise SystemExit(f"{work}: natloss gives {expected}, and its peers {others}")
        print(f"{work}: within {max(abs(other / expected - 1) for other in others):.1e}")
        own, *times = timing.in_turns(calls, fewest=3, pause=0.2)
        del calls
        cells = [work, f"{own:.2f} s", _memory(work, "natloss", TOKENS)]
        for peer, taken in zip(peers, times, strict=True):
            theirs = [peer, f"{taken:.2f} s", _memory(work, peer, TOKENS)]
            found.append([*cells, *theirs, f"**{taken / own:.2f}×**"])
            cells = [""] * 3
    return found


def growth() -> list[list[str]]:
    """glibc keeps some of the body's freed arrays, more in one run than in another."""
    lengths, found = (TOKENS, 10 * TOKENS), []
    for name, threshold in (("As it comes", None), ("Returning freed arrays at once", 2**20)):
        found.append([name, *(_memory("Perplexity", "natloss", n, threshold) for n in lengths)])
    return [["Allocator", *(f"{tokens:,} tokens" for tokens in lengths)], *found]


def start_tokens() -> list[list[str]]:
    """Perplexity under each convention, with a tokenizer that is told to add a start token."""
    found = [["Model", "No start token", "In the first window", "In every window"]]
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        adding = transformers.AutoTokenizer.from_pretrained(name, add_bos_token=True)
        ways = [{}, {"tokenizer": adding, "start_token": "first-window"}, {"tokenizer": adding}]
        reports = [lm.evaluate(model, _text(TOKENS), context=256, **way) for way in ways]
        assert [each.start_token for each in reports] == ["none", "first-window", "every-window"]
        found.append([name, *(f"{each.perplexity:.2f}" for each in reports)])
    return found


def few_documents(replicates: int = 1000) -> list[list[str]]:
    """How often a report on a few documents holds the figures of all that they are drawn from."""
    cuts = zip(dict.fromkeys(topics.values()), cycle([600, 1200, 1800]))
    texts, model = [text[:length] for text, length in cuts], _model()
    with mock.patch.object(_assembly, "report_of", wraps=_assembly.report_of) as spy:
        whole = lm.evaluate(rounding.rounded(model, 6), texts, reference=model)
    (run,) = spy.call_args.args[0]
    corpus = run.text.corpus
    spans, rng = [np.arange(*ends) for ends in pairwise(corpus.starts)], np.random.default_rng(0)
    truths = whole.cross_entropy, whole.comparison["difference"], whole.kl["mean"]
    wrong = "better" if truths[1] > 0 else "worse"
    found = [["Documents", "Cross-entropy", "Change in loss", "Mean KL", "Backward verdicts"]]
    for count in (2, 3, 4, 5, 10, 30):
        outcomes = []
        for _ in range(replicates):
            chosen = [spans[k] for k in rng.integers(len(spans), size=count)]
            figures = _part(run, chosen).figures("the reference")
            paired = figures["comparison"]
            ends = figures["cross_entropy_interval"], paired["difference_interval"]
            pairs = zip((*ends, figures["kl"]["mean_interval"]), truths, strict=True)
            covers = [low <= truth <= high for (low, high), truth in pairs]
            outcomes.append([*covers, paired["verdict"] == wrong])
        found.append([str(count), *(f"{share:.1%}" for share in np.mean(outcomes, axis=0))])
    return found


def _part(run: Run, documents: list[np.ndarray]) -> Sample:
    """The scored tokens of some documents, given by their tokens' positions."""
    at, corpus = np.concatenate(documents), run.text.corpus
    corpus = dataclasses.replace(
        corpus,
        ids=corpus.ids[at],
        is_markup=corpus.is_markup[at],
        offsets=np.r_[0, np.diff(corpus.offsets)[at].cumsum()],
        starts=np.cumsum([0, *map(len, documents)]),
    )
    measures = TokenMeasures(*(values[..., at] for values in run.measures))
    part = Run(run.source, run.text._replace(corpus=corpus), measures)
    return Sample(part, np.flatnonzero(measures.is_scored))


def _model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@cache
def _tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def _ids(text: str) -> torch.Tensor:
    return _tokenizer()(text, return_tensors="pt", verbose=False)["input_ids"]


@cache
def _text(tokens: int) -> str:
    return _tokenizer().decode(_ids("".join(topics.values())[: 8 * tokens])[0, :tokens])


def _call(work: str, way: str, tokens: int):
    """It takes the number of tokens, for a short first call."""
    model = _model()
    if work == "SFT step":
        return _trl_step(model, way == "natloss")
    if work == "Training step":
        optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
        return partial(_step, fuse(model) if way == "natloss" else model, optimiser)
    other = rounding.rounded(model, 4) if work == "KL" else None
    run = _natloss if way == "natloss" else partial(_loop, is_trimmed=way == "trimmed loop")
    return lambda tokens=tokens: run(model, other, _text(tokens))


def _natloss(model, other, text: str) -> float:
    options = {"tokenizer": _tokenizer(), "context": CONTEXT, "stride": STRIDE}
    if other is None:
        return lm.evaluate(model, text, **options).perplexity
    return lm.evaluate(other, text, reference=model, **options).kl["mean"]


@torch.inference_mode()
def _loop(model, other, text: str, is_trimmed: bool) -> float:
    """The usual loop makes all logits. The trimmed one asks only for those that it scores."""
    ids, total, done = _ids(text), 0.0, 1
    for start in range(0, ids.shape[1], STRIDE):
        window = ids[:, start : start + CONTEXT]
        new = start + window.shape[1] - done
        options = {"use_cache": False, "logits_to_keep": new + 1 if is_trimmed else 0}
        if other is not None:
            log_p, log_q = (
                each(window, **options).logits[0, -new - 1 : -1].log_softmax(1)
                for each in (model, other)
            )
            total += (log_p.exp() * (log_p - log_q)).sum().item()
            del log_p, log_q
        else:
            labels = window[:, -options["logits_to_keep"] :].clone()
            labels[:, :-new] = -100
            total += new * model(window, labels=labels, **options).loss.item()
        if (done := done + new) == ids.shape[1]:
            break
    return math.exp(total / (done - 1)) if other is None else total / (done - 1)


def _step(model, optimiser, tokens: int = BATCH * CONTEXT) -> float:
    ids = _ids(_text(TOKENS))[0, :tokens].view(BATCH, -1)
    torch.manual_seed(0)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.item()


def _trl_step(model, is_fused: bool):
    """`SFTTrainer`'s loss, with its entropy and accuracy, and the backward pass."""

    def step(tokens: int = BATCH * 256) -> float:
        ids = _ids(_text(TOKENS))[0, :tokens].view(BATCH, -1)
        inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        loss = trainer.compute_loss(model, inputs)
        loss.backward()
        model.zero_grad()
        return loss.item()

    config = trl.SFTConfig(tempfile.gettempdir(), use_cpu=True, bf16=False)
    data = datasets.Dataset.from_dict({"text": [_text(16)]})
    with mock.patch.dict(os.environ, CI="1"):  # or TRL reports the trainer to its makers
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=_tokenizer())
    trl.trainer.utils.disable_dropout_in_model(model.train())
    if is_fused:
        fuse(trainer.model)
    return step


def _memory(work: str, way: str, tokens: int, threshold: int | None = None) -> str:
    setting = {"MALLOC_MMAP_THRESHOLD_": str(threshold)} if threshold else {}
    command = [sys.executable, "-m", __name__, work, way, str(tokens)]
    return f"{int(subprocess.check_output(command, env=os.environ | setting)) / 2**20:.0f} MiB"


def _extra_bytes(work: str, way: str, tokens: int) -> int:
    torch.set_num_threads(THREADS)
    call = _call(work, way, tokens)
    call(16)
    _text(tokens)
    ctypes.CDLL(None).malloc_trim(0)  # or what was freed since loading would hide part of the peak
    return peak_growth(call)


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
if __name__ == "__main__":
    print(_extra_bytes(sys.argv[1], sys.argv[2], int(sys.argv[3])))
