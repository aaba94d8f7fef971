"""Several models, groups, several labels and folders of parts in `natloss score`."""

import base64
import html
import math
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import natloss, refusal, scored, write
from scipy import special
from sklearn import metrics
from test_score_report import HOSTILE, Page, calibrated

from benchmarks.coverage import Study, run_miscalibration, run_ranking
from natloss.scoring import score

Z, Y = calibrated(400, 2)
ODDS = Z[:, 1] - Z[:, 0]
MODELS = {"hot": special.expit(4 * ODDS), "good": special.expit(ODDS), "coin": np.full(400, 0.5)}
FIGURES = ("log_loss", "log_loss_interval", "accuracy", "brier", "baseline_log_loss", "skill")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def csv(name, **columns):
    pl.DataFrame(columns).write_csv(name)
    return name


def assert_same_figures(found, expected, keys=FIGURES):
    for key in keys:
        assert found[key] == pytest.approx(expected[key], rel=1e-7), key


def test_files_columns_and_arrays_give_one_ranking():
    wide, order = csv("wide", y=Y, **MODELS), np.random.default_rng(0).permutation(400)
    for name, p in MODELS.items():
        csv(f"{name}.csv", id=order, y=Y[order], p=p[order])
        order = order[::-1]
    found = scored(wide, "--against", "good", "--against", "coin")
    assert [(m["name"], m["could_be_best"]) for m in found["ranking"]] == [
        ("good", True),
        ("coin", False),
        ("hot", False),
    ]
    assert found["comparison"]["against"] == "coin"
    in_files = scored("hot.csv", "--against", "good.csv", "--against", "coin.csv")["ranking"]
    in_arrays = score(MODELS["hot"], truth=Y, against=[MODELS["good"], MODELS["coin"]]).ranking
    by_pattern = scored(wide, "--pred", "hot", "--against", "*")["ranking"]
    for model, *others in zip(found["ranking"], in_files, in_arrays, by_pattern, strict=True):
        assert_same_figures(model, score(MODELS[model["name"]], truth=Y).to_dict())
        for other in others:
            assert_same_figures(model, other, ["log_loss", "difference", "difference_interval"])
    assert [model["name"] for model in in_arrays] == ["against[0]", "against[1]", "predictions"]


def test_models_of_many_classes_in_one_file_are_matched_by_class_name(monkeypatch):
    monkeypatch.setattr("natloss.scoring._reading._FIRST_BLOCK", 3000)
    z, y = calibrated(100, 3)
    own, other = special.softmax(z, axis=1), special.softmax(2 * z, axis=1)
    columns = {f"gbm_{'abc'[k]}": own[:, k] for k in (0, 1, 2)}
    columns |= {f"net_{'abc'[k]}": other[:, k] for k in (2, 0, 1)}
    found = scored(csv("f", y=np.array([*"abc"])[y], **columns), "--against", "net_*")
    assert found["log_loss"] == pytest.approx(metrics.log_loss(y, own))
    assert found["comparison"]["log_loss"] == pytest.approx(metrics.log_loss(y, other))


def test_a_model_s_number_is_not_taken_for_a_class():
    flags = csv("f", y=Y, p1=MODELS["hot"], p0=MODELS["good"]), "--pred", "p1", "--against", "p0"
    assert "--positive" in refusal("score", *flags)
    found = scored(*flags, "--positive", "1")["comparison"]
    assert found["log_loss"] == pytest.approx(metrics.log_loss(Y, MODELS["good"]))


def test_every_repeated_flag_is_used():
    site, patient = np.arange(400) % 7, np.arange(400) % 5
    name = csv("f", y=Y, p=MODELS["good"], site=site, patient=patient)
    assert "'gone.csv'" in refusal("score", name, "--against", "gone.csv", "--against", name)
    assert "no column for the first model" in refusal("score", name, "--against", "p*")
    assert "one column" in refusal("score", name, "--by", "site", "--by", "patient")
    expected = score(name, cluster=10 * site + patient).to_dict()
    assert_same_figures(scored(name, "--cluster", "site", "--cluster", "patient"), expected)
    assert_same_figures(score(name, cluster=["site", "patient"]).to_dict(), expected)


def test_a_rival_that_is_named_twice_is_ranked_once():
    found = score({"y": Y} | MODELS, pred="hot", against=["*o*", "good"])
    assert len(found.ranking) == 3 and found.comparison["against"] == "good"


