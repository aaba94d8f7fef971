"""The law of layouts: a file gives its true result, or a refusal whose advice works."""

import json
import math
import multiprocessing
import subprocess
import sys
from pathlib import Path
from unittest import mock

import generated_files
import numpy as np
import pandas as pd
import polars as pl
import pytest
from commands import natloss, refusal, scored, write

from natloss.scoring import score

Y = np.array([1, 0, 0, 1, 1, 0, 1, 0])
P = np.array([0.8, 0.3, 0.6, 0.9, 0.35, 0.1, 0.7, 0.45])
TOP, CONFIDENCE = (P > 0.5) * 1, np.maximum(P, 1 - P)
TUNED = (P > 0.32) * 1


def loss_of(y, p):
    return -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))


LOSS = loss_of(Y, P)
WORDS = np.array(["ham", "spam"])
in_small_blocks = mock.patch.multiple("natloss.scoring._reading", _FIRST_BLOCK=300, _BLOCK=500)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def csv(name="f", *, after="", **columns):
    return write(name, (pd.DataFrame(columns).to_csv(index=False) + after).encode())


def lines(name="f", **columns):
    return write(name, pd.DataFrame(columns).to_json(orient="records", lines=True).encode())


@pytest.mark.parametrize("layout", generated_files.LAYOUTS, ids=lambda layout: layout.__name__)
def test_any_order_spelling_and_extra_columns_give_the_true_result_or_a_refusal(layout):
    results = 0
    for seed in range(16):
        study, arguments = generated_files.generate(".", layout, seed)
        flags = {flag: value for flag, value in study.flags.items() if value is not None}
        while (done := natloss("score", *arguments, "--json")).status:
            assert done.status == 2 and done.err.count("\n") == 1, (seed, done)
            if not (flag := next((flag for flag in flags if flag in done.err), None)):
                break
            arguments += [flag, flags.pop(flag)]
        else:
            report, results = json.loads(done.out), results + 1
            found = (report["comparison"] or report)["log_loss"]
            assert found == pytest.approx(study.loss, rel=1e-9), seed
    assert results == 0 if layout is generated_files.ranks_alone else results >= 6


PAIRS = list(zip(1 - P, P, strict=True))
READABLE = {
    "a confidence": lambda: [csv(y=Y, predicted=TOP, score=CONFIDENCE)],
    "a confidence, in words": lambda: [csv(y=WORDS[Y], pred=WORDS[TOP], p=CONFIDENCE)],
    "a confidence in 'label'": lambda: [csv(true_label=Y, label=TOP, score=CONFIDENCE)],
    "an array in an object": lambda: [
        write("f", json.dumps({"predictions": [{"score": p} for p in P]})),
        *("--truth", csv("t", y=Y)),
    ],
    "a confidence, chosen": lambda: [csv(y=Y, pred=TOP, s=CONFIDENCE), "--pred", "s"],
    "a confidence in a list": lambda: [
        lines(
            y=WORDS[Y], label=[[f"__label__{w}"] for w in WORDS[TOP]], p=[[c] for c in CONFIDENCE]
        )
    ],
    "a confidence without a header": lambda: [
        write("f", " / ".join(f"{w} {c}" for w, c in zip(WORDS[TOP], CONFIDENCE, strict=True))),
        *("--truth", csv("t", label=WORDS[Y])),
    ],
    "a probability beside its predicted label": lambda: [csv(y=Y, predicted=TOP, score=P)],
    "another threshold": lambda: [csv(y=Y, predicted=(P > 0.75) * 1, score=P)],
    "the probability of 'true'": lambda: [csv(y=Y, p_true=P)],
    "labels -1 and 1": lambda: [csv(y=2 * Y - 1, score=P)],
    "a truth with a negative name": lambda: [csv(no_show=Y, p_no_show=P)],
    "a one-hot list beside the label": lambda: [
        lines(y=Y, p=PAIRS, encoded=np.eye(2, dtype=int)[Y].tolist())
    ],
    "a ranking beside numbers in class order": lambda: [
        lines(y=Y, probs=PAIRS, top_ids=[[t, 1 - t] for t in TOP])
    ],
    "a feature in two columns": lambda: [csv(y=Y, f=Y[::-1], m=1 - Y[::-1], p0=1 - P, p1=P)],
    "choices that change by row": lambda: [
        lines(y=Y, choices=[[f"a{n}", f"b{n}"] for n in range(8)], probs=PAIRS)
    ],
    "a class called average": lambda: [
        csv(y=np.array(["good", "average"])[Y], good=1 - P, average=P)
    ],
    "words as ids": lambda: [csv(id=["all", "mean", "total", "sum", *"abcd"], y=Y, p=P)],
    "vectors as objects": lambda: [
        lines(label=Y * 1.0, probability=[{"type": 1, "values": p} for p in PAIRS], prediction=TOP)
    ],
    "printed tensors": lambda: [
        csv(y=Y, p=[f"tensor([{a}, {b}], device='cuda:0')" for a, b in PAIRS])
    ],
    "a list on each line": lambda: [
        write("f", " / ".join(map(json.dumps, PAIRS))),
        *("--truth", csv("t", y=Y)),
    ],
    "an indented array": lambda: [
        write("f", pd.DataFrame({"y": Y, "p": P}).to_json(orient="records", indent=2))
    ],
    "a last column with a blank name": lambda: [
        write("f", " / ".join(["k,y,p,", *(f"{n},{Y[n]},{P[n]},note" for n in range(8))]))
    ],
    "a last column without a name": lambda: [
        write("f", " / ".join(["k,y,p", *(f"{n},{Y[n]},{P[n]},0.5" for n in range(8))]))
    ],
}


