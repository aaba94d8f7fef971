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

from benchmarks.coverage import Study, run
from natloss import cli
from natloss._reporting import intervals
from natloss.scoring import Report, score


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
    errors = [metrics.brier_score_loss(y == k, q[:, k], **given) for k in range(classes)]
    assert report.brier == pytest.approx(errors[1] if classes == 2 else sum(errors))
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


def test_weights_are_not_counts_and_nor_are_copies_in_a_cluster():
    z, y = calibrated(40, 3)

    def intervals(rows, **options):
        report = score(z[rows], truth=y[rows], logits=True, against=2 * z[rows], **options)
        return report.log_loss_interval + report.comparison["difference_interval"]

    once, thrice = np.arange(40), np.tile(np.arange(40), 3)
    expected = pytest.approx(intervals(once), rel=1e-5)
    assert intervals(once, weight=np.full(40, 1e6)) == expected
    assert intervals(thrice, cluster=thrice) == expected
    assert intervals(thrice, weight=np.arange(120) // 80) == expected
    plain, heavy = (score(z, truth=y, logits=True, weight=w) for w in (None, np.full(40, 1e6)))
    assert heavy.decomposition == plain.decomposition


def test_the_standard_error_is_the_jackknife_s():
    rng = np.random.default_rng(0)
    values, weights, clusters = rng.random(60), rng.random(60), rng.integers(7, size=60)
    mean = np.average(values, weights=weights)
    without = [np.average(values, weights=weights * (clusters != k)) for k in range(7)]
    assert intervals.estimate(values, weights, clusters).standard_error == pytest.approx(
        math.sqrt(6 / 7 * ((np.array(without) - mean) ** 2).sum())
    )


def test_with_many_mistakes_the_interval_is_little_wider_than_student_s():
    z, y = calibrated(2000, 2)
    report = score(z, truth=y, logits=True, against=2 * z)
    own, other = (-special.log_softmax(k * z, axis=1)[np.arange(2000), y] for k in (1, 2))
    found = report.log_loss_interval, report.comparison["difference_interval"]
    for (low, high), values in zip(found, (own, own - other), strict=True):
        plain = stats.ttest_1samp(values, 0).confidence_interval()
        assert low <= plain.low + 1e-12 and plain.high - 1e-12 <= high
        assert high - low < 1.1 * (plain.high - plain.low)


@pytest.mark.parametrize(
    "study",
    [
        Study(0.99, 200),
        Study(0.95, 30),
        Study(0.99, 30, 10, "weights"),
        Study(0.97, 100, 2, "clusters"),
        Study(0.99, 200, 2, "repeats"),
    ],
    ids=str,
)
def test_intervals_cover_the_truth_and_verdicts_are_not_backwards(study):
    found = run(study, replicates=300)
    assert min(found.loss_coverage, found.difference_coverage) >= 0.92 and found.backward <= 0.025


@pytest.mark.parametrize("classes", [2, 200])
def test_a_sample_without_mistakes_does_not_favour_overconfidence(classes):
    """Both models are right on all 200 rows, as the calibrated one is in 13% of such samples."""
    z, y = np.zeros((200, classes)), np.zeros(200, int)
    z[:, 0] = math.log(99 * (classes - 1))
    truth = special.softmax(z[0])
    own, other = (-truth @ special.log_softmax(k * z[0]) for k in (1, 2))
    for outcomes in (y, np.vstack([truth, np.eye(classes)[y[1:]]])):
        report = score(z, truth=outcomes, logits=True, against=2 * z)
        low, high = report.comparison["difference_interval"]
        assert low < own - other < 0 < high and own < report.log_loss_interval[1]
    swapped = score(2 * z, truth=y, logits=True, against=z).comparison
    found = score(z, truth=y, logits=True, against=2 * z).comparison
    assert swapped["difference_interval"] == [-end for end in found["difference_interval"][::-1]]


def confident(rows):
    """Probabilities that are right 99% of the time, and labels drawn from them."""
    rng = np.random.default_rng(0)
    p = special.expit(55 * rng.standard_normal(rows))
    return p, (rng.random(rows) < p) * 1


def test_models_that_are_alike_have_a_tight_difference():
    p, y = confident(200)

    def reach(other):
        return np.abs(score(p, truth=y, against=other).comparison["difference_interval"]).max()

    assert reach(p) == 0
    for other in (p.astype(np.float32), p.round(6), special.expit(1.001 * special.logit(p))):
        assert 0 < reach(other) < 2e-4


def test_a_clearly_worse_model_is_found_beside_a_confident_one():
    p, y = confident(200)
    mistaken = np.where(np.arange(200) % 8, p, 1 - p).clip(0.01, 0.99)
    for other in (np.full(200, 0.5), mistaken):
        assert score(p, truth=y, against=other).comparison["verdict"] == "better"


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


def test_the_split_finds_what_a_biased_class_costs():
    z, y = calibrated(20_000, 3)
    report = score(z + np.array([1.5, 0, 0]), truth=y, logits=True)
    parts, cost = report.decomposition, report.log_loss - score(z, truth=y, logits=True).log_loss
    assert parts["miscalibration"] == pytest.approx(cost, abs=0.002) and cost > 0.15
    assert parts["temperature"] == pytest.approx(1, abs=0.03)
    assert parts["biases"] == pytest.approx([-1, 0.5, 0.5], abs=0.05)
    assert "and a bias for each class" in report.to_html()


def test_biases_do_not_hide_overconfidence_among_many_classes_and_few_rows():
    z, y = calibrated(150, 300)
    z[:, -1] = -np.inf
    y[y == 299] = 0
    report = score(3 * z, truth=y, logits=True)
    cost = report.log_loss - score(z, truth=y, logits=True).log_loss
    assert report.decomposition["miscalibration"] == pytest.approx(cost, rel=0.02)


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
    monkeypatch.setattr("natloss.scoring._tally.MOST_ROWS", 3000)
    monkeypatch.setattr("natloss.scoring._reading.frames.BATCH_CELLS", 8000)
    z, y = calibrated(20_000, 3)
    z[10_000:] *= 4
    report = score(z, truth=y, logits=True)
    assert report.log_loss == pytest.approx(
        metrics.log_loss(y, special.softmax(z, axis=1)), rel=1e-3
    )
    assert report.decomposition["rows"] == 3000 and "seeded sample of 3,000" in report.notices[0]
    monkeypatch.setattr("natloss.scoring._tally.MOST_ROWS", 20_000)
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
    assert found["verdict"] == verdict and found["difference"] == pytest.approx(differences.mean())
    in_order = score(own, truth=y, against=other).comparison["difference_interval"]
    assert found["difference_interval"] == pytest.approx(in_order, rel=1e-5)


@pytest.mark.parametrize(
    ("own", "other", "verdict", "headline"),
    [
        ([], [0], "better", "1 row alone decides this comparison: b gives the true class"),
        ([0, 1], [], "worse", "2 rows alone decide this comparison: a gives the true class"),
        ([0, 1], [1, 2], "unclear", "Both losses are infinite, so they decide nothing"),
    ],
)
def test_impossible_rows_that_decide_a_comparison_are_its_headline(own, other, verdict, headline):
    for name, p, impossible in (("a", 0.1, own), ("b", 0.9, other)):
        lines = [f"1,{0 if row in impossible else p},1" for row in range(50)]
        write(name, " / ".join(["y,p,w", *lines, "1,0,0"]))
    flags, count = ["--against", "b", "--weight", "w"], len({*own, *other})
    found = scored("a", *flags)["comparison"]
    assert found["verdict"] == verdict
    assert found["impossible"] == {
        "count": count,
        "by_model": [len(own), len(other)],
        "rest": {
            "count": 50 - count,
            "losses": pytest.approx([-math.log(0.1), -math.log(0.9)]),
            "difference": pytest.approx(math.log(9)),
            "difference_interval": pytest.approx([math.log(9)] * 2, abs=0.2),
            "verdict": "worse",
        },
    }
    text = natloss("score", "a", *flags).out
    assert f"\n{headline}" in text and "a is better" not in text
    assert f"On the other {50 - count} rows, a is worse than b. Their losses are 2.3026" in text


def test_a_comparison_with_no_possible_row():
    report = score([0.5, 0.5], truth=[0, 1], against=[1.0, 0.0])
    assert report.comparison["impossible"] == {"count": 2, "by_model": [0, 2], "rest": None}
    assert "No other row is left" in report.to_html()


def test_comparisons_in_words():
    first, second = (
        write("a", "y,p / spam,0.9 / ham,0.2"),
        write("b", "y,ham,spam / spam,1,0 / ham,0.5,0.5"),
    )
    flags = ["--positive", "spam", "--against"]
    assert re.search(
        "b gives the true class probability 0.*other 1 row, neither.*0.2231 and 0.6931.*--clip",
        natloss("score", first, *flags, second).out,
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


def test_the_reference_has_every_key_and_python_takes_the_flags():
    reports = [
        scored(FILES / name, "--against", FILES / name, "--by", "label")
        for name in ("plain.csv", "impossible.csv")
    ]
    assert not {
        key for key in keys_in(reports) if not re.search(rf"`{key}`| {key}:", Report.__doc__)
    }
    flags = set(inspect.signature(cli._score_command).parameters)
    assert flags - {"json"} == set(inspect.signature(score).parameters)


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


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
@pytest.mark.parametrize("command", ["score f --html", "explain 0.5,0.5 --plot"])
def test_a_replaced_file_keeps_its_permissions_and_its_links(command, mode):
    write("f", "y,p / 1,0.7 / 0,0.4")
    old = Path(write("old.svg", "old"))
    old.chmod(mode)
    with contextlib.suppress(PermissionError):  # only root can give a file away
        os.chown(old, 1, 1)
    before = old.stat()
    Path("link.svg").symlink_to(old)
    assert natloss(*command.split(), "link.svg").status == 0
    after = old.stat()
    assert Path("link.svg").is_symlink() and after.st_size > 1000
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])


