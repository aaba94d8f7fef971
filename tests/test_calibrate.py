"""`natloss calibrate`: what it chooses, and how it applies that to frames and files."""

import gzip
import html
import inspect
import json
import math
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from commands import natloss, refusal, scored, write
from scipy import optimize, special
from sklearn import metrics
from test_score_report import Page, calibrated

from natloss import cli
from natloss.scoring import Calibrator, calibrate, score

STORED = Path(__file__).with_name("pickles") / "calibrator_1.json"
ROWS = np.array([[0.7, 0.2, 0.1], [0.05, 0.9, 0.05]])
#: What the stored calibrator, for the classes a, b and c, makes of those rows.
EXPECTED = special.softmax(np.log(ROWS) / 2 + [0.5, 0, -0.5], axis=1)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stepped(z):
    """Log-odds that no straight line mends."""
    odds = z[:, 1] - z[:, 0]
    return odds + 8 * (odds > 1)


@pytest.mark.parametrize(
    ("classes", "spoil", "method"),
    [
        (30, lambda z: 3 * z, "temperature"),
        (3, lambda z: z / 2 + [1, 0, 0], "temperature_and_biases"),
        (2, lambda z: 3 * (z[:, 1] - z[:, 0]) + 2, "logistic"),
        (2, stepped, "isotonic"),
    ],
)
def test_it_mends_new_rows_by_the_saving_that_it_reports(classes, spoil, method):
    (z, y), (new, labels) = calibrated(4000, classes), calibrated(10_000, classes, 1)
    found = calibrate(spoil(z), truth=y, logits=True)
    before, best = (score(each, truth=labels, logits=True).log_loss for each in (spoil(new), new))
    after = metrics.log_loss(labels, found.apply(spoil(new)))
    assert found.method == method and after < best + 0.008
    assert found.saving_interval[0] < before - after < found.saving_interval[1]


def test_a_calibrated_model_is_left_as_it_is():
    z, y = calibrated(300, 5, 1)
    found = calibrate(q := special.softmax(z, axis=1), truth=y)
    assert (found.method, found.saving, found.saving_interval) == ("none", 0, [0, 0])
    np.testing.assert_allclose(found.apply(q), q, rtol=1e-12)


def test_a_large_table_holds_out_one_fold_and_fits_every_row(monkeypatch):
    monkeypatch.setattr("natloss.scoring._recalibration.MOST_CELLS", 1000)
    monkeypatch.setattr("natloss.scoring._recalibration._ENOUGH_HELD_OUT", 100)
    monkeypatch.setattr("natloss.scoring._reading.frames.BATCH_CELLS", 10_000)
    z, y = calibrated(1000, 150)
    weight = 1.0 + np.arange(1000) % 3
    found = calibrate((2 * z).astype(np.float32), truth=y, weight=weight, logits=True)
    best = optimize.minimize_scalar(
        lambda t: weight @ -special.log_softmax(2 * z / t, axis=1)[np.arange(1000), y], (1, 3)
    )
    assert found.held_out_rows == 200 and found.temperature == pytest.approx(best.x, rel=1e-3)


def test_copies_in_a_cluster_and_rows_of_no_weight_add_nothing_to_the_evidence():
    rng = np.random.default_rng(0)
    cluster = np.repeat(np.arange(10), 50)
    given = {"predictions": 0.5 + 1e-3 * cluster, "truth": rng.permutation(10)[cluster] % 2}
    assert calibrate(**given, cluster=cluster).saving_interval[0] <= 0
    assert calibrate(**given).saving_interval[0] > 0
    z, y = calibrated(200, 3)
    half = calibrate(3 * z, truth=y, logits=True, weight=np.arange(200) < 100)
    assert half.to_dict() == calibrate(3 * z[:100], truth=y[:100], logits=True).to_dict() | {
        "rows": 200
    }


@pytest.mark.parametrize("classes", [2, 4])
def test_no_probability_is_0_and_zeros_do_not_spoil_the_fit(classes):
    z, y = calibrated(2000, classes)
    votes = np.random.default_rng(0).multinomial(10, special.softmax(2 * z, axis=1)) / 10
    found = calibrate(votes[:1000], truth=y[:1000])
    new = found.apply(votes[1000:])
    assert found.saving == math.inf and new.min() > 0
    assert metrics.log_loss(y[1000:], new) < score(z, truth=y, logits=True).log_loss + 0.12
    found.save("c.json")
    assert Calibrator.load("c.json") == found
    assert Calibrator.load(STORED).apply([[1e4, 0, -np.inf]], logits=True)[0][2] > 0


def test_a_sample_without_mistakes_is_not_sharpened_without_end():
    z, _ = calibrated(100, 2)
    assert (
        calibrate(z, truth=z.argmax(axis=1), logits=True).apply([[0.0, 0.2]], logits=True)[0][0]
        > 1e-3
    )