@pytest.mark.parametrize("kind", READABLE)
def test_a_clear_file_is_read(kind):
    assert scored(*READABLE[kind]())["log_loss"] == pytest.approx(LOSS, rel=1e-9)


def saved_array(name, array):
    np.save(name, array)
    return name


RANKED = [[c, 1 - c] for c in CONFIDENCE]
# Each gives the arguments, and then the flags that the refusal asks for, if any will do.
REFUSED = {
    "could be 'churn'": (
        lambda: [csv(churn=Y, Label=TOP, Score_0=1 - P, Score_1=P)],
        ["--label", "churn"],
    ),
    "'target' looks like the model's predicted label": (
        lambda: [csv(churn=Y[:6], target=TOP[:6], p=P[:6])],
        None,
    ),
    "could be 'default'": (
        lambda: [csv(default=Y, Label=TUNED, Score=P)],
        ["--label", "default"],
    ),
    "could be 'paid'": (lambda: [csv(paid=Y[:6], Label=TUNED[:6], Score=P[:6])], None),
    "could be 'left'": (lambda: [csv(left=Y, Label=TUNED, Score=np.where(TUNED, P, 1 - P))], None),
    "column 'p_true': it is high for both labels": (
        lambda: [csv(y=Y, p_true=np.where(Y, P, 1 - P))],
        None,
    ),
    "line 10: it holds the median or the spread": (
        lambda: [csv(y=Y, p=P, after=f"{Y.std(ddof=1):.4f},{P.std(ddof=1):.4f}\n")],
        None,
    ),
    "line 9: it holds the median or the spread": (
        lambda: [csv(y=Y[:7], p=P[:7], after=f"1,0.6\n{Y[:7].std():.3f},{P[:7].std():.3f}\n")],
        None,
    ),
    "could be 'kind'": (
        lambda: [csv("p", p=P), "--truth", csv("t", kind=Y, label=TOP)],
        ["--label", "kind"],
    ),
    "could be 'label' or 'indexedLabel'": (
        lambda: [lines(label=1 - Y, indexedLabel=Y, probability=PAIRS, predictedLabel=1 - TOP)],
        ["--label", "indexedLabel"],
    ),
    "could be 'labels' or 'kind'": (
        lambda: [lines(kind=Y, labels=[[t, 1 - t] for t in TOP], scores=RANKED)],
        ["--label", "kind"],
    ),
    "'label_2' or 'kind'": (
        lambda: [csv(kind=Y, label_1=TOP, label_2=1 - TOP, p_1=CONFIDENCE, p_2=1 - CONFIDENCE)],
        ["--label", "kind"],
    ),
    "column 'xgb_p0': it is not clear": (lambda: [csv(y=Y, xgb_p0=1 - P)], ["--positive", "0"]),
    "column 'P(y=0)'": (lambda: [csv(**{"y": Y, "P(y=0)": 1 - P})], ["--positive", "0"]),
    "it is lower where the label is '1'": (
        lambda: [csv(y=Y, p_died=1 - P)],
        ["--positive", "0"],
    ),
    "Columns are numbered from 1, so the first": (
        lambda: [saved_array("p.npy", PAIRS), "--truth", csv("t", y=Y), "--pred", "1"],
        ["--positive", "0"],
    ),
    "numbers the likeliest class otherwise": (
        lambda: [lines(label=1 - Y, probability=PAIRS, predictedLabel=1 - TOP)],
        None,
    ),
    "column '1': it numbers the likeliest class otherwise": (
        lambda: [
            write("f", " / ".join(f'{t},"[{p}, {1 - p}]"' for t, p in zip(TOP, P, strict=True))),
            *("--truth", csv("t", y=Y)),
        ],
        None,
    ),
    "its name may point at another class": (
        lambda: [csv(y=Y, p=P), "--against", csv("r", prob_negative=1 - P)],
        None,
    ),
    "it is high wherever the other class": (
        lambda: [csv(y=Y, pred=TUNED, score=np.where(TUNED, P, 1 - P))],
        None,
    ),
    "it is never below 0.5": (lambda: [csv(y=np.tile(Y, 5), p=np.tile(CONFIDENCE, 5))], None),
    "every row is sorted": (lambda: [lines(y=np.tile(Y, 5), p=RANKED * 5)], None),
    "it lists only some classes": (
        lambda: [
            lines(y=[0, 1], top_ids=[[0, 2], [1, 0]], top_logits=[[3.5, 1], [2.5, 2]]),
            "--logits",
        ],
        None,
    ),
    "classes between the numbers": (
        lambda: [
            lines(y=Y, p=[[t, c, 1 - t, 1 - c] for t, c in zip(TOP, CONFIDENCE, strict=True)])
        ],
        None,
    ),
    "written out as text": (lambda: [csv(y=Y, male=TOP, out=[{"1": p} for p in P.tolist()])], None),
    "a lone logit is the log-odds": (lambda: [csv(y=Y, logprob=np.log(P)), "--logits"], None),
    "line 10: it holds the mean": (lambda: [csv(y=Y, p=P, after="0.5,0.53\n")], None),
    "line 5: it holds the mean": (
        lambda: [write("f", "y,0,1,2 / 0,.8,.1,.1 / 1,.2,.5,.3 / 2,.2,.3,.5 / 1,.4,.3,.3")],
        None,
    ),
    "line 4, column 'id': 'Fold 1 average'": (
        lambda: [write("f", "id,y,p / a,1,.9 / b,0,.2 / Fold 1 average,.5,.55 / c,1,.6 / d,0,.1")],
        None,
    ),
    "line 10, column 'who'": (
        lambda: [csv(who=list("abcdefgh"), y=Y, p=P, after="Median,1,.5")],
        None,
    ),
    "line 10, column 'n': 'Median'": (
        lambda: [csv(n=range(8), y=Y, p=P, after="Median,1,0.5\n")],
        None,
    ),
}


