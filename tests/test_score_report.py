"""The figures of `natloss score`, and how they are shown."""

import base64
import contextlib
import dataclasses
import inspect
import json
import math
import os
import pickle
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from commands import FILES, natloss, refusal, scored, write
from scipy import special, stats
from sklearn import metrics

from benchmarks.coverage import STUDIES, coverage
from natloss import _intervals, cli
from natloss.scoring import score


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrated(rows, classes, seed=0):
    """Logits, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    z = 1.5 * rng.standard_normal((rows, classes))
    return z, (z + rng.gumbel(size=z.shape)).argmax(axis=1)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("logits", [False, True])
def test_the_figures_are_scikit_learn_s(classes, weighted, logits):
    z, y = calibrated(500, classes)
    q, weight = special.softmax(z, axis=1), np.arange(500) % 4 if weighted else None
    report, given = (
        score(z if logits else q, truth=y, weight=weight, logits=logits),
        {"sample_weight": weight},
    )
    loss, baseline = metrics.log_loss(y, q, **given), stats.entropy(np.bincount(y, weight))
    found = [report.log_loss, report.perplexity, report.baseline_log_loss, report.skill]
    assert found == pytest.approx([loss, math.exp(loss), baseline, 1 - loss / baseline], rel=1e-12)
    assert report.accuracy == pytest.approx(metrics.accuracy_score(y, q.argmax(axis=1), **given))
    assert report.brier == pytest.approx(metrics.brier_score_loss(y, q, **given))
    for k, part in enumerate(report.by_class):
        own = None if weight is None else weight[y == k]
        assert part == {
            "class": str(k),
            "rows": (y == k).sum(),
            "log_loss": pytest.approx(np.average(-np.log(q[y == k, k]), weights=own)),
            "accuracy": pytest.approx(np.average(q[y == k].argmax(axis=1) == k, weights=own)),
        }
    losses = -np.log(q[np.arange(500), y]) * (1 if weight is None else weight > 0)
    row = int(losses.argmax())
    assert report.worst_rows[0] == {
        "id": row,
        "label": str(y[row]),
        "probability": pytest.approx(q[row, y[row]]),
        "predicted": str(q[row].argmax()),
        "loss": pytest.approx(losses[row]),
    }


def test_soft_truth_scores_as_its_expanded_labels():
    z, _ = calibrated(50, 3)
    counts = np.random.default_rng(0).multinomial(4, [0.5, 0.3, 0.2], 50)
    rows, labels = np.nonzero(counts)
    soft = score(z, truth=counts / 4, logits=True)
    hard = score(z[rows], truth=labels, weight=counts[rows, labels], logits=True)
    for name in ("log_loss", "accuracy", "baseline_log_loss"):
        assert getattr(soft, name) == pytest.approx(getattr(hard, name))
    assert [part["log_loss"] for part in soft.by_class] == pytest.approx(
        [part["log_loss"] for part in hard.by_class]
    )
    assert soft.decomposition["temperature"] == pytest.approx(
        hard.decomposition["temperature"], rel=0.01
    )
    assert soft.brier == pytest.approx(
        ((special.softmax(z, axis=1) - counts / 4) ** 2).sum(1).mean()
    )


def test_a_confident_loss_is_tiny_and_not_0():
    assert score([1e-30, 1.0], truth=[0, 1]).log_loss == pytest.approx(5e-31, rel=1e-12, abs=0)
    assert score([math.inf, -50], truth=[1, 0], logits=True).log_loss == pytest.approx(
        math.exp(-50) / 2, rel=1e-12, abs=0
    )


def test_the_interval_is_student_s_and_weights_are_not_counts():
    z, y = calibrated(40, 3)
    losses = -special.log_softmax(z, axis=1)[np.arange(40), y]
    expected = pytest.approx(list(stats.ttest_1samp(losses, 0).confidence_interval()))
    plain, heavy = (score(z, truth=y, logits=True, weight=w) for w in (None, np.full(40, 1e6)))
    assert plain.log_loss_interval == expected and heavy.log_loss_interval == expected
    assert heavy.decomposition == pytest.approx(plain.decomposition)
    thrice = np.tile(np.arange(40), 3)
    assert (
        score(z[thrice], truth=y[thrice], logits=True, cluster=thrice).log_loss_interval == expected
    )


def test_the_interval_is_the_jackknife_s():
    rng = np.random.default_rng(0)
    values, weights, clusters = rng.random(60), rng.random(60), rng.integers(7, size=60)
    mean = np.average(values, weights=weights)
    without = [np.average(values, weights=weights * (clusters != k)) for k in range(7)]
    reach = stats.t.ppf(0.975, 6) * math.sqrt(6 / 7 * ((np.array(without) - mean) ** 2).sum())
    assert _intervals.estimate(values, weights, clusters).interval == pytest.approx(
        (mean - reach, mean + reach)
    )


@pytest.mark.parametrize("study", STUDIES)
def test_intervals_cover_the_truth(study):
    assert 0.93 <= coverage(study) <= 0.97


def test_a_few_rows_that_dominate_are_noticed():
    z, y = calibrated(500, 3)
    assert not score(z, truth=y, logits=True).notices
    z[0, y[0]] = -100
    assert "A few rows dominate" in score(z, truth=y, logits=True).notices[0]


@pytest.mark.parametrize(("classes", "method"), [(2, "isotonic"), (4, "temperature")])
@pytest.mark.parametrize("sharpness", [1, 3])
def test_the_split_finds_what_overconfidence_costs(classes, method, sharpness):
    z, y = calibrated(20_000, classes)
    report, best = score(sharpness * z, truth=y, logits=True), score(z, truth=y, logits=True)
    parts = report.decomposition
    assert parts["uncertainty"] - parts["discrimination"] + parts[
        "miscalibration"
    ] == pytest.approx(report.log_loss, rel=1e-12)
    assert (parts["method"], parts["uncertainty"]) == (method, report.baseline_log_loss)
    assert parts["miscalibration"] == pytest.approx(report.log_loss - best.log_loss, abs=0.003)
    assert parts["temperature"] == (None if classes == 2 else pytest.approx(sharpness, rel=0.03))


def test_a_calibrated_model_does_not_look_miscalibrated_on_few_rows():
    """In-sample, isotonic regression would save about 0.04 here."""
    reports = [
        score(z, truth=y, logits=True) for z, y in (calibrated(200, 2, seed) for seed in range(20))
    ]
    savings = [report.decomposition["miscalibration"] for report in reports]
    assert min(savings) == 0 and np.mean(savings) < 0.005


def test_an_isotonic_block_adds_half_a_row_of_each_class():
    parts = score([0.5] * 10, truth=[1] * 10).decomposition
    assert parts["miscalibration"] == pytest.approx(math.log(2) + math.log(8.5 / 9))


def test_a_cluster_is_never_split_between_folds():
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(10), 50)
    given = {"predictions": 0.5 + 1e-3 * cluster, "truth": rng.permutation(10)[cluster] % 2}
    apart, whole = (
        score(**given, cluster=c).decomposition["miscalibration"] for c in (None, cluster)
    )
    assert whole == 0 < apart


def test_a_large_file_is_sampled_for_the_split_alone(monkeypatch):
    monkeypatch.setattr("natloss.scoring._sample.MOST_ROWS", 3000)
    monkeypatch.setattr("natloss.scoring._reading.frames.BATCH_CELLS", 8000)
    z, y = calibrated(20_000, 3)
    z[10_000:] *= 4
    report = score(z, truth=y, logits=True)
    assert report.log_loss == pytest.approx(
        metrics.log_loss(y, special.softmax(z, axis=1)), rel=1e-3
    )
    assert report.decomposition["rows"] == 3000 and "seeded sample of 3,000" in report.notices[0]
    monkeypatch.setattr("natloss.scoring._sample.MOST_ROWS", 20_000)
    temperature = score(z, truth=y, logits=True).decomposition["temperature"]
    assert report.decomposition["temperature"] == pytest.approx(temperature, rel=0.1)


def test_impossible_rows():
    name = write("f", "id,y,p,w / u,1,0,1 / v,0,1,1 / w,1,0.5,1 / x,1,0,0")
    report = scored(name, "--weight", "w")
    assert report["impossible_rows"] == {
        "count": 2,
        "ids": ["u", "v"],
        "log_loss_of_rest": math.log(2),
    }
    assert [report[key] for key in ("log_loss", "skill")] == ["Infinity", "-Infinity"]
    assert report["log_loss_interval"] is report["decomposition"] is None
    assert re.search(
        r"infinite.*2 rows \(id u, v\).*0.6931.*--clip", natloss("score", name, "--weight", "w").out
    )
    assert scored(name, "--clip", "0.1")["log_loss"] == pytest.approx(-math.log(0.1**3 * 0.5) / 4)


def test_one_row():
    report = scored(write("f", "y,p / 1,0.5"))
    assert report["log_loss_interval"] is report["decomposition"] is report["skill"] is None
    assert "0.6931" in natloss("score", "f", "--html", "f.html").out


@pytest.mark.parametrize(("factor", "verdict"), [(3, "better"), (1, "unclear"), (1 / 3, "worse")])
def test_the_comparison_is_paired_by_id_and_by_class_name(factor, verdict):
    z, y = calibrated(300, 3)
    own, other = (special.softmax(z * max(f, 1), axis=1) for f in (1 / factor, factor))
    first = {"id": np.arange(300), "y": y} | {f"p{k}": own[:, k] for k in range(3)}
    second = {"id": np.arange(300)[::-1]} | {f"prob_{k}": other[::-1, k] for k in (2, 0, 1)}
    found = score(first, against=second).comparison
    differences = np.log(other / own)[np.arange(300), y]
    reach = stats.t.ppf(0.975, 299) * differences.std(ddof=1) / math.sqrt(300)
    assert found["verdict"] == verdict and found["difference"] == pytest.approx(differences.mean())
    assert found["difference_interval"] == pytest.approx(
        differences.mean() + np.array([-reach, reach])
    )


def test_comparisons_in_words():
    first, second = (
        write("a", "y,p / spam,0.9 / ham,0.2"),
        write("b", "y,ham,spam / spam,1,0 / ham,0.5,0.5"),
    )
    flags = ["--positive", "spam", "--against"]
    assert re.search(
        "a is better than b.*0.1643 and inf.*--clip", natloss("score", first, *flags, second).out
    )
    assert "do not show that either" in natloss("score", first, *flags, first).out
    message = refusal("score", first, *flags, write("c", "y,p / ham,0.2 / spam,0.9"))
    assert "c, line 2, column 'y': the truth is not that of the same row in a" in message


def test_the_json_is_the_report_and_bits_change_only_the_display():
    path = FILES / "plain.csv"
    report = score(path)
    assert (
        scored(path, "--bits") == report.to_dict() == pickle.loads(pickle.dumps(report)).to_dict()
    )
    assert list(report.to_dict()) == [field.name for field in dataclasses.fields(report)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.rows = 0
    nats, bits = (natloss("score", path, *flags).out for flags in ([], ["--bits"]))
    assert "0.8141" in nats and "1.1746" in bits and "0.8141" not in bits
    assert "Truth: 'label'. Probabilities: 'pear', 'apple', 'fig'." in nats


def keys_in(value):
    if isinstance(value, list):
        return {key for part in value for key in keys_in(part)}
    return {*value, *keys_in(list(value.values()))} if isinstance(value, dict) else set()


def test_the_manual_has_every_key_and_flag_and_python_takes_the_flags():
    manual = (Path(__file__).parents[1] / "docs/scoring.md").read_text()
    reports = [
        scored(FILES / name, "--against", FILES / name) for name in ("plain.csv", "impossible.csv")
    ]
    assert not {key for key in keys_in(reports) if f"`{key}`" not in manual}
    flags = set(inspect.signature(cli._score_command).parameters)
    assert flags - {"json"} == set(inspect.signature(score).parameters)
    assert not {flag for flag in flags - {"predictions"} if f"`--{flag}" not in manual}


HOSTILE = ["<script>alert(1)</script>", "[bold red]$\\frac$:smile:{{7*7}}", "\x1b[2J\u202e"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("names", [HOSTILE[:2], HOSTILE[1:]])
def test_a_file_s_text_stays_text(names):
    rows = [{"id": name, "y": name, names[0]: 0.3, names[1]: 0.7} for name in names]
    done = natloss("score", write("<b>", " / ".join(map(json.dumps, rows))), "--html", "out.html")
    page = Page(Path("out.html").read_text())
    for text in (done.out, page.text):
        assert all(
            name.encode("unicode_escape").decode().replace("\\\\", "\\") in text for name in names
        )
        assert "\x1b" not in text
    assert not page.tags & {"script", "b", "link"} and len(page.sources) == 2
    for source in page.sources:
        assert b"<svg" in base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
    assert "\x1b" not in refusal("score", write("g", f"y,a,b / a,0.5,0.5 / {HOSTILE[2]},0.5,0.5"))


def test_output_is_whole_and_never_over_an_input(monkeypatch):
    name = write("f", "y,p / 1,0.7 / 0,0.4")
    os.link(name, "twin")
    for output, words in (
        ("twin", "one of the inputs"),
        (".", "not an ordinary"),
        ("no/f", "folder"),
    ):
        assert words in refusal("score", name, "--html", output)
    write("out", "old")

    def fail_half_way(path, content, original=Path.write_bytes):
        original(path, content[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_half_way)
    assert "No space left" in refusal("score", name, "--html", "out")
    assert Path("out").read_text() == "old\n" and sorted(os.listdir()) == ["f", "out", "twin"]


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "with its plot extra" in refusal("score", FILES / "plain.csv", "--html", "out")


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "natloss", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "explain" in done.stdout and not re.search(
        r"\| +(numba|polars|scipy|rich)\n", done.stderr
    )


def test_the_installed_command_shows_progress_on_a_terminal_and_suits_any_encoding():
    reader, writer = os.openpty()
    command = [Path(sys.executable).with_name("natloss"), "score", write("f", "y,é,b / é,0.7,0.3")]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "TERM": "xterm"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=writer, env=environment
    ) as process:
        os.close(writer)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux ends a terminal
            while more := os.read(reader, 4096):
                shown += more
        assert b"\\xe9" in process.stdout.read()
    os.close(reader)
    assert process.returncode == 0 and b"1 row of f" in shown
