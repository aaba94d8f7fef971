"""How often the 95% interval of a calibrated model's log loss holds its true value."""

import numpy as np
from scipy import special, stats

from natloss import _intervals

REPLICATES = 4000
#: Rows, accuracy and clusters.
STUDIES = {
    "1,000 rows, 75% right": (1000, 0.75, None),
    "10,000 rows, 99% right": (10_000, 0.99, None),
    "50 clusters": (1000, 0.75, 50),
}


def coverage(study: str) -> float:
    """The true class's log-odds are normal with mean m and variance 2m, which is calibrated."""
    (rows, accuracy, clusters), rng = STUDIES[study], np.random.default_rng(0)
    mean = 2 * stats.norm.ppf(accuracy) ** 2
    spread = (2 * mean) ** 0.5
    truth = stats.norm(mean, spread).expect(lambda margin: -special.log_expit(margin))
    covered = 0
    for _ in range(REPLICATES):
        noise, members = rng.standard_normal(rows), None
        if clusters:  # of unequal sizes, and sharing half of each row's variance
            members = rng.choice(clusters, rows, p=rng.dirichlet(np.full(clusters, 3)))
            noise = (noise + rng.standard_normal(clusters)[members]) / 2**0.5
        losses = -special.log_expit(mean + spread * noise)
        low, high = _intervals.estimate(losses, None, members).interval
        covered += low <= truth <= high
    return covered / REPLICATES


def table() -> list[list[str]]:
    return [["Study", "Coverage"], *([study, f"{coverage(study):.1%}"] for study in STUDIES)]