def test_a_new_file_has_the_usual_mode():
    natloss("score", write("f", "y,p / 1,0.7 / 0,0.4"), "--html", "new")
    assert Path("new").stat().st_mode == Path("f").stat().st_mode


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is full")
@pytest.mark.parametrize(
    ("arguments", "unbuffered"),
    [("--help", ""), ("--version", "1"), ("explain 0.5,0.5", ""), ("score f --json", "1")],
)
def test_standard_output_on_a_full_disk_is_one_line(arguments, unbuffered):
    write("f", "y,p / 1,0.7 / 0,0.4")
    with open("/dev/full", "w") as full:
        done = in_a_process(arguments, full, PYTHONUNBUFFERED=unbuffered)
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "standard output cannot be written: No space left" in done.stderr


def test_a_reader_that_has_left_gets_no_message():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = in_a_process("--version", pipe)
    assert (done.returncode, done.stderr) == (1, "")


def in_a_process(arguments, stdout, **variables):
    command = [sys.executable, "-m", "natloss", *arguments.split()]
    options = {"stdout": stdout, "stderr": subprocess.PIPE, "env": os.environ | variables}
    return subprocess.run(command, text=True, check=False, **options)


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "with its plot extra" in refusal("score", FILES / "plain.csv", "--html", "out")


def test_help_loads_nothing_heavy():
    def output_and_imports(*arguments):
        command = [sys.executable, "-X", "importtime", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return done.stdout, set(re.findall(r"\| +(numba|polars|scipy|rich)\n", done.stderr))

    text, heavy = output_and_imports("-m", "natloss", "--help")
    # An older Typer imports Rich itself.
    assert "explain" in text and heavy <= output_and_imports("-c", "import typer")[1]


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
