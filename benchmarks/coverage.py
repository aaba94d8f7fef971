"""How often the 95% intervals of `natloss score` hold the truth, and its verdicts are backwards.

Each study draws labels from a calibrated model, and scores that model and its rivals with the code
that makes a report. `python -m benchmarks.coverage` prints the table alone.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from benchmarks import report
from natloss._reporting import intervals
from natloss._reporting.intervals import Estimate, Losses
from natloss.scoring._measuring import Measured

REPLICATES = 2000
ACCURACIES, ROWS, CLASSES = (0.75, 0.9, 0.97, 0.99), (30, 100, 200, 500, 2000), (2, 10)
DESIGNS = ("plain", "weights", "clusters", "repeats")
#: A model's logits are the calibrated ones times the first number, plus noise whose spread is the
#: second number times theirs.
MODELS = {"calibrated": (1, 0), "doubled": (2, 0), "quadrupled": (4, 0), "noisy": (1, 0.1)}
#: Swapping a pair mirrors its interval, so one order stands for both.
PAIRS = [*(("calibrated", other) for other in list(MODELS)[1:]), ("doubled", "noisy")]
_CLUSTER_SIZE, _FEWEST_CLUSTERS = 5, 30


class Study(NamedTuple):
    accuracy: float
    rows: int
    classes: int = 2
    design: str = "plain"


class Outcome(NamedTuple):
    """Each figure is the worst among a study's models, or among its pairs."""

    loss_coverage: float
    difference_coverage: float
    backward: float
    #: Of the mean width, beyond that of Student's interval.
    widening: float


def table() -> list[list[str]]:
    found = [["Right", "Rows", *map(str.capitalize, DESIGNS), "Wider by"]]
    for accuracy, rows in product(ACCURACIES, ROWS):
        studies = product([accuracy], [rows], CLASSES, DESIGNS)
        figures = 100 * np.array([run(Study(*study)) for study in studies])
        by_class = figures.reshape(len(CLASSES), len(DESIGNS), -1)
        cells = [
            f"{least[0]:.1f} / {least[1]:.1f} / {most[2]:.1f}"
            for least, most in zip(by_class.min(axis=0), by_class.max(axis=0), strict=True)
        ]
        widths = f"{figures[:, 3].min():,.0f} to {figures[:, 3].max():,.0f}%"
        found.append([f"{accuracy:.0%}", f"{rows:,}", *cells, widths])
        print(*found[-1], sep="  ", flush=True)
    return found


def run(study: Study, replicates: int = REPLICATES) -> Outcome:
    truth = _true_losses(study.accuracy, study.classes)
    losses, differences = {name: [] for name in MODELS}, {pair: [] for pair in PAIRS}
    for models, weights, clusters in _samples(study, replicates):
        for name, found in losses.items():
            found.append(intervals.mean_loss(models[name], weights, clusters))
        for (own, other), found in differences.items():
            found.append(intervals.mean_difference(models[own], models[other], weights, clusters))
    gaps = {(own, other): truth[own] - truth[other] for own, other in PAIRS}
    return Outcome(
        min(coverage(found, truth[name]) for name, found in losses.items()),
        min(coverage(found, gaps[pair]) for pair, found in differences.items()),
        max(backward(found, gaps[pair]) for pair, found in differences.items()),
        max(map(_widening, [*losses.values(), *differences.values()])),
    )


def coverage(estimates: list[Estimate], truth: float) -> float:
    low, high = np.transpose([each.interval for each in estimates])
    return np.mean((low <= truth) & (truth <= high))


def backward(differences: list[Estimate], truth: float) -> float:
    """The share of the verdicts that favour the model whose true loss is higher."""
    wrong = "worse" if truth < 0 else "better"
    return np.mean([intervals.verdict(each) == wrong for each in differences])


def _widening(estimates: list[Estimate]) -> float:
    plain = [2 * special.stdtrit(each.units - 1, 0.975) * each.standard_error for each in estimates]
    return np.diff([each.interval for each in estimates]).mean() / np.mean(plain) - 1


def _samples(study: Study, replicates: int) -> Iterator[tuple]:
    """Each replicate's losses by model, its weights and its clusters."""
    seed = round(100 * study.accuracy), study.rows, study.classes, DESIGNS.index(study.design)
    rng, spread = np.random.default_rng(seed), _spread(study.accuracy, study.classes)
    shape = study.rows, study.classes
    for _ in range(replicates):
        z, noise, luck = rng.normal(size=shape), rng.normal(size=shape), rng.gumbel(size=shape)
        weights = rng.lognormal(size=study.rows) if study.design == "weights" else None
        clusters = _clusters(study.rows, rng) if study.design in ("clusters", "repeats") else None
        if study.design == "clusters":
            z, luck = (z + rng.normal(size=shape)[clusters]) / 2**0.5, luck[clusters]
        elif study.design == "repeats":
            z, noise, luck = z[clusters], noise[clusters], luck[clusters]
        labels = np.tile((spread * z + luck).argmax(axis=1), len(MODELS))
        logits = np.concatenate([factor * z + share * noise for factor, share in MODELS.values()])
        measured = Measured(labels, spread * logits, None, None)
        parts = (part.reshape(len(MODELS), -1) for part in (measured.loss, measured.margin))
        yield dict(zip(MODELS, map(Losses, *parts), strict=True)), weights, clusters


def _clusters(rows: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's cluster. Their sizes are unequal, and none is empty."""
    count = max(rows // _CLUSTER_SIZE, min(rows // 2, _FEWEST_CLUSTERS))
    shares = rng.dirichlet(np.full(count, 3))
    return np.r_[np.arange(count), rng.choice(count, rows - count, p=shares)]


@cache
def _spread(accuracy: float, classes: int) -> float:
    """The standard deviation of calibrated normal logits that are right so often."""
    z = np.random.default_rng(1).normal(size=(100_000, classes))

    def excess(log_spread: float) -> float:
        return special.softmax(np.exp(log_spread) * z, axis=1).max(axis=1).mean() - accuracy

    return np.exp(optimize.brentq(excess, -1, 6, xtol=1e-3))


@cache
def _true_losses(accuracy: float, classes: int) -> dict[str, float]:
    """Each model's expected loss over the labels, averaged over a million rows."""
    rng, spread, batches = np.random.default_rng(2), _spread(accuracy, classes), 20
    found = dict.fromkeys(MODELS, 0.0)
    for _ in range(batches):
        z, noise = spread * rng.normal(size=(2, classes, 50_000))
        truth = special.softmax(z, axis=0)
        for name, (factor, share) in MODELS.items():
            logs = special.log_softmax(factor * z + share * noise, axis=0)
            found[name] -= (truth * logs).sum(axis=0).mean() / batches
    return found


if __name__ == "__main__":
    print(report.markdown(table()))
