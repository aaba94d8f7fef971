"""The figures of `natloss.plot`."""

import math
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from scipy import stats

import natloss as nl
from natloss import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_curves(ax):
    assert plot.surprisal(base=2, ax=ax) is plot.binary_entropy(ax=ax) is ax
    assert plot.loss_curve([torch.tensor(3.0, requires_grad=True), 2], ax=ax) is ax
    (u, bits), (_, nats), losses = (line.get_data() for line in ax.lines)
    np.testing.assert_allclose(2**-bits, u)
    assert nats.max() == pytest.approx(math.log(2))
    np.testing.assert_array_equal(losses, [[1, 2], [3, 2]])


def test_without_axes_it_makes_a_figure():
    pyplot.switch_backend("agg")
    figure = plot.surprisal().figure
    assert pyplot.fignum_exists(figure.number)
    pyplot.close(figure)


def test_the_split_is_stacked(ax):
    plot.decomposition(nl.Probs([0.5, 0.5]), [[0.25, 0.75], [1, 0]], base=2, ax=ax)
    entropy, _, kl, endless = ((bar.get_y(), bar.get_height()) for bar in ax.patches)
    assert entropy == (0, 1) and kl == pytest.approx((1, 1 - math.log2(3) / 2))
    assert sum(endless) > ax.get_ylim()[1]


CHANCES = np.array([0.6, 0.7, 0.9, 0.9, 1.0])
ROWS = np.column_stack([1 - CHANCES, CHANCES])


@pytest.mark.parametrize(
    ("y", "q"),
    [
        ([0, 1, 1, 0, 1], CHANCES),
        ([0, 1, 1, 0, 1], ROWS),
        ([1, 0, 0, 1, 0], torch.tensor(ROWS).flip(1)),
        (nl.Labels(list("abbab"), classes=["a", "b"]), nl.Counts(ROWS.T * 10, axis=0)),
        (nl.Probs(np.eye(2)[[0, 1, 1, 0, 1]]), ROWS),
        (nl.Labels([1, 0, 0, 1, 0], classes=[1, 0]), pd.DataFrame(ROWS, columns=[1, 0])),
        (nl.Labels([1, 0, 0, 1, 0], classes=[1, 0]), nl.Probs(pd.DataFrame(ROWS, columns=[1, 0]))),
    ],
)
def test_reliability(y, q, ax):
    plot.reliability(y, q, sample_weight=[1, 3, 1, 1, 2], bins=4, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_data(), [[0.675, 0.95], [0.75, 0.75]])


def test_the_band_is_wilson_s_and_copies_in_a_cluster_do_not_narrow_it(ax):
    y, wilson = np.arange(40) < 30, stats.binomtest(30, 40).proportion_ci(method="wilson")
    plot.reliability(y, np.full(40, 0.7), ax=ax)
    plot.reliability(np.tile(y, 3), np.full(120, 0.7), cluster=np.arange(120) % 40, ax=ax)
    for band in ax.collections[::2]:
        heights = band.get_paths()[0].vertices[:, 1]
        assert (heights.min(), heights.max()) == pytest.approx(wilson, rel=1e-4)


def test_bad_figures_are_refused(ax):
    with pytest.raises(ValueError, match="bins"):
        plot.reliability([0], [0.5], bins=0, ax=ax)
    with pytest.raises(ValueError, match="sample_weight must hold 1"):
        plot.reliability([0], [0.5], sample_weight=[-1], ax=ax)
    with pytest.raises(ValueError, match="one number a step"):
        plot.loss_curve([[1, 2]], ax=ax)


def test_the_figures_in_the_docs_can_be_redrawn(tmp_path):
    root = Path(__file__).parents[1]
    runpy.run_path(str(root / "examples/figures.py"))["main"](tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {f"{name}.svg" for name in plot.__all__}