@pytest.mark.parametrize("words", REFUSED)
def test_an_unclear_file_is_refused_with_advice_that_works(words):
    arguments, flags = REFUSED[words][0](), REFUSED[words][1]
    message = refusal("score", *arguments)
    assert words in message
    if flags:
        assert flags[0] in message
        assert scored(*arguments, *flags)["log_loss"] == pytest.approx(LOSS, rel=1e-9)


THREE = np.array([[7, 2, 1], [1, 6, 3], [2, 1, 7], [5, 3, 2], [3, 5, 2], [4, 4, 2]]) / 10
FROM_ONE = np.array([1, 2, 2, 1, 2, 2])


@pytest.mark.parametrize("rows", [3, 6])
@pytest.mark.parametrize("predicted", [[1, 2, 3, 1, 2, 2], [1, 2, 3, 3, 2, 1]])
def test_predicted_labels_from_1_speak_against_positions(rows, predicted):
    known, shares = {"label": FROM_ONE[:rows], "pred": predicted[:rows]}, THREE[:rows]
    numbered = dict(zip(["p0", "p1", "p2"], shares.T, strict=True))
    for file in (lines("a", **known, probs=shares.tolist()), csv("b", **known, **numbered)):
        assert "column 'pred': it numbers the likeliest class" in refusal("score", file)
    named = {f"class_{n + 1}": shares[:, n] for n in range(3)}
    expected = -np.log(shares[np.arange(rows), FROM_ONE[:rows] - 1]).mean()
    assert scored(csv(**known, **named))["log_loss"] == pytest.approx(expected)


