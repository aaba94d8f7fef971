"""Rules 1 and 2 with the classes split over ranks, against mpmath."""

from collections import defaultdict

import numpy as np
import oracle
import pytest
import torch
from cases import as_kind, assert_close, logit_pairs
from oracle import Row
from sharding import make, on_ranks
from test_accuracy import conversion_allowance
from test_tensor_gradients import (
    of_cross_entropy_by_p,
    of_cross_entropy_by_q,
    of_entropy,
    of_kl_by_p,
)

AXES = {"p": [1], "q": [1]}
SMOOTHING = 1e-9
TIE = 2.0**-24  # half a float32 step of 2


class Errors:
    """The worst error of each figure, as a share of the promised bound, and the row that has it."""

    def __init__(self, ranks, backend, names, **arrays):
        self.worst, self._names = defaultdict(lambda: (0.0, "")), names
        self._ranks, self._backend = ranks, backend
        self._tensors = {name: torch.tensor(array) for name, array in arrays.items()}

    def call(self, call, wrt=""):
        options = {"backend": self._backend, "factors": [1.0]}
        return on_ranks((self._ranks,), AXES, call, self._tensors, list(wrt), **options)

    def add_values(self, figure, found, true, scales=None):
        for k, name in enumerate(self._names):
            error = oracle.error(found[k].numpy(), true[k], scales and scales[k])
            self.worst[figure] = max(self.worst[figure], (error, name))

    def add_gradients(self, figure, found, true):
        """None stands for a row that has no derivative."""
        for name, row, known in zip(self._names, found.numpy(), true, strict=True):
            for entry, true_entry in zip(row, known[0], strict=True) if known else ():
                error = oracle.error(entry, true_entry, known[1])
                self.worst[figure] = max(self.worst[figure], (error, name))

    def assert_exact(self):
        assert self.worst and not {k: worst for k, worst in self.worst.items() if worst[0] > 1}


def errors_of_one(ranks, backend, names, logits, y):
    errors, classes = Errors(ranks, backend, names, p=logits, q=logits, y=y), logits.shape[1]
    rows = [Row("logits", row) for row in logits]
    log_probs = [row.logs[label] for row, label in zip(rows, y, strict=True)]

    log_prob, entropy, logsumexp, top_class = errors.call("nl.summarize(y, nl.Logits(q))").results
    errors.add_values("log_prob", log_prob, log_probs)
    errors.add_values("entropy", entropy, list(map(oracle.entropy, rows)))
    terms = [max(abs(row.logsumexp + max(row.logs)), abs(max(row.logs))) for row in rows]
    errors.add_values("logsumexp", logsumexp, [row.logsumexp for row in rows], terms)
    assert top_class.tolist() == logits.argmax(1).tolist()

    found = errors.call("nl.summarize(y, nl.Logits(q)).entropy", "q")
    errors.add_gradients("entropy by q", found.gradients["q"], list(map(of_entropy, rows)))

    for smoothing in (0.0, SMOOTHING) if backend else (0.0,):
        figure = "smoothed loss" if smoothing else "loss"
        pairs = [(oracle.label_row(y[k], classes, smoothing), row) for k, row in enumerate(rows)]
        found = errors.call(f"nl.cross_entropy(nl.Labels(y, {smoothing=}), nl.Logits(q))", "q")
        errors.add_values(figure, found.results[0], [oracle.cross_entropy(*p) for p in pairs])
        true = [of_cross_entropy_by_q(*pair) for pair in pairs]
        if not smoothing:  # held to the largest entry
            true = [(entries, max(map(abs, entries))) for entries, _ in true]
        errors.add_gradients(f"{figure} by q", found.gradients["q"], true)
    return errors


def errors_of_two(ranks, backend, names, p, q, kind="logits"):
    errors, arguments = (
        Errors(ranks, backend, names, p=p, q=q),
        f"nl.{kind.title()}(p), nl.Logits(q)",
    )
    pairs = [(Row(kind, a), Row("logits", b)) for a, b in zip(p, q, strict=True)]
    measures = [("kl_divergence", oracle.kl_divergence, of_kl_by_p)]
    measures += [("cross_entropy", oracle.cross_entropy, of_cross_entropy_by_p)] * bool(backend)
    for measure, value, gradient in measures:
        found, true = errors.call(f"nl.{measure}({arguments})", "pq"), [value(*p) for p in pairs]
        scales = None
        if kind != "logits" and measure == "kl_divergence":
            bound = oracle.BOUND[q.itemsize]
            scales = [t + conversion_allowance(t, *pairs[k]) / bound for k, t in enumerate(true)]
        errors.add_values(measure, found.results[0], true, scales)
        assert (found.results[0] >= 0).all()
        by_q = [of_cross_entropy_by_q(*pair) for pair in pairs]
        errors.add_gradients(f"{measure} by q", found.gradients["q"], by_q)
        by_p = [gradient(*pair) if true[k] < np.inf else None for k, pair in enumerate(pairs)]
        errors.add_gradients(f"{measure} by p", found.gradients["p"], by_p)
    return errors