def pairs(rows):
    return [[{"label": "cba"[k], "score": p} for k, p in enumerate(row[::-1])] for row in rows]


def columns(rows):
    return {"p_c": rows[:, 2], "n": [7, 8], "p_a": rows[:, 0], "p_b": rows[:, 1]}


def rounded(value):
    """A value of any container as plain data, to ten decimals."""
    if isinstance(value, pd.DataFrame | pl.DataFrame):
        value = value.reset_index().to_dict() if hasattr(value, "index") else value.to_dicts()
    text = json.dumps(value, default=lambda each: each.tolist())
    return json.loads(text, parse_float=lambda number: round(float(number), 10))


@pytest.mark.parametrize(
    "hold",
    [
        np.array,
        np.ndarray.tolist,
        columns,
        lambda rows: pd.DataFrame(columns(rows), index=["u", "v"]),
        lambda rows: pl.DataFrame(columns(rows)),
        lambda rows: pl.DataFrame({"n": [7, 8], "out": pl.DataFrame(columns(rows)).to_struct()}),
        lambda rows: pd.DataFrame({"probs": list(rows)}),
        lambda rows: pl.DataFrame({"probs": rows}),
        lambda rows: pairs(rows.tolist()),
        lambda rows: [list(zip("abc", row, strict=True)) for row in rows.tolist()],
    ],
)
def test_apply_keeps_the_container_and_matches_classes_by_name(hold):
    found = Calibrator.load(STORED).apply(given := hold(ROWS))
    assert type(found) is type(given) and rounded(found) == rounded(hold(EXPECTED))
    assert rounded(given) == rounded(hold(ROWS))


def test_one_probability_keeps_its_class():
    z, y = calibrated(500, 2)
    p = special.expit(3 * (z[:, 1] - z[:, 0]) + 2)
    found = calibrate({"y": np.array(["ham", "spam"])[y], "p_spam": p})
    spam = found.apply(pd.Series(p, name="p_spam"))
    assert spam.name == "p_spam" and metrics.log_loss(y, spam) < found.log_loss - 0.1
    np.testing.assert_allclose(found.apply({"p_ham": 1 - p})["p_ham"], 1 - spam, rtol=1e-6)
    np.testing.assert_allclose(found.apply({"spam": p, "ham": 1 - p})["spam"], spam, rtol=1e-6)
    with pytest.raises(ValueError, match=r"'fraud'.*'ham', 'spam'"):
        found.apply({"p_fraud": p})


@pytest.mark.parametrize(
    "content",
    ["a,b,d / .2,.3,.5", "a,b / .5,.5", "a,b,c,d / .1,.2,.3,.4", "x,y,z / .2,.3,.5"],
)
def test_other_classes_are_refused(content):
    message = refusal("calibrate", write("f", content), "--use", STORED, "--output", "out")
    assert "the calibrator is for 'a', 'b', 'c'" in message and not Path("out").exists()


def test_a_column_of_another_name_is_not_written_over_unless_it_is_chosen():
    found = calibrate(
        {"rain": [1, 1, 0, 0, 1, 0] * 9, "model_a": [0.9, 0.8, 0.9, 0.1, 0.2, 0.1] * 9}
    )
    for name in ("discount", "model_b"):
        table = {"item": ["x", "y"], name: [0.1, 0.6]}
        with pytest.raises(ValueError, match=f"'model_a', which is not here. If '{name}' holds"):
            found.apply(table)
        assert list(found.apply(table, pred=name)[name]) == list(found.apply([0.1, 0.6]))


def test_biases_are_not_added_to_rows_that_may_be_ranked():
    rows = special.softmax(calibrated(30, 3)[0], axis=1)
    with pytest.raises(ValueError, match="every row is sorted"):
        Calibrator.load(STORED).apply(ranked := -np.sort(-rows))
    assert Calibrator.load(STORED).apply(dict(zip("abc", ranked.T, strict=True)))


def test_a_calibrator_shows_itself_in_a_notebook():
    calibrate([0.0, 0.9, 0.2, 0.7] * 10, truth=[1, 1, 0, 0] * 10, save="c.json")
    page = Page(html.unescape(Calibrator.load("c.json")._repr_html_().partition("srcdoc=")[2]))
    assert "40 rows, 2 classes" in page.text and "saves inf nats" in page.text


def applied(source, output):
    done = natloss("calibrate", source, "--use", STORED, "--output", output)
    assert done.status == 0, done.err
    return Path(output)