def test_a_tie_does_not_hide_another_numbering():
    file = lines(label=[0, 1, 2, 0, 1, 2], pred=[2, 0, 1, 2, 0, 0], probs=THREE.tolist())
    assert "it numbers the likeliest class" in refusal("score", file)


def test_positions_without_a_label_0_give_a_notice():
    assert any("no label is 0" in text for text in score(THREE, truth=FROM_ONE).notices)
    assert not any("no label is 0" in text for text in score(THREE, truth=FROM_ONE - 1).notices)


@pytest.mark.parametrize(
    "name",
    ["1-p", "1 - prob", "(1−p)", "1-P(y=1)", "one_minus_p", "OneMinusP", "X1.p", "p_complement"],
)
def test_one_less_a_probability_is_not_taken_for_it(name):
    y, p = Y[:3], P[:3]  # too few for their direction to tell
    file = csv(label=y, **{name: 1 - p})
    assert "--positive" in refusal("score", file)
    assert scored(file, "--positive", "0")["log_loss"] == pytest.approx(loss_of(y, p))
    assert "another class" in refusal("score", csv("own", label=y, p=p), "--against", file)


@pytest.mark.parametrize("classes", [[[2, 0, 1]], [2, 0], [2, 0, 1, 3]])
def test_a_list_of_classes_that_cannot_be_paired_is_refused(classes):
    known = {"label": FROM_ONE - 1, "classes": [classes] * 6}
    numbered = dict(zip(["p0", "p1", "p2"], THREE.T, strict=True))
    for file in (lines("a", **known, probs=THREE.tolist()), lines("b", **known, **numbered)):
        assert "column 'classes': it may name the classes" in refusal("score", file)


def test_the_top_classes_may_stand_beside_numbers_in_class_order():
    top = np.argsort(-THREE)[:, :2].tolist()
    report = scored(lines(label=FROM_ONE - 1, top_classes=top, probs=THREE.tolist()))
    assert report["log_loss"] == pytest.approx(-np.log(THREE[np.arange(6), FROM_ONE - 1]).mean())


def test_what_may_be_chance_is_scored_with_a_notice():
    median = scored(csv(y=Y[:7], p=P[:7], after="1,0.6\n"))
    assert median["rows"] == 8 and "line 9: it holds the median" in median["notices"][0]
    perfect = scored(csv(male=1 - Y, target=TOP, p=P))
    assert perfect["log_loss"] == pytest.approx(loss_of(TOP, P))
    assert "the truth could be 'male'" in perfect["notices"][0]