SETTINGS = [
    (3, 8, np.float32, ""),
    (3, 8, np.float64, "portable"),
    (2, 3, np.float32, "portable"),
    (2, 37, np.float64, "portable"),
]


@pytest.mark.parametrize(("ranks", "classes", "dtype", "backend"), SETTINGS)
def test_one_distribution(ranks, classes, dtype, backend):
    names, _, logits = logit_pairs(classes, dtype)
    y = np.concatenate(
        [logits.argmax(1), np.random.default_rng(0).integers(classes, size=len(names))]
    )
    errors_of_one(ranks, backend, names * 2, np.tile(logits, (2, 1)), y).assert_exact()


@pytest.mark.parametrize(("ranks", "classes", "dtype", "backend"), SETTINGS)
def test_two_distributions(ranks, classes, dtype, backend):
    errors_of_two(ranks, backend, *logit_pairs(classes, dtype)).assert_exact()


@pytest.mark.parametrize("kind", ["probs", "counts"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masses_as_p(dtype, kind):
    names, p, q = logit_pairs(8, dtype)
    errors_of_two(3, "portable", names, as_kind(kind, p), q, kind).assert_exact()


MASKED, LOWEST = -np.inf, np.finfo(np.float32).min
#: Each half of a row is one shard.
BUILT_PAIRS = {
    "only the shards' masses differ": ([0, 1, 2, 3], [0, 1, 2 + 2**-20, 3 + 2**-20]),
    "far below the shards' logsumexp": ([0, 1e-12, 0, 2e-12], [5, 5, 5, 5]),
    "differences that round apart": (
        [-TIE * (1 - 2**-24)] * 2 + [-TIE * (1 + 2**-23)] * 2,
        [1] * 4,
    ),
    "a shard that underflows in p": ([0, 0, -110, -110], [0, 0, -68.5, -70]),
    "a tiny mass times a huge divergence": ([0, 0, -110, -111], [0, 0, 0, -1e38]),
    "the same, beyond float64": ([0, 0, -800, -801], [0, 0, 0, -1e300]),
    "a divergence that swamps the shard's mass": ([0, 0, -200, -200], [0, 0, -(2.0**100), 0]),
    "a shard masked in p": ([0, 1, MASKED, MASKED], [0, 1, -30, -31]),
    "a shard masked in q": ([0, 1, -1e4, MASKED], [0, 1, MASKED, MASKED]),
    "a shard masked in both": ([0, 1, MASKED, MASKED], [1e-6, 1, MASKED, MASKED]),
    "a shard of the lowest float": ([0, 1, LOWEST, LOWEST], [7, 8.001, LOWEST, LOWEST]),
    "an offset beyond the differences' digits": ([0, 1, 2, 0], [1e30] * 4),
    "the top class is ruled out": ([0, 0, -1, 0], [-1e9, 0, -1, 0]),
}


@pytest.mark.parametrize(("dtype", "backend"), [(np.float32, ""), (np.float64, "portable")])
def test_rows_built_against_the_joining(dtype, backend):
    with np.errstate(over="ignore"):
        p, q = (np.array(side, dtype) for side in zip(*BUILT_PAIRS.values(), strict=True))
    errors_of_two(2, backend, list(BUILT_PAIRS), p, q).assert_exact()


def test_identical_rows_give_exactly_0():
    logits = torch.tensor(logit_pairs(8, np.float32)[1])
    call = "nl.kl_divergence(nl.Logits(p, softcap=30.0), nl.Logits(q, softcap=30.0))"
    found = on_ranks((3,), AXES, call, {"p": logits, "q": logits}, ["p", "q"], backend="portable")
    assert not any(part.any() for part in (*found.results, *found.gradients.values()))


@pytest.mark.parametrize("classes", [8, 3000])
def test_heads_that_nearly_agree(classes):
    """The identity as features makes each product exact. One process is the reference."""
    names, p, q = logit_pairs(classes, np.float32)
    chosen = [k for k, name in enumerate(names) if "near" in name or "noise" in name]
    tensors = {"p": torch.tensor(p[chosen].T), "q": torch.tensor(q[chosen].T)}
    call = "nl.kl_divergence(nl.Linear(h, p), nl.Linear(h, q))"
    axes, tensors["h"] = {"p": [0], "q": [0]}, torch.eye(len(chosen))
    found = on_ranks((3,), axes, call, tensors, backend="portable").results[0]
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    assert_close(found, make(call, wide, [], backend="portable").results[0], oracle.BOUND[4])