def test_several_models_taken_for_one_are_pointed_to_against():
    assert "--against" in refusal("score", csv("f", y=Y, **MODELS), "--pred", "*o*")
    for name, p in MODELS.items():
        csv(f"{name}.csv", id=np.arange(400), p=p)
    for truth in (csv("ids", id=np.arange(400), y=Y), csv("plain", y=Y)):
        assert "repeat --against" in refusal("score", "*.csv", "--truth", truth)


def test_a_list_with_an_item_for_each_row_is_still_data():
    table, rows = {"y": ["a", "b"], "a": [0.6, 0.3], "b": [0.4, 0.7]}, [[0.5, 0.5], [0.1, 0.9]]
    assert score(table, cluster=["a", "a"]).log_loss_interval is None
    for other in (rows, list(np.array(rows)), [{"0": a, "1": b} for a, b in rows], [0.5, 0.9]):
        found = score([0.4, 0.7], truth=[0, 1], against=other).comparison
        assert found["log_loss"] == pytest.approx(-math.log(0.5 * 0.9) / 2)


@pytest.mark.parametrize(("first", "status"), [("hot", 1), ("good", 0)])
def test_fail_if_worse_reports_and_then_fails(first, status):
    flags = "score", csv("f", y=Y, **MODELS), "--pred", first, "--fail-if-worse"
    done = natloss(*flags, "--against", "good", "--against", "hot")
    assert done.status == status and "Ranking" in done.out
    assert "--against" in refusal(*flags)


def test_fail_if_worse_ends_a_script():
    with pytest.raises(SystemExit, match="worse"):
        score(MODELS["hot"], truth=Y, against=MODELS["good"], fail_if_worse=True)


def test_an_impossible_row_puts_a_model_last():
    report = score(MODELS["good"], truth=Y, against=[1.0 - Y, MODELS["hot"]])
    last = report.to_dict()["ranking"][-1]
    assert (last["difference"], last["could_be_best"]) == ("Infinity", False)
    assert "The loss of 'against[0]' is infinite" in Page(report.to_html()).text


@pytest.mark.parametrize("study", [Study(0.75, 1000), Study(0.99, 300, 2, "clusters")], ids=str)
def test_an_equal_model_is_seldom_ruled_out_and_a_worse_one_is_found(study):
    found = run_ranking(study, replicates=100)
    assert found.given <= found.any <= 0.05 and found.worse >= 0.7


def test_the_interval_of_the_miscalibration_holds_the_truth():
    assert min(run_miscalibration(Study(0.75, 500, 2, "clusters"), replicates=30)) >= 0.9