def test_sorted_rows_are_classes_if_they_are_few_or_the_labels_bear_it_out():
    rng = np.random.default_rng(0)
    rare = rng.uniform(0.01, 0.3, 500)
    for y, p in ((Y[:4], 1 - CONFIDENCE[:4]), ((rng.random(500) < rare) * 1, rare)):
        assert score(np.c_[1 - p, p], truth=y).log_loss == pytest.approx(loss_of(y, p))
        assert score(1 - p, truth=1 - y).log_loss == pytest.approx(loss_of(y, p))
    y, ranked = np.tile(Y, 5), np.array(RANKED * 5)
    named = {"class_0": ranked[:, 0], "class_1": ranked[:, 1]}
    assert score(named, truth=y).log_loss == pytest.approx(loss_of(y, ranked[:, 1]))


@pytest.mark.parametrize("by", ["y", "-y", "p", "-p", "loss"])
@in_small_blocks
def test_the_order_of_the_rows_changes_nothing(by):
    rng = np.random.default_rng(0)
    p = rng.integers(1, 100, 320) / 100
    y = (rng.random(320) < p) * 1
    key = {"y": y, "p": p, "loss": np.abs(y - p)}[by.lstrip("-")]
    order = np.argsort(-key if by[0] == "-" else key, kind="stable")
    y, p = y[order], p[order]
    top, confidence = (p > 0.5) * 1, np.maximum(p, 1 - p)
    for file in (
        csv("a", label=WORDS[y], prob_spam=p),
        csv("b", label=2 * y - 1, score=p),
        csv("c", label=y, pred=top, score=confidence),
        csv("d", label=WORDS[y], pred=WORDS[top], score=confidence),
        csv("e", label=y, male=np.arange(320) % 2, pred=top, score=p),
        lines("g", label=y, probs=list(zip(1 - p, p, strict=True))),
    ):
        assert scored(file)["log_loss"] == pytest.approx(loss_of(y, p), rel=1e-9), file
    assert "'churn'" in refusal("score", csv(churn=y, Label=top, Score=confidence))
    totals = csv(id=range(320), y=y, p=p, after="avg,0.5,0.525\n")
    assert "line 322, column 'id': 'avg'" in refusal("score", totals)


@in_small_blocks
def test_what_only_later_rows_show_is_refused():
    first = [{"y": 0, "p": [0.3, 0.7]}] * 40
    late = map(json.dumps, [*first, {"y": 0, "p": [0.3, 0.7], "classes": [1, 0]}])
    assert "line 41: the key 'classes'" in refusal("score", write("f", " / ".join(late)))
    third = csv(y=[0, 1] * 40 + [1], pred=[1, 1, 0, 0] * 20 + [2], score=[0.9, 0.6] * 40 + [0.8])
    assert "line 82, column 'pred': the predicted label '2'" in refusal("score", third)
    assert "no label is 'forest'" in refusal("score", csv(y=["spam"] * 8, p_forest=P))
    assert "'-1' is neither" in refusal("score", csv(y=[0, 1] * 80 + [-1], p=[0.4] * 161))


def test_lists_of_objects_in_python():
    ranked = [
        [{"label": f"LABEL_{t}", "score": c}, {"label": f"LABEL_{1 - t}", "score": 1 - c}]
        for t, c in zip(TOP, CONFIDENCE, strict=True)
    ]
    keyed = [{1: p, 0: 1 - p} for p in P]
    tuples = [[tuple(each.values()) for each in row] for row in ranked]
    for rows in (ranked, [row[0] for row in ranked], keyed, tuples):
        for given in (rows, pd.Series(rows), pd.DataFrame({"out": rows})):
            assert score(given, truth=Y).log_loss == pytest.approx(LOSS)
    pl.DataFrame({"y": Y, "out": ranked}).write_parquet("f")
    assert score("f").log_loss == pytest.approx(LOSS)


