"""Made-up predictions, written in the layouts that tools and people use, with their true loss."""

import csv
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

TREES = ["oak", "elm", "ash", "fir", "yew"]
# How the truth spells class n, and how the predictions do.
SPELLINGS = {
    "numbers": lambda n: (n, n),
    "from 1": lambda n: (n + 1, n + 1),
    "floats": lambda n: (float(n), n),
    "words": lambda n: (TREES[n], TREES[n]),
    "case": lambda n: (TREES[n].title(), TREES[n].upper()),
    "prefix": lambda n: (n, f"LABEL_{n}"),
    "marked": lambda n: (TREES[n], f"__label__{TREES[n]}"),
    "unrelated": lambda n: (n, TREES[n]),
}
EXTRAS = {
    "id": lambda rng, n: 100 + n,
    "age": lambda rng, n: int(rng.integers(18, 80)),
    "male": lambda rng, n: int(rng.integers(2)),
    "fold": lambda rng, n: n % 3,
    "income": lambda rng, n: round(rng.lognormal(3), 2),
    "text": lambda rng, n: " ".join(rng.choice(["all", "mean", "it", "is", "1", "0"], 3)),
    "when": lambda rng, n: "2026-01-05 10:00",
    "model": lambda rng, n: "big net v2",
}


@dataclass
class Study:
    rng: np.random.Generator
    probs: np.ndarray
    labels: np.ndarray
    #: The spelling of each class in the truth, and in the predictions.
    truths: list
    names: list
    #: The order of the classes in each row.
    orders: np.ndarray
    #: What a user who knows the file would pass, if a refusal named the flag.
    flags: dict = field(default_factory=dict)

    @property
    def loss(self):
        return -np.log(self.probs[np.arange(len(self.labels)), self.labels]).mean()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def rows(self):
        """Each row's classes and probabilities, in its own order."""
        for probs, order in zip(self.probs, self.orders, strict=True):
            yield [self.names[n] for n in order], probs[order].tolist()

    def tops(self):
        """Each row's likeliest class, and its probability."""
        return [(self.names[row.argmax()], float(row.max())) for row in self.probs]


def study_of(rng, classes, rows, spelling, order):
    probs = rng.dirichlet(np.full(classes, 0.8), rows) + 0.01
    probs /= probs.sum(axis=1, keepdims=True)
    labels = (rng.random((rows, 1)) > probs.cumsum(axis=1)).sum(axis=1)
    labels[:classes] = rng.permutation(classes)
    if rng.random() < 0.3:
        by = labels if rng.random() < 0.5 else -probs[:, 1]
        probs, labels = (each[np.argsort(by, kind="stable")] for each in (probs, labels))
    orders = {
        "ranked": np.argsort(-probs),
        "rising": np.argsort(probs),
        "shuffled": np.argsort(rng.random(probs.shape)),
        "fixed": np.tile(rng.permutation(classes), (rows, 1)),
    }[order]
    truths, names = zip(*map(SPELLINGS[spelling], range(classes)), strict=True)
    return Study(rng, probs, labels, list(truths), list(names), orders)


def columns(s):
    form = s.pick("{}", "p_{}", "prob_{}", "{}_probability", ".pred_{}", "Score_{}", "P({})")
    predicted = s.pick(None, "predict", "prediction_label", "Label", "response")
    return [
        ({predicted: top} if predicted else {})
        | {form.format(s.names[n]): float(row[n]) for n in s.orders[0]}
        for row, (top, _) in zip(s.probs, s.tops(), strict=True)
    ]


def parallel_lists(s):
    keys = s.pick(
        ("labels", "scores"),
        ("top_ids", "top_probs"),
        ("classes", "probabilities"),
        ("indices", "values"),
        ("displayNames", "confidences"),
        ("k", "p"),
    )
    rows = [dict(zip(keys, row, strict=True)) for row in s.rows()]
    return s.pick(rows, rows, [{"prediction": {"result": row}} for row in rows])


def printed_lists(s):
    write = s.pick(lambda names: str(tuple(names)), lambda names: "|".join(map(str, names)))
    return [
        {"top_classes": write(names), "probs": f"array({probs}, dtype=float32)"}
        for names, probs in s.rows()
    ]


def objects(s):
    keys = s.pick(("label", "score"), ("Name", "Score"), ("class", "p"))
    return [
        {"output": [dict(zip(keys, pair, strict=True)) for pair in zip(*row, strict=True)]}
        for row in s.rows()
    ]


def keyed(s):
    return [{"probs": dict(zip(map(str, names), p, strict=True))} for names, p in s.rows()]


def pairs(s):
    return [{"topk": [list(pair) for pair in zip(*row, strict=True)]} for row in s.rows()]


def paired_columns(s):
    start = s.pick(0, 1)
    name, number = s.pick(
        ("top{}_class", "top{}_prob"),
        ("label_{}", "score_{}"),
        ("pred{}", "prob{}"),
        ("preds.{}.label", "preds.{}.score"),
        ("c{}", "p{}"),
    )
    s.flags["--pred"] = number.format("*")
    rows = [
        {
            form.format(rank): value
            for rank, pair in enumerate(zip(*row, strict=True), start)
            for form, value in zip((name, number), pair, strict=True)
        }
        for row in s.rows()
    ]
    return s.pick(rows, [dict(sorted(row.items())) for row in rows])