def test_a_group_has_the_figures_of_its_rows_alone():
    region = np.where(np.arange(400) < 10, "isles", np.where(ODDS > 1, "north", "south"))
    facts = {"weight": 1 + np.arange(400) % 3, "cluster": np.arange(400) // 2}
    table = pl.DataFrame({"y": Y, "region": region} | MODELS | facts)
    given = {"pred": "hot", "against": "good", "weight": "weight", "cluster": "cluster"}
    found = score(table, by="region", **given).by_group
    assert [(g["group"], g["small"]) for g in found] == [
        ("isles", True),
        ("north", False),
        ("south", False),
    ]
    assert "small is under 30 clusters" in score(table, by="region", **given).to_html()
    for group in found:
        alone = score(table.filter(region=group["group"]), **given).to_dict()
        assert_same_figures(group, alone, ["rows", *FIGURES])
        for model, expected in zip(group["ranking"], alone["ranking"], strict=True):
            assert_same_figures(model, expected, ["log_loss", "difference_interval"])


def test_a_group_s_miscalibration_is_its_own():
    z, y = calibrated(4000, 3)
    is_hot = np.arange(4000) % 2 == 1
    cold, hot = score(z * (1 + 2 * is_hot[:, None]), truth=y, logits=True, by=is_hot).by_group
    assert hot["decomposition"]["temperature"] == pytest.approx(3, rel=0.1)
    assert cold["decomposition"]["miscalibration_interval"][0] == 0
    assert hot["decomposition"]["miscalibration_interval"][0] > 0.2


def test_dates_are_binned_from_any_source():
    days = [date(2024, 1, 1) + timedelta(int(day)) for day in np.arange(400) % 91]
    table = {"y": Y, "p": MODELS["good"], "day": days}
    truth = csv("t", id=np.arange(400)[::-1], y=Y[::-1], day=[f"{d:%d/%m/%Y}" for d in days[::-1]])
    found = [
        score(pl.DataFrame(table), by="day").by_group,
        score(pd.DataFrame(table | {"day": pd.to_datetime(days)}), by="day").by_group,
        score({"id": np.arange(400), "p": table["p"]}, truth=truth, by="day").by_group,
    ]
    assert found[0] == found[1] == found[2] and found[0][1]["group"] == "week of 2024-01-08"


@pytest.mark.parametrize("groups", [np.resize([*HOSTILE, "日本", None], 400), np.arange(400)])
def test_names_stay_text_in_the_terminal_the_page_and_its_charts(groups):
    table = {"y": Y, "g": groups.tolist()} | dict(zip(HOSTILE, MODELS.values(), strict=True))
    flags = "--pred", HOSTILE[0], "--against", HOSTILE[1], "--against", HOSTILE[2], "--by", "g"
    done = natloss("score", csv("f", **table), *flags, "--html", "out.html")
    page = Page(Path("out.html").read_text())
    charts = [base64.b64decode(source.partition(",")[2]).decode() for source in page.sources]
    assert len(charts) == 4 and HOSTILE[0] in Page(charts[0]).text
    for text in (done.out, page.text):
        assert HOSTILE[0] in text and HOSTILE[1] in text and "\x1b" not in text
    assert not any("script" in each.tags for each in (page, *map(Page, charts)))


def test_a_report_shows_itself_in_a_notebook(monkeypatch):
    report = score([0.2, 0.9], truth=[0, 1])
    assert f'srcdoc="{html.escape(report.to_html())}"' in report._repr_html_()
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert report._repr_html_() is None


TAGS = ["cat", "dog", "owl"]
Q = special.expit(calibrated(60, 3)[0])
FLAGS = (np.random.default_rng(1).random(Q.shape) < Q) * 1
LISTS = [[tag for tag, flag in zip(TAGS, row, strict=True) if flag] for row in FLAGS]


def named(prefix, matrix, order=(0, 1, 2)):
    return {f"{prefix}{TAGS[k]}": matrix[:, k] for k in order}


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (Q, {"truth": FLAGS}),
        lambda: (special.logit(Q), {"truth": FLAGS, "logits": True}),
        lambda: (named("p_", Q) | named("true_", FLAGS, (2, 0, 1)) | {"is_test": FLAGS[:, 0]}, {}),
        lambda: (named("a_", Q) | named("b_", FLAGS), {"label": "b_*", "pred": "a_*"}),
        lambda: (named("", Q), {"truth": named("", FLAGS, (1, 2, 0))}),
        lambda: (csv("f", tags=list(map("|".join, LISTS)), **named("", Q)), {}),
        lambda: (csv("f", labels=list(map(str, LISTS)), **named("prob_", Q)), {}),
        lambda: (named("", Q), {"truth": LISTS}),
        lambda: (Q.tolist(), {"truth": FLAGS.tolist()}),
        lambda: (pl.DataFrame({"labels": LISTS} | named("prob_", Q)), {}),
        lambda: (pl.DataFrame({"labels": FLAGS.tolist(), "probs": Q.tolist()}), {}),
        lambda: ({"labels": [np.flatnonzero(row).tolist() for row in FLAGS], "probs": Q}, {}),
        lambda: (pl.DataFrame({"labels": LISTS, "classes": [TAGS] * 60, "probs": Q.tolist()}), {}),
    ],
)
def test_each_of_several_labels_is_its_own_forecast(arguments):
    predictions, options = arguments()
    report = score(predictions, multilabel=True, **options)
    alone = [score(Q[:, k], truth=FLAGS[:, k]).to_dict() for k in range(3)]
    for key in ("log_loss", "accuracy", "brier", "baseline_log_loss"):
        assert getattr(report, key) == pytest.approx(np.mean([each[key] for each in alone]))
    assert [part["log_loss"] for part in report.by_class] == pytest.approx(
        [each["log_loss"] for each in alone]
    )


def test_several_labels_without_the_flag_lead_to_it():
    listing = write("a.csv", "labels,cat,dog\ncat|dog,0.9,0.8\ncat,0.6,0.2\ndog,0.3,0.9\n")
    columns = write("b.csv", "y_cat,y_dog,p_cat,p_dog\n1,1,0.9,0.8\n1,0,0.6,0.2\n0,1,0.3,0.9\n")
    for arguments in ([listing], [columns, "--label", "y_*", "--pred", "p_*"]):
        assert "pass --multilabel" in refusal("score", *arguments)
        true = -np.log([0.9, 0.8, 0.6, 0.8, 0.7, 0.9]).mean()
        assert scored(*arguments, "--multilabel")["log_loss"] == pytest.approx(true)