SHUFFLE = [3, 0, 7, 1, 6, 2, 5, 4]
INDEXES = {
    "text": pd.Index(list("hgfedcba")),
    "numbers": pd.Index(range(8)).take(SHUFFLE[::-1]),
    "named": pd.Index(range(10, 18), name="patient"),
    "dates": pd.date_range("2026-01-01", periods=8),
    "levels": pd.MultiIndex.from_product([["a", "b"], range(4)], names=["site", "n"]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_pandas_objects_are_matched_by_their_index(kind):
    frame = pd.DataFrame(
        {"y": Y, "p": P, "q": P / 2, "w": range(1, 9), "c": Y + TOP}, INDEXES[kind]
    )
    other = frame.iloc[SHUFFLE]
    other = other.swaplevel() if kind == "levels" else other
    wanted = score(P, truth=Y, weight=range(1, 9), cluster=Y + TOP, against=P / 2)
    for predictions, truth in (
        (frame[["p"]], other.y),
        (frame.p.rename(None), other[["y"]]),
        (frame.p, other.y.rename(None).rename_axis([None] * other.index.nlevels)),
        ({"p": frame.p, "y": other.y}, None),
    )[:: 3 if kind == "levels" else 1]:
        found = score(predictions, truth=truth, weight=other.w, cluster=other.c, against=other.q)
        assert found.log_loss_interval == pytest.approx(wanted.log_loss_interval)
        assert found.comparison["difference"] == pytest.approx(wanted.comparison["difference"])
    assert score(frame.p, truth=other.y).columns["matched_by"] == "id"


def test_other_indexes_are_matched_by_position():
    for own, other in ((None, range(50, 58)), (range(1, 9), range(4, 12)), ([0] * 8, [0] * 8)):
        assert score(pd.Series(P, own), truth=pd.Series(Y, other)).log_loss == pytest.approx(LOSS)
    with pytest.warns(UserWarning, match="share only some"):
        found = score(pd.Series(P, range(4, 12)), truth=pd.Series(Y, range(8, 16)))
    assert found.log_loss == pytest.approx(LOSS)
    with pytest.warns(UserWarning, match="sort_index"):
        assert score(pd.Series(P), truth=pd.Series(Y, SHUFFLE)).log_loss == pytest.approx(LOSS)
    with pytest.raises(ValueError, match="its labels repeat"):
        score(pd.Series(P, Y), truth=pd.Series(Y, Y[::-1]))
    with pytest.raises(ValueError, match="truth, row 0, column 'y': the label is missing"):
        score(pd.Series(P[:2], ["a", "b"]), truth=pd.Series([math.nan, 1], ["b", "a"], name="y"))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("parent", ["rows()", "pl.read_csv(b'a\\n2\\n1').sort('a').height"])
def test_a_forked_child_scores_or_names_spawn(parent):
    if parent != "rows()" and sys.platform != "linux":
        pytest.skip("only Linux lists a process's threads")
    Path("script.py").write_text(
        "import multiprocessing\n"
        "import polars as pl\n"
        "from natloss.scoring import score\n"
        "def rows(): return score({'y': [1, 0], 'p': [0.7, 0.4]}).rows\n"
        "for _ in range(2):\n"
        "    with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        f"        print(pool.apply_async(rows).get(200), {parent})\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, check=False
    )
    assert done.stdout == "2 2\n" and "get_context('spawn')" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("title", [[], ["Results"]])
@pytest.mark.parametrize(("header_end", "row_end"), [(0, 1), (1, 1), (1, 0)])
def test_row_names_without_a_header_beside_titles_and_trailing_separators(
    separator, title, header_end, row_end
):
    rows = [f"r{n},{Y[n]},{1 - P[n]},{P[n]}" + "," * row_end for n in range(8)]
    text = " / ".join([*title, "label,p_0,p_1" + "," * header_end, *rows])
    assert scored(write("f", text.replace(",", separator)))["log_loss"] == pytest.approx(LOSS)


def test_a_first_label_that_is_taken_for_a_header_gets_advice_that_works():
    ranked = write("f", "oak 0.7 elm 0.3 / elm 0.6 oak 0.4 / oak 0.5 elm 0.5")
    assert "has no header" in refusal("score", ranked, "--truth", write("t", "oak / elm / elm"))
    found = scored(ranked, "--truth", write("t", "label / oak / elm / elm"))
    assert found["log_loss"] == pytest.approx(-math.log(0.7 * 0.6 * 0.5) / 3)