def confidence(s):
    keys = s.pick(
        ("Label", "Score"),
        ("prediction_label", "prediction_score"),
        ("predicted", "confidence"),
        ("pred", "prob"),
        ("class", "probability"),
    )
    s.flags["--pred"] = None
    rows = [dict(zip(keys, top, strict=True)) for top in s.tops()]
    return s.pick(rows, rows, [{"output": row} for row in rows], [{"out": [r]} for r in rows])


def one_probability(s):
    own = s.pick(0, 1)
    plain = ["prob_negative", "p_neg", "xgb_p0", "prob_not_sick"] if own == 0 else ["score", "p"]
    name = s.pick(f"prob_{s.names[own]}", s.pick(*plain))
    if s.names[0] in TREES and s.truths[0] == 0:
        name = s.pick(*plain)  # a name that the labels lack says nothing
    s.flags |= {"--positive": s.truths[own], "--pred": name}
    has_predicted = s.pick(True, False)
    return [
        ({"predicted_label": top} if has_predicted else {}) | {name: float(row[own])}
        for row, (top, _) in zip(s.probs, s.tops(), strict=True)
    ]


def positions(s):
    s.truths = list(range(len(s.names)))
    more = s.pick(
        lambda row: {},
        lambda row: {"prediction": float(row.argmax())},
        lambda row: {"ranking": np.argsort(-row).tolist()},
    )
    return [{"probability": row.tolist()} | more(row) for row in s.probs]


def ranks_alone(s):
    """No result is true here, since nothing says which class a number is for."""
    form, start = s.pick(None, "top{}", "prob_{}", "rank{}_score"), 1
    ranked = (-np.sort(-s.probs)).tolist()
    if form is None:
        return [{"probs": row} for row in ranked]
    return [{form.format(n): p for n, p in enumerate(row, start)} for row in ranked]


LAYOUTS = [
    columns,
    parallel_lists,
    printed_lists,
    objects,
    keyed,
    pairs,
    paired_columns,
    confidence,
    one_probability,
    positions,
    ranks_alone,
]


def totals(s, rows):
    """A row such as a spreadsheet or a frame's `mean()` adds."""
    word, statistic = s.pick(
        ("Mean", np.mean),
        ("Ø", np.mean),
        ("Total", np.sum),
        ("Grand Total", np.mean),
        ("", np.mean),
    )
    numeric = [key for key in rows[0] if isinstance(rows[0][key], int | float)]
    decimals = s.pick(2, 4, 16)
    row = {key: round(float(statistic([r[key] for r in rows])), decimals) for key in numeric}
    return dict.fromkeys(rows[0], "") | row | ({"id": word} if "id" in rows[0] else {})


def write(path, rows, form):
    if form == "csv":
        writer = csv.DictWriter(text := io.StringIO(), rows[0])
        writer.writeheader()
        writer.writerows(rows)
        path.write_text(text.getvalue())
    else:
        path.write_text(json.dumps(rows) if form == "json" else "\n".join(map(json.dumps, rows)))
    return str(path)


def generate(folder, layout, seed):
    """Write a case. Returns its study, and the arguments of `natloss score`."""
    rng, folder = np.random.default_rng([LAYOUTS.index(layout), seed]), Path(folder)
    classes = 2 if layout in (confidence, one_probability) else int(rng.choice([2, 3, 3, 5]))
    count = int(rng.choice([60, 200] if layout is ranks_alone else [12, 60]))
    order = rng.choice(["ranked", "ranked", "rising", "shuffled", "fixed"])
    s = study_of(rng, classes, count, rng.choice(list(SPELLINGS)), order)
    rows = layout(s)
    truth = s.pick("label", "y_true", "target", "churn", "gold")
    truth = "churn" if truth in map(str.lower, rows[0]) else truth
    s.flags["--label"] = truth
    extras = rng.choice(list(EXTRAS), rng.integers(4), replace=False).tolist()
    known = [
        {key: EXTRAS[key](rng, n) for key in extras} | {truth: s.truths[label]}
        for n, label in enumerate(s.labels)
    ]
    whole = [first | second for first, second in zip(known, rows, strict=True)]
    is_nested = any(isinstance(value, list | dict) for value in rows[0].values())
    form = s.pick("jsonl", "jsonl", "json", "csv") if is_nested else s.pick("csv", "csv", "jsonl")
    role = s.pick("together", "together", "apart", "rival", "totals")
    if role == "totals" and not is_nested:
        whole.insert(s.pick(0, count, count), totals(s, whole))
        return s, [write(folder / "p", whole, "csv")]
    if role == "apart":
        return s, [write(folder / "p", rows, form), "--truth", write(folder / "t", known, "csv")]
    if role == "rival":
        even = {f"class_{name}": 1 / classes for name in s.truths}
        first = write(folder / "p", [{"y_true": row[truth]} | even for row in known], "csv")
        s.flags = {}
        return s, [first, "--against", write(folder / "r", rows, form)]
    return s, [write(folder / "p", whole, form)]