def test_several_labels_with_rivals_and_groups():
    table = named("a_", Q**4) | named("b_", Q, (2, 1, 0)) | named("true_", FLAGS)
    report = score(table, multilabel=True, against="b_*", by="true_cat")
    assert report.ranking[0]["log_loss"] == pytest.approx(
        metrics.log_loss(FLAGS.ravel(), Q.ravel())
    )
    assert [group["rows"] for group in report.by_group] == np.bincount(FLAGS[:, 0]).tolist()
    assert report.decomposition["miscalibration"] > 0.1 and "Loss by class" in report.to_html()
    assert report.worst_rows[0]["predicted"] == "not " + report.worst_rows[0]["label"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("tags,a,b / a|b,0.9,0.8 / c,0.1,0.2", "line 3, column 'tags': the label 'c'"),
        ("tags,a,b / a|b,0.9,0.8 / b,0.1,1.2", "1.2 is not a probability"),
        ("y_a,y_b,p_a,p_b,p_c / 1,1,.9,.8,.1 / 0,1,.1,.7,.2", "the truth is for 'a', 'b'"),
        ("pred_a,pred_b,p_a,p_b / 1,1,.9,.8 / 0,1,.1,.7", "named as predicted labels"),
        ('{"y": [0], "classes": [[1, 0]], "probs": [0.1, 0.8]}', "may name the classes"),
        (
            '{"tags": ["a"], "classes": ["a", "b"], "probs": [0.9, 0.1]} / '
            '{"tags": ["b"], "classes": ["b", "c"], "probs": [0.7, 0.3]}',
            "lists only some classes",
        ),
    ],
)
def test_bad_labels_are_refused(content, words):
    assert words in refusal("score", write("f", content), "--multilabel")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_folder_of_parts_scores_as_one_file(kind, monkeypatch):
    monkeypatch.setattr("natloss.scoring._reading.parts._HEAD_CELLS", 100)
    whole = pl.DataFrame({"id": np.arange(400), "y": Y, "p": MODELS["good"]})
    whole = whole.with_columns(site=pl.when(pl.col("id") < 200).then(pl.lit("a b")))
    cuts = [("a%20b", 0, 0), ("a%20b", 0, 1), ("a%20b", 1, 200)]
    for n, (site, start, end) in enumerate([*cuts, ("__HIVE_DEFAULT_PARTITION__", 200, 400)]):
        (folder := Path(f"out/site={site}")).mkdir(parents=True, exist_ok=True)
        part = whole[start:end].select(["p", "id", "y"] if n == 3 else ["id", "y", "p"])
        getattr(part, f"write_{kind}")(folder / f"part-{n + 8}.{kind}")
        write(folder / f".part-{n}.crc", b"\0\1")
    write("out/_SUCCESS", b"")
    expected = score(whole, by="site").to_dict()
    for source in ("out", f"out/*/*.{kind}"):
        found = scored(source, "--by", "site")
        assert_same_figures(found, expected, ["rows", *FIGURES])
        assert [(g["group"], g["rows"]) for g in found["by_group"]] == [("a b", 200), (None, 200)]
    assert "one of the inputs" in refusal("score", "out", "--html", folder / f"part-11.{kind}")


def test_a_pattern_skips_unfinished_parts_and_a_delta_table_gives_a_notice():
    for folder in ("_runs/out/a", "_runs/out/_temporary", "_runs/out/_delta_log"):
        Path(folder).mkdir(parents=True)
        write(f"{folder}/1.csv", "y,p / 1,0.7 / 0,0.4")
    assert scored("_runs/out/*/[0-9].csv")["rows"] == scored("_runs/out/a/[01].csv")["rows"] == 2
    assert any("_delta_log" in notice for notice in scored("_runs/out")["notices"])


def test_several_parquet_files_of_many_batches_are_ranked(monkeypatch):
    monkeypatch.setattr("natloss.scoring._reading.frames.BATCH_CELLS", 400)
    for name, p in MODELS.items():
        pl.DataFrame({"id": np.arange(400), "y": Y, "p": p}).write_parquet(name)
    for model in score("hot", against=["good", "coin"]).ranking:
        assert model["log_loss"] == pytest.approx(metrics.log_loss(Y, MODELS[model["name"]]))


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("y,p / 1,0.6 / 0,x", "b.csv, line 3, column 'p': 'x' is not a number"),
        ("y,q / 1,0.6", "b.csv: its columns are 'y', 'q'"),
    ],
)
def test_a_bad_part_is_named(last, words):
    write("a.csv", "y,p / 1,0.7 / 0,0.4")
    assert scored("*.csv")["worst_rows"][0]["id"] == "a.csv, line 3"
    write("b.csv", last)
    assert words in refusal("score", "*.csv")
    Path("none").mkdir()
    assert "is empty" in refusal("score", "none")