@pytest.mark.parametrize(
    ("template", "encoding"),
    [
        ('note,a,b,c,n\n"x, ""y""\nz",{},{},{},007\n\n =1+1 ,{},{},{},1.50', "utf-8"),
        ("Run 7\r\nnoté;a;b;c\r\né;{};{};{}\r\n;{};{};{}\r\n", "cp1252"),
        ('"a"\t"b"\t"c"\n"r1"\t{}\t{}\t{}\n"r2"\t{}\t{}\t{}\n', "utf-16"),
        ("  {}  {}  {}\n  {}  {}  {}\n", "utf-8-sig"),
        ('n,probs\n1,"[{}, {}, {}]"\n2,"[{}, {}, {}]"\n', "utf-8"),
        ('{{"é": null, "o": {{"a": {}, "b": {}, "c": {}}}}}\n' * 2, "utf-8"),
        ('{{"rows": [[{}, {}, {}], [{}, {}, {}]]}}\n', "utf-8"),
    ],
)
def test_only_the_predictions_change_in_a_text(template, encoding):
    def content(rows):
        mark = "," if ";" in template else "."
        cells = (str(value).replace(".", mark) for value in rows.ravel().tolist())
        return template.format(*cells).encode(encoding)

    expected = content(Calibrator.load(STORED).apply(ROWS))
    assert applied(write("f", content(ROWS)), "out").read_bytes() == expected
    packed = applied(write("f.gz", gzip.compress(content(ROWS))), "out.gz")
    assert gzip.decompress(packed.read_bytes()) == expected


def test_binary_files_and_folders_keep_their_format():
    frame = pl.DataFrame(columns(ROWS)).with_columns(pl.col("n").cast(pl.Int8))
    Path("in/day=1").mkdir(parents=True)
    frame.write_parquet("in/day=1/part-0.parquet")
    frame.clear().write_parquet("in/day=1/part-1.parquet")
    found = pl.read_parquet(applied("in", "out") / "day=1/part-0.parquet")
    assert found.schema == frame.schema and rounded(found) == rounded(
        pl.DataFrame(columns(EXPECTED))
    )
    np.save("f.npy", ROWS)
    np.testing.assert_allclose(np.load(applied("f.npy", "out.npy")), EXPECTED)
    book = openpyxl.Workbook()
    for row in ([], ["a", "b", "c", "sum"], *([*row, "=1+1"] for row in ROWS.tolist())):
        book.active.append([None, *row])
    book.save("f.xlsx")
    rows = list(openpyxl.load_workbook(applied("f.xlsx", "out.xlsx")).active.values)[2:]
    assert rounded(rows) == rounded([[None, *row, "=1+1"] for row in EXPECTED])


def test_the_command_fits_saves_and_applies():
    z, y = calibrated(600, 2)
    table = pl.DataFrame({"won": y, "elo": 4 * (z[:, 1] - z[:, 0]), "other": z[:, 0]})
    table[:400].write_csv("old.csv")
    table[400:].write_csv("new.csv")
    flags = "--label", "won", "--pred", "elo"
    done = natloss("calibrate", "old.csv", *flags, "--logits", "--save", "c.json")
    assert "chosen" in done.out and "95% interval" in done.out
    use = "--use", "c.json", "--output"
    printed = natloss("calibrate", "new.csv", *use, "out.csv", "--json").out
    assert json.loads(printed) == json.loads(Path("c.json").read_text())
    before, after = scored("new.csv", *flags, "--logits"), scored("out.csv", *flags)
    assert after["log_loss"] < before["log_loss"] - 0.1
    assert "--no-logits" in refusal("calibrate", "out.csv", *use, "twice.csv")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--save f.csv", "one of the inputs"),
        ("--use c.json --output f.csv", "one of the inputs"),
        ("--use c.json --output c.json", "one of the inputs"),
        ("--save x --output x", "the same file"),
        ("--use c.json", "--output"),
        ("--use c.json --output -", "cannot go to -"),
        ("--use f.csv --output x", "is no calibrator"),
        ("--use c.json --output x.parquet", "ends in .csv"),
        ("--cluster site", "on one cluster"),
    ],
)
def test_bad_commands_write_nothing(flags, words):
    write("f.csv", "y,a,b,c,site / a,.5,.3,.2,1 / b,.5,.4,.1,1")
    write("c.json", STORED.read_bytes())
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in refusal("calibrate", "f.csv", *flags.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "Upgrade natloss"),
        ({"temperature": -1}, "its temperature"),
        ({"biases": [0, 1]}, "its biases"),
        ({"probabilities": [0, 1], "log_odds": [0, 1]}, "its probabilities"),
        ({"columns": {}}, "lacks 'pred'"),
        ({"floor": "low"}, "damaged"),
    ],
)
def test_a_damaged_or_newer_calibrator_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        Calibrator.load(write("c.json", json.dumps(json.loads(STORED.read_text()) | change)))


def test_the_reference_has_every_key_and_python_takes_the_flags():
    for key in Calibrator.load(STORED).to_dict():
        assert re.search(rf"`{key}`| {key}:", Calibrator.__doc__)
    flags = set(inspect.signature(cli._calibrate_command).parameters)
    assert flags - {"json"} == set(inspect.signature(calibrate).parameters)
