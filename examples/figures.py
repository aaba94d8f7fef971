"""Draws the figures of docs/mathematics.md, into a folder. Usage: figures.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

import natloss as nl
from natloss import plot


def coin_losses(rng: np.random.Generator) -> list[float]:
    tosses, z, losses = rng.random(10_000) < 0.7, np.zeros(2), []
    for _ in range(500):
        batch = nl.Labels(rng.choice(tosses, 256))
        loss, gradient = nl.cross_entropy_and_grad(batch, nl.Logits(z), reduction="mean")
        z -= 0.05 * gradient
        losses.append(loss)
    return losses


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0, 1.5, 20_000)
    happened = rng.logistic(size=20_000) < log_odds
    beliefs = [[0.5, 0.5], [0.7, 0.3], [0.9, 0.1]]
    drawings = {
        "surprisal": lambda ax: plot.surprisal(base=2, ax=ax),
        "binary_entropy": lambda ax: plot.binary_entropy(base=2, ax=ax),
        "decomposition": lambda ax: plot.decomposition(nl.Probs([0.7, 0.3]), beliefs, ax=ax),
        "reliability": lambda ax: plot.reliability(happened, nl.Logits(2 * log_odds), ax=ax),
        "loss_curve": lambda ax: plot.loss_curve(coin_losses(rng), ax=ax),
    }
    for name, draw in drawings.items():
        figure = Figure(figsize=(4.8, 3), layout="constrained")
        draw(figure.subplots()).spines[["top", "right"]].set_visible(False)
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "natloss"}):
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "figures"))
