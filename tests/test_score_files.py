"""Files as people save them: each is read rightly, or refused with the place and the fix."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from commands import FILES, refusal, scored, write

from natloss.scoring import score

LOSS = -math.log(0.7 * 0.6) / 2
PLAIN = "label,pear,apple,fig / pear,0.7,0.2,0.1 / apple,0.1,0.6,0.3"
BYTES = (PLAIN.replace(" / ", "\n") + "\n").encode()
PROBS = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3]])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("natloss.scoring._reading._FIRST_BLOCK", 300)
    monkeypatch.setattr("natloss.scoring._reading._BLOCK", 500)
    monkeypatch.setattr("natloss.scoring._reading.frames.BATCH_CELLS", 1)


# The words of the refusal, and the flags that it asks for.
REFUSED_SAMPLES = {
    "predicted_label.csv": ("could be 'churn'. Choose the truth with --label", "--label", "churn"),
    "negative_class.csv": ("Name it with --positive", "--positive", "0"),
    "mean_row.csv": ("line 10, column 'id': 'Mean' marks a row of totals",),
}


@pytest.mark.parametrize(
    "case", json.loads((FILES / "expected.json").read_text()), ids=lambda case: case["what"]
)
def test_the_sample_files(case, monkeypatch):
    monkeypatch.chdir(FILES)
    if "error_names" in case:
        message = refusal("score", *case["args"])
        assert all(name in message for name in case["error_names"])
        return
    if case["args"][0] in REFUSED_SAMPLES:
        assert case["may_refuse"]
        words, *flags = REFUSED_SAMPLES[case["args"][0]]
        assert words in refusal("score", *case["args"])
        if not flags:
            return
        case = case | {"args": [*case["args"], *flags]}
    report = scored(*case["args"])
    assert report["rows"] == case["rows"]
    assert float(report["log_loss"]) == pytest.approx(float(case["log_loss"]), rel=1e-12)


def with_columns(first, second, third, truths=("pear", "apple")):
    return f"y,{first},{second},{third} / {truths[0]},0.7,0.2,0.1 / {truths[1]},0.1,0.6,0.3"


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def json_lines(*rows):
    return " / ".join(map(json.dumps, rows))


FRAME = pl.read_csv(BYTES)
SHEET = [["Run 4"], [], FRAME.columns, *FRAME.rows()]
PARQUET = saved(FRAME.write_parquet)
# Each holds two rows whose true classes were given 0.7 and 0.6. A tuple adds flags.
READABLE = {
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", " | "),
    "aligned by spaces": "label  pear apple  fig /  pear   0.7   0.2  0.1 / apple   0.1   0.6  0.3",
    "R's write.table": '"y" "a" "b" "c" / "1" "a" 0.7 0.2 0.1 / "2" "b" 0.1 0.6 0.3',
    "NumPy's header": "# y p0 p1 p2 / 0.0e0 7e-1 2e-1 1e-1 / 1.0e0 1e-1 6e-1 3e-1",
    "quoted decimal commas": 'y,a,b / a,"0,7","0,3" / b,"0,4","0,6"',
    "padded quotes": 'y, a, "b, c" / a, 0.7, 0.3 / "b, c" , 0.4, 0.6',
    "percent with decimal commas": "y;a;b / a;70,0 %;30 % / b;40%;60,00%",
    "trailing separators": "y,a,b, / a,0.7,0.3, / b,0.4,0.6",
    "a separator after each row but the header": "y;a;b / a;0,7;0,3; / b;0,4;0,6;",
    "parallel lists in two spellings": json_lines(
        {"y": "a", "k": ["a", "b"], "p": [0.7, 0.3]}, {"y": "b", "k": ["B", "A"], "p": [0.6, 0.4]}
    ),
    "an index and trailing separators": ",y,a,b, / 0,a,0.7,0.3, / 1,b,0.4,0.6,",
    "unquoted quotations": 'y\tp\ttext / 1\t0.7\t"Hello" she said / 0\t0.4\tx',
    "the truth that the column is named after": "churn,male,p_churn / 1,0,0.7 / 0,1,0.4",
    "a class number that has not occurred": (
        f"y,0,1,2 / 0,{math.log(7)},{math.log(3)},-999.5 / 1,0,{math.log(1.5)},-999",
        "--logits",
    ),
    "Python's NaN and Infinity": (
        json_lines(
            {"y": 0, "z": [math.log(7), math.log(3), -math.inf], "f": math.nan},
            {"y": 1, "z": [0, math.log(1.5), -999.0], "f": 1},
        ),
        "--logits",
    ),
    "token ids beside": json_lines(
        {"y": 1, "p": [0.3, 0.7], "input_ids": [1, 0]},
        {"y": 0, "p": [0.6, 0.4], "input_ids": [1, 0]},
    ),
    "titles and comments": "Report, 2026 / # run 7 /  / " + PLAIN + " /  / ,,,",
    "a title as wide as the data": "Model A, final / label,p / 1,0.7 / 0,0.4",
    "Excel's separator line": "sep=; / label;p / 1;0,7 / 0;0,4",
    "line ends in a cell": 'text,y,a,b / "one / two",a,0.7,0.3 / x,b,0.4,0.6',
    "a long run of digits": "y,p,text / 1,0.7," + "1" * 100_000 + "x / 0,0.4,x",
    "a stray quote": 'text,y,a,b / 5" disk,a,0.7,0.3 / 3" disk,b,0.4,0.6',
    "Windows line ends": BYTES.replace(b"\n", b"\r\n"),
    "old Mac line ends": BYTES.replace(b"\n", b"\r"),
    "no last line end": BYTES.rstrip(),
    **{
        name: BYTES.decode().replace("pear", "pêra").encode(name)
        for name in ("utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    **{module.__name__: module.compress(BYTES) for module in (gzip, bz2, lzma)},
    "Parquet": PARQUET,
    "gzipped Parquet": gzip.compress(PARQUET),
    "a workbook": workbook(SHEET, [["notes"]]),
    "a structured array": saved(
        lambda f: np.save(
            f, np.array(FRAME.rows(), [("y", "U5"), *((n, "f8") for n in FRAME.columns[1:])])
        )
    ),
    "prefix and suffix": with_columns("P(pear)", "P(apple)", "P(fig)"),
    "suffix": with_columns("pearProb", "appleProb", "figProb"),
    "a bare letter": with_columns("ppear", "papple", "pfig"),
    "case and spacing": with_columns("p_New_York", "p_LA", "p_x", ["new york ", "la"]),
    "case that matters": with_columns("a", "A", "b", ["a", "A"]),
    "names of missing values": with_columns("NA", "None", "nan", ["NA", "None"]),
    "numbers by value": with_columns("10", "2", "1", ["10.0", "02"]),
    "negative classes": with_columns("p_-1", "p_1", "p_0", ["-1", "1"]),
    "a number in the prefix": with_columns("m1_p2", "m1_p1", "m1_p0", ["2", "1"]),
    "classes named like roles": with_columns("true", "target", "false", ["true", "target"]),
    "truth values": "y,p_False,p_True / 0,0.7,0.3 / 1,0.4,0.6",
    "other numbers beside": "fold,y,a,b,age,confidence / 0,a,0.7,0.3,40,0.7 / 1,b,0.4,0.6,9,0.6",
    "logits beside": "y,logit_a,logit_b,prob_a,prob_b / a,3,-1.5,0.7,0.3 / b,2,2.5,0.4,0.6",
    "a predicted label first": "predicted_label,actual,a,b / b,a,0.7,0.3 / a,b,0.4,0.6",
    "a label and its name": "label_id,label,0,1 / 0,0,0.7,0.3 / 1,1,0.4,0.6",
    "one-hot columns": "true_b,true_a,pred_a,pred_b / 0,1,0.7,0.3 / 1,0,0.4,0.6",
    "bare one-hot columns": "a,b,p_a,p_b / 1,0,0.7,0.3 / 0,1,0.4,0.6",
    "one-hot by pattern": ("u_a,u_b,a,b / 1,0,0.7,0.3 / 0,1,0.4,0.6", "--label", "u_*"),
    "true and false": "outcome,score / TRUE,0.7 / FALSE,0.4",
    "a lone column named after its class": "y,prob_spam / spam,0.7 / ham,0.4",
    "a lone column for 0": ("y,p / 0,0.7 / 1,0.4", "--positive", "0"),
    "log-odds": (f"y,z / 1,{math.log(7 / 3)} / 0,{math.log(4 / 6)}", "--logits"),
    "masked logits": (
        f"y,a,b,c / a,{math.log(7)},{math.log(3)},-inf / c,-inf,0,{math.log(1.5)}",
        "--logits",
        "--pred",
        "*",
    ),
    "no header": ("1,0.7 / 0,0.4", "--label", "1"),
    "chosen columns": (
        "y,a1,b1,a2,b2 / a,0.5,0.5,0.7,0.3 / b,0.5,0.5,0.4,0.6",
        "--pred",
        "b2",
        "--pred",
        "a2",
    ),
    "lists written out": 'y,probs / 0,"[0.7, 0.2, 0.1]" / 1,[0.1 0.6 0.3]',
    "objects": json_lines(
        {"y": "a", "p": {"a": 0.7, "b": 0.3}}, {"p": {"b": 0.6, "a": 0.4}, "y": "b"}
    ),
    "lists of objects": json_lines(
        {"gold": "a", "out": [{"label": "a", "score": 0.7}, {"label": "b", "score": 0.3}]},
        {"gold": "b", "out": [{"label": "b", "score": 0.6}, {"label": "a", "score": 0.4}]},
    ),
    "keys that Polars would take for patterns": json_lines(
        {"y": 1, "p": 0.7, "^a$": [{"*": "x", "^b$": "y"}]}, {"y": 0, "p": 0.4}
    ),
    "brackets in a string": json_lines({"y": 1, "p": 0.7, "t": '"[' * 99}, {"y": 0, "p": 0.4}),
    "a one-hot list": json_lines(
        {"label": [1, 0], "p": [0.7, 0.3]}, {"label": [0, 1], "p": [0.4, 0.6]}
    ),
}


def arguments_of(case):
    content, *flags = case if isinstance(case, tuple) else (case,)
    return [write("in.dat", content), *flags]


@pytest.mark.parametrize("kind", READABLE)
def test_it_is_read_from_a_file_and_from_a_pipe(kind, tmp_path):
    name, *flags = arguments_of(READABLE[kind])
    for report in (scored(name, *flags), scored("-", *flags, stdin=(tmp_path / name).read_bytes())):
        assert (report["rows"], report["log_loss"]) == (2, pytest.approx(LOSS, rel=1e-12))


def test_a_class_that_never_occurs_is_still_a_class():
    report = scored(write("f", "fold,y,a,b,c,d / 0,a,0.7,0.299,0.001,0 / 0,a,0.6,0.4,0,0"))
    assert report["classes"] == ["a", "b", "c", "d"] and report["log_loss"] == pytest.approx(LOSS)


def test_a_truth_with_an_unknown_name_is_told_from_the_predicted_class():
    text = "best,species,a,b / a,a,0.7,0.3 / b,a,0.4,0.6"
    assert scored(write("f", text))["columns"]["label"] == ["species"]


SOFT = {
    "columns": "true_a,true_b,a,b / 0.25,0.75,0.7,0.3",
    "bare columns": "a,b,prob_a,prob_b / 0.25,0.75,0.7,0.3",
    "one share": "outcome,p / 0.75,0.3",
    "one share and two columns": "outcome,p1,p0 / 0.75,0.3,0.7",
}


@pytest.mark.parametrize("kind", SOFT)
def test_soft_truth(kind):
    report = scored(write("f", SOFT[kind]))
    assert report["log_loss"] == pytest.approx(-0.25 * math.log(0.7) - 0.75 * math.log(0.3))


TWO_FILES = {
    "ids of other names": ("ID,a,b / 2,0.4,0.6 / 1,0.7,0.3", "image_id,kind / 1.0,a / 2.0,b"),
    "a shared key": ("file,a,b / y.png,0.4,0.6 / x.png,0.7,0.3", "file,label / x.png,a / y.png,b"),
    "keys without a name": (
        "id,p / b.png,0.4 / a.png,0.7 / c.png,0.648074069840786",
        "c.png,1 / a.png,1 / b.png,0",
    ),
    "a header of class numbers": ("-1,1 / 0.3,0.7 / 0.6,0.4", "y / 1 / -1"),
    "by position": ("a,b / 0.7,0.3 / 0.4,0.6", "a / b"),
    "a header of its own": ("a,b / 0.7,0.3 / 0.4,0.6", "species / a / b"),
    "names with spaces": ("class 1,class 2 / 0.7,0.3 / 0.4,0.6", "label / class 1 / class 2"),
    "pandas' numbering": (",0,1 / 0,0.7,0.3 / 1,0.4,0.6", ",0 / 17,0 / 4,1"),
    "one column of decimal commas": ("p / 0,7 / 0,4", "y / 1 / 0"),
    "the same name on both sides": ("id,target / 1,0.7 / 2,0.4", "id,target / 2,0 / 1,1"),
    "one-hot without names": ("0.7 0.3 / 0.4 0.6", "1 0 / 0 1"),
    "a predicted label beside": (
        "id,label,a,b / 1,b,0.7,0.3 / 2,b,0.4,0.6",
        "id,label / 1,a / 2,b",
    ),
}


@pytest.mark.parametrize("kind", TWO_FILES)
def test_the_truth_in_another_file(kind):
    first, second = map(write, ("p", "t"), TWO_FILES[kind])
    assert scored(first, "--truth", second)["log_loss"] == pytest.approx(LOSS)


def archive(name, size):
    def save(file):
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr(name, b"x" * size)

    return saved(save)


REFUSED = {
    "is empty": b"",
    "it has no rows": "label,a,b",
    "binary data": bytes(range(256)),
    "line 4: this is binary": BYTES + b"\0\0\0",
    "file is damaged or cut short": gzip.compress(BYTES)[:-12],
    "Parquet file is damaged": PARQUET[:-20],
    ".npy file is damaged": saved(lambda f: np.save(f, PROBS))[:-8],
    "array of text is damaged": saved(lambda f: np.save(f, np.uint32([2**30]).view("U1"))),
    "holds |V2": saved(lambda f: np.save(f, np.zeros(2, "V2"))),
    "Python objects": saved(lambda f: np.save(f, np.array([{}]))),
    "shape (1, 2, 3)": saved(lambda f: np.save(f, PROBS[None])),
    "workbook is damaged": workbook(SHEET)[:-30],
    "no .xlsx workbook": archive("a.csv", 1),
    "line 5, column 'fig': the number is missing": workbook([*SHEET[:-1], ["fig", 0.5, 0.5]]),
    "line 4: it has 2 cells, where the other rows have 4": BYTES + b"fig,0.2",
    "line 4: it has 5 cells": PLAIN + " / fig,0.2,0.3,0.5,9",
    "line 4: a quote is not closed": PLAIN + ' / "fig,0.2,0.3,0.5',
    "line 2, column 'a': 'abc' is not a number": "y,a,b / a,abc,0.3 / b,0.4,0.6 / a,0.5,0.5",
    "line 5, column 'b': 'NaN'": 'x,y,a,b / "1 / 2",a,0.7,0.3 /  / 3,b,0.4,NaN',
    "line 4, column 'label': the label is missing": PLAIN + " / ,0.2,0.3,0.5",
    "line 4, column 'pear': 'pear' is not a number": PLAIN + " / " + PLAIN,
    "line 3: the columns 'a', 'b' sum to 0.9": "y,a,b / a,0.7,0.3 / b,0.4,0.5",
    "column 'a': 70 is not a probability": "y,a,b / a,70,30 / b,40,60",
    "line 2, column 'a': a logit is +inf": ("y,a,b / a,inf,0 / b,0,1", "--logits"),
    "the label 'ab' could be any of the classes 'AB', 'Ab'": "y,AB,Ab / AB,0.7,0.3 / ab,0.4,0.6",
    "the class 'a' has two columns": "y,a,a,b / a,0.3,0.4,0.3 / b,0.2,0.2,0.6",
    "the label '2' is not a class number from 0 to 1": 'y,p / 1,"[0.7, 0.3]" / 2,"[0.4, 0.6]"',
    "the label '0' has no column": "y,cat,dog / 0,0.7,0.3 / 1,0.4,0.6",
    "predictions could be": "y,m_a,m_b,n_a,n_b / a,0.7,0.3,0.5,0.5 / b,0.4,0.6,0.1,0.9",
    "any could be the prediction": "y,forest,boosting / 1,0.7,0.8 / 0,0.4,0.1",
    "truth could be 'label' or 'target'": "label,target,a,b / b,a,0.7,0.3 / b,a,0.4,0.6",
    "is clearly the truth": "y_pred,a,b / a,0.7,0.3 / b,0.4,0.6",
    "Choose it with --label": "best,a,b / a,0.7,0.3 / b,0.4,0.6",
    "no label so far is 'loss'": ("y,a,b,loss / a,1.5,0,0.2 / b,0,1.5,0.2", "--logits"),
    "Name it with --positive": "y,p0 / 1,0.7 / 0,0.4",
    "the labels are '2', '1'": "y,p / 2,0.7 / 1,0.4",
    "one number a row serves two classes": "y,p / a,0.7 / b,0.4 / c,0.1",
    "'ham' is neither 'spm'": ("y,p / spam,0.7 / ham,0.4", "--positive", "spm"),
    "--positive 'plum' is none of the classes": (PLAIN, "--positive", "plum"),
    "no column 'w' for --weight": (PLAIN, "--weight", "w"),
    "line 3, column 'w': the weight -1": ("y,p,w / 1,0.7,1 / 0,0.4,-1", "--weight", "w"),
    "'1,234' is not a number": ('y,p,w / 1,0.7,"1,234" / 0,0.4,1', "--weight", "w"),
    "every weight is 0": ("y,p,w / 1,0.7,0 / 0,0.4,0", "--weight", "w"),
    "the cluster is missing": ("y,p,c / 1,0.7,a / 0,0.4,", "--cluster", "c"),
    "line 3, column 'k': the id 'a' is a duplicate": ("y,p,k / 1,0.7,a / 0,0.4,a", "--id", "k"),
    "line 2: this is not a JSON object": '{"y": 1, "p": 0.7} / {"y": 0, "p',
    "line 1: this is not a JSON object": '// exported / {"y": 1, "p": 0.7}',
    "line 2, column 'p': 'NaN' is not": '{"y": 1, "p": 0.7} / {"y": 0, "p": NaN}',
    "line 2, column 'p': the list is missing": json_lines(
        {"y": 1, "p": [0.1, 0.9]}, {"y": 0, "tags": ["a"]}
    ),
    "confidence in each row's predicted label": "y,predicted,score / 1,1,0.9 / 1,0,0.8",
    "truth could be 'churn' or 'response'": "churn,response,p_churn / 1,0,0.9 / 0,1,0.2",
    "truth could be 'y_true' or 'label'": "y_true,label,a,b / a,b,0.9,0.1 / b,b,0.2,0.8",
    "columns 'age', 'male', 'p_churn' is clearly": "age,male,p_churn / 30,1,0.9 / 52,0,0.4",
    "the columns 'age_frac', 'pred' are not": "y,pred,age_frac / 1,1,0.3 / 0,0,0.5",
    "the columns 'xgb', 'pred_lr' are not": "y,xgb,pred_lr / 1,0.9,0.6 / 0,0.2,0.4",
    "line 3, column 'y': the label 'NA'": "y,p / 1,0.9 / NA,0.3 / 1,0.6",
    "line 2, column 'a': 'ERROR'": "label,a,b / a,ERROR,ERROR / a,0.3,0.7 / b,0.6,0.4",
    "line 3, column 'id': the id '1' is a duplicate": "id,y,p / 1,1,0.9 / 1,1,0.9 / 2,0,0.4",
    "line 3, column 'id': the id is missing": "id,y,p / 1,1,0.9 / ,1,0.9 / 2,0,0.4",
    "line 2: this is not a JSON array": '[{"y": 1, "p": 0.7}, / {"y": 0, "p',
    "line 1: this is not": '{"y": ' + "[" * 100_000,
    "line 1: its lists and objects are nested": '{"y": 1, "z": ' + "[" * 40 + "]" * 40 + "}",
    "line 2: its lists": '{"t": "' + "]" * 40 + '"} / {"z": ' + "[" * 40 + "]" * 40 + "}",
    "6,000 different keys": json_lines(*({f"k{n}": 1} for n in range(6000))),
    "column 'a': '[0.7]' is not a number": ("y,a,b / a,[0.7],0.3 / b,[0.4],0.6", "--pred", "*"),
    "the list has 3 numbers": json_lines({"y": 0, "p": [0.7, 0.3]}, {"y": 0, "p": [0.1, 0.2, 0.7]}),
    "names a class twice": json_lines({"y": "a", "k": ["a", "b", "a"], "p": [0.5, 0.3, 0.2]}),
    "--clip must be": (PLAIN, "--clip", "nan"),
    "limit is 50,000": ",".join(["0.5"] * 50_001),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_file_is_refused(words):
    message = refusal("score", *arguments_of(REFUSED[words]))
    assert words in message and ("in.dat" in message or "--clip" in words)


BAD_PAIRS = {
    "p, line 3, column 'id': the id '9' is not in t": ("id,p / 1,0.7 / 9,0.4", "id,y / 1,1 / 2,0"),
    "p, line 3, column 'id': the id '1' is a dup": ("id,p / 1,0.7 / 1,0.4", "id,y / 1,1 / 2,0"),
    "t, line 3, column 'id': the id '1' is a dup": ("id,p / 1,0.7 / 2,0.4", "id,y / 1,1 / 1,0"),
    "t, line 3, column 'id': the id is missing": ("id,p / 1,0.7 / 2,0.4", "id,y / 1,1 / ,0"),
    "p, line 3: t has only 1 row": ("p / 0.7 / 0.4", "y / 1"),
    "t, line 3: p has only 1 row": ("p / 0.7", "y / 1 / 0"),
    "column 'name': its values are those": (
        "name,p / a,0.9 / b,0.2 / b,0.4",
        "name,y / b,0 / b,0 / a,1",
    ),
    "in another order": (",p / 1,0.7 / 0,0.4", ",y / 0,1 / 1,0"),
    "column 'k': its values are those": (
        "k,p / 3,0.1 / 4,0.2 / 5,0.8 / 6,0.9",
        "a,b,label / 6,3,1 / 5,4,1 / 4,5,0 / 3,6,0",
    ),
    "could be joined by 'a_id', 'b_id'": ("a_id,b_id,p / 1,2,0.7", "a_id,b_id,y / 1,2,1"),
    "the label 'c' has no column": ("a,b / 0.7,0.3 / 0.4,0.6", "a,b,c / 1,0,0 / 0,0,1"),
}


@pytest.mark.parametrize("words", BAD_PAIRS)
def test_files_that_do_not_pair_are_refused(words):
    first, second = map(write, ("p", "t"), BAD_PAIRS[words])
    assert words in refusal("score", first, "--truth", second)


def test_a_duplicate_id_is_refused_whether_or_not_it_joins_the_rival():
    first = write("f", "id,y,p / 1,1,0.9 / 1,1,0.9 / 2,0,0.4")
    for rival in ("id,p / 1,0.7 / 2,0.4", "p / 0.7 / 0.7 / 0.4"):
        message = refusal("score", first, "--against", write("g", rival))
        assert "f, line 3, column 'id': the id '1' is a duplicate" in message
        assert "--cluster" in message


@pytest.mark.parametrize(
    ("rows", "is_doubted"),
    [
        ("y,a,b / a,0.7,0.3 / b,0.4,0.6", True),
        ("y,a,b / a,0.7,0.3 / b,0.4,0.9", False),
        ("y,p / 1,0.7 / 0,0.4", True),
        ("y,p / 1,0.7 / 0,-0.4", False),
    ],
)
def test_logits_that_could_be_probabilities_get_a_notice(rows, is_doubted):
    notices = score(write("f", rows), logits=True).notices
    assert any("leave out --logits" in notice for notice in notices) == is_doubted


def test_a_list_where_a_number_belongs_is_refused():
    file = write("f", json_lines({"y": 1, "p": 0.7, "w": [1, 2]}, {"y": 0, "p": 0.4, "w": [3]}))
    assert "line 1, column 'w': '[1, 2]' is not a number" in refusal("score", file, "--weight", "w")


def test_big_endian_text_is_read_and_checked_as_such():
    rows = np.array([("a", 0.5, 0.5), ("b", 0.75, 0.25)], [("y", ">U1"), ("a", "f8"), ("b", "f8")])
    assert score(rows).log_loss == pytest.approx(np.log(8) / 2)
    swapped = saved(lambda f: np.save(f, np.array(["a", "b"], "<U1").view(">U1")))
    assert "array of text is damaged" in refusal("score", write("f", swapped))


def test_an_id_in_bytes_that_are_not_utf8_is_still_shown():
    rows = np.array([(b"a", 1, 0.9), (b"b\xd7", 0, 0.8)], [("id", "S2"), ("y", "i4"), ("p", "f8")])
    assert score(rows).worst_rows[0]["id"] == "b\ufffd"


def test_a_signalling_nan_is_refused_without_a_warning():
    rows = np.array([(1, 0.7), (0, 0.4)], [("y", "i4"), ("p", "f4")])
    rows["p"].view("u4")[1] = 0x7F800001
    assert "is not a number" in refusal("score", write("f", saved(lambda f: np.save(f, rows))))


def test_text_that_starts_as_zlib_does_is_read_as_text():
    report = score(write("f", "y,x^2,b / x^2,0.5,0.5 / b,0.75,0.25"))
    assert report.log_loss == pytest.approx(np.log(8) / 2)


@pytest.mark.parametrize("name", ["panics.parquet", "aborts.parquet"])
def test_parquet_that_brings_polars_down_is_refused_in_one_line(name, capfd):
    assert "Parquet file is damaged" in refusal("score", FILES / name)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("dtype", "end"), [(pl.Date, 2**31 - 1), (pl.Datetime, 2**63 - 1)])
def test_a_time_beyond_the_calendar_goes_by_its_number(dtype, end):
    frame = pl.DataFrame({"y": [1, 0], "p": [0.7, 0.4], "at": pl.Series([0, end]).cast(dtype)})
    assert score(frame, id="at").worst_rows[0]["id"] == str(end)
    assert score(frame[:1], id="at").worst_rows[0]["id"].startswith("1970-01-01")


@pytest.mark.parametrize("q", [[[0.7, 0.3], [0.4, 0.6]], PROBS])
def test_a_weight_may_vanish_beside_another(q):
    report = score(q, truth=[0, 1], weight=[1e-320, 1e100])
    assert report.log_loss == pytest.approx(-math.log(0.6), rel=1e-12)
    assert 0 <= report.decomposition["miscalibration"] <= report.log_loss


def test_a_column_of_lists_may_start_with_empty_ones():
    rows = [{"y": 1, "p": 0.5, "tags": []}] * 10 + [{"y": 0, "p": 0.5, "tags": ["a"]}]
    assert scored(write("f", json_lines(*rows)))["log_loss"] == pytest.approx(math.log(2))


def test_a_long_cell_is_read_without_raising_the_process_s_csv_limit():
    limit = csv.field_size_limit(1000)
    try:
        report = scored(write("f", f"y,p,text / 1,0.7,{'x' * 200_000} / 0,0.4,y"))
    finally:
        left = csv.field_size_limit(limit)
    assert report["log_loss"] == pytest.approx(LOSS) and left == 1000


def test_limits(monkeypatch, small_blocks):
    monkeypatch.setattr("natloss.scoring._reading.text.LONGEST_LINE", 1000)
    monkeypatch.setattr("natloss.scoring._reading.workbook.MOST_UNPACKED", 1000)
    monkeypatch.setattr("natloss.scoring._reading.MOST_IN_MEMORY", 100)
    assert "line 4: it is longer than the limit" in refusal(
        "score", "-", stdin=BYTES + b"1" * 10**4
    )
    assert "unpacks to more than" in refusal("score", write("f", archive("xl/a", 1001)))
    assert "Give the path" in refusal("score", "-", stdin=PARQUET)
    assert "No such file" in refusal("score", "absent.csv")
    assert "Only one of the files" in refusal("score", "-", "--truth", "-")


def many_rows(count=400):
    rng = np.random.default_rng(0)
    proba, y = rng.dirichlet(np.ones(3), count), np.sort(rng.integers(3, size=count))
    frame = pl.DataFrame(proba, schema=["c", "a", "b"]).with_columns(
        id=pl.Series([f"row {n}" for n in range(count)]),
        label=pl.Series(["c", "a", "b"]).gather(y),
        text=pl.Series(['two\nlines, "quoted"', "é", ""] * count)[:count],
    )
    return frame, -np.log(proba[np.arange(count), y])


@pytest.mark.parametrize("save", ["write_csv", "write_ndjson", "write_parquet"])
def test_batches_change_nothing(save, request):
    frame, losses = many_rows()
    name = write("f", saved(getattr(frame, save)))
    truth = write("t", saved(frame.select("id", "label").reverse().write_csv))
    whole = scored(name)
    request.getfixturevalue("small_blocks")
    for report in (scored(name), scored(name, "--truth", truth, "--against", name)):
        assert report["log_loss"] == pytest.approx(losses.mean(), rel=1e-12)
        for key, expected in whole["decomposition"].items():
            assert report["decomposition"][key] == pytest.approx(expected)
        assert [row["id"] for row in report["worst_rows"]] == [
            f"row {n}" for n in np.argsort(-losses)[:10]
        ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a,0.5,NA", "'NA' is not"),
        ("a,0.5", "it has 2 cells"),
        ("a,0.5,0.5,1", "it has 4"),
        ("c,0.5,0.5", "no column"),
    ],
)
def test_a_late_fault_is_named_by_its_line(line, words, small_blocks):
    good = ["a,0.7,0.3"] * 150
    text = " / ".join(["y,a,b", *good, "", "b,40%,60%", *good, ",,", line, *good])
    message = refusal("score", write("f", text))
    assert "f, line 305" in message and words in message


def test_labels_assumed_to_be_0_and_1_must_stay_so(small_blocks):
    text = " / ".join(["y,p", *["1,0.1"] * 100, "2,0.9"])
    assert "line 102, column 'y': the label '2' is neither" in refusal("score", write("f", text))
    assert scored("f", "--positive", "2")["log_loss"] == pytest.approx(-math.log(0.9))


def test_rows_that_may_have_been_swallowed_are_noticed():
    text = write("f", 'y\tp\ttext / 1\t0.9\t"Hello / 0\t0.2\tx / 1\t0.7\tbye" / 0\t0.1\ty')
    assert "lines 2 to 4 were read as one row" in scored(text)["notices"][0]
    book = write("g", workbook([["y", "p"], [1, 0.9], ["=A2", "=B2"], [0, 0.2]]))
    assert "1 row of formulas without results, from row 3" in scored(book)["notices"][0]


@pytest.mark.parametrize(("own", "other"), [("spam", "ham"), ("1", "0")])
def test_a_rival_s_lone_column_is_for_the_class_in_its_name(own, other):
    first = write("f", f"y,p_{own} / {own},0.7 / {other},0.4")
    for rival in (f"p_{other} / 0.3 / 0.6", "score / 0.7 / 0.4"):
        found = scored(first, "--against", write("g", rival))["comparison"]
        assert found["log_loss"] == pytest.approx(LOSS)


def test_python_objects():
    named = pd.DataFrame(PROBS, columns=["NA", "apple", "fig"], index=pd.Index([7, 3], name="id"))
    truth = pd.Series(["apple", "NA"], pd.Index([3, 7], name="id"), "category", name="kind")
    calls = [
        (FRAME, None),
        (FRAME.lazy(), None),
        (FRAME.to_dict(), None),
        (named, truth),
        (named.astype("Float64").reset_index(drop=True), ["NA", "apple"]),
        (PROBS, [0, 1]),
        (PROBS.tolist(), np.eye(3)[:2]),
        (pd.DataFrame({"y": [0, 1], "p": list(PROBS)}), None),
        (np.array([0.7, 0.4]), pl.Series([True, False])),
    ]
    for predictions, given in calls:
        assert score(predictions, truth=given).log_loss == pytest.approx(LOSS, rel=1e-12)
    with pytest.raises(ValueError, match="truth, row 1, column '1': the label is missing"):
        score(PROBS, truth=[0, math.nan])
