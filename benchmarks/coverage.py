"""How often the 95% intervals of `natloss score` hold the truth, and its verdicts are backwards.

Each study draws labels from a calibrated model, and scores that model and its rivals with the code
that makes a report. `python -m benchmarks.coverage` prints the tables alone.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from benchmarks import report
from natloss._reporting import intervals, ranking
from natloss._reporting.intervals import Estimate, Losses
from natloss.scoring import score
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
#: The models of a ranking, and their noise as a share of the logits' spread.
RANKED, _NOISE, RANKING_REPLICATES = 10, 0.2, 1000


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


class RankingOutcome(NamedTuple):
    """How often models are ruled out: a given one of ten equals, any of them, and a worse one."""

    given: float
    any: float
    worse: float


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


def ranking_table() -> list[list[str]]:
    found = [["Right", "Rows", *map(str.capitalize, DESIGNS)]]
    for accuracy, rows in product((0.75, 0.97, 0.99), (100, 2000)):
        outcomes = (run_ranking(Study(accuracy, rows, 2, design)) for design in DESIGNS)
        cells = [" / ".join(f"{100 * share:.1f}" for share in outcome) for outcome in outcomes]
        found.append([f"{accuracy:.0%}", f"{rows:,}", *cells])
        print(*found[-1], sep="  ", flush=True)
    return found


def run_ranking(study: Study, replicates: int = RANKING_REPLICATES) -> RankingOutcome:
    """Rank ten models that differ only in their noise, and again with the last one's tripled."""
    spread, outcomes = _spread(study.accuracy, study.classes), []
    for z, noises, labels, weights, clusters in _draws(study, replicates, RANKED):
        logits = [*(z + _NOISE * noises), z + 3 * _NOISE * noises[-1]]
        *equals, worse = _losses(labels, spread * np.array(logits))
        among_equals = _are_ruled_out(equals, weights, clusters)
        is_found = _are_ruled_out([*equals[:-1], worse], weights, clusters)[-1]
        outcomes.append([np.mean(among_equals), any(among_equals), is_found])
    return RankingOutcome(*np.mean(outcomes, axis=0))


def _are_ruled_out(models: list[Losses], weights, clusters) -> list[bool]:
    found = ranking.rank(
        [{"name": index} for index in range(len(models))],
        [np.average(model.loss, weights=weights) for model in models],
        lambda own, other: intervals.mean_difference(models[own], models[other], weights, clusters),
    )
    return [ranking.is_ruled_out(found, index) for index in range(len(models))]


def miscalibration_table() -> list[list[str]]:
    found = [["Classes", "Rows", *map(str.capitalize, DESIGNS)]]
    for classes, rows in product(CLASSES, (200, 2000)):
        shares = (run_miscalibration(Study(0.75, rows, classes, design)) for design in DESIGNS)
        cells = [" / ".join(f"{100 * share:.1f}" for share in each) for each in shares]
        found.append([str(classes), f"{rows:,}", *cells])
        print(*found[-1], sep="  ", flush=True)
    return found


def run_miscalibration(study: Study, replicates: int = 200) -> list[float]:
    """How often the interval holds the miscalibration of the calibrated and the doubled model."""
    truth, spread = (
        _true_losses(study.accuracy, study.classes),
        _spread(study.accuracy, study.classes),
    )
    held = {"calibrated": [], "doubled": []}
    for z, _, labels, weights, clusters in _draws(study, replicates, 1):
        given = {"truth": labels, "weight": weights, "cluster": clusters, "logits": True}
        for name, found in held.items():
            parts = score(MODELS[name][0] * spread * z, **given).decomposition
            low, high = parts["miscalibration_interval"]
            found.append(low <= truth[name] - truth["calibrated"] <= high)
    return list(map(np.mean, held.values()))


def _samples(study: Study, replicates: int) -> Iterator[tuple]:
    """Each replicate's losses by model, its weights and its clusters."""
    spread = _spread(study.accuracy, study.classes)
    for z, (noise,), labels, weights, clusters in _draws(study, replicates, 1):
        logits = np.array([factor * z + share * noise for factor, share in MODELS.values()])
        yield dict(zip(MODELS, _losses(labels, spread * logits), strict=True)), weights, clusters


def _draws(study: Study, replicates: int, models: int) -> Iterator[tuple]:
    """Each replicate's standard logits, noise for each model, labels, weights and clusters."""
    seed = round(100 * study.accuracy), study.rows, study.classes, DESIGNS.index(study.design)
    rng, spread = np.random.default_rng(seed), _spread(study.accuracy, study.classes)
    shape = study.rows, study.classes
    for _ in range(replicates):
        z, noises = rng.normal(size=shape), rng.normal(size=(models, *shape))
        luck = rng.gumbel(size=shape)
        weights = rng.lognormal(size=study.rows) if study.design == "weights" else None
        clusters = _clusters(study.rows, rng) if study.design in ("clusters", "repeats") else None
        if study.design == "clusters":
            z, luck = (z + rng.normal(size=shape)[clusters]) / 2**0.5, luck[clusters]
        elif study.design == "repeats":
            z, noises, luck = z[clusters], noises[:, clusters], luck[clusters]
        yield z, noises, (spread * z + luck).argmax(axis=1), weights, clusters


def _losses(labels: np.ndarray, logits: np.ndarray) -> list[Losses]:
    """The losses of several models, whose logits are stacked."""
    measured = Measured(np.tile(labels, len(logits)), np.concatenate(logits), None, None)
    parts = (part.reshape(len(logits), -1) for part in (measured.loss, measured.margin))
    return list(map(Losses, *parts))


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
    for each in (table, ranking_table, miscalibration_table):
        print(report.markdown(each()))
